"""Converters for layers that move values and change none."""

import itertools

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


def _regroup(step: ExportStep) -> Term:
    """ShuffleChannel and Reorg: a transposition of the bottom seen in another shape."""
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
    "Flatten": lambda step: step.as_top(step.x),
    "Permute": _permute,
    "Reorg": _regroup,
    "Reshape": lambda step: step.as_top(step.x) if step.settings.pixelshuffler == 1 else _regroup(step),
    "Reverse": lambda step: step.x.op("Slice", [-1], [-(2**62)], [_axis(step)], [-1]),
    "ShuffleChannel": _regroup,
    "Slice": _slice,
    "Split": lambda step: [step.x] * len(step.top_dims),
    "Tile": _tile,
    "Transpose": lambda step: step.x.transpose(*step.settings.dim),
}
