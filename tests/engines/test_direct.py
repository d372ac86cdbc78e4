"""The kernel for small 16-bit convolutions, with every way to share out its sums."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.engines.caffe import direct, stem
from caffelite.engines.caffe.head import HeadKernel

from ..nets import TOLERANCE, assert_close, build, conv, dense, inputs, layer, noise, on_numpy

pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731


def check(layers, precision, number, monkeypatch, kind="direct"):
    """Layer "c" takes that kernel's method of this number."""

    def choose(self, direction):
        methods = list(itertools.islice(self._built(direction), number % len(list(self.candidates(direction))), None))
        return *methods[0], None

    monkeypatch.setattr(direct, "_TRIED", None)
    monkeypatch.setattr(direct.DirectKernel, "_choose", choose)
    monkeypatch.setattr(stem.StemKernel, "_choose", choose)
    monkeypatch.setattr(stem, "_FEWEST_PIXELS", 1 if kind == "stem" else np.inf)
    options = {"phase": caffelite.TEST, "force_backward": False}
    net = build(*layers, precision=precision, keep=(), **options)
    twin = on_numpy(build(*layers, precision="fp64", **options))
    for seed, (name, blobs) in enumerate(net.params.items()):
        for mine, other in zip(blobs, twin.params[name]):
            mine.data[...] = other.data[...] = noise(*mine.shape, seed=seed) / 4
    net.set_engine("c", "CAFFE")
    given = {name: noise(*net.blobs[name].shape, seed=at) for at, name in enumerate(net.inputs)}
    for _ in range(3):
        got = net.forward(**given)
    kernel = next(choice.kernel for node, choice in net.plan.choices().items() if node.name == "c")
    assert isinstance(kernel, HeadKernel) and kernel.note == kind
    for name, want in twin.forward(**given).items():
        assert_close(got[name], want, TOLERANCE[precision] / 2)


@settings(max_examples=30)
@given(
    st.sampled_from([1, 3]),
    st.sampled_from([3, 8, 20, 72]),
    st.sampled_from([2, 12, 40]),
    st.tuples(pairs(1, 3), pairs(0, 2), pairs(1, 2), pairs(1, 2)),
    st.sampled_from(["", "ReLU", "ReLU6", "PReLU"]),
    st.booleans(),
    st.integers(0, 11),
)
def test_any_convolution(gpu, monkeypatch, groups, depth, filters, window, activation, adds, number):
    kernel, pad, stride, dilation = window
    assume(depth * kernel[0] * kernel[1] * groups < 1000)
    own = f"kernel_size: {[*kernel]} pad: {[*pad]} stride: {[*stride]} dilation: {[*dilation]}"
    own = f"convolution_param {{ num_output: {groups * filters} group: {groups} {own} }}"
    shapes, layers = {"x": (2, groups * depth, 5, 7)}, [layer("c", "Convolution", "x", "c", own)]
    if adds:
        shapes["z"] = build(inputs(**shapes), *layers).blobs["c"].shape
        layers.append(layer("sum", "Eltwise", "c z", "sum"))
    if activation:
        layers.append(layer("act", activation, "sum" if adds else "c", "y"))
    check([inputs(**shapes), *layers], "bf16", number, monkeypatch)


@pytest.mark.parametrize("number", range(12))
def test_each_split_inside_a_slice_and_a_concat(gpu, monkeypatch, number):
    layers = [
        inputs(x=(1, 144, 6, 7)),
        layer("slice", "Slice", "x", "few many", "slice_param { slice_point: 8 }"),
        conv("c", "many", 40),
        conv("d", "few", 8),
        layer("whole", "Concat", "d c", "whole"),
        layer("y", "ReLU", "whole", "y"),
    ]
    check(layers, "bf16", number, monkeypatch)


@pytest.mark.parametrize("shape", [(1, 2304), (19, 10), (3, 8, 2, 2)])
def test_inner_products(gpu, monkeypatch, shape):
    check([inputs(x=shape), dense("c", "x", 37)], "fp16", 0, monkeypatch)


@pytest.mark.parametrize(
    ("shape", "filters", "own", "activation", "number"),
    [
        ((2, 3, 45, 37), 64, "kernel_size: 7 stride: 2 pad: 3", "ReLU", 0),
        ((2, 3, 47, 150), 96, "kernel_size: 11 stride: 4", "ReLU6", 1),
        ((9, 3, 17, 35), 24, "kernel_size: 3 pad: 1", "PReLU", 1),
        ((1, 1, 20, 9), 40, "kernel_size: [5, 2] stride: [2, 1] pad: [0, 3]", "", 0),
    ],
)
def test_first_layers(gpu, monkeypatch, shape, filters, own, activation, number):
    first = layer("c", "Convolution", "x", "c", f"convolution_param {{ num_output: {filters} {own} }}")
    last = layer("y", activation, "c", "y") if activation else ""
    check([inputs(x=shape), first, last], "bf16", number, monkeypatch, "stem")


def test_a_nan_spoils_only_the_windows_that_hold_it(gpu):
    layers = inputs(x=(1, 8, 6, 6)), conv("c", "x", 8, "engine: CAFFE"), layer("act", "ReLU", "c", "c")
    net, x = build(*layers, phase=caffelite.TEST, force_backward=False, precision="bf16"), noise(1, 8, 6, 6)
    x[0, 7, 0, 5] = np.nan
    spoilt = np.isnan(net.forward(x=x)["c"])
    assert spoilt[:, :, :2, 4:].all() and spoilt.sum() == 8 * 4


@pytest.mark.parametrize(("named", "engine"), [("", "CAFFE"), ("engine: CUDNN", "CUDNN")])
def test_a_small_layer_leaves_cudnn_out_unless_it_is_named(gpu, named, engine):
    layers = inputs(x=(1, 16, 9, 9)), conv("c", "x", 16, named), layer("act", "ReLU", "c", "c")
    assert build(*layers, phase=caffelite.TEST, force_backward=False, precision="fp16").engines["c"] == engine
