from collections.abc import Sequence
from typing import Any, cast

from .. import ops
from ..devices.formats import Array
from ..layer import Blobs, register_layer
from ..proto import caffe_pb2
from ..proto.schema import enum_name
from .base import ArrayLayer, Traits, class_axis


def channel_sum(values: Array) -> Array:
    """Over axis 1, added in float64 so that long sums lose nothing."""
    return values.sum(axis=1, keepdims=True, dtype=float).astype(values.dtype)


def softmax(xp: Any, x: Array) -> Array:
    powers = xp.exp(x - x.max(axis=1, keepdims=True))
    powers /= channel_sum(powers)
    return powers


def log_softmax(xp: Any, x: Array) -> Array:
    shifted = x - x.max(axis=1, keepdims=True)
    shifted -= xp.log(channel_sum(xp.exp(shifted)))
    return shifted


@register_layer("Softmax")
class SoftmaxLayer(ArrayLayer):
    """y = exp(x) / sum(exp(x)) over `axis`, or its logarithm with `algorithm: LOG`.

    Backward is dx = y * (dy - sum(dy * y)), and for LOG dx = dy - exp(y) * sum(dy). A second bottom is ignored.
    """

    traits = Traits(bottoms=(1, 2), tops=(1, 1), backward_reads="top", overwrites=True, labels=(1,))
    settings_field = "softmax_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        for_training = self.phase == caffe_pb2.TRAIN and self.settings.HasField("algorithm_train")
        name = enum_name(self.settings, "algorithm_train" if for_training else "algorithm")
        self._algorithm = cast(Any, "ACCURATE" if name == "DEFAULT" else name)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        self._softmax = ops.Softmax(shape, class_axis(self.settings, shape), self._algorithm)
        top[0].reshape(shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x = bottom[0].data.reshape(self._softmax.extent)
        top[0].data.reshape(x.shape)[...] = (log_softmax if self._algorithm == "LOG" else softmax)(self.xp, x)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        y, dy, dx = (array.reshape(self._softmax.extent) for array in (top[0].data, top[0].diff, bottom[0].diff))
        if self._algorithm == "LOG":
            dx[...] = dy - self.xp.exp(y) * channel_sum(dy)
        else:
            dx[...] = y * (dy - channel_sum(dy * y))

    def op(self) -> ops.Op:
        return self._softmax


@register_layer("LogSoftmax")
class LogSoftmaxLayer(SoftmaxLayer):
    """y = x - log(sum(exp(x))) over `axis`: Softmax with `algorithm: LOG`."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._algorithm = "LOG"
