"""Converters for pooling and resampling."""

import math
from typing import Any

import numpy as np

from ..layers.pool_maths import Pooler
from ..ops import Window
from .builder import DOUBLE, INT64, Converter, ExportStep, Term, Unexportable


def _windows(window: Window) -> tuple[dict[str, Any], list[int]]:
    """The attributes for the windows that touch the bottom, and the axes whose last window lies wholly outside it.

    Runtimes differ on `ceil_mode`, so the padding at the end is spelt out to give Caffe's number of windows.
    """
    axes = zip(window.input, window.output, window.kernel, window.pad, window.stride)
    ends = [max((count - 1) * stride + kernel - size - pad, 0) for size, count, kernel, pad, stride in axes]
    outside = [axis for axis, kernel in enumerate(window.kernel) if ends[axis] >= kernel]
    pads = [*window.pad, *(0 if axis in outside else end for axis, end in enumerate(ends))]
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": pads}, [2 + axis for axis in outside]


def _pooled(x: Term, window: Window, kind: str, filler: float, **more: int) -> Term:
    """Not by Pad: ONNX Runtime before 1.32 merges that into a pool, and then refuses so much padding."""
    attributes, outside = _windows(window)
    y = x.op(kind, **attributes, **more)
    for axis in outside:
        y = y.builder.concat([y, y.builder.full(y.cut(axis, 0, 1).op("Shape"), filler)], axis)
    return y


def _means(x: Term, window: Window) -> Term:
    """Each divided by the whole kernel's area."""
    return _pooled(x, window, "AveragePool", 0.0, count_include_pad=1)


def _pool(step: ExportStep, window: Window) -> Term:
    x, method = step.x, step.node.layer.method  # type: ignore[attr-defined]
    step.fixed(2)  # the padding and the divisors are for these sizes
    if method == "STOCHASTIC":
        raise Unexportable("it picks values at random here; build the net in the TEST phase")
    if method == "WEIGHTED":
        totals = _means(x, window)
        return (totals > 0.0).op("Where", _means(x * x, window) / totals, 0.0)
    if window.kernel == window.input and window.output == (1, 1) and not any(window.pad):
        return x.op("GlobalMaxPool" if method == "MAX" else "GlobalAveragePool")
    if method == "MAX":
        return _pooled(x, window, "MaxPool", float(np.finfo(np.float32).min))
    # Caffe's divisor counts the padding, but not what hangs over its end.
    factors = math.prod(window.kernel) / Pooler(np, method, window).areas()
    return _means(x, window) if (factors == 1).all() else _means(x, window) * factors


def _pooling(step: ExportStep) -> list[Term]:
    window = step.node.layer.window  # type: ignore[attr-defined]
    if len(step.top_dims) == 1:
        return [_pool(step, window)]
    attributes, outside = _windows(window)
    if outside:
        raise Unexportable("its mask has no place for the windows that lie wholly outside the bottom")
    y, places = step.builder.several(2, "MaxPool", step.x, **attributes)
    return [y, places.op("Mod", math.prod(step.fixed(2))).cast()]


def _spp(step: ExportStep) -> Term:
    levels = [_pool(step, window) for window in step.node.layer.windows]  # type: ignore[attr-defined]
    return levels[0] if len(levels) == 1 else step.builder.concat([level.op("Flatten") for level in levels], 1)


def _resize(step: ExportStep, x: Term, **attributes: str) -> Term:
    sizes = step.builder.concat([x.op("Shape", end=2), step.node.top[0].shape[2:]], 0)
    nothing = Term(step.builder, "")
    return x.op("Resize", nothing, nothing, sizes, **attributes)


def _interp(step: ExportStep) -> Term:
    x, begin, end = step.x, step.settings.pad_beg, step.settings.pad_end
    if begin or end:
        x = x.op("Slice", [-begin] * 2, [size + end for size in step.fixed(2)], [2, 3])
    return _resize(step, x, mode="linear", coordinate_transformation_mode="align_corners")


def _upsample(step: ExportStep) -> Term:
    step.fixed(2)
    if len(step.bottom) == 1:  # pixels' centres never lie on an edge, where rounding could tip them over
        return _resize(step, step.x, mode="nearest", coordinate_transformation_mode="half_pixel")
    sides = step.node.top[0].shape[2:]
    planes = step.builder.concat([step.x.op("Shape", end=2), [math.prod(sides)]], 0).op("ConstantOfShape")
    values, places = (x.reshape(0, 0, -1) for x in step.bottom)
    return planes.op("ScatterElements", places.cast(INT64), values, axis=2).reshape(0, 0, *sides)


def _roi_pooling(step: ExportStep) -> Term:
    grid, scale = step.node.top[0].shape[2:], step.settings.spatial_scale
    return step.x.op("MaxRoiPool", step.bottom[1].reshape(-1, 5), pooled_shape=grid, spatial_scale=scale)


def _psroi_pooling(step: ExportStep) -> Term:
    """As in the layer, a bin's sum is four look-ups in a float64 table of running sums."""
    (channels, height, width), side, scale = step.fixed(1), step.settings.group_size, step.settings.spatial_scale
    rois = step.bottom[1].reshape(-1, 5)
    rounded = rois.op("Sign") * (rois.op("Abs") + 0.5).op("Floor")

    def edges(column: int, size: int, *shape: int) -> list[Term]:
        first, end = rounded.cut(1, column, column + 1) * scale, (rounded.cut(1, column + 2, column + 3) + 1.0) * scale
        places = np.arange(side + 1.0) * ((end - first).op("Max", 0.1) / float(side)) + first
        pair = places.cut(1, 0, side).op("Floor"), places.cut(1, 1).op("Ceil")
        return [edge.op("Clip", 0.0, float(size)).cast(INT64).reshape(-1, 1, *shape) for edge in pair]

    (top, bottom), (left, right) = edges(2, height, side, 1), edges(1, width, 1, side)
    table = step.x.op("Pad", [0, 0, 1, 1, 0, 0, 0, 0]).cast(DOUBLE).op("CumSum", 2).op("CumSum", 3).reshape(-1)
    images = rois.cut(1, 0, 1).cast(INT64).reshape(-1, 1, 1, 1)
    planes = (images * channels + np.arange(channels).reshape(-1, side, side)) * (height + 1)
    a, b, c, d = (
        table.take((planes + row) * (width + 1) + column) for row in (bottom, top) for column in (right, left)
    )
    areas = ((bottom - top) * (right - left)).cast()
    return (areas > 0.0).op("Where", (a - b - c + d).cast() / areas, 0.0)


CONVERTERS: dict[str, Converter] = {
    "Interp": _interp,
    "PSROIPooling": _psroi_pooling,
    "Pooling": _pooling,
    "ROIPooling": _roi_pooling,
    "SPP": _spp,
    "Upsample": _upsample,
}
