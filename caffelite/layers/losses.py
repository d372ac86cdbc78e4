"""The losses outside the softmax family."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from .. import ops
from ..blob import Blob
from ..devices.formats import Array, Extent, Shape
from ..errors import DataError, ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import enum_name, optional
from ..proto.weights import read_blob_file
from .base import ArrayLayer, Traits, canonical_axis, sigmoid
from .labels import check_label_count, loss_divisor, read_labels
from .softmax import channel_sum, log_softmax

_SMALLEST_PROBABILITY = 1e-20
_SMALLEST_DISTANCE = 1e-4  # Caffe adds this below the line of ContrastiveLoss's gradient


def common_shape(bottom: Blobs) -> Shape:
    """For a PointwiseLoss."""
    return bottom[0].shape if all(blob.shape == bottom[0].shape for blob in bottom) else (bottom[0].count,)


class _Loss(ArrayLayer):
    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="bottom", is_loss=True, tops_with_gradient=1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        if not bottom[0].shape or bottom[0].shape[:1] != bottom[1].shape[:1]:
            raise ModelError(f"needs two batches of one size, not shapes {bottom[0].shape} and {bottom[1].shape}")
        self._rows = bottom[0].shape[0], math.prod(bottom[0].shape[1:])
        self._items, self._shape = max(self._rows[0], 1), common_shape(bottom)
        top[0].reshape()


def _check_same_count(first: Blob, second: Blob) -> None:
    if first.count != second.count:
        raise ModelError(f"its bottoms of shapes {first.shape} and {second.shape} must hold equally many values")


@register_layer("EuclideanLoss")
class EuclideanLossLayer(_Loss):
    """loss = sum((a - b) ** 2) / (2 * num)."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        _check_same_count(bottom[0], bottom[1])

    def _gaps(self, bottom: Blobs) -> Array:
        return bottom[0].data.reshape(self._rows) - bottom[1].data.reshape(self._rows)

    def _pull(self, bottom: Blobs, propagate_down: Sequence[bool], gradient: Array) -> None:
        for blob, wanted, sign in zip(bottom, propagate_down, (1, -1)):
            if wanted:
                blob.diff.reshape(self._rows)[...] = sign * gradient

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = (self._gaps(bottom) ** 2).sum(dtype=float) / (2 * self._items)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        self._pull(bottom, propagate_down, self._gaps(bottom) * (top[0].diff / self._items))

    def op(self) -> ops.Op | None:
        return ops.PointwiseLoss("SQUARE", self._shape, self._items)


@register_layer("ContrastiveLoss")
class ContrastiveLossLayer(EuclideanLossLayer):
    """loss = sum(d ** 2 if similar else max(margin - d, 0) ** 2) / (2 * num), for the distances d between pairs.

    `legacy_version` takes max(margin - d ** 2, 0) for the second term.
    """

    traits = replace(_Loss.traits, bottoms=(3, 3), labels=(2,))
    settings_field = "contrastive_loss_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        if bottom[2].count != self._rows[0]:
            raise ModelError(f"{self._rows[0]} pairs need one label each, not labels of shape {bottom[2].shape}")

    def _terms(self, bottom: Blobs) -> tuple[Array, Array]:
        """Each pair's loss, and half its slope against the squared distance."""
        xp, margin = self.xp, self.settings.margin
        squares, similar = (self._gaps(bottom) ** 2).sum(axis=1), abs(bottom[2].data.reshape(-1)) >= 1
        if self.settings.legacy_version:
            loss = xp.maximum(margin - squares, 0)
            slope = -xp.sign(loss)
        else:
            shortfall = xp.maximum(margin - xp.sqrt(squares), 0)
            loss, slope = shortfall**2, -shortfall / (xp.sqrt(squares) + _SMALLEST_DISTANCE)
        return xp.where(similar, squares, loss), xp.where(similar, 1, slope)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = self._terms(bottom)[0].sum(dtype=float) / (2 * self._items)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        factors = self._terms(bottom)[1] * (top[0].diff / self._items)
        self._pull(bottom, propagate_down, self._gaps(bottom) * factors[:, None])

    def op(self) -> None:
        return None


