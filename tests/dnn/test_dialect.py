"""What OpenCV takes and Caffe does not."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite import ModelError, dnn

from ..layers.cases import CASES
from ..nets import assert_close, conv, dense, inputs, layer, noise
from .reading import opencv, outputs, saved

X = noise(2, 3, 4, 6)
ACT = layer("act", "ReLU", "x", "h")
POOL = "pooling_param { pool: AVE kernel_size: 2 stride: 2 }"
BODY = conv("conv", "x", 4) + layer("pool", "Pooling", "conv", "pool", POOL) + dense("fc", "pool", 3)


def eltwise(bottoms, top, operation="SUM", coefficients=()):
    return layer("mix", "Eltwise", bottoms, top, f"eltwise_param {{ operation: {operation} coeff: {[*coefficients]} }}")


@given(
    st.lists(st.booleans(), min_size=2, max_size=4),
    st.sampled_from(["SUM", "weighted", "PROD", "MAX"]),
    st.sampled_from([(5,), (3, 4), (1, 4), (2, 1, 3)]),
    st.booleans(),
)
def test_eltwise_spreads_one_value_a_channel(small, operation, sides, in_place):
    arrays = {f"x{at}": noise(2, 3, *([1] * len(sides) if one else sides), seed=at) for at, one in enumerate(small)}
    weights = [2, -3, 0.5, 1][: len(small)] if operation == "weighted" else ()
    text = inputs(**dict.fromkeys(arrays, (1, 1, 1, 1)))
    text += eltwise(" ".join(arrays), "x0" if in_place else "y", "SUM" if weights else operation, weights)
    combine = {"PROD": np.multiply, "MAX": np.maximum}.get(operation, np.add)
    want = functools.reduce(combine, (array * weight for array, weight in zip(arrays.values(), weights or [1] * 4)))
    assert_close(outputs(dnn.readNetFromCaffe(text.encode()), **arrays)[-1], want)


@pytest.mark.parametrize("operation", ["SUM", "PROD", "MAX"])
@pytest.mark.parametrize("bottoms", ["conv gate", "gate conv", "gate conv gate"])
def test_a_gate_matches_opencv(mode, bottoms, operation, tmp_path):
    head = inputs(x=X.shape) + conv("conv", "x", 4)
    gate = layer("gate", "Pooling", "conv", "gate", "pooling_param { pool: AVE global_pooling: true }")
    text = head + gate + eltwise(bottoms, "y", operation) + layer("relu", "ReLU", "y", "y")
    files = saved(text, tmp_path, like=head)
    net = dnn.readNetFromCaffe(*files)
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA if mode == "gpu" else dnn.DNN_TARGET_CPU)
    net.setInput(X)
    for _ in range(3):  # on a GPU, the third is a replay
        assert_close(net.forward(), outputs(opencv(*files), x=X)[-1])
    with pytest.raises(ModelError, match="must have one shape"):
        caffelite.Net(files[0])


def test_a_fused_sum_may_come_to_spread(tmp_path):
    gate = layer("gate", "Pooling", "x", "gate", "pooling_param { pool: AVE global_pooling: true }")
    text = inputs(x=(2, 3, 1, 1)) + gate + conv("conv", "x", 3) + eltwise("conv gate", "y")
    net = dnn.readNetFromCaffe(*saved(text, tmp_path))
    for x in X[..., :1, :1], X, X[..., :1, :1]:
        net.setInput(x)
        assert_close(net.forward(), net.forward("conv") + x.mean((2, 3), keepdims=True))


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 1, 4, 6), (2, 3, 4, 1), (2, 3)])
def test_eltwise_spreads_nothing_else(shape):
    net = dnn.readNetFromCaffe((inputs(x=X.shape, z=shape) + eltwise("x z", "y")).encode())
    with pytest.raises(ModelError, match=r":2: layer 'mix' \(Eltwise\): all bottoms must have one shape"):
        outputs(net, x=X, z=noise(*shape))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 3, 1, 1), 0), ((2, 3), 0), ((1, 3, 1, 1), 1), ((3, 1), 1), ((1, 1, 1, 1), 1), ((1, 1, 4, 6), 2)],
)
def test_scale_counts_its_factors(shape, axis):
    head = inputs(x=X.shape, z=shape) + layer("act", "ReLU", "x", "h", "param { lr_mult: 0 }")
    text = np.frombuffer(
        (head + layer("op", "Scale", "h z", "h", f"scale_param {{ axis: {axis} }}")).encode(), np.uint8
    )
    net, z = dnn.readNetFromCaffe(text), noise(*shape, seed=1)
    assert_close(outputs(net, x=X, z=z)[-1], outputs(opencv(text), x=X, z=z)[-1])
    with pytest.raises(ModelError, match=r"layer 'op' \(Scale\): values of shape \(1, 5\)"):
        outputs(net, z=noise(1, 5))


@pytest.mark.parametrize(
    ("kind", "bottoms", "tops", "settings"),
    [
        ("Pooling", "h", "h", POOL),
        ("Flatten", "h", "h", ""),
        ("Reshape", "h", "h", "reshape_param { shape { dim: [0, -1, 2] } }"),
        ("Permute", "h", "h", "permute_param { order: [0, 2, 3, 1] }"),
        ("Concat", "h x", "h", ""),
        ("Slice", "h", "h g", "slice_param { slice_point: 1 }"),
        ("Flatten", "x", "x", ""),
    ],
)
def test_any_layer_works_in_place(kind, bottoms, tops, settings, tmp_path):
    changed = tops[0]
    after = layer("again", "TanH", changed, changed) + layer("last", "Concat", f"{changed} {changed}", "h_1")
    text = inputs(x=X.shape) + ACT + layer("op", kind, bottoms, tops, settings) + after
    net, theirs = dnn.readNetFromCaffe(text.encode()), opencv(np.frombuffer(text.encode(), np.uint8))
    assert net.getUnconnectedOutLayersNames() == theirs.getUnconnectedOutLayersNames()
    for got, want in zip(outputs(net, x=X), outputs(theirs, x=X), strict=True):
        assert_close(got, want)
    with pytest.raises(ModelError, match="cannot run in place"):
        caffelite.Net.from_string(text)


def test_a_top_that_is_not_in_place_still_needs_a_new_name():
    net = dnn.readNetFromCaffe((inputs(x=X.shape) + ACT + layer("other", "TanH", "x", "h")).encode())
    with pytest.raises(ModelError, match="'h' is already a top of layer 'act'"):
        outputs(net, x=X)


PLACEHOLDERS = [(0, 0, 0, 0), (-1, 3, -1, -1), (1, 3, 1, 1), (1, 1, 4, 6), (1, 3, 9, 9), (1,), (), (10**5,) * 4]


@pytest.mark.parametrize("declared", PLACEHOLDERS, ids=str)
def test_only_the_real_input_shape_counts(declared, tmp_path):
    files = saved(inputs(x=declared) + BODY, tmp_path, like=inputs(x=X.shape) + BODY)
    net, theirs = dnn.readNetFromCaffe(*files), opencv(*files)
    for name in "conv", "fc":
        for got, want in zip(net.getLayer(name).blobs, theirs.getLayer(name).blobs, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    with pytest.raises(ModelError, match="input 'x' is not set"):
        net.forward()
    net.setInput(X[..., :2])
    with pytest.raises(ModelError, match="layer 'fc'"):
        net.forward()
    assert_close(outputs(net, x=X)[-1], outputs(theirs, x=X)[-1])


def test_a_huge_declared_shape_takes_no_memory():
    net = dnn.readNetFromCaffe((inputs(x=(64, 3, 20000, 20000)) + ACT).encode())
    assert_close(outputs(net, x=X)[0], np.maximum(X, 0))


@pytest.mark.parametrize("size", [0, 1, None])
@pytest.mark.parametrize("case", {case.kind: case for case in CASES if case.shapes}.values(), ids=str)
def test_no_layer_remembers_a_placeholder(case, size, tmp_path):
    def text(shapes):
        return inputs(**shapes) + layer("op", case.kind, " ".join(case.shapes), case.tops, case.settings)

    real = caffelite.Net.from_string(text(case.shapes))
    real.save(weights := tmp_path / "net.caffemodel")
    declared = {name: (1,) if size is None else (size,) * len(shape) for name, shape in case.shapes.items()}
    net = dnn.readNetFromCaffe(text(declared).encode(), weights)
    got, want = outputs(net, **case.inputs())[0], real.forward(**case.inputs())[case.tops.split()[0]]
    if case.kind != "DetectionOutput":  # whose table has OpenCV's layout
        assert_close(got, want if want.ndim > 1 else want.reshape(-1, 1))


@pytest.mark.parametrize("declared", [(0, 0, 0, 0), (1, 3, 8, 8)])
@pytest.mark.parametrize("first", [True, False])
def test_weights_may_be_assigned_whatever_is_declared(declared, first, tmp_path):
    net = dnn.readNetFromCaffe(
        *saved(inputs(x=declared) + BODY, tmp_path, like=inputs(x=X.shape) + conv("conv", "x", 4))
    )
    filters, weights = net.getParam("conv", 0), noise(3, 24)
    if not first:
        net.setInput(X)
        net.forward("pool")
    net.getLayer("fc").blobs = [weights]
    np.testing.assert_array_equal(net.getParam("fc", 0), weights)
    _, pooled, scores = outputs(net, x=X)
    assert_close(scores, pooled.reshape(2, -1) @ weights.T)
    np.testing.assert_array_equal(net.getParam("conv", 0), filters)


def test_several_inputs_are_set_one_by_one():
    net = dnn.readNetFromCaffe((inputs(x=(0, 0, 0, 0), z=(-1, 3)) + layer("both", "Concat", "x z", "y")).encode())
    net.setInput(X, "x")
    with pytest.raises(ModelError, match=r"input 'z' is not set.*\(-1, 3\)"):
        net.forward()
    net.setInput(-X, "z")
    assert_close(net.forward(), np.concatenate([X, -X], 1))


def test_hdf5_weights_outlive_their_file(tmp_path):
    real = caffelite.Net.from_string(inputs(x=X.shape) + BODY)
    real.save_hdf5(path := tmp_path / "net.h5")
    net = dnn.readNetFromCaffe((inputs(x=(0, 0, 0, 0)) + BODY).encode(), path.read_bytes())
    assert_close(outputs(net, x=X)[-1], real.forward(x=X)["fc"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Pooling", "Poling", "unknown layer type"),
        ('bottom: "pool"', 'bottom: "pol"', "no earlier layer has the top 'pol'"),
        ("num_output: 3", "num_output: 5", "layer 'fc'.*num_output is 5"),
        ('name: "', 'name: "new_', "has no weights for this net"),
    ],
)
def test_what_no_input_could_mend_is_refused_at_once(old, new, message, tmp_path):
    files = saved(inputs(x=(0, 0, 0, 0)) + BODY.replace(old, new), tmp_path, like=inputs(x=X.shape) + BODY)
    with pytest.raises(ModelError, match=message):
        dnn.readNetFromCaffe(*files)
