from collections.abc import Sequence

from .. import ops
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ArrayLayer, Traits, canonical_axis


@register_layer("Crop")
class CropLayer(ArrayLayer):
    """The first bottom, cut from `offset` to the second's size on every axis from `axis` on."""

    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="neither", shape_only=(1,), moves=True)
    settings_field = "crop_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, like, offsets = bottom[0].shape, bottom[1].shape, list(self.settings.offset) or [0]
        axis = canonical_axis(self.settings.axis, shape)
        if len(offsets) not in (1, len(shape) - axis):
            raise ModelError(f"give one offset, or one for each of the {len(shape) - axis} axes, not {offsets}")
        spans = [slice(start, start + size) for start, size in zip(offsets * len(shape), like[axis:])]
        if len(shape) != len(like) or any(span.stop > size for span, size in zip(spans, shape[axis:])):
            raise ModelError(f"a bottom of shape {shape} has no crop like {like} from axis {axis} at offset {offsets}")
        self._shape, self._region = shape, (*[slice(None)] * axis, *spans)
        top[0].reshape(shape[:axis] + like[axis:])

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = bottom[0].data[self._region]

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = 0
        bottom[0].diff[self._region] = top[0].diff

    def op(self) -> ops.Op:
        return ops.Rearrange.sliced(self._shape, self._region)
