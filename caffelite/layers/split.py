from collections.abc import Sequence

from .. import ops
from ..layer import Blobs, register_layer
from .base import ANY, ArrayLayer, Traits


@register_layer("Split")
class SplitLayer(ArrayLayer):
    """Every top is the bottom, in the same memory; dx = sum(dy)."""

    traits = Traits(bottoms=(1, 1), tops=(1, ANY), backward_reads="neither", role="fork", moves=True)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        for blob in top:
            blob.reshape(bottom[0].shape)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = top[0].diff
        for blob in top[1:]:
            bottom[0].diff[...] += blob.diff

    def op(self) -> ops.Op:
        return ops.Fork()
