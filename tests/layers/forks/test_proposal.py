import math

import numpy as np
import pytest

import caffelite

from ...nets import assert_close
from .naive_boxes import around, survivors
from .running import one_layer, zeros

# (width, height) of the published anchors for the ratios 0.5, 1 and 2 and the scales 8, 16 and 32.
STOCK_ANCHORS = [(w * scale, h * scale) for w, h in [(23, 12), (16, 16), (11, 22)] for scale in (8, 16, 32)]


def predictions(images, anchors, height, width):
    random = np.random.default_rng(anchors)
    scores = random.random((images, 2 * anchors, height, width), np.float32)
    return {"x": scores, "offsets": random.standard_normal((images, 4 * anchors, height, width), np.float32) * 0.7}


def candidates(scores, offsets, anchors, stride, base, image_height, image_width):
    """Rows of (score, box)."""
    for row, column, at in np.ndindex(*scores.shape[1:], len(anchors)):
        (width, height), (dx, dy, dw, dh) = anchors[at], offsets[4 * at : 4 * at + 4, row, column].tolist()
        x, y = column * stride + base / 2 + dx * width, row * stride + base / 2 + dy * height
        box = around(x, y, width * math.exp(dw), height * math.exp(dh))
        box = [min(max(corner, 0), size - 1) for corner, size in zip(box, [image_width, image_height] * 2)]
        yield [float(scores[len(anchors) + at, row, column]), *box]


def is_large(row, least_height, least_width):
    return row[3] - row[1] + 1 >= least_width and row[4] - row[2] + 1 >= least_height


def python_layer(param_str="'feat_stride': 16", phase=caffelite.TEST, **arrays):
    settings = f'python_param {{ module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "{param_str}" }}'
    return one_layer(
        "Python", settings, "y scores", phase, **arrays or predictions(1, 9, 2, 2) | {"info": [[32, 32, 1]]}
    )


@pytest.mark.parametrize(("before", "after"), [(6000, 300), (60, 300), (200, 10)])
def test_proposal_against_loops(mode, before, after):
    arrays, infos = predictions(2, 4, 6, 9), [[50, 70, 1, 2], [48, 60, 2.5, 0.5]]
    anchors = [(13, 7), (26, 14), (9, 9), (18, 18)]  # 6.5 rounds up
    want = []
    for image, (height, width, scale_h, scale_w) in enumerate(infos):
        rows = candidates(arrays["x"][image], arrays["offsets"][image], anchors, 8, 9, height, width)
        rows = [[row[0] * is_large(row, 4 * scale_h, 4 * scale_w), *row[1:]] for row in rows]
        kept = survivors(sorted(rows, key=lambda row: -row[0])[:before], 0.55, last_pixel=1)[:after]
        want += [[image, *row[1:], row[0]] for row in kept]
    settings = f"""proposal_param {{ feat_stride: 8 base_size: 9 min_size: 4 ratio: [0.5, 1] scale: [1, 2]
        pre_nms_topn: {before} post_nms_topn: {after} nms_thresh: 0.55 }}"""
    net = one_layer("Proposal", settings, "y scores", **arrays, info=infos)
    assert net.blobs["y"].shape == (2 * after, 5)
    found = net.forward()
    assert_close(found["y"], np.array(want)[:, :5])
    assert_close(found["scores"], np.array(want)[:, 5])


@pytest.mark.parametrize(
    ("param_str", "anchors"),
    [
        ("'feat_stride': 16", STOCK_ANCHORS),
        (r"'feat_stride': 16 \n'scales': !!python/tuple [2]", [(46, 24), (32, 32), (22, 44)]),
        ("{feat_stride: 16, scales: [2, 3], ratios: [0.25]}", [(64, 16), (96, 24)]),
    ],
)
def test_the_python_layer_drops_small_boxes(mode, param_str, anchors):
    arrays = predictions(1, len(anchors), 7, 10)
    rows = candidates(arrays["x"][0], arrays["offsets"][0], anchors, 16, 16, 112, 160)
    rows = sorted((row for row in rows if is_large(row, 24, 24)), key=lambda row: -row[0])
    want = np.array(survivors(rows, 0.7, last_pixel=1))
    net = python_layer(param_str, **arrays, info=[[112, 160, 1.5]])
    assert net.blobs["y"].shape == (1, 5)
    found = net.forward()
    assert_close(found["y"], np.column_stack([np.zeros(len(want)), want[:, 1:]]))
    assert_close(found["scores"], want[:, :1])


@pytest.mark.parametrize(("phase", "count"), [(caffelite.TEST, 300), (caffelite.TRAIN, 2000)])
def test_the_python_layers_limits_follow_the_phase(phase, count):
    net = python_layer(phase=phase, **predictions(1, 9, 30, 40), info=[[480, 640, 1]])
    assert net.forward()["y"].shape == (count, 5)


def test_there_may_be_no_proposal(mode):
    assert python_layer(**predictions(1, 9, 2, 2), info=[[32, 32, 100]]).forward()["y"].shape == (0, 5)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.nan, "the scores hold nan"),
        ("offsets", np.inf, "the offsets hold inf"),
        ("offsets", 3e38, "give boxes that are not numbers"),
        ("info", 0, r"im_info must hold each image's \(height, width, scale\)"),
    ],
)
def test_bad_data(mode, name, value, message):
    net = python_layer()
    net.blobs[name].data[...] = value
    with pytest.raises(caffelite.DataError, match=message):
        net.forward()


@pytest.mark.parametrize(
    ("param_str", "message"),
    [
        ("", "must set 'feat_stride'"),
        ("{feat_stride: 16, nms: 0.5}", "sets 'nms', but the built-in proposal layer knows only"),
        ("feat_stride: [", "is not plain YAML"),
        ("feat_stride: !!python/name:math.pi", "is not plain YAML"),
        ("feat_stride: 1.5", "must be a whole number"),
        ("feat_stride: -1", "must be a whole number"),
        ("feat_stride: 0", "feat_stride must be set and above 0"),
        ("{feat_stride: 16, scales: 8}", "lists of numbers"),
        ("{feat_stride: 16, scales: [a]}", "lists of numbers"),
        ("{feat_stride: 16, scales: [8]}", r"3 anchors need scores and offsets of shapes \[\(1, 6, 2, 2\)"),
    ],
)
def test_bad_param_str(param_str, message):
    with pytest.raises(caffelite.ModelError, match=message):
        python_layer(param_str)


def test_im_info_needs_a_row_for_each_image():
    with pytest.raises(caffelite.ModelError, match=r"for each of 1 images, not an im_info of shape \(1, 2\)"):
        python_layer(**predictions(1, 9, 2, 2), **zeros(info=(1, 2)))
