import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ... import ops
from ...devices.formats import Array
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits
from .settings import check_length, check_sizes


@dataclass(frozen=True)
class PositionalEncoderSettings:
    embed: int = 192
    block_size: int | None = None  # the most steps

    def __post_init__(self) -> None:
        check_sizes(self, "embed", "block_size")


@register_layer("PositionalEncoder", positional_encoder_param=PositionalEncoderSettings)
class PositionalEncoderLayer(ArrayLayer):
    """y = x * sqrt(embed) + a wave: the sine of step / 10000 ** (2 * i / embed) at even i, and its cosine at odd i."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither", overwrites=True)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, embed = bottom[0].shape, self.settings.embed
        if shape[2:] != (embed,):
            raise ModelError(f"with embed {embed} it needs a bottom of shape (batch, steps, {embed}), not {shape}")
        check_length(shape[1], self.settings.block_size)
        self._shape, self._scale = shape, math.sqrt(embed)
        top[0].reshape(shape)

    def _waves(self) -> Array:
        """In float64, which large angles need."""
        xp, places = self.xp, self.xp.arange(self.settings.embed)
        angles = xp.arange(self._shape[1])[:, None] * xp.exp(places * (-2 * math.log(10000) / self.settings.embed))
        return xp.where(places % 2 == 0, xp.sin(angles), xp.cos(angles))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = bottom[0].data * self._scale + self._waves().astype(top[0].data.dtype)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = top[0].diff * self._scale

    def op(self) -> ops.Op:
        return ops.Positions(self._shape)

    def flops(self, bottom: Blobs, top: Blobs) -> int:
        return 2 * top[0].count

    def onnx(self, *bottom: Any) -> Any:
        return bottom[0] * self._scale + self._waves()
