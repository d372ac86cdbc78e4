from collections.abc import Sequence

from .. import ops
from ..devices.formats import Extent
from ..layer import Blobs, register_layer
from ..proto.schema import optional
from .base import BuiltinLayer, Traits, canonical_axis
from .labels import check_label_count, loss_divisor, read_labels
from .softmax import log_softmax, softmax


@register_layer("SoftmaxWithLoss")
class SoftmaxWithLossLayer(BuiltinLayer):
    """loss = -sum(log softmax(x)[label]) / divisor, with no cap; dx = (softmax(x) - onehot(label)) / divisor.

    A second top takes the probabilities, and passes no gradient back.
    """

    _traits = Traits(bottoms=(2, 2), tops=(1, 2), backward_reads="bottom", labels=(1,), is_loss=True, tops_with_gradient=1)
    _settings_field = "softmax_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, settings = bottom[0].shape, self.layer_param.loss_param
        axis = canonical_axis(self._settings.axis, shape)
        extent = Extent.around(shape, axis)
        check_label_count(bottom[0], extent, bottom[1])
        self._labels = labels = ops.Labels(extent.channels, optional(settings, "ignore_label"))
        self._loss = ops.SoftmaxLoss(shape, axis, labels, loss_divisor(settings, extent))
        self._save_for_backward(())
        for blob, top_shape in zip(top, [(), shape]):
            blob.reshape(top_shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, extent = self._xp, self._loss.extent
        labels, counted = read_labels(xp, bottom[1].data, extent, self._labels)
        log_p = log_softmax(xp, bottom[0].data.reshape(extent))
        divisor = self._loss.divisor or xp.maximum(counted.sum(), 1)
        top[0].data[...] = xp.where(counted, -xp.take_along_axis(log_p, labels, axis=1), 0).sum(dtype=float) / divisor
        for saved in self._state:
            saved.data[...] = divisor
        for blob in top[1:]:
            xp.exp(log_p, out=blob.data.reshape(extent))

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        xp, extent = self._xp, self._loss.extent
        labels, counted = read_labels(xp, bottom[1].data, extent, self._labels)
        gradient = softmax(xp, bottom[0].data.reshape(extent))
        gradient -= labels == xp.arange(extent.channels)[:, None]
        bottom[0].diff.reshape(extent)[...] = xp.where(counted, gradient * (top[0].diff / self._state[0].data), 0)

    def _op(self) -> ops.Op:
        return self._loss