class _LabelledLoss(_Loss):
    """A loss with one class index for each item."""

    traits = replace(_Loss.traits, labels=(1,))

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        check_label_count(bottom[0].shape, Extent(*self._rows, 1), bottom[1])

    def _one_hot(self, bottom: Blobs) -> Array:
        labels, _ = read_labels(self.xp, bottom[1].data, Extent(*self._rows, 1), ops.Labels(self._rows[1]))
        return labels[:, 0] == self.xp.arange(self._rows[1])


@register_layer("HingeLoss")
class HingeLossLayer(_LabelledLoss):
    """loss = sum(max(1 - t * x, 0) ** p) / num, where t is 1 for the label's class and -1 elsewhere; p is 1 or 2."""

    settings_field = "hinge_loss_param"

    def _margins(self, bottom: Blobs) -> tuple[Array, Array]:
        x = bottom[0].data.reshape(self._rows)
        signs = (1 - 2 * self._one_hot(bottom)).astype(x.dtype)
        return self.xp.maximum(1 + signs * x, 0), signs

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = (self._margins(bottom)[0] ** self.settings.norm).sum(dtype=float) / self._items

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        margins, signs = self._margins(bottom)
        slopes = self.xp.sign(margins) if enum_name(self.settings, "norm") == "L1" else 2 * margins
        bottom[0].diff.reshape(self._rows)[...] = slopes * signs * (top[0].diff / self._items)

    def op(self) -> ops.Op:
        term: Literal["HINGE", "SQUARED_HINGE"] = "HINGE" if self.settings.norm == 1 else "SQUARED_HINGE"
        return ops.PointwiseLoss(term, self._rows, self._items, labels=ops.Labels(self._rows[1]))


@register_layer("MultinomialLogisticLoss")
class MultinomialLogisticLossLayer(_LabelledLoss):
    """loss = -sum(log p[label]) / num, for probabilities p, which count as at least 1e-20."""

    def _floored(self, bottom: Blobs) -> Array:
        return self.xp.maximum(bottom[0].data.reshape(self._rows), _SMALLEST_PROBABILITY)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        logs = self.xp.where(self._one_hot(bottom), self.xp.log(self._floored(bottom)), 0)
        top[0].data[...] = -logs.sum(dtype=float) / self._items

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        slopes = -top[0].diff / self._items / self._floored(bottom)
        bottom[0].diff.reshape(self._rows)[...] = self.xp.where(self._one_hot(bottom), slopes, 0)

    def op(self) -> ops.Op:
        return ops.PointwiseLoss(
            "LOG", self._rows, self._items, _SMALLEST_PROBABILITY, labels=ops.Labels(self._rows[1])
        )


