from collections.abc import Sequence
from typing import Literal

from ... import ops
from ...devices.formats import Array, Extent
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ...proto.schema import optional
from ..base import ArrayLayer, Traits
from .checks import not_negative


@register_layer("Normalize")
class NormalizeLayer(ArrayLayer):
    """y = scale * x / sqrt(sum(x^2) + eps), summed over each image, or without `across_spatial` over each pixel."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom", overwrites=True)
    settings_field = "norm_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        self.epsilon = not_negative("eps", settings.eps)
        self._summed_axes = (1, 2) if settings.across_spatial else (1,)
        shape = () if settings.channel_shared else bottom[0].shape[1:2]
        self.add_param(shape, optional(settings, "scale_filler"), default=1.0)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        if len(shape) < 2:
            raise ModelError(f"needs a bottom with at least 2 axes, not of shape {shape}")
        if self.blobs[0].shape not in ((), shape[1:2]):
            raise ModelError(f"has scales for {self.blobs[0].count} channels, but its bottom's shape is {shape}")
        self._shape, self._extent = shape, Extent.around(shape, 1)
        top[0].reshape(shape)

    def _sum(self, values: Array) -> Array:
        return values.sum(axis=self._summed_axes, keepdims=True, dtype=float).astype(values.dtype)

    def _norms(self, x: Array) -> Array:
        return self.xp.sqrt(self._sum(x * x) + self.epsilon)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, y = bottom[0].data.reshape(self._extent), top[0].data.reshape(self._extent)
        self.xp.divide(x, self._norms(x), out=y)
        y *= self.blobs[0].data.reshape(-1, 1)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x, dy, scale = bottom[0].data.reshape(self._extent), top[0].diff.reshape(self._extent), self.blobs[0]
        norms = self._norms(x)
        unit = x / norms
        if self.learns[0]:
            scale.diff[...] += (dy * unit).sum(axis=(0, 2) if scale.shape else None, dtype=float)
        if propagate_down[0]:
            scaled = dy * scale.data.reshape(-1, 1)
            bottom[0].diff.reshape(self._extent)[...] = (scaled - unit * self._sum(scaled * unit)) / norms

    def op(self) -> ops.Op:
        over: Literal["item", "pixel"] = "item" if self.settings.across_spatial else "pixel"
        return ops.Standardise(self._shape, over, centred=False, epsilon=self.epsilon)
