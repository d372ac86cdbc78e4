"""Values worked out by hand or by loops, and the settings that layers refuse."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import caffelite

from ..nets import assert_close, build, inputs, layer, noise

SMALL = st.integers(1, 3)


def single(kind, settings, tops="y", phase=caffelite.TRAIN, **arrays):
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    net = build(inputs(**shapes), layer("op", kind, " ".join(arrays), tops, settings), phase=phase)
    for name, array in arrays.items():
        net.blobs[name].data[...] = array
    return net


@given(size=st.integers(1, 9), kernel=SMALL, pad=st.integers(0, 3), stride=SMALL, dilation=SMALL, groups=SMALL)
def test_convolution_is_the_sum_over_its_window(mode, size, kernel, pad, stride, dilation, groups):
    reach = dilation * (kernel - 1) + 1
    assume(size + 2 * pad >= reach)
    x, w = noise(2, 2 * groups, size), noise(groups, 2, kernel, seed=1)
    settings = (
        f"num_output: {groups} kernel_size: {kernel} pad: {pad} stride: {stride} dilation: {dilation} group: {groups}"
    )
    net = single("Convolution", f"convolution_param {{ {settings} }}", x=x)
    net.params["op"][0].data[...] = w
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad)]).reshape(2, groups, 2, -1)
    starts = range(0, size + 2 * pad - reach + 1, stride)
    expected = [(padded[..., start : start + reach : dilation] * w).sum(axis=(2, 3)) for start in starts]
    assert_close(net.forward()["y"], np.stack(expected, axis=2), scale=1)


def test_pooling_rounds_up_and_its_divisor_counts_padding_but_not_overhang(mode):
    net = single("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", x=np.ones((1, 1, 4, 4)))
    assert_close(net.forward()["y"][0, 0], np.outer(*[[2 / 3, 1, 1 / 2]] * 2))


def test_max_pooling_gives_a_tie_to_the_first_and_passes_nan_on(mode):
    net = single("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", x=[[[[1, 5, 0, np.nan], [5, 5, 0, 0]]]])
    assert_close(net.forward()["y"], [[[[5, np.nan]]]])
    assert net.backward(y=np.ones((1, 1, 1, 2)))["x"][0, 0, :, :2].tolist() == [[0, 1], [0, 0]]


def test_batch_norm_keeps_decayed_sums_and_is_accurate_far_from_zero(mode):
    x = noise(50, 2) + np.float32(1000)
    net = single("BatchNorm", "batch_norm_param { moving_average_fraction: 0.5 }", x=x)
    net.forward()
    exact = x.astype(float)
    assert_close(net.forward()["y"], (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-5), 5e-5)
    for blob, expected in zip(net.params["op"], [exact.mean(0), exact.var(0, ddof=1), [1]]):
        assert_close(blob.data, 1.5 * np.asarray(expected))


def test_accuracy_counts_ties_and_nan_as_misses(mode):
    scores = [[3, 1, 2], [1, 1, 0], [np.nan, 0, 0], [0, 1, 2], [9, 0, 0]]
    net = single("Accuracy", "accuracy_param { ignore_label: 7 }", "y each", x=scores, label=[0, 0, 0, 2, 7])
    outputs = net.forward()
    assert outputs["y"] == 0.5
    assert_close(outputs["each"], [1 / 3, 0, 1])


def test_dropout_scales_what_it_keeps_and_its_gradient_follows_its_mask(mode):
    net = single("Dropout", "dropout_param { dropout_ratio: 0.25 }", "x", x=np.ones((100, 100)))
    first = net.forward()["x"].copy()
    assert np.unique(first).tolist() == pytest.approx([0, 4 / 3]) and first.mean() == pytest.approx(1, abs=0.03)
    assert_close(net.backward(x=np.ones((100, 100)))["x"], first)
    assert not np.array_equal(net.forward(x=np.ones((100, 100)))["x"], first)
    checked = build(inputs(x=(4, 5)), layer("op", "Dropout", "x", "y"), precision="fp64")
    assert caffelite.check_gradients(checked) < 1e-6


def test_embed_checks_its_indices(mode):
    with pytest.raises(caffelite.DataError, match=r"'op'.*index 4 is not a whole number from 0 to 3"):
        single("Embed", "embed_param { num_output: 2 input_dim: 4 }", x=[0, 4]).forward()


IMAGE = np.zeros((2, 4, 5, 5))
LABELLED = {"x": np.zeros((2, 3)), "label": np.zeros(2)}


@pytest.mark.parametrize(
    ("kind", "settings", "arrays", "message"),
    [
        ("Convolution", "convolution_param { kernel_size: 3 }", None, "num_output must be set"),
        ("Convolution", "convolution_param { num_output: 2 }", None, "kernel_size must be set"),
        ("Convolution", "convolution_param { num_output: 2 kernel_size: 7 }", None, r"\(7, 7\).*larger"),
        ("Convolution", "convolution_param { num_output: 3 kernel_size: 1 group: 3 }", None, "group 3"),
        ("Convolution", "convolution_param { num_output: 2 kernel_size: 1 stride: 0 }", None, "stride must be above"),
        ("Convolution", "convolution_param { num_output: 2 kernel_size: [1, 1, 1] }", None, "2 spatial axes"),
        ("Convolution", "convolution_param { num_output: 2 kernel_h: 3 }", None, r"\[3, 0\]"),
        ("Pooling", "pooling_param { kernel_size: 2 pad: 2 }", None, "smaller than the kernel"),
        ("Pooling", "pooling_param { global_pooling: true stride: 2 }", None, "global_pooling takes no"),
        ("Softmax", "softmax_param { axis: 4 }", None, "axis 4 is out of range"),
        ("Scale", "scale_param { num_axes: 9 }", None, "num_axes 9"),
        ("InnerProduct", 'inner_product_param { num_output: 1 weight_filler { type: "xaver" } }', None, "'xavier'"),
        ("Dropout", "dropout_param { dropout_ratio: 1 }", None, "dropout_ratio is 1"),
        ("Eltwise", "", None, "has 1 bottoms; it takes at least 2"),
        ("ReLU", "loss_weight: [1, 2]", None, "2 loss_weight values for 1 tops"),
        ("ReLU", "param { lr_mult: 1 }", None, "1 `param` blocks but 0"),
        ("SoftmaxWithLoss", "loss_param { class_weighting: [1, 2] }", LABELLED, "2 class_weighting values for 3"),
        ("SoftmaxWithLoss", "loss_param { label_smoothing: 2 }", LABELLED, "label_smoothing is 2"),
        ("SoftmaxWithLoss", "propagate_down: [true, true]", LABELLED, "labels, which have no gradient"),
        ("KLDivLoss", "", LABELLED, r"one shape, not \(2, 3\), \(2,\)"),
        ("Accuracy", "accuracy_param { top_k: 4 }", LABELLED, "top_k is 4"),
    ],
)
def test_bad_settings_name_the_line_the_layer_and_the_value(kind, settings, arrays, message):
    with pytest.raises(caffelite.ModelError, match=rf"<string>:3: layer 'op' \({kind}\): .*{message}"):
        single(kind, settings, **(arrays or {"x": IMAGE}))


def test_an_in_place_layer_must_keep_its_shape():
    with pytest.raises(caffelite.ModelError, match="cannot run in place"):
        single("Pooling", "pooling_param { kernel_size: 2 }", "x", x=IMAGE)
