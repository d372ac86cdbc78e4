"""Weights whose views a user holds, and weights whose plain copy stays on the host."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite.devices import edits, tensor

from ..nets import TOLERANCE, assert_close, build, conv, copy_params, dense, inputs, layer, noise, on_numpy

MOVES = st.tuples(st.sampled_from(["pass", "pass", "write", "swap", "fresh", "drop", "hold"]), st.integers(0, 47))


def inference(*layers, keep=(), **options):
    return build(*layers, phase=caffelite.TEST, force_backward=False, keep=keep, **options)


def folded(head="Convolution", kernel=3, **options):
    settings = f'num_output: 16 kernel_size: {kernel} weight_filler {{ type: "xavier" }}'
    net = inference(
        inputs(x=(2, 8, 5, 5)),
        layer("c", head, "x", "c", f"convolution_param {{ {settings} }}"),
        layer("scale", "Scale", "c", "c", 'scale_param { filler { type: "uniform" min: 0.5 max: 2 } }'),
        conv("d", "c", 8),
        dense("fc", "d", 24),
        **options,
    )
    net.blobs["x"].data[...] = noise(2, 8, 5, 5)
    return net


@given(moves=st.lists(MOVES, min_size=8, max_size=20), piece=st.sampled_from([40, 4000]))
def test_every_write_through_a_held_view_counts(mode, small_pieces, monkeypatch, moves, piece):
    monkeypatch.setattr(edits, "_PIECES", (piece, piece))
    net, x = inference(inputs(x=(2, 8)), dense("fc", "x", 6), layer("twice", "Scale", "fc", "fc")), noise(2, 8)
    held, bias = (blob.data.reshape(-1) for blob in net.params["fc"])
    want = held.copy()
    for _ in range(3):
        net.forward(x=x)
    for number, (move, at) in enumerate([*moves, ("pass", 0)]):
        if move == "pass":
            assert_close(net.forward()["fc"], x @ want.reshape(6, 8).T + bias)
        elif move == "fresh":
            net.params["fc"][0].data.flat[at] = want[at] = -number
        elif move in ("drop", "hold"):
            held = net.params["fc"][0].data.reshape(-1) if move == "hold" else None
        elif held is not None:
            for values in held, want:
                values[[at, 0]] = values[[0, at]] if move == "swap" else number


@pytest.mark.parametrize("keep", [None, ()])
@pytest.mark.parametrize(("width", "notices"), [(600, 1), (6, 0)])
def test_held_weights_go_up_again_only_when_written(dry_gpu, caplog, keep, width, notices):
    net = inference(inputs(x=(1, 2048)), dense("a", "x", width), dense("b", "a", 4), keep=keep)
    held = [blob.data for blobs in net.params.values() for blob in blobs]

    def uploads():
        before = dry_gpu.counts["uploads"]
        net.forward_pass()
        return dry_gpu.counts["uploads"] - before

    assert [uploads() for _ in range(4)][2:] == [0, 0]
    held[2][1, 1] = -held[2][1, 1]
    assert [uploads(), uploads()] == [1, 0]
    assert caplog.text.count("you hold views of weights") == notices


def test_nets_that_share_held_weights_see_an_edit_that_is_undone(mode):
    one = inference(inputs(x=(2, 8)), dense("a", "x", 8), dense("b", "a", 4))
    other, x = inference(inputs(x=(2, 8)), dense("a", "x", 8)), noise(2, 8)
    other.share_with(one)
    a, a_bias, b, b_bias = (blob.data for blobs in one.params.values() for blob in blobs)
    for net, changed in [(one, None)] * 3 + [(other, b), (one, None), (other, a), (one, a), (other, None), (one, b)]:
        if changed is not None:
            changed *= -1
        want = x @ a.T + a_bias
        assert_close(*net.forward(x=x).values(), want @ b.T + b_bias if net is one else want)


def test_inference_keeps_one_copy_of_each_weight_on_the_gpu(any_gpu):
    net = inference(
        inputs(x=(2, 64)), dense("a", "x", 64), layer("scale", "Scale", "a", "a"), dense("b", "a", 32), precision="bf16"
    )
    for _ in range(3):
        net.forward()
    copies = {node.name: node.params[0].data.gpu_buffers() for node in net.graph.nodes if node.name in ("a", "b")}
    assert [each.itemsize for each in copies["b"]] == [2] and len(copies["a"]) <= 1
    assert all(each.itemsize == 2 for each in copies["a"])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp64"])
@pytest.mark.parametrize(("head", "kernel"), [("Convolution", 3), ("Convolution", 1), ("Deconvolution", 2)])
def test_weights_that_stay_on_the_host_follow_edits_on_either_side(gpu, monkeypatch, precision, head, kernel):
    monkeypatch.setattr(tensor, "_MOST_IN_PASSING", 500)
    net, exact = folded(head, kernel, precision=precision), on_numpy(folded(head, kernel, precision="fp64"))
    for name, field in [("c", "data"), ("d", "data"), ("scale", "gpu_data"), ("c", "gpu_data"), ("fc", "gpu_data")]:
        for _ in range(3):
            net.forward()
        getattr(net.params[name][0], field)[1] *= -2
        got = net.forward()["fc"]
        copy_params(net, exact)
        assert_close(got, exact.forward()["fc"], TOLERANCE[precision])


def test_a_net_that_has_inferred_can_still_learn(gpu):
    def net():
        caffelite.set_random_seed(0)
        layers = inputs(x=(2, 8, 5, 5), t=(2, 4)), conv("c", "x", 8), dense("fc", "c", 4)
        made = build(*layers, layer("loss", "EuclideanLoss", "fc t", "loss"), precision="bf16", deterministic=True)
        made.blobs["x"].data[...] = noise(2, 8, 5, 5)
        return made

    used, fresh = net(), net()
    first = float([used.forward()["loss"] for _ in range(3)][-1])
    for solver in [caffelite.SGD(each, 0.005) for each in (used, fresh)]:
        for _ in range(5):
            solver.step()
    assert np.array_equal(used.params["c"][0].data, fresh.params["c"][0].data) and used.forward()["loss"] < first / 2
