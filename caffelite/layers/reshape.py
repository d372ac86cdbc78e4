"""Layers whose top is their bottom's memory under another shape."""

import math
from collections.abc import Sequence
from typing import Any

from .. import ops
from ..devices.formats import Shape
from ..errors import ModelError
from ..layer import Blobs, Layer, register_layer
from .base import ArrayLayer, Traits, canonical_axis
from .forks.rearrange import PixelShuffleLayer


class _ViewLayer(ArrayLayer):
    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither", role="fork", moves=True)

    def _top_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(self._top_shape(bottom[0].shape))

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = top[0].diff.reshape(bottom[0].shape)

    def op(self) -> ops.Op:
        return ops.Fork(reshapes=True)


@register_layer("Flatten")
class FlattenLayer(_ViewLayer):
    """The axes from `axis` to `end_axis` become one."""

    settings_field = "flatten_param"

    def _top_shape(self, shape: Shape) -> Shape:
        first, last = canonical_axis(self.settings.axis, shape), canonical_axis(self.settings.end_axis, shape)
        if first > last + 1:
            raise ModelError(f"axis {first} comes after end_axis {last} in a bottom of shape {shape}")
        return *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]


@register_layer("Reshape")
class ReshapeLayer(_ViewLayer):
    """`shape` replaces `num_axes` axes from `axis` on. A size of 0 copies the bottom's, and one -1 takes the rest."""

    settings_field = "reshape_param"

    @classmethod
    def instance_for(cls, param: Any, allow_python: bool) -> Layer:
        return cls() if param.reshape_param.pixelshuffler == 1 else PixelShuffleLayer()

    def _top_shape(self, shape: Shape) -> Shape:
        axis, axes, dims = self.settings.axis, self.settings.num_axes, list(self.settings.shape.dim)
        first = axis if axis >= 0 else len(shape) + axis + 1
        end = len(shape) if axes == -1 else first + axes
        if not 0 <= first <= end <= len(shape):
            raise ModelError(f"axis {axis} with num_axes {axes} does not fit a bottom of shape {shape}")
        if dims.count(-1) > 1 or min(dims, default=0) < -1:
            raise ModelError(f"shape {tuple(dims)} may hold one -1, and no other negative size")
        if 0 in dims[len(shape) - first :]:
            raise ModelError(f"a 0 in shape {tuple(dims)} has no axis to copy in a bottom of shape {shape}")
        sizes = [*shape[:first], *(size or shape[at] for at, size in enumerate(dims, first)), *shape[end:]]
        if -1 in sizes:
            # Without the empty axes, so that a batch of no items keeps its other sizes.
            rest = math.prod(filter(None, shape)) if 0 in sizes else math.prod(shape)
            sizes[sizes.index(-1)] = rest // -math.prod(filter(None, sizes))
        if math.prod(sizes) != math.prod(shape):
            raise ModelError(f"shape {tuple(dims)} does not fit the {math.prod(shape)} values of a bottom of {shape}")
        return tuple(sizes)
