from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array, Shape
from ...errors import DataError, ModelError
from ...layer import Blobs, register_layer
from ...proto.schema import optional
from ..base import ArrayLayer, Traits, image_shape, positive, same_shapes


def mask_places(xp: Any, mask: Array, op: ops.Unpool) -> Array:
    """Pooling's mask, as indices into the whole top."""
    (num, channels), (height, width) = op.shape[:2], op.size
    bad = ~((mask >= 0) & (mask < height * width) & (mask == xp.floor(mask)))
    if bad.any():
        raise DataError(op.complaint(float(mask[bad][0])))
    return mask.astype(int) + xp.arange(num * channels).reshape(num, channels, 1, 1) * (height * width)


def put_last(xp: Any, x: Array, places: Array, y: Array) -> None:
    """y[places] = x, and 0 elsewhere. The GPU has no defined winner for a place named twice, so pick the last."""
    places, sources = places.ravel(), xp.full(y.size, -1, np.int32)
    order = xp.tile(xp.arange(x.shape[2] * x.shape[3], dtype=np.int32), x.shape[0] * x.shape[1])
    xp.maximum.at(sources, places, order)
    last = sources[places] == order
    y[...] = 0
    y.reshape(-1)[places[last]] = x.ravel()[last]


@register_layer("Upsample")
class UpsampleLayer(ArrayLayer):
    """y[h, w] = x[h // scale, w // scale]; or with Pooling's mask as second bottom, y[mask] = x and 0 elsewhere.

    The first is the YOLO ports' layer and the second SegNet's. If a mask names a place twice, the last value stays.
    """

    traits = Traits(bottoms=(1, 2), tops=(1, 1), backward_reads="neither", labels=(1,), moves=True)
    settings_field = "upsample_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, self._unpools = self.settings, len(bottom) == 2
        self._size, scales = self._pair("upsample"), self._pair("scale")
        self._trims = int(settings.pad_out_h), int(settings.pad_out_w)
        if scales and settings.HasField("scale"):
            raise ModelError("give scale, or scale_h and scale_w, not both")
        self._scales = scales or (positive("scale", optional(settings, "scale", 2 if self._unpools else 1)),) * 2
        self._has_scale = bool(scales) or settings.HasField("scale")
        if self._unpools:
            self.traits = replace(self.traits, backward_reads="bottom")
        elif any(self._trims):
            raise ModelError("pad_out_h and pad_out_w need a pooling mask as second bottom")
        if not self._size and any(trim and scale != 2 for trim, scale in zip(self._trims, self._scales)):
            raise ModelError(f"pad_out_h and pad_out_w need a scale of 2, not {self._scales}")

    def _pair(self, stem: str) -> Shape:
        names = f"{stem}_h", f"{stem}_w"
        given = any(self.settings.HasField(name) for name in names)
        return tuple(positive(name, getattr(self.settings, name)) for name in names) if given else ()

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        num, channels, height, width = image_shape(bottom[0])
        same_shapes(bottom)
        if self._size and not self._unpools:
            self._scales = self._scales_to_size(height, width)
        self._blocks = num * channels, height, self._scales[0], width, self._scales[1]
        scaled = height * self._scales[0] - self._trims[0], width * self._scales[1] - self._trims[1]
        top[0].reshape(num, channels, *(self._size or scaled))
        self._unpool = ops.Unpool(bottom[0].shape, top[0].shape[2:], "upsample_h and upsample_w")

    def _scales_to_size(self, height: int, width: int) -> Shape:
        """PytorchToCaffe writes the top's size beside the scale."""
        scales = self._scales if self._has_scale else (self._size[0] // height, self._size[1] // width)
        if (height * scales[0], width * scales[1]) != self._size:
            reason = f"{scales} times" if self._has_scale else "a whole multiple of"
            raise ModelError(
                f"upsample_h and upsample_w are {self._size}, which is not {reason} its bottom's {(height, width)}; "
                "give only the scale, for a top that follows the bottom's size"
            )
        return scales

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        if self._unpools:
            put_last(self.xp, bottom[0].data, self._places(bottom), top[0].data)
            return
        wide = self.xp.repeat(bottom[0].data, self._scales[1], axis=3)  # so that the second copy moves whole rows
        top[0].data.reshape(*self._blocks[:3], -1)[...] = wide.reshape(*self._blocks[:2], 1, -1)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dy = top[0].diff
        dx = dy.ravel()[self._places(bottom)] if self._unpools else dy.reshape(self._blocks).sum(2).sum(3)
        bottom[0].diff[...] = dx.reshape(bottom[0].shape)

    def _places(self, bottom: Blobs) -> Array:
        return mask_places(self.xp, bottom[1].data, self._unpool)

    def op(self) -> ops.Op:
        size = self._unpool.size
        return self._unpool if self._unpools else ops.Resample(self._unpool.shape, size, self._terms)

    def _terms(self, axis: int) -> tuple[Array, Array, Array]:
        outputs = np.arange(self._unpool.size[axis])
        return outputs, outputs // self._scales[axis], np.ones(len(outputs))
