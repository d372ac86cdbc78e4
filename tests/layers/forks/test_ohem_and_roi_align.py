import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite

from ...nets import assert_close, build, inputs, layer, log_softmax, noise
from .running import one_layer, output


def test_only_each_images_hardest_rois_are_learnt_from(mode):
    images, label = np.array([1, 0, 1, 1, 0, 0, 1, 3]), np.arange(8) % 3
    arrays = {
        "rois": np.pad(images[:, None], [(0, 0), (0, 4)]),
        "x": noise(8, 3),
        "label": label.reshape(8, 1, 1, 1),
        "boxes": noise(8, 4, seed=1),
        "targets": noise(8, 4, seed=2),
        "weights": np.ones((8, 4)) * (label > 0)[:, None],
    }
    fixed = "loss_param { ignore_label: -1 normalization: PRE_FIXED pre_fixed_normalizer: 2.5 }"
    mining = "box_annotator_ohem_param { roi_per_img: 2 }"
    net = build(
        inputs(**{name: array.shape for name, array in arrays.items()}),
        layer("a", "SoftmaxWithLossOHEM", "x label", "a p each_class", "loss_weight: [0, 0, 0]"),
        layer("b", "SmoothL1LossOHEM", "boxes targets weights", "b each_box", "loss_weight: [0, 0]"),
        layer("sum", "Eltwise", "each_class each_box", "each"),
        layer("mine", "BoxAnnotatorOHEM", "rois each label weights", "hard hard_weights", mining),
        layer("classes", "SoftmaxWithLoss", "x hard", "class_loss", fixed),
        layer(
            "fit", "SmoothL1LossOHEM", "boxes targets hard_weights", "box_loss", fixed.replace("ignore_label: -1", "")
        ),
    )
    for name, array in arrays.items():
        net.blobs[name].data[...] = array
    got, gradients = net.forward(), net.backward()
    gaps = abs(arrays["boxes"] - arrays["targets"]) * arrays["weights"]
    of_boxes, of_classes = (
        np.where(gaps < 1, gaps**2 / 2, gaps - 0.5).sum(1),
        -log_softmax(arrays["x"])[range(8), label],
    )
    each = of_boxes + of_classes
    kept = np.array([(each[images == image] > loss).sum() < 2 for image, loss in zip(images, each)])
    assert_close(net.blobs["each"].data.ravel(), each)
    assert net.blobs["hard"].data.ravel().tolist() == np.where(kept, label, -1).tolist()
    assert_close([got["class_loss"], got["box_loss"]], [of_classes[kept].sum() / 2.5, of_boxes[kept].sum() / 2.5])
    assert gradients["x"].any(axis=1).tolist() == kept.tolist()
    assert gradients["boxes"].any(axis=1).tolist() == (kept & (label > 0)).tolist()


def test_ties_go_to_the_earlier_roi_and_nan_is_not_hidden(mode):
    arrays = {"rois": np.zeros((4, 5)), "loss": [1, 1, 1, np.nan], "label": [5, 6, 7, 8], "weights": np.ones((4, 2))}
    net = one_layer("BoxAnnotatorOHEM", "box_annotator_ohem_param { roi_per_img: 2 ignore_label: 9 }", "y w", **arrays)
    assert net.forward()["y"].ravel().tolist() == [5, 9, 9, 8]
    net.blobs["rois"].data[2, 0] = -1
    with pytest.raises(caffelite.DataError, match="ROI 2 starts with -1"):
        net.forward()


def sample(planes, y, x):
    height, width = planes.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    down = [[np.interp(y, range(height), column) for column in plane.T] for plane in planes]
    return np.array([np.interp(x, range(width), row) for row in down])


def naive_roi_align(x, rois, ratio):
    y = np.zeros((len(rois), x.shape[1], 2, 2))
    for (image, *corners), bins in zip(rois, y):
        x1, y1, x2, y2 = np.array(corners) / 2
        height, width = max(y2 - y1, 1) / 2, max(x2 - x1, 1) / 2
        rows, columns = ratio or math.ceil(height), ratio or math.ceil(width)
        for i, j, a, b in itertools.product(range(2), range(2), range(rows), range(columns)):
            place = y1 + (i + (a + 0.5) / rows) * height, x1 + (j + (b + 0.5) / columns) * width
            bins[:, i, j] += sample(x[image], *place) / (rows * columns)
    return y


corners = st.integers(-20, 24).map(lambda whole: whole + 1 / 64)


@given(st.lists(st.tuples(st.integers(0, 1), *[corners] * 4), min_size=1, max_size=3), st.integers(0, 3))
def test_roi_align_matches_plain_loops(rois, ratio):
    settings = f"roi_align_param {{ pooled_h: 2 pooled_w: 2 spatial_scale: 0.5 sampling_ratio: {ratio} }}"
    x = noise(2, 2, 4, 5)
    assert_close(output("ROIAlign", settings, x=x, rois=rois), naive_roi_align(x, rois, ratio), scale=1)


def test_a_huge_roi_costs_no_more_than_the_map(mode):
    rois = [[0, -(2**20), -(2**20), 2**20, 2**20]]
    got = output("ROIAlign", "roi_align_param { pooled_h: 1 pooled_w: 1 }", x=np.ones((1, 1, 3, 4)), rois=rois)
    assert_close(got.ravel(), [4 * 5 / 2**42])


def test_another_forks_roi_align_is_refused():
    with pytest.raises(caffelite.ModelError, match="write roi_align_param"):
        output("ROIAlign", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", x=noise(1, 1, 3, 3), rois=np.zeros((1, 5)))
