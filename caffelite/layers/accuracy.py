from .. import ops
from ..devices.formats import Extent
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import optional
from .base import ArrayLayer, Traits, canonical_axis
from .labels import check_label_count, read_labels


@register_layer("Accuracy")
class AccuracyLayer(ArrayLayer):
    """The share of labels whose score is among the `top_k` best. A second top takes that share for each class.

    A tie counts against the label, and so does any NaN: a net that has diverged or collapsed scores 0.
    """

    traits = Traits(bottoms=(2, 2), tops=(1, 2), backward_reads="neither", labels=(1,), tops_with_gradient=0)
    settings_field = "accuracy_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        axis = canonical_axis(self.settings.axis, bottom[0].shape)
        self._extent = extent = Extent.around(bottom[0].shape, axis)
        check_label_count(bottom[0].shape, extent, bottom[1])
        if not 1 <= self.settings.top_k <= extent.channels:
            raise ModelError(f"top_k is {self.settings.top_k}; it must be from 1 to the {extent.channels} classes")
        self._labels = ops.Labels(extent.channels, optional(self.settings, "ignore_label"), settings="accuracy_param")
        self._accuracy = ops.Accuracy(bottom[0].shape, axis, self._labels, self.settings.top_k)
        for blob, shape in zip(top, [(), (extent.channels,)]):
            blob.reshape(shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, classes, scores = self.xp, self._extent.channels, bottom[0].data.reshape(self._extent)
        labels, counted = read_labels(xp, bottom[1].data, self._extent, self._labels)
        own = xp.take_along_axis(scores, labels, axis=1)
        rank = classes - (scores < own).sum(axis=1, keepdims=True)
        hits = counted & (rank <= self.settings.top_k) & (own == own)
        top[0].data[...] = hits.sum() / xp.maximum(counted.sum(), 1)
        for blob in top[1:]:
            of_class = labels == xp.arange(classes)[:, None]
            blob.data[...] = (of_class & hits).sum(axis=(0, 2)) / xp.maximum((of_class & counted).sum(axis=(0, 2)), 1)

    def op(self) -> ops.Op | None:
        return self._accuracy if len(self.layer_param.top) == 1 else None
