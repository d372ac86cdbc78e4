from collections.abc import Sequence

from .. import ops
from ..blob import Value
from ..devices.formats import FLOAT64, Array
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..process.randomness import MASK_BITS, mask_bits, mask_count
from ..proto import caffe_pb2
from .base import ArrayLayer, Traits


@register_layer("Dropout")
class DropoutLayer(ArrayLayer):
    """In the TRAIN phase, zero each value with probability `dropout_ratio` and scale up the rest. Otherwise y = x.

    With `scale_train: false`, TEST scales down instead. With `sample_weights_test`, TEST drops values too.
    """

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither", overwrites=True)
    settings_field = "dropout_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, ratio = self.settings, self.settings.dropout_ratio
        if not 0 <= ratio < 1:
            raise ModelError(f"dropout_ratio is {ratio:g}; it must be at least 0 and below 1")
        self._threshold, self._factor = 0, 1.0 if settings.scale_train else 1 - ratio
        if ratio and (self.phase == caffe_pb2.TRAIN or settings.sample_weights_test):
            self._threshold, self._factor = round(ratio * 2**MASK_BITS), self._factor / (1 - ratio)
            self.carried_values, self.saved_values = [mask_count()], [Value(FLOAT64, (1,))]

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(bottom[0].shape)

    def _masked(self, values: Array, numbers: Blobs) -> Array:
        if not numbers:
            return values * self._factor
        stays = mask_bits(self.xp, numbers[0].data, values.size).reshape(values.shape) >= self._threshold
        return values * stays * self._factor

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for count in self.carried:
            count.data[...] += 1
            for saved in self.saved:
                saved.data[...] = count.data
        top[0].data[...] = self._masked(bottom[0].data, self.saved or self.carried)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = self._masked(top[0].diff, self.saved)

    def op(self) -> ops.Op:
        return ops.Dropout(self._threshold, self._factor) if self.carried_values else ops.Sum((self._factor,))
