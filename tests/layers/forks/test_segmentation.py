import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite

from ...nets import assert_close, build, inputs, layer, noise
from ..case import distinct
from .running import assert_matches_pytorch, one_layer, output


def scores_for(predicted, classes):
    return np.eye(classes)[np.reshape(predicted, (1, 1, -1))].transpose(0, 3, 1, 2)


def test_seg_accuracy(mode):
    """Class 2 is only predicted, class 3 is nowhere, and 254 and 255 do not count."""
    x, label = scores_for([0, 0, 1, 1, 2, 3, 3], 4), np.reshape([0, 0, 0, 1, 1, 255, 254], (1, 1, 1, 7))
    got = output("SegAccuracy", "seg_accuracy_param { ignore_label: [255, 254] }", x=x, label=label)
    assert_close(got, [[[[3 / 5, (2 / 3 + 1 / 2) / 2, (2 / 3 + 1 / 3 + 0 + 1) / 4]]]])
    with pytest.raises(caffelite.DataError, match=r"label 255 .* add seg_accuracy_param \{ ignore_label: 255"):
        output("SegAccuracy", x=x, label=label)
    assert output("SegAccuracy", x=x * np.nan, label=label * 0).ravel()[:2].tolist() == [0, 0]


@pytest.mark.parametrize(("reset", "accuracy"), [("true", 0), ("false", 0.5)])
def test_seg_accuracy_may_add_up_passes(mode, reset, accuracy):
    settings = f"seg_accuracy_param {{ reset: {reset} }}"
    net = one_layer("SegAccuracy", settings, x=scores_for([0, 1], 2), label=[[[[0, 1]]]])
    assert net.forward()["y"].flat[0] == 1
    net.blobs["label"].data[...] = [1, 0]
    assert net.forward()["y"].flat[0] == accuracy


def test_unpooling_undoes_max_pooling(torch, mode):
    pool = layer("pool", "Pooling", "x", "small mask", "pooling_param { kernel_size: 2 stride: 2 }")
    settings = "unpooling_param { unpool: MAX kernel_size: 2 stride: 2 unpool_h: 5 unpool_w: 6 }"
    net = build(inputs(x=(2, 3, 5, 6)), pool, layer("back", "Unpooling", "small mask", "y", settings))
    net.blobs["x"].data[...] = distinct((2, 3, 5, 6))
    F = torch.nn.functional
    assert_matches_pytorch(
        torch, net, lambda x: F.max_unpool2d(*F.max_pool2d_with_indices(x, 2, ceil_mode=True), 2, output_size=(5, 6))
    )


@given(st.sampled_from(["MAX", "AVE", "TILE"]), st.integers(1, 4), st.integers(1, 3), st.integers(1, 5))
def test_unpooling_spreads_over_windows(method, kernel, stride, spare):
    x, side = noise(1, 2, 3, 3), 2 * stride + spare
    want, reach = np.zeros((1, 2, side, side)), 1 if method == "MAX" else kernel
    for i, j in np.ndindex(3, 3):
        window = want[:, :, i * stride :, j * stride :][:, :, :reach, :reach]
        window += x[:, :, i, j, None, None] / (window[0, 0].size if method == "AVE" else 1)
    settings = f"unpooling_param {{ unpool: {method} kernel_size: {kernel} stride: {stride} unpool_size: {side} }}"
    assert_close(output("Unpooling", settings, x=x), want)


@pytest.mark.parametrize(("settings", "divisor"), [("", 3), ("loss_param { normalization: FULL }", 24)])
def test_l1_loss(torch, mode, settings, divisor):
    net = one_layer("L1Loss", settings, x=noise(3, 2, 4), t=noise(3, 2, 4, seed=1))
    assert_matches_pytorch(torch, net, lambda x, t: (x - t).abs().sum() / divisor)


def test_the_balanced_loss_weighs_each_picture_by_itself(torch, mode):
    edges = np.array([[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0]])
    weights = torch.tensor([[3, 1, 1, 1], [1, 1, 1, 3], [0, 0, 0, 0]]) / 4
    net = one_layer("SigmoidCrossEntropyLoss", "loss_param { class_balanced: true }", x=noise(3, 4), t=edges)
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    assert_matches_pytorch(torch, net, lambda x, t: loss(x, t.detach(), weights, reduction="sum") / 3)
    net.blobs["t"].data[...] = edges * 255
    with pytest.raises(caffelite.DataError, match=r"not 255.*Threshold"):
        net.forward()


@pytest.mark.parametrize(
    ("kind", "settings", "bottoms", "message"),
    [
        ("Unpooling", "unpooling_param { kernel_size: 2 pad: 1 }", "x", "pad is"),
        ("Unpooling", "unpooling_param { kernel_size: 2 stride: 2 unpool_size: 4 }", "x", "too small"),
        ("Unpooling", "unpooling_param { kernel_size: 2 unpool: AVE }", "x t", "a mask is for"),
        ("L1Loss", "loss_param { class_balanced: true }", "x t", "only for SigmoidCrossEntropyLoss"),
        ("SegAccuracy", "", "x turned", "their height and width"),
    ],
)
def test_refused(kind, settings, bottoms, message):
    with pytest.raises(caffelite.ModelError, match=message):
        build(inputs(x=(1, 1, 3, 4), t=(1, 1, 3, 4), turned=(1, 1, 4, 3)), layer("op", kind, bottoms, "y", settings))
