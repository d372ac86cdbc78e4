"""The recurrent kernels against the plain maths, and Lstm against PyTorch."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.engines import recurrent
from caffelite.engines.caffe import recurrent as on_gpu
from caffelite.engines.caffe.recurrent_teams import possible_teams

from ..nets import TOLERANCE, assert_close, build, inputs, layer, noise, on_numpy
from .forks.running import assert_matches_pytorch, one_layer

FILLERS = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'
KINDS = "LSTM", "RNN", "Lstm"
SHAPES = st.tuples(st.integers(1, 6), st.integers(1, 9), st.integers(1, 40), st.booleans(), st.booleans())


def make(kind, steps=4, streams=3, width=5, static=False, exposed=False, **options):
    shapes, tops = {"x": (steps, streams, 7), "marks": (steps, streams)}, ["y"]
    own = f"lstm_param {{ num_output: {width} }}"
    if kind != "Lstm":
        own = f"recurrent_param {{ num_output: {width} expose_hidden: {str(exposed).lower()} }}"
        states = ["h", "c"][: exposed * (1 + (kind == "LSTM"))]
        shapes |= ({"static": (streams, 2)} if static else {}) | {f"{name}0": (1, streams, width) for name in states}
        tops += states
    net = build(inputs(**shapes), layer("op", kind, " ".join(shapes), " ".join(tops), own), **options)
    for seed, blob in enumerate(net.params["op"]):
        blob.data[...] = noise(*blob.shape, seed=seed) / 8
    return net


def forward(net, seed):
    arrays = {name: noise(*net.blobs[name].shape, seed=seed + at) for at, name in enumerate(net.inputs)}
    arrays["marks"] = np.random.default_rng(seed).choice([0, 0.5, 1, 1, 1], arrays["marks"].shape)
    return {name: array.copy() for name, array in net.forward(**arrays).items()}


def backward(net, seed):
    diffs = net.backward(**{name: noise(*net.blobs[name].shape, seed=seed + 9) for name in net.outputs})
    return diffs | {at: blob.diff for at, blob in enumerate(net.params["op"])}


def assert_same(got, want, tolerance=TOLERANCE["fp32"]):
    for name in want:
        assert_close(got[name], want[name], tolerance, str(name), scale=0.5)


def engine_of(mode):
    return "CAFFE" if mode == "gpu" else "NUMBA"


def test_kernels_follow_any_markers_and_carry_their_states(mode):
    @settings(max_examples=25)
    @given(st.sampled_from(KINDS), SHAPES)
    def check(kind, shape):
        net, plain = make(kind, *shape), on_numpy(make(kind, *shape, precision="fp64"))
        assert net.engines["op"] == engine_of(mode) and "plain maths" not in net.explain()
        for seed in range(3):
            assert_same(forward(net, seed), forward(plain, seed))
            assert_same(backward(net, seed), backward(plain, seed))

    check()


@pytest.mark.parametrize("precision", ["fp64", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_the_gpu_in_every_precision(gpu, kind, precision):
    for shape, exposed in ((6, 16, 32), False), ((5, 3, 11), True):
        net = make(kind, *shape, static=True, exposed=exposed, precision=precision)
        plain = on_numpy(make(kind, *shape, static=True, exposed=exposed, precision="fp64"))
        for seed in range(3):
            assert_same(forward(net, seed), forward(plain, seed), TOLERANCE[precision])
            assert_same(backward(net, seed), backward(plain, seed), TOLERANCE[precision])


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("kind", "streams", "width"), [("LSTM", 3, 37), ("LSTM", 2, 83), ("RNN", 21, 70), ("LSTM", 70, 131)]
)
def test_every_way_to_walk_the_steps(gpu, monkeypatch, kind, streams, width, precision):
    def choose(op, setting):
        ways[:] = None, *possible_teams(op, setting)
        return ways[at]

    def tame(net):
        for blob in net.params["op"]:
            blob.data[...] *= 6 / np.sqrt(width)
        return net

    monkeypatch.setattr(on_gpu, "best_teams", choose)
    ways, shape = [None], (5, streams, width, True, True)
    plain = on_numpy(tame(make(kind, *shape, precision="fp64")))
    wanted = [(forward(plain, seed), {k: v.copy() for k, v in backward(plain, seed).items()}) for seed in range(3)]
    for at, _ in enumerate(ways):  # noqa: B007
        net = tame(make(kind, *shape, precision=precision))
        for seed, (tops, diffs) in enumerate(wanted):
            assert_same(forward(net, seed), tops, TOLERANCE[precision])
            assert_same(backward(net, seed), diffs, TOLERANCE[precision])


def test_branches_that_each_need_the_whole_gpu_take_turns(gpu):
    layers = [layer(name, "Lstm", "x", name, f"lstm_param {{ num_output: 500 {FILLERS} }}") for name in "abc"]
    net, x = build(inputs(x=(9, 16, 3)), *layers), noise(9, 16, 3)
    first = {name: top.copy() for name, top in net.forward(x=x).items()}
    for _ in range(20):  # as a graph, in which they may overlap
        net.forward_pass()
        net.backward_pass()
    assert_same(net.forward(), first)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_a_nan_of_all_ones_is_passed_on_and_not_waited_for(gpu, precision):
    net = make("LSTM", 3, 2, 150, exposed=True, precision=precision)
    net.blobs["marks"].data[...] = 1
    net.blobs["h0"].data[0, 1, 3] = np.uint32(0xFFFFFFFF).view(np.float32)
    assert np.isnan(net.forward()["y"]).all(axis=(0, 2)).tolist() == [False, True]
    assert np.isnan(net.backward()["x"]).any(axis=(0, 2)).tolist() == [False, True]


@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_may_change_between_any_two_passes(mode, kind):
    net, plain = make(kind), on_numpy(make(kind))
    for seed, engines in enumerate(itertools.product([engine_of(mode), "NUMPY"], repeat=2)):
        for engine, run in zip(engines, (forward, backward)):
            net.set_engine("op", engine)
            assert_same(run(net, seed), run(plain, seed))


@pytest.mark.parametrize("kind", KINDS)
def test_inference_follows_new_weights_and_shapes(mode, kind):
    nets = make(kind, force_backward=False), on_numpy(make(kind, force_backward=False))
    for seed, lead in enumerate([(4, 3), (4, 3), (9, 3), (2, 70), (4, 3)]):
        for net in nets:
            net.blobs["x"].reshape(*lead, 7)
            net.blobs["marks"].reshape(*lead)
            for blob in net.params["op"]:
                blob.data[...] *= -1.125
        assert_same(*(forward(net, seed) for net in nets))


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_sequence_forgets_a_nan(mode, kind):
    x = noise(4, 3, 7)
    x[0, 1] = np.nan
    y = make(kind).forward(x=x, marks=np.float32([[0] * 3, [1] * 3] * 2))["y"]
    assert np.argwhere(np.isnan(y).any(axis=2)).tolist() == [[0, 1], [1, 1]]


def test_plain_maths_takes_over_past_the_most_steps(monkeypatch):
    monkeypatch.setattr(recurrent, "MOST_STEPS", 4)
    assert [make("LSTM", steps).engines["op"] for steps in (4, 5)] == ["NUMBA", "NUMPY"]


@pytest.mark.parametrize(("precision", "kind", "count"), [("fp32", "team", 1), ("fp64", "cell", 6)])
def test_the_steps_are_one_kernel_or_one_each_inside_the_graph(dry_gpu, precision, kind, count):
    net, names = make("LSTM", steps=6, static=True, precision=precision), {f"{kind}_advance", f"{kind}_retreat"}
    for _ in range(4):
        dry_gpu.launched.clear()
        net.forward_pass()
        net.backward_pass()
        assert {dry_gpu.launched.count(name) for name in names} in ({0}, {count})
    assert not dry_gpu.launched and names <= dry_gpu.kernels


def test_the_forks_lstm_matches_pytorch_in_every_pass(mode):
    torch = pytest.importorskip("torch")
    net = one_layer("Lstm", f"lstm_param {{ num_output: 3 {FILLERS} }}", x=noise(5, 2, 4))
    module, order = torch.nn.LSTM(4, 3).double(), np.r_[0:6, 9:12, 6:9]

    def lstm(x, weights, recurrent, bias):
        named = {"weight_ih_l0": weights, "bias_ih_l0": bias, "weight_hh_l0": recurrent, "bias_hh_l0": 0 * bias}
        return torch.func.functional_call(module, {name: each[order] for name, each in named.items()}, x)[0]

    net.forward()  # without markers, nothing carries over
    assert_matches_pytorch(torch, net, lstm)


def test_clipping_bounds_each_gates_gradient(mode):
    found = []
    for threshold in 0, 0.05:
        net = one_layer("Lstm", f"lstm_param {{ num_output: 3 clipping_threshold: {threshold} }}", x=noise(1, 1, 4))
        net.params["op"][2].data[...] = noise(12)
        net.forward()
        net.backward(y=np.float32([[[4, -4, 0.1]]]))
        found.append(net.params["op"][2].diff)
    assert found[0].min() < -0.05 and found[0].max() > 0.05
    assert_close(found[1], found[0].clip(-0.05, 0.05))


@pytest.mark.parametrize(
    ("own", "shapes", "message"),
    [
        ("", {"x": (3, 2, 4)}, "num_output must be set"),
        ("num_output: -1", {"x": (3, 2, 4)}, "num_output must be set and above 0, not -1"),
        ("num_output: 2", {"x": (6, 4)}, r"\(steps, streams, inputs, ...\).*not \(6, 4\)"),
        ("num_output: 2", {"x": (3, 2, 4), "marks": (3,)}, r"a marker for each step.*\(3,\)"),
        ("num_output: 2 batch_size: 2", {"x": (6, 4, 1, 1)}, "batch_size is 2.*Reshape"),
    ],
)
def test_the_forks_lstm_refuses(own, shapes, message):
    with pytest.raises(caffelite.ModelError, match=f"'op'.*{message}"):
        build(inputs(**shapes), layer("op", "Lstm", " ".join(shapes), "y", f"lstm_param {{ {own} }}"))
