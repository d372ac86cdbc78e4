"""R-FCN's online hard example mining: two losses that also give each ROI's part, and the layer that picks by it."""

from dataclasses import replace

from ... import ops
from ...devices.formats import Extent, Shape
from ...errors import DataError, ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, canonical_axis, positive
from ..softmax_loss import SoftmaxWithLossLayer
from .smooth_l1_loss import SmoothL1LossLayer


def _four_axes(shape: Shape) -> Shape:
    return shape + (1,) * (4 - len(shape))


def _one_channel(shape: Shape) -> Shape:
    return _four_axes((shape[0], 1, *shape[2:]))


@register_layer("SoftmaxWithLossOHEM")
class SoftmaxWithLossOHEMLayer(SoftmaxWithLossLayer):
    """SoftmaxWithLoss. A third top, of the labels' shape, takes each one's undivided loss, and passes no gradient."""

    traits = replace(SoftmaxWithLossLayer.traits, tops=(1, 3))

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        for blob in top[2:]:
            blob.reshape(bottom[1].shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        super().forward(bottom, top[:2])
        for blob in top[2:]:
            blob.data[...] = self._maths(bottom).terms().sum(axis=1).reshape(blob.shape)

    def op(self) -> ops.Op | None:
        return super().op() if len(self.layer_param.top) < 3 else None


@register_layer("SmoothL1LossOHEM")
class SmoothL1LossOHEMLayer(SmoothL1LossLayer):
    """SmoothL1Loss with inside weights. A second top takes the undivided sums over axis 1, and passes no gradient."""

    traits = replace(SmoothL1LossLayer.traits, bottoms=(2, 3), tops=(1, 2), tops_with_gradient=1)
    _normalization = "VALID"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        self._extent = Extent.around(bottom[0].shape, canonical_axis(1, bottom[0].shape))
        for blob in top[1:]:
            blob.reshape(_one_channel(bottom[0].shape))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        errors = self._errors(bottom)
        top[0].data[...] = errors.sum(dtype=float) / self._divisor
        for blob in top[1:]:
            blob.data[...] = errors.reshape(self._extent).sum(axis=1).reshape(blob.shape)


@register_layer("BoxAnnotatorOHEM")
class BoxAnnotatorOHEMLayer(ArrayLayer):
    """From ROIs, their losses, labels and box weights: the labels and weights of each image's hardest `roi_per_img`.

    The others get `ignore_label` and weights of 0. Of equal losses the earlier wins, and NaN is the hardest of all.
    """

    traits = Traits(bottoms=(4, 4), tops=(2, 2), backward_reads="neither", labels=(0, 1, 2, 3), tops_with_gradient=0)
    settings_field = "box_annotator_ohem_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        positive("roi_per_img", self.settings.roi_per_img)
        rois, losses, labels, weights = (_four_axes(blob.shape) for blob in bottom)
        if rois[1] != 5 or not _one_channel(rois) == losses == labels == _one_channel(weights):
            raise ModelError(
                "needs ROIs of shape (count, 5), and for each a loss, a label and a row of weights; the shapes are "
                + ", ".join(str(blob.shape) for blob in bottom)
            )
        top[0].reshape(labels)
        top[1].reshape(weights)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, (rois, losses, labels, weights) = self.xp, (blob.data.reshape(_four_axes(blob.shape)) for blob in bottom)
        images, losses = rois[:, 0].ravel(), losses.ravel()
        good = xp.isfinite(images) & (images >= 0) & (images == xp.floor(images))
        if not good.all():
            at = int(good.argmin())
            raise DataError(f"ROI {at} starts with {float(images[at]):g}, which is not the index of an image")
        order = xp.argsort(-xp.where(xp.isnan(losses), xp.inf, losses), kind="stable")
        order = order[xp.argsort(images[order], kind="stable")]
        kept, grouped = xp.zeros(len(order), bool), images[order]
        kept[order] = xp.arange(len(order)) - xp.searchsorted(grouped, grouped) < self.settings.roi_per_img
        top[0].data[...] = xp.where(kept.reshape(labels.shape), labels, self.settings.ignore_label)
        top[1].data[...] = xp.where(kept.reshape(labels.shape), weights, 0)
