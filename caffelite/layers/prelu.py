from collections.abc import Sequence

from .. import ops
from ..devices.formats import Extent
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import optional
from .base import ArrayLayer, Traits, canonical_axis


@register_layer("PReLU")
class PReLULayer(ArrayLayer):
    """y = x where x > 0, otherwise a * x, with a learnt slope a for each channel or one for all."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom", overwrites=True)
    settings_field = "prelu_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        channels = bottom[0].shape[canonical_axis(1, bottom[0].shape)]
        shape = () if self.settings.channel_shared else (channels,)
        self.add_param(shape, optional(self.settings, "filler"), default=0.25)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._shape = shape = bottom[0].shape
        self._extent = Extent.around(shape, canonical_axis(1, shape), 0 if self.settings.channel_shared else 1)
        if self._extent.channels != self.blobs[0].count:
            raise ModelError(f"has {self.blobs[0].count} slopes, which do not fit a bottom of shape {shape}")
        top[0].reshape(shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, slopes = bottom[0].data.reshape(self._extent), self.blobs[0].data.reshape(-1, 1)
        top[0].data.reshape(self._extent)[...] = self.xp.where(x > 0, x, slopes * x)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x, dy = bottom[0].data.reshape(self._extent), top[0].diff.reshape(self._extent)
        if self.learns[0]:
            self.blobs[0].diff.reshape(-1)[...] += (dy * self.xp.minimum(x, 0)).sum(axis=(0, 2), dtype=float)
        if propagate_down[0]:
            slopes = self.blobs[0].data.reshape(-1, 1)
            bottom[0].diff.reshape(self._extent)[...] = self.xp.where(x > 0, dy, slopes * dy)

    def op(self) -> ops.Op | None:
        return None if self.settings.channel_shared else ops.PReLU(self._shape, 1)
