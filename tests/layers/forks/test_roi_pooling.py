import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite

from ...nets import assert_close, noise
from .running import one_layer, output

f32 = np.float32
CORNERS = st.integers(-24, 130).map(lambda halves: halves / 2)
ROIS = st.lists(st.tuples(st.integers(0, 1), *[CORNERS] * 4), min_size=1, max_size=5)
SCALES = st.sampled_from([1, 0.5, 0.3, 0.0625])
SETTINGS = {
    "ROIPooling": "roi_pooling_param { pooled_h: 2 pooled_w: 2 }",
    "PSROIPooling": "psroi_pooling_param { spatial_scale: 1 output_dim: 1 group_size: 2 }",
}


def round_away(value):
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def cells(first, end):
    return slice(max(first, 0), max(end, 0))


def assert_passes(net, y, gradient, dx):
    assert_close(net.forward()["y"], y, scale=1)
    assert_close(net.backward(y=gradient)["x"], dx, scale=1)


@given(ROIS, SCALES, st.integers(1, 7), st.integers(1, 3))
def test_roi_pooling_against_loops(mode, rois, scale, rows, columns):
    def span(low, high, at, bins):
        first, last = round_away(f32(low) * f32(scale)), round_away(f32(high) * f32(scale))
        size = f32(max(last - first + 1, 1)) / f32(bins)
        return cells(first + math.floor(f32(at) * size), first + math.ceil(f32(at + 1) * size))

    x = np.round(noise(2, 2, 19, 23) * 2)  # with ties, of which the first takes the gradient
    y, dx = np.zeros((len(rois), 2, rows, columns)), np.zeros(x.shape)
    gradient = noise(*y.shape, seed=1)
    for r, c, i, j in np.ndindex(y.shape):
        image, x1, y1, x2, y2 = rois[r]
        window = image, c, span(y1, y2, i, rows), span(x1, x2, j, columns)
        if x[window].size:
            y[r, c, i, j] = x[window].max()
            dx[window][np.unravel_index(x[window].argmax(), x[window].shape)] += gradient[r, c, i, j]
    settings = f"roi_pooling_param {{ pooled_h: {rows} pooled_w: {columns} spatial_scale: {scale} }}"
    assert_passes(one_layer("ROIPooling", settings, x=x, rois=rois), y, gradient, dx)


@given(ROIS, SCALES, st.integers(1, 3))
def test_psroi_pooling_against_loops(mode, rois, scale, side):
    def span(low, high, at):
        first, end = f32(round_away(low)) * f32(scale), f32(round_away(high) + 1) * f32(scale)
        size = max(end - first, f32(0.1)) / f32(side)
        return cells(math.floor(f32(at) * size + first), math.ceil(f32(at + 1) * size + first))

    x = noise(2, 2 * side * side, 19, 23)
    y, dx = np.zeros((len(rois), 2, side, side)), np.zeros(x.shape)
    gradient = noise(*y.shape, seed=1)
    for r, c, i, j in np.ndindex(y.shape):
        image, x1, y1, x2, y2 = rois[r]
        window = image, (c * side + i) * side + j, span(y1, y2, i), span(x1, x2, j)
        if x[window].size:
            y[r, c, i, j] = x[window].mean(dtype=float)
            dx[window] += gradient[r, c, i, j] / x[window].size
    settings = f"psroi_pooling_param {{ output_dim: 2 group_size: {side} spatial_scale: {scale} }}"
    assert_passes(one_layer("PSROIPooling", settings, x=x, rois=rois), y, gradient, dx)


def test_halves_round_away_from_zero(mode):
    x, rois = np.arange(1, 6).reshape(1, 1, 1, 5), np.reshape([[0, 0, 0, 2.5, 0], [0, -0.5, 0, -0.5, 0]], (2, 5, 1, 1))
    assert output("ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", x=x, rois=rois).ravel().tolist() == [
        4,
        0,
    ]


@pytest.mark.parametrize("kind", SETTINGS)
def test_no_rois_give_no_rows_and_no_gradient(mode, kind):
    net = one_layer(kind, SETTINGS[kind], x=noise(1, 4, 3, 3), rois=np.zeros((0, 5)))
    assert len(net.forward()["y"]) == 0
    net.blobs["x"].diff[...] = 1
    assert not net.backward()["x"].any()


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize(
    "roi",
    [
        (2, 0, 0, 1, 1),
        (-1, 0, 0, 1, 1),
        (0.5, 0, 0, 1, 1),
        (np.nan, 0, 0, 1, 1),
        (0, 0, np.nan, 1, 1),
        (0, 0, 0, 1e30, 1),
    ],
)
def test_rois_are_checked(mode, kind, roi):
    with pytest.raises(caffelite.DataError, match=r"'op'.*ROI 1 is \(.*one of the 2 images"):
        output(kind, SETTINGS[kind], x=noise(2, 4, 3, 3), rois=[(0, 0, 0, 1, 1), roi])
