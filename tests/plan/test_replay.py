"""What is copied, allocated and captured in GPU mode. These need no GPU."""

import caffelite

from ..nets import build, dense, inputs, layer


def classifier(**options):
    layers = dense("h", "x", 8), layer("act", "ReLU", "h", "h"), dense("fc", "h", 4)
    loss = layer("loss", "SoftmaxWithLoss", "fc label", "loss")
    return build(inputs(x=(2, 3), label=(2,)), *layers, loss, **options)


def counted(dry_gpu, action, times=1):
    before = dry_gpu.counts.copy()
    for _ in range(times):
        action()
    return dict(dry_gpu.counts - before)


def test_a_training_step_is_one_replay_with_the_weights_narrowed_inside_it(dry_gpu):
    sgd = caffelite.SGD(classifier(precision="bf16"), 0.1)
    assert counted(dry_gpu, sgd.step, 2)["captures"] == 1
    dry_gpu.launched.clear()
    assert counted(dry_gpu, sgd.step, 5) == {"replays": 5}
    assert not dry_gpu.launched
    sgd.learning_rate = 0.01
    assert counted(dry_gpu, sgd.step) == {"replays": 1} and dry_gpu.launched == ["set_rates"]


def test_only_what_may_have_changed_is_copied(dry_gpu):
    net = classifier()
    counted(dry_gpu, net.forward_pass, 2)
    net.params["h"][0].data[...] = 1
    assert counted(dry_gpu, net.forward_pass, 3) == {"uploads": 1, "replays": 3}
    held = net.blobs["x"].data[0]
    assert counted(dry_gpu, net.forward_pass, 3) == {"uploads": 3, "replays": 3}
    del held  # it may have been written through after the last pass
    assert counted(dry_gpu, net.forward_pass, 3) == {"uploads": 1, "replays": 3}
    assert counted(dry_gpu, lambda: net.blobs["fc"].data, 2) == {"downloads": 1}


def test_known_shapes_replay_and_a_larger_one_binds_again(dry_gpu):
    net = classifier()

    def pyramid(sizes=(9, 5, 2)):
        for rows in sizes:
            net.blobs["x"].reshape(rows, 3)
            net.blobs["label"].reshape(rows)
            net.forward_pass()

    assert counted(dry_gpu, pyramid, 2)["captures"] == 3
    assert counted(dry_gpu, pyramid, 2) == {"replays": 6}
    pyramid([20])
    assert "replays" not in counted(dry_gpu, pyramid)  # the old graphs point into memory that is gone


def test_a_host_layer_cuts_the_graph_in_two(dry_gpu):
    net = classifier()
    net.set_engine("act", "NUMPY")
    counted(dry_gpu, net.forward_pass, 2)
    assert counted(dry_gpu, net.forward_pass) == {"replays": 2, "downloads": 1, "uploads": 1}


def test_inference_works_in_place_and_allocates_no_diffs():
    layers = dense("h", "x", 8), layer("norm", "BatchNorm", "h", "h"), layer("act", "TanH", "h", "h")
    for force_backward, copies in (False, 1), (True, 2):
        net = build(inputs(x=(2, 3)), *layers, force_backward=force_backward)
        net.forward()
        tops = [node.top[0] for node in net.graph.nodes[1:]]
        assert len({value.data for value in tops}) == copies
        assert not any(value.diff._buffers for value in tops)
