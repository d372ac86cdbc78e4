import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ... import ops
from ...devices.formats import Array
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, canonical_axis, peek


@dataclass(frozen=True)
class RMSNormSettings:
    epsilon: float = 1e-5
    axis: int | None = None  # the first that is normalised over; by default 2, or the last if there are fewer
    enable_weights: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon is {self.epsilon:g}; it must be finite and not negative")


@register_layer("RMSNorm", rms_norm_param=RMSNormSettings)
class RMSNormLayer(ArrayLayer):
    """y = x / sqrt(mean(x * x) + epsilon) over the axes from `axis` on, times a learnt gain with `enable_weights`."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")

    def _first_axis(self, bottom: Blobs) -> int:
        axis, shape = self.settings.axis, bottom[0].shape
        return canonical_axis(min(2, len(shape) - 1) if axis is None else axis, shape)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if self.settings.enable_weights:
            self.add_param((math.prod(bottom[0].shape[self._first_axis(bottom) :]),), default=1.0)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, axis = bottom[0].shape, self._first_axis(bottom)
        self._row, self._width = shape[axis:], math.prod(shape[axis:])
        if self.blobs and self.blobs[0].count != self._width:
            raise ModelError(f"has {self.blobs[0].count} weights, but a bottom of shape {shape} needs {self._width}")
        self._op = ops.RowNorm(math.prod(shape[:axis]), self._width, self.settings.epsilon, centres=False)
        top[0].reshape(shape)

    def _mean(self, rows: Array) -> Array:
        return rows.mean(1, dtype=float, keepdims=True).astype(rows.dtype)

    def _normalised(self, bottom: Blobs) -> tuple[Array, Array]:
        x = bottom[0].data.reshape(-1, self._width)
        factor = 1 / self.xp.sqrt(self._mean(x * x) + self.settings.epsilon)
        return x * factor, factor

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        y = self._normalised(bottom)[0]
        top[0].data[...] = (y * self.blobs[0].data if self.blobs else y).reshape(top[0].shape)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        (y, factor), dy = self._normalised(bottom), top[0].diff.reshape(-1, self._width)
        for gain in self.blobs:
            gain.diff[...] += (dy * y).sum(axis=0, dtype=float)
            dy = dy * gain.data
        bottom[0].diff[...] = ((dy - y * self._mean(dy * y)) * factor).reshape(top[0].shape)

    def op(self) -> ops.Op:
        return self._op

    def flops(self, bottom: Blobs, top: Blobs) -> int:
        return (3 + len(self.blobs)) * top[0].count

    def onnx(self, *bottom: Any) -> Any:
        x = bottom[0]
        y = x / ((x * x).mean(range(-len(self._row), 0)) + self.settings.epsilon).op("Sqrt")
        return y * peek(self.blobs[0]).reshape(self._row) if self.blobs else y
