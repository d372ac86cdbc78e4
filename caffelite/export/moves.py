"""Converters for layers that move values and change none."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..layers.base import canonical_axis
from .builder import INT64, Converter, ExportStep, Term


def _axis(step: ExportStep) -> int:
    return canonical_axis(step.settings.axis, step.node.bottom[0].shape)


def _slice(step: ExportStep) -> list[Term]:
    axis, points = step.op.axis, step.settings.slice_point
    if not points:
        return step.builder.several(len(step.top_dims), "Split", step.x, axis=axis)
    return [step.x.cut(axis, start or 0, end) for start, end in itertools.pairwise([0, *points, None])]


def _crop(step: ExportStep) -> Term:
    axes = range(_axis(step), step.rank)
    offsets = (list(step.settings.offset or [0]) * len(axes))[: len(axes)]
    return step.x.op("Slice", offsets, step.bottom[1].op("Shape", start=axes[0]) + offsets, list(axes))


def _crop_center(step: ExportStep) -> Term:
    cuts = list(step.settings.crop_size)
    return step.x.op("Slice", cuts, step.x.op("Shape") - cuts)


def _tile(step: ExportStep) -> Term:
    return step.x.op("Tile", [step.settings.tiles if axis == _axis(step) else 1 for axis in range(step.rank)])


def _permute(step: ExportStep) -> Term:
    order = list(step.settings.order)
    return step.x.transpose(*order, *(axis for axis in range(step.rank) if axis not in order))


def _respanned(step: ExportStep, first: int, end: int, sizes: Sequence[int]) -> Term:
    """With those sizes, as in Caffe's Reshape, in place of the axes from `first` to `end`."""
    if step.top_dims[0].count(None) < 2:
        return step.as_top(step.x)
    rest = [step.x.op("Shape", start=end)] if end < step.rank else []
    return step.x.op("Reshape", step.builder.concat([np.array([0] * first + list(sizes), np.int64), *rest], 0))


def _flatten(step: ExportStep) -> Term:
    return _respanned(step, _axis(step), canonical_axis(step.settings.end_axis, step.node.bottom[0].shape) + 1, [-1])


def _reshape(step: ExportStep) -> Term:
    settings = step.settings
    if settings.pixelshuffler != 1:
        return step.x.op("DepthToSpace", blocksize=settings.pixelshuffler, mode="CRD")
    first = settings.axis if settings.axis >= 0 else step.rank + settings.axis + 1
    return _respanned(
        step, first, step.rank if settings.num_axes == -1 else first + settings.num_axes, settings.shape.dim
    )


def _shuffle_channel(step: ExportStep) -> Term:
    groups = step.x.reshape(0, step.settings.group, step.fixed(1, 2)[0] // step.settings.group, -1)
    return groups.transpose(0, 2, 1, 3).op("Reshape", step.x.op("Shape"))


def _reorg(step: ExportStep) -> Term:
    if step.settings.reverse:
        return step.x.op("DepthToSpace", blocksize=step.settings.stride, mode="DCR")
    step.fixed(1)
    view, order = step.node.layer.view, step.node.layer.order  # type: ignore[attr-defined]
    return step.as_top(step.x.reshape(-1, *view[1:]).transpose(*order))


def _filter(step: ExportStep) -> list[Term]:
    chosen = step.bottom[-1].reshape(-1).op("NonZero").take(0)
    return [x.take(chosen) for x in step.bottom[:-1]]


CONVERTERS: dict[str, Converter] = {
    "BatchReindex": lambda step: step.x.take(step.bottom[1].cast(INT64)),
    "Concat": lambda step: step.builder.concat(step.bottom, step.op.axis),
    "ContinuationIndicator": lambda step: step.builder.constant(step.evaluate()),
    "Crop": _crop,
    "CropCenter": _crop_center,
    "Filter": _filter,
    "Flatten": _flatten,
    "Permute": _permute,
    "Reorg": _reorg,
    "Reshape": _reshape,
    "Reverse": lambda step: step.x.op("Slice", [-1], [-(2**62)], [_axis(step)], [-1]),
    "ShuffleChannel": _shuffle_channel,
    "Slice": _slice,
    "Split": lambda step: [step.x] * len(step.top_dims),
    "Tile": _tile,
    "Transpose": lambda step: step.x.transpose(*step.settings.dim),
}
