"""Joining and cutting along one axis."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from .. import ops
from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ANY, ArrayLayer, Traits, canonical_axis


def _axis(settings: Any, old_name: str, shape: Shape) -> int:
    if settings.HasField(old_name) and settings.HasField("axis"):
        raise ModelError(f"give axis or {old_name}, not both")
    return canonical_axis(getattr(settings, old_name if settings.HasField(old_name) else "axis"), shape)


class _JoinLayer(ArrayLayer):
    _join: ops.Join

    def _parts(self, whole: Array) -> Iterator[Array]:
        for start, end in itertools.pairwise([0, *itertools.accumulate(self._join.sizes)]):
            yield whole[(slice(None),) * self._join.axis + (slice(start, end),)]

    def op(self) -> ops.Op:
        return self._join


@register_layer("Concat")
class ConcatLayer(_JoinLayer):
    """The bottoms, one after another along `axis`."""

    traits = Traits(bottoms=(1, ANY), tops=(1, 1), backward_reads="neither", moves=True)
    settings_field = "concat_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shapes = [blob.shape for blob in bottom]
        axis = _axis(self.settings, "concat_dim", shapes[0])
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ModelError(f"the bottoms may differ only along axis {axis}, not {', '.join(map(str, shapes))}")
        sizes = tuple(shape[axis] for shape in shapes)
        top[0].reshape(*shapes[0][:axis], sum(sizes), *shapes[0][axis + 1 :])
        self._join = ops.Join(top[0].shape, axis, sizes, slices=False)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for blob, part in zip(bottom, self._parts(top[0].data)):
            part[...] = blob.data

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for blob, part, wanted in zip(bottom, self._parts(top[0].diff), propagate_down):
            if wanted:
                blob.diff[...] = part


@register_layer("Slice")
class SliceLayer(_JoinLayer):
    """The bottom, cut along `axis` at each `slice_point` or into equal parts."""

    traits = Traits(bottoms=(1, 1), tops=(1, ANY), backward_reads="neither", moves=True)
    settings_field = "slice_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, points = bottom[0].shape, list(self.settings.slice_point)
        axis = _axis(self.settings, "slice_dim", shape)
        if points:
            sizes = tuple(end - start for start, end in itertools.pairwise([0, *points, shape[axis]]))
            if len(sizes) != len(top) or min(sizes[:-1]) < 1 or sizes[-1] < 0:
                raise ModelError(
                    f"{len(top)} tops need {len(top) - 1} rising slice_point values within the {shape[axis]} of "
                    f"axis {axis} of a bottom of shape {shape}, not {points}"
                )
        elif shape[axis] % len(top):
            raise ModelError(f"cannot cut axis {axis} of a bottom of shape {shape} into {len(top)} equal parts")
        else:
            sizes = (shape[axis] // len(top),) * len(top)
        for blob, size in zip(top, sizes):
            blob.reshape(*shape[:axis], size, *shape[axis + 1 :])
        self._join = ops.Join(shape, axis, sizes, slices=True)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for blob, part in zip(top, self._parts(bottom[0].data)):
            blob.data[...] = part

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for blob, part in zip(top, self._parts(bottom[0].diff)):
            part[...] = blob.diff
