from collections.abc import Sequence

from .. import ops
from ..errors import ModelError
from ..fillers import generator
from ..layer import Blobs, register_layer
from ..proto import caffe_pb2
from .base import BuiltinLayer, Traits


@register_layer("Dropout")
class DropoutLayer(BuiltinLayer):
    """In the TRAIN phase, zero each value with probability `dropout_ratio` and scale up the rest. Otherwise y = x."""

    _traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither", overwrites=True)
    _settings_field = "dropout_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if not 0 <= self._settings.dropout_ratio < 1:
            raise ModelError(f"dropout_ratio is {self._settings.dropout_ratio:g}; it must be at least 0 and below 1")
        self._ratio = self._settings.dropout_ratio if self.phase == caffe_pb2.TRAIN else 0

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(bottom[0].shape)
        if self._ratio:
            self._save_for_backward(bottom[0].shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, factors = bottom[0].data, 1
        if self._ratio:
            random = self._xp.random.default_rng(int(generator().integers(2**62)))
            factors = (random.random(x.shape, dtype=x.dtype) >= self._ratio) * x.dtype.type(1 / (1 - self._ratio))
        top[0].data[...] = x * factors
        for saved in self._state:
            saved.data[...] = factors

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = top[0].diff * (self._state[0].data if self._ratio else 1)

    def _op(self) -> ops.Op | None:
        return None if self._ratio else ops.Sum((1.0,))
