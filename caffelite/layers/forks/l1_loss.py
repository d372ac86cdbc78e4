from collections.abc import Sequence

from ... import ops
from ...devices.formats import Extent
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..labels import loss_divisor
from ..losses import EuclideanLossLayer


@register_layer("L1Loss")
class L1LossLayer(EuclideanLossLayer):
    """loss = sum(|a - b|) / divisor, by default the batch size."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        settings = self.layer_param.loss_param
        if settings.HasField("ignore_label") or settings.label_smoothing or settings.class_weighting:
            raise ModelError("ignore_label, label_smoothing and class_weighting need labels, not dense targets")
        self._divisor = loss_divisor(settings, Extent(self._rows[0], 1, self._rows[1]), default="BATCH_SIZE")

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = abs(self._gaps(bottom)).sum(dtype=float) / self._divisor

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        self._pull(bottom, propagate_down, self.xp.sign(self._gaps(bottom)) * (top[0].diff / self._divisor))

    def op(self) -> ops.Op:
        return ops.PointwiseLoss("ABSOLUTE", self._shape, self._divisor)
