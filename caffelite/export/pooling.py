"""Converters for pooling and resampling."""

import math
from typing import Any

import numpy as np

from ..layers.pool_maths import Pooler
from ..ops import Window
from ..proto.schema import enum_name
from .builder import DOUBLE, INT64, Converter, ExportStep, Term, Unexportable


def _varies(step: ExportStep) -> bool:
    return None in step.bottom_dims[0][2:]


def _sides(x: Term) -> Term:
    return x.op("Shape", start=2)


def _windows(step: ExportStep, window: Window) -> tuple[dict[str, Any], list[int]]:
    """The attributes for the windows that touch the bottom, and the axes whose last window may lie wholly outside it.

    Runtimes differ on `ceil_mode`, so the padding at the end is spelt out to give Caffe's number of windows.
    """
    if _varies(step):
        # A stride more, less one, rounds up at any size. Where there is padding, Caffe has no window outside.
        rounds_up = enum_name(step.settings, "round_mode") == "CEIL" and step.settings.ceil_mode
        wanted = [pad + (stride - 1) * rounds_up for pad, stride in zip(window.pad, window.stride)]
        ends = [min(end, kernel - 1) for end, kernel in zip(wanted, window.kernel)]
        outside = [axis for axis, end in enumerate(ends) if end < wanted[axis] and not any(window.pad)]
    else:
        axes = zip(window.input, window.output, window.kernel, window.pad, window.stride)
        ends = [max((count - 1) * stride + kernel - size - pad, 0) for size, count, kernel, pad, stride in axes]
        outside = [axis for axis, kernel in enumerate(window.kernel) if ends[axis] >= kernel]
        ends = [0 if axis in outside else end for axis, end in enumerate(ends)]
    attributes = {"kernel_shape": window.kernel, "strides": window.stride, "pads": [*window.pad, *ends]}
    return attributes, [2 + axis for axis in outside]


def _completed(step: ExportStep, y: Term, window: Window, filler: float) -> Term:
    """With the windows outside. Not by Pad: ONNX Runtime before 1.32 merges that into a pool, and then refuses it."""
    for axis in _windows(step, window)[1]:
        shape = y.cut(axis, 0, 1).op("Shape")
        if _varies(step):
            kernel, stride = window.kernel[axis - 2], window.stride[axis - 2]
            lacking = (step.x.size(axis) + (2 * stride - 1 - kernel)) / stride - y.size(axis)
            shape = step.builder.concat([shape.cut(0, 0, axis), lacking, shape.cut(0, axis + 1)], 0)
        y = y.builder.concat([y, y.builder.full(shape, filler)], axis)
    return y


def _average(step: ExportStep, window: Window, attributes: dict[str, Any]) -> Term:
    """Caffe's divisor counts the padding, but not what hangs over its end."""
    y = step.x.op("AveragePool", **attributes, count_include_pad=1)
    if not _varies(step):
        y, factors = _completed(step, y, window, 0.0), math.prod(window.kernel) / Pooler(np, "AVE", window).areas()
        return y if (factors == 1).all() else y * factors
    if any(overhang := [end - pad for end, pad in zip(attributes["pads"][2:], window.pad)]):
        padded = step.builder.concat([[1, 1], _sides(step.x) + [2 * pad for pad in window.pad]], 0)
        shares = attributes | {"pads": [0, 0, *overhang]}
        y /= step.builder.full(padded, 1.0).op("AveragePool", **shares, count_include_pad=1)
    return _completed(step, y, window, 0.0)


def _pool(step: ExportStep, window: Window, whole: bool) -> Term:
    x, method = step.x, step.node.layer.method  # type: ignore[attr-defined]
    attributes = _windows(step, window)[0]
    if method == "STOCHASTIC":
        raise Unexportable("it picks values at random here; build the net in the TEST phase")

    def means(x: Term) -> Term:
        return x.op("GlobalAveragePool") if whole else x.op("AveragePool", **attributes, count_include_pad=1)

    if method == "WEIGHTED":
        totals = means(x)
        return _completed(step, (totals > 0.0).op("Where", means(x * x) / totals, 0.0), window, 0.0)
    if whole:
        return x.op("GlobalMaxPool" if method == "MAX" else "GlobalAveragePool")
    if method == "MAX":
        return _completed(step, x.op("MaxPool", **attributes), window, float(np.finfo(np.float32).min))
    return _average(step, window, attributes)


def _covers_plane(window: Window) -> bool:
    return window.kernel == window.input and window.output == (1, 1) and not any(window.pad)


def _pooling(step: ExportStep) -> list[Term]:
    window, whole = step.node.layer.window, step.settings.global_pooling  # type: ignore[attr-defined]
    if len(step.top_dims) == 1:
        return [_pool(step, window, whole or (_covers_plane(window) and not _varies(step)))]
    if whole:
        step.fixed(2)
    attributes, outside = _windows(step, window)
    if outside:
        raise Unexportable("its mask has no place for the windows that lie wholly outside the bottom")
    y, places = step.builder.several(2, "MaxPool", step.x, **attributes)
    area = step.x.size(2) * step.x.size(3) if _varies(step) else math.prod(window.input)
    return [y, places.op("Mod", area).cast()]


def _spp(step: ExportStep) -> Term:
    windows = step.node.layer.windows  # type: ignore[attr-defined]
    step.fixed(2)  # its kernels follow from them
    levels = [_pool(step, window, _covers_plane(window)) for window in windows]
    return levels[0] if len(levels) == 1 else step.builder.concat([level.op("Flatten") for level in levels], 1)


def _resize(step: ExportStep, x: Term, sides: Any, **attributes: str) -> Term:
    nothing = Term(step.builder, "")
    return x.op("Resize", nothing, nothing, step.builder.concat([x.op("Shape", end=2), sides], 0), **attributes)


def _interp(step: ExportStep) -> Term:
    x, settings = step.x, step.settings
    if settings.pad_beg or settings.pad_end:
        x = x.op("Slice", [-settings.pad_beg] * 2, _sides(x) + settings.pad_end, [2, 3])
    sides: Any = step.top_dims[0][2:]
    if None in sides and (settings.HasField("shrink_factor") or settings.HasField("zoom_factor")):
        sides = (_sides(x) - 1) / settings.shrink_factor * settings.zoom_factor + 1
    elif None in sides:
        sides = _sides(step.bottom[1])
    return _resize(step, x, sides, mode="linear", coordinate_transformation_mode="align_corners")


def _upsample(step: ExportStep) -> Term:
    sides: Any = step.top_dims[0][2:]
    if None in sides:
        trims = np.array([step.settings.pad_out_h, step.settings.pad_out_w], np.int64)
        sides = _sides(step.x) * ((step.node.top[0].shape[2:] + trims) // step.node.bottom[0].shape[2:]) - trims
    if len(step.bottom) == 1:  # pixels' centres never lie on an edge, where rounding could tip them over
        return _resize(step, step.x, sides, mode="nearest", coordinate_transformation_mode="half_pixel")
    shape = step.builder.concat([step.x.op("Shape", end=2), sides], 0)
    planes, values, places = (x.reshape(0, 0, -1) for x in (shape.op("ConstantOfShape"), *step.bottom))
    return planes.op("ScatterElements", places.cast(INT64), values, axis=2).op("Reshape", shape)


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
