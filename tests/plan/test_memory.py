"""Memory is reused, given back and, when it runs out, named."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import caffelite
from caffelite import TEST, TRAIN
from caffelite.devices import cuda, reuse
from caffelite.engines import operands
from caffelite.plan import memory

from ..nets import assert_close, build, conv, inputs, layer, noise
from .blocks import BLOCKS, FROZEN, convolve, normalise


def used_bytes():
    caffelite.synchronize()
    return cuda.cupy().get_default_memory_pool().used_bytes()


def test_a_deep_net_with_keep_needs_few_buffers(dry_gpu, monkeypatch):
    monkeypatch.setattr(reuse, "SMALLEST_ON_GPU", 1)
    layers = [convolve(f"c{at + 1}", f"c{at}", 8) + normalise(f"c{at + 1}") for at in range(20)]
    net = build(inputs(c0=(2, 8, 16, 16)), *layers, phase=TEST, force_backward=False, precision="bf16", keep=())
    net.forward_pass()
    buffers = [buffer for node in net.graph.nodes[1:] for buffer in node.top[0].data.gpu_buffers()]
    assert len({buffer.ctypes.data for buffer in buffers}) == 3  # two in turn, and the output


@pytest.mark.parametrize("device", ["cpu", "gpu", "dry_gpu"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_dropped_net_frees_its_memory_at_once(request, device, name):
    if device != "cpu":
        request.getfixturevalue(device)
    net = BLOCKS[name].net(TRAIN)
    sgd = caffelite.SGD(net, 0.1)
    for _ in range(3):
        sgd.step()
    if device == "dry_gpu":
        request.getfixturevalue(device).queued.clear()
    tensors = [weakref.ref(value.data) for node in net.graph.nodes for value in node.top + node.params]
    gc.disable()
    try:
        del net, sgd
        assert not any(reference() for reference in tensors)
    finally:
        gc.enable()


def test_device_memory_stays_flat_over_many_nets(gpu):
    used = []
    for _ in range(100):
        net = BLOCKS["inception"].net(TRAIN, precision="bf16")
        sgd = caffelite.SGD(net, 0.1)
        for _ in range(2):
            sgd.step()
        used.append(used_bytes())
    assert max(used[5:]) <= used[4]


def test_device_memory_stays_flat_over_many_reshapes(gpu):
    block, random, used = BLOCKS["basic"], np.random.default_rng(0), []
    net = block.net(TEST, precision="bf16")
    for sizes in [(40, 40), *random.integers(33, 41, (1000, 2))]:
        block.feed(net, (4, 3, *sizes))
        net.forward_pass()
        used.append(used_bytes())
    assert max(used[500:]) <= max(used[:500]) <= 2 * used[0] + (64 << 20)


@pytest.mark.parametrize("kind, size", [("TanH", "67108864"), ("PReLU", "67,108,864")])  # our buffer, and CuPy's own
def test_running_out_names_the_layer_and_the_size(gpu, kind, size):
    pool = cuda.cupy().get_default_memory_pool()
    plain = "prelu_param { channel_shared: true }" * (kind == "PReLU")
    net = build(inputs(x=(1, 1 << 24)), layer("hungry", kind, "x", "y", plain), force_backward=False)
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + ((100 if kind == "TanH" else 160) << 20))
    try:
        with pytest.raises(caffelite.CaffeliteError, match=f"'hungry'.*{size}"):
            net.forward()
    finally:
        pool.set_limit(size=0)
    assert not net.forward()["y"].any()


def test_a_kept_view_of_the_input_does_not_replace_a_dropped_blob_of_its_name(mode):
    layers = layer("view", "Flatten", "x", "v"), layer("bend", "TanH", "v", "v"), layer("scale", "Scale", "v", "y")
    net, x = build(inputs(x=(2, 3)), *layers, keep=()), noise(2, 3)
    net.forward(x=x)
    net.backward(y=np.ones((2, 3)))
    assert_close(net.params["scale"][0].diff, np.tanh(x).sum(axis=0))


@pytest.mark.parametrize("trained", [False, True])
def test_a_partial_forward_pass_never_spoils_the_next_backward_pass_unnoticed(mode, monkeypatch, trained):
    monkeypatch.setattr(reuse, "SMALLEST_ON_GPU", 1)
    layers = [conv(name, below, 4, FROZEN * (name < "d")) for below, name in itertools.pairwise("xabcdef")]
    loss = layer("loss", "Reduction", "f", "loss", "loss_weight: 1")
    net = build(inputs(x=(2, 4, 5, 5)), *layers, loss, force_backward=False, keep=["c"])
    net.forward(x=noise(2, 4, 5, 5))
    net.backward()
    expected = net.params["e"][0].diff.copy()
    if trained:
        caffelite.SGD(net, 0).step()
    net.clear_param_diffs()
    net.forward()
    net.forward(end="c")
    if trained:
        with pytest.raises(caffelite.ModelError, match="needs a forward pass"):
            net.backward()
        net.forward(start="d")
    net.backward()
    assert_close(net.params["e"][0].diff, expected)


def test_large_scratch_memory_lies_where_blobs_are_idle(dry_gpu, monkeypatch):
    monkeypatch.setattr(reuse, "SMALLEST_ON_GPU", 1)
    monkeypatch.setattr(operands, "SMALLEST_BORROWED", 1)
    sgd = caffelite.SGD(net := BLOCKS["depthwise"].net(TRAIN, precision="bf16"), 0.1)
    for _ in range(2):
        sgd.step()
    graph, steps = net.graph, [work.__self__ for _, _, work in dry_gpu.queued]
    lives = memory.lives(graph, backward_once=True)
    assert sum(len(step.io.borrowed) for step in steps) > 10
    for io in (step.io for step in steps if step.io.borrowed):
        alive = [
            b for tensor, (first, last) in lives.items() if first <= io.moment <= last for b in tensor.gpu_buffers()
        ]
        for at, loan in enumerate(io.borrowed):
            assert not any(np.may_share_memory(loan, other) for other in alive + io.borrowed[:at])


def test_a_pass_keeps_no_scratch_memory_that_it_has_outgrown(dry_gpu):
    layers = [layer(f"p{at}", "Softmax", f"x{at}", f"p{at}", "engine: CAFFE") for at in range(4)]
    net = build(inputs(**{f"x{at}": (at + 4, 1 << 20) for at in range(4)}), *layers, phase=TEST, precision="bf16")
    net.forward_pass()
    (stage,) = next(iter(net.plan._passes._items.values())).stages
    assert len({tuple(block.ctypes.data for block in step.io.owned) for step in stage.__self__._program._bound}) == 1


def test_outgrown_scratch_memory_counts_on_the_host_too():
    workspace = operands.Workspace()
    for megabytes in 5, 6, 7:
        workspace.block("columns", megabytes << 20, "uint8", gpu=False)
    assert workspace.outgrown == 11 << 20
