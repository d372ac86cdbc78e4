from ... import ops
from ...blob import Value
from ...devices.formats import FLOAT64, Array, Extent
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, canonical_axis, positive
from ..labels import check_label_count, read_labels


@register_layer("SegAccuracy")
class SegAccuracyLayer(ArrayLayer):
    """The share of pixels that are right, the mean recall of the classes present, and the mean IoU of all classes.

    As in DeepLab, a class that is neither present nor predicted has an IoU of 1. A pixel with a NaN score is wrong.
    """

    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="neither", labels=(1,), tops_with_gradient=0)
    settings_field = "seg_accuracy_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if not self.settings.reset:
            self.carried_values = [Value(FLOAT64, (3, bottom[0].shape[canonical_axis(1, bottom[0].shape)]))]

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, labels = bottom[0].shape, bottom[1].shape
        self._extent = extent = Extent.around(shape, canonical_axis(1, shape))
        if len(shape) == len(labels) == 4 and shape[2:] != labels[2:]:
            raise ModelError(f"scores of shape {shape} need label maps of their height and width, not {labels}")
        check_label_count(shape, extent, bottom[1])
        for totals in self.carried_values:
            if totals.shape[1] != extent.channels:
                raise ModelError(f"has counts for {totals.shape[1]} classes, but scores of shape {shape}")
        classes, ignored = positive("the number of classes", extent.channels), self.settings.ignore_label
        self._labels = ops.Labels(classes, ignored[0] if ignored else None, settings=self.settings_field)
        top[0].reshape(1, 1, 1, 3)

    def _counts(self, bottom: Blobs) -> Array:
        """For each class: the pixels that are right, that have it as their label, and that are given it."""
        xp, scores, given = self.xp, bottom[0].data.reshape(self._extent), bottom[1].data
        counts = xp.zeros((3, self._extent.channels))
        if not scores.size:
            return counts
        for ignored in self.settings.ignore_label[1:]:
            given = xp.where(given == ignored, self._labels.ignored, given)
        labels, counted = (array.ravel() for array in read_labels(xp, given, self._extent, self._labels))
        predicted, answered = scores.argmax(axis=1).ravel(), counted & ~xp.isnan(scores).any(axis=1).ravel()
        rows = (labels, answered & (predicted == labels)), (labels, counted), (predicted, answered)
        for row, (classes, chosen) in enumerate(rows):
            counts[row] = xp.bincount(classes, weights=chosen.astype(float), minlength=self._extent.channels)
        return counts

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, counts = self.xp, self._counts(bottom)
        for totals in self.carried:
            totals.data[...] += counts
            counts = totals.data
        right, labelled, predicted = counts
        either = labelled + predicted - right
        results = top[0].data.reshape(3)
        results[0] = right.sum() / xp.maximum(labelled.sum(), 1)
        results[1] = (right / xp.maximum(labelled, 1)).sum() / xp.maximum((labelled > 0).sum(), 1)
        results[2] = xp.where(either > 0, right / xp.maximum(either, 1), 1).mean()
