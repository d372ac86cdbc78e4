"""Scale and Bias: a learnt blob or a second bottom, broadcast over the first bottom."""

from collections.abc import Sequence
from dataclasses import replace

from .. import ops
from ..blob import Blob
from ..devices.formats import Array, Extent, Shape
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import optional
from .base import ArrayLayer, Traits, canonical_axis


class _BroadcastLayer(ArrayLayer):
    traits = Traits(bottoms=(1, 2), tops=(1, 1), backward_reads="bottom", overwrites=True)
    _initial_value: float

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, shape = self.settings, bottom[0].shape
        self._learnt = len(bottom) == 1
        if self._learnt:
            axis = canonical_axis(settings.axis, shape) if settings.num_axes else 0
            if not -1 <= settings.num_axes <= len(shape) - axis:
                raise ModelError(
                    f"num_axes {settings.num_axes} from axis {axis} does not fit a bottom of shape {shape}"
                )
            shape = shape[axis:] if settings.num_axes == -1 else shape[axis : axis + settings.num_axes]
            self.add_param(shape, optional(settings, "filler"), self._initial_value)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        operand = (self.blobs[0] if self._learnt else bottom[1]).shape
        axis = canonical_axis(self.settings.axis, shape) if operand else 0
        for sizes in [operand, *(blob.shape for blob in self.blobs)]:
            if sizes != shape[axis : axis + len(operand)]:
                raise ModelError(f"values of shape {sizes} do not match a bottom of shape {shape} from axis {axis} on")
        self._spread(shape, axis, len(operand), top)

    def _spread(self, shape: Shape, axis: int, axes: int, top: Blobs) -> None:
        self._span, self._extent = (shape, axis, axes), Extent.around(shape, axis, axes)
        top[0].reshape(shape)

    def _source(self) -> ops.Operand:
        return ops.Operand(self._learnt, 0 if self._learnt else 1)

    def _operand(self, bottom: Blobs) -> Blob:
        return self.blobs[0] if self._learnt else bottom[1]

    def _operand_learns(self, propagate_down: Sequence[bool]) -> bool:
        return self.learns[0] if self._learnt else propagate_down[1]

    def _total(self, terms: Array, like: Blob) -> Array:
        return terms.reshape(self._extent).sum(axis=(0, 2), dtype=float).reshape(like.shape)

    def _operand_back(self, bottom: Blobs, terms: Array) -> None:
        operand = self._operand(bottom)
        operand.diff[...] = self._total(terms, operand) + (operand.diff if self._learnt else 0)


@register_layer("Scale")
class ScaleLayer(_BroadcastLayer):
    """y = x * s + b. The factor s is learnt or is a second bottom; its axes line up with x's from `axis` on."""

    settings_field = "scale_param"
    _initial_value = 1.0

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        if self.settings.bias_term:
            self.add_param((self.blobs[0] if self._learnt else bottom[1]).shape, self.settings.bias_filler)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        y = top[0].data.reshape(self._extent)
        self.xp.multiply(bottom[0].data.reshape(self._extent), self._operand(bottom).data.reshape(-1, 1), out=y)
        if self.settings.bias_term:
            y += self.blobs[-1].data.reshape(-1, 1)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        factors, dy = self._operand(bottom), top[0].diff.reshape(self._extent)
        if self.settings.bias_term and self.learns[-1]:
            self.blobs[-1].diff[...] += self._total(dy, factors)
        if self._operand_learns(propagate_down):
            self._operand_back(bottom, top[0].diff * bottom[0].data)
        if propagate_down[0]:
            self.xp.multiply(dy, factors.data.reshape(-1, 1), out=bottom[0].diff.reshape(dy.shape))

    def op(self) -> ops.Op:
        shape, axis, axes = self._span
        if self._learnt and axes == 1:
            return ops.Scale(shape, axis)
        bias = ops.Operand(learnt=True, at=int(self._learnt)) if self.settings.bias_term else None
        return ops.Broadcast(*self._span, self._source(), bias)


@register_layer("Bias")
class BiasLayer(_BroadcastLayer):
    """y = x + b. The bias b is learnt or is a second bottom; its axes line up with x's from `axis` on."""

    traits = replace(_BroadcastLayer.traits, backward_reads="neither")
    settings_field = "bias_param"
    _initial_value = 0.0

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, y = bottom[0].data.reshape(self._extent), top[0].data.reshape(self._extent)
        self.xp.add(x, self._operand(bottom).data.reshape(-1, 1), out=y)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        if self._operand_learns(propagate_down):
            self._operand_back(bottom, top[0].diff)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff

    def op(self) -> ops.Op:
        return ops.Broadcast(*self._span, bias=self._source())
