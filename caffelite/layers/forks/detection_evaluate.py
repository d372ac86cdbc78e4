import numpy as np

from ... import ops
from ...devices.formats import Array
from ...errors import DataError, ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, peek, positive
from .boxes import DETECTION_COLUMNS, batch_size_of, overlaps, rows_in
from .pictures import Pictures

VERDICT_COLUMNS = 5
_MOST_IMAGES = 2**22


@register_layer("DetectionEvaluate")
class DetectionEvaluateLayer(ArrayLayer):
    """Tells true detections from false ones, given DetectionOutput's rows and those of `ops.BoxLabels`.

    y[0, 0] = a row of (-1, class, its boxes, -1, -1) for each class but the background; then rows of
    (image, class, score, true, false), by image, class and falling score.
    """

    traits = Traits(bottoms=(2, 2), tops=(1, 1), labels=(0, 1), tops_with_gradient=0, placement="host", row_axis=2)
    settings_field = "detection_evaluate_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        positive("num_classes", settings.num_classes)
        if not 0 < settings.overlap_threshold <= 1:
            raise ModelError(f"overlap_threshold must be above 0 and at most 1, not {settings.overlap_threshold:g}")
        self._pictures = Pictures(settings) if settings.name_size_file else None
        self.carried_values = [self._pictures.position] if self._pictures else ()
        objects = settings.num_classes - (settings.background_label_id < settings.num_classes)
        top[0].reshape(1, 1, objects, VERDICT_COLUMNS)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        rows_in(bottom[0], "detections", DETECTION_COLUMNS)
        self._rows = rows_in(bottom[1], "labels", ops.BoxLabels.COLUMNS)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        settings, batch = self.settings, batch_size_of(bottom[0])
        labels = ops.BoxLabels(self._rows, batch or _MOST_IMAGES, settings.num_classes, settings.background_label_id)
        boxes, found = labels.boxes(peek(bottom[1])), peek(bottom[0]).reshape(-1, DETECTION_COLUMNS)
        self._check(found, labels)
        batch = batch or int(max(found[:, 0].max(initial=0), boxes[:, 0].max(initial=0))) + 1
        found = found[(found[:, 0] != -1) & (found[:, 1] != -1)]
        found = found[np.lexsort((-found[:, 2], found[:, 1], found[:, 0]))]

        counted = boxes if settings.evaluate_difficult_gt else boxes[boxes[:, 7] == 0]
        counts = np.full((settings.num_classes, VERDICT_COLUMNS), -1.0)
        counts[:, 1], counts[:, 2] = range(len(counts)), np.bincount(counted[:, 1].astype(int), minlength=len(counts))
        tables = [counts[counts[:, 1] != settings.background_label_id]]
        places = self._pictures.take(batch) if self._pictures else []
        for image in np.unique(found[:, 0]).astype(int):
            own_found, own_boxes = found[found[:, 0] == image], boxes[boxes[:, 0] == image]
            if self._pictures:
                for rows in own_found, own_boxes:
                    rows[:, 3:7] = self._pictures.in_pixels(places[image], rows[:, 3:7])
            tables.append(np.column_stack([own_found[:, :3], *self._verdicts(own_found, own_boxes)]))
        table = np.concatenate(tables)
        top[0].reshape(1, 1, *table.shape)
        top[0].data[...] = table

    def _check(self, found: Array, labels: ops.BoxLabels) -> None:
        for values, noun, count in (found[:, 0], "image", labels.images), (found[:, 1], "class", labels.classes):
            if not (fit := (values >= -1) & (values < count) & (values == np.floor(values))).all():
                raise DataError(f"a detection has {noun} {values[~fit][0]:g}, not a whole number from 0 to {count - 1}")
        if (found[:, 1] == labels.background).any():
            raise DataError(f"a detection has class {labels.background}, which is the background_label_id")

    def _verdicts(self, found: Array, boxes: Array) -> tuple[Array, Array]:
        """A detection's box is the one of its class that it overlaps most, even if a better detection has used it."""
        true = np.zeros(len(found), bool)
        if not len(boxes):
            return true, ~true
        with np.errstate(all="ignore"):
            shared = overlaps(found[:, 3:7], boxes[:, 3:7], inclusive=bool(self._pictures))
        shared = np.where((found[:, 1:2] == boxes[:, 1]) & (shared > 0), shared, 0)
        nearest, hits = shared.argmax(axis=1), shared.max(axis=1) >= self.settings.overlap_threshold
        ignored = hits & (boxes[nearest, 7] != 0) & (not self.settings.evaluate_difficult_gt)
        contenders = np.flatnonzero(hits & ~ignored)
        true[contenders[np.unique(nearest[contenders], return_index=True)[1]]] = True
        return true, ~true & ~ignored
