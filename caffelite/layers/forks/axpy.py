from collections.abc import Sequence

from ... import ops
from ...devices.formats import Extent
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits


@register_layer("Axpy")
class AxpyLayer(ArrayLayer):
    """top = a * x + y, for the bottoms a, x and y. The factor a has one value for each channel of each image."""

    traits = Traits(bottoms=(3, 3), tops=(1, 1), backward_reads="bottom")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        a, x, y = (blob.shape for blob in bottom)
        if x != y or len(x) < 2 or a[:2] != x[:2] or any(size != 1 for size in a[2:]):
            raise ModelError(f"needs bottoms of shapes (N, C, 1, 1), (N, C, H, W) and (N, C, H, W), not {a}, {x}, {y}")
        self._extent = Extent.around(x, 1)
        self._shape, self._per_channel = x, (*x[:2], 1)
        top[0].reshape(x)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        a, x = bottom[0].data.reshape(self._per_channel), bottom[1].data.reshape(self._extent)
        self.xp.multiply(a, x, out=top[0].data.reshape(self._extent))
        top[0].data[...] += bottom[2].data

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        (a, x, y), gradient = bottom, top[0].diff.reshape(self._extent)
        if propagate_down[0]:
            a.diff[...] = (gradient * x.data.reshape(self._extent)).sum(axis=2, dtype=float).reshape(a.shape)
        if propagate_down[1]:
            self.xp.multiply(gradient, a.data.reshape(self._per_channel), out=x.diff.reshape(self._extent))
        if propagate_down[2]:
            y.diff[...] = top[0].diff

    def op(self) -> ops.Op:
        return ops.Broadcast(self._shape, 0, 2, factor=ops.Operand(learnt=False, at=0), x=1, addend=2)
