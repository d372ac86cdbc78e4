"""The losses that score distributions over one axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from .. import ops
from ..devices.formats import Extent
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ArrayLayer, Traits, class_axis, same_shapes
from .cross_entropy import CrossEntropy
from .labels import check_label_count, labels_for_loss, loss_divisor


class DistributionLoss(ArrayLayer):
    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="bottom", is_loss=True, tops_with_gradient=1)
    settings_field = "softmax_param"
    _from_logits = True
    _dense_targets: Literal["dense", "divergence"] = "dense"  # what the second bottom is, unless it holds labels

    def _divisor(self, extent: Extent) -> float | None:
        return loss_divisor(self.layer_param.loss_param, extent)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, settings = bottom[0].shape, self.layer_param.loss_param
        axis = class_axis(self.settings, shape)
        extent = Extent.around(shape, axis)
        if not extent.channels:
            raise ModelError(f"scores of shape {shape} have no classes")
        if self.traits.labels:
            check_label_count(shape, extent, bottom[1])
        else:
            same_shapes(bottom)
            if settings.HasField("ignore_label") or settings.label_smoothing or settings.class_weighting:
                raise ModelError("ignore_label, label_smoothing and class_weighting need labels, not dense targets")
        targets = labels_for_loss(settings, extent.channels) if self.traits.labels else self._dense_targets
        self._loss = ops.SoftmaxLoss(shape, axis, targets, self._divisor(extent), self._from_logits)
        worth_saving = self.traits.labels and extent.channels > 64
        self.save_for_backward((), (1 + (extent.outer * extent.inner if worth_saving else 0), 2))
        for blob, top_shape in zip(top, [(), shape]):
            blob.reshape(top_shape)

    def _maths(self, bottom: Blobs) -> CrossEntropy:
        x = bottom[0].data.reshape(self._loss.extent)
        return CrossEntropy(self.xp, x, bottom[1].data, self._loss.targets, self._from_logits)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        maths = self._maths(bottom)
        divisor = self._loss.divisor or self.xp.maximum(maths.counted.sum(), 1)
        top[0].data[...] = maths.loss() / divisor
        for saved, value in zip(self.saved, (divisor, 0)):
            saved.data[...] = value
        for blob in top[1:]:
            self.xp.exp(maths.log_p, out=blob.data.reshape(self._loss.extent))

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        maths, factor = self._maths(bottom), top[0].diff / self.xp.maximum(self.saved[0].data, 1)
        for blob, wanted, gradient in zip(bottom, propagate_down, (maths.input_gradient, maths.target_gradient)):
            if wanted:
                blob.diff.reshape(self._loss.extent)[...] = factor * gradient()

    def op(self) -> ops.Op | None:
        return self._loss


@register_layer("SoftmaxWithLoss")
class SoftmaxWithLossLayer(DistributionLoss):
    """loss = -sum(log softmax(x)[label]) / divisor, with no cap; dx = (softmax(x) - onehot(label)) / divisor.

    A second top takes the probabilities, and passes no gradient back.
    """

    traits = replace(DistributionLoss.traits, tops=(1, 2), labels=(1,))


@register_layer("NLLLoss")
class NLLLossLayer(DistributionLoss):
    """loss = -sum(x[label]) / divisor, where x holds log-probabilities."""

    traits = replace(DistributionLoss.traits, labels=(1,))
    settings_field = "nll_loss_param"
    _from_logits = False


@register_layer("SoftmaxCrossEntropyLoss")
class SoftmaxCrossEntropyLossLayer(DistributionLoss):
    """loss = -sum(t * log softmax(x)) / divisor, by default the batch size. As in MyCaffe, t may be labels."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        outer, channels, inner = Extent.around(shape, class_axis(self.settings, shape))
        if channels > 1 and bottom[1].shape != shape and bottom[1].count == outer * inner:
            self.traits = replace(self.traits, labels=(1,))

    def _divisor(self, extent: Extent) -> float | None:
        return loss_divisor(self.layer_param.loss_param, extent, default="BATCH_SIZE")


@register_layer("SoftmaxCrossEntropy2Loss")
class SoftmaxCrossEntropy2LossLayer(DistributionLoss):
    """MyCaffe's SoftmaxWithLoss. With no `loss_param` at all, it divides by the batch size."""

    traits = replace(DistributionLoss.traits, labels=(1,))

    def _divisor(self, extent: Extent) -> float | None:
        default = "VALID" if self.layer_param.HasField("loss_param") else "BATCH_SIZE"
        return loss_divisor(self.layer_param.loss_param, extent, default)


@register_layer("KLDivLoss")
class KLDivLossLayer(DistributionLoss):
    """loss = sum(t * (log t - x) where t > 0) / divisor, for log-probabilities x; dx = -t / divisor."""

    settings_field = "kl_div_loss_param"
    _from_logits = False
    _dense_targets = "divergence"

    def _divisor(self, extent: Extent) -> float | None:
        if self.settings.HasField("size_average"):
            return max(extent.size, 1) if self.settings.size_average else 1
        return super()._divisor(extent)