@register_layer("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLossLayer(_Loss):
    """loss = -sum(t * log p + (1 - t) * log(1 - p)) / divisor, for p = sigmoid(x). The divisor defaults to num.

    With `class_balanced`, t is 0 or 1, and each term is weighted by the other class's share of its item, as in HED.
    """

    traits = replace(_Loss.traits, labels=(1,))

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        _check_same_count(bottom[0], bottom[1])
        settings = self.layer_param.loss_param
        self._ignored = optional(settings, "ignore_label")
        self._divisor = loss_divisor(settings, Extent(self._rows[0], 1, self._rows[1]), default="BATCH_SIZE")

    def _balance(self, targets: Array) -> Array:
        xp, t = self.xp, targets.reshape(self._rows)
        counted = xp.ones(t.shape, bool) if self._ignored is None else xp.trunc(t) != self._ignored
        if (bad := counted & (t != 0) & (t != 1)).any():
            raise DataError(ops.PointwiseLoss.unbalanced(float(t[bad][0])))
        ones = (counted & (t == 1)).sum(axis=1, keepdims=True) / xp.maximum(counted.sum(axis=1, keepdims=True), 1)
        return xp.where(t == 1, 1 - ones, ones).astype(t.dtype).reshape(targets.shape)

    def _counted_share(self, terms: Array, targets: Array) -> Array:
        if self.layer_param.loss_param.class_balanced:
            terms = terms * self._balance(targets)
        if self._ignored is None:
            return terms / self._divisor
        counted = self.xp.trunc(targets) != self._ignored
        return self.xp.where(counted, terms, 0) / (self._divisor or self.xp.maximum(counted.sum(), 1))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, t = bottom[0].data, bottom[1].data.reshape(bottom[0].shape)
        weights = (x >= 0) - t
        terms = self.xp.where(weights == 0, 0, x * weights) + self.xp.log1p(self.xp.exp(-abs(x)))
        top[0].data[...] = self._counted_share(terms, t).sum(dtype=float)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x, t = bottom[0].data, bottom[1].data.reshape(bottom[0].shape)
        bottom[0].diff[...] = self._counted_share(sigmoid(self.xp, x) - t, t) * top[0].diff

    def op(self) -> ops.Op:
        balanced = self._items * self.layer_param.loss_param.class_balanced
        return ops.PointwiseLoss("LOGISTIC", self._shape, self._divisor, ignored=self._ignored, balanced=balanced)


@register_layer("InfogainLoss")
class InfogainLossLayer(ArrayLayer):
    """loss = -sum(H[label, k] * log softmax(x)[k]) / divisor. A second top takes the probabilities.

    The matrix H is a third bottom, or the blob in the file `source`.
    """

    traits = replace(_Loss.traits, bottoms=(2, 3), tops=(1, 2), labels=(1, 2))
    settings_field = "infogain_loss_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if len(bottom) == 2 and not self.settings.source:
            raise ModelError("needs its matrix, as a third bottom or in infogain_loss_param { source }")
        self._stored = read_blob_file(self.settings.source) if len(bottom) == 2 else None

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, settings = bottom[0].shape, self.layer_param.loss_param
        self._extent = extent = Extent.around(shape, canonical_axis(self.settings.axis, shape))
        check_label_count(shape, extent, bottom[1])
        matrix = bottom[2].shape if self._stored is None else self._stored.shape
        if not extent.channels or math.prod(matrix) != extent.channels**2:
            raise ModelError(f"its {extent.channels} classes need a square matrix of that side, not shape {matrix}")
        self._labels = ops.Labels(extent.channels, optional(settings, "ignore_label"), settings="loss_param")
        self._divisor = loss_divisor(settings, extent)
        for blob, top_shape in zip(top, [(), shape]):
            blob.reshape(top_shape)

    def _logs_and_targets(self, bottom: Blobs) -> tuple[Array, Array]:
        """The targets are already divided."""
        xp, classes, x = self.xp, self._extent.channels, bottom[0].data.reshape(self._extent)
        matrix = bottom[2].data if self._stored is None else xp.asarray(self._stored, x.dtype)
        labels, counted = read_labels(xp, bottom[1].data, self._extent, self._labels)
        rows = matrix.reshape(classes, classes)[labels[:, 0]].swapaxes(1, 2)
        return log_softmax(xp, x), xp.where(counted, rows, 0) / (self._divisor or xp.maximum(counted.sum(), 1))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        logs, targets = self._logs_and_targets(bottom)
        top[0].data[...] = -self.xp.where(targets == 0, 0, targets * logs).sum(dtype=float)
        for blob in top[1:]:
            blob.data.reshape(self._extent)[...] = self.xp.exp(logs)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        logs, targets = self._logs_and_targets(bottom)
        bottom[0].diff.reshape(self._extent)[...] = (self.xp.exp(logs) * channel_sum(targets) - targets) * top[0].diff
