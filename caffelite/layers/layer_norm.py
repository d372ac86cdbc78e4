"""LayerNorm, written as a user's layer is: its block, traits, maths, op, FLOPs and ONNX form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import ops
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ArrayLayer, Traits


@dataclass(frozen=True)
class LayerNormSettings:
    epsilon: float = 1e-10
    axis: int | None = None  # the first that is normalised over; by default 2, or the last if there are fewer
    enable_cuda_impl: bool = False  # MyCaffe's choice of its own kernels, which changes nothing
    enable_passthrough: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon is {self.epsilon:g}; it must be finite and not negative")
        if self.enable_passthrough:
            raise ValueError("enable_passthrough is MyCaffe's switch for debugging; remove the layer instead")


@register_layer("LayerNorm", layer_norm_param=LayerNormSettings)
class LayerNormLayer(ArrayLayer):
    """y = (x - mean) / sqrt(variance + epsilon), over the axes from `axis` on. For a gain, follow it with a Scale."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="top")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        axis = min(2, len(shape) - 1) if self.settings.axis is None else self.settings.axis
        if not -len(shape) <= axis < len(shape):
            raise ModelError(f"axis {axis} is out of range for a bottom of shape {shape}")
        self._axes = tuple(range(axis % len(shape), len(shape)))
        self._op = ops.RowNorm(math.prod(shape[:axis]), math.prod(shape[axis:]), self.settings.epsilon, centres=True)
        top[0].reshape(shape)
        self.save_for_backward((*shape[: self._axes[0]], *[1] * len(self._axes)))  # 1 / deviation

    def _mean(self, values: Any) -> Any:
        return values.mean(self._axes, dtype=float, keepdims=True).astype(values.dtype)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        centred = bottom[0].data - self._mean(bottom[0].data)
        factor = 1 / self.xp.sqrt(self._mean(centred * centred) + self.settings.epsilon)
        top[0].data[...] = centred * factor
        if self.saved:
            self.saved[0].data[...] = factor

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        y, dy = top[0].data, top[0].diff
        bottom[0].diff[...] = (dy - self._mean(dy) - y * self._mean(dy * y)) * self.saved[0].data

    def op(self) -> ops.Op:
        return self._op

    def flops(self, bottom: Blobs, top: Blobs) -> int:
        return 5 * top[0].count

    def onnx(self, *bottom: Any) -> Any:
        centred = bottom[0] - bottom[0].op("ReduceMean", axes=self._axes)
        return centred / ((centred * centred).op("ReduceMean", axes=self._axes) + self.settings.epsilon).op("Sqrt")
