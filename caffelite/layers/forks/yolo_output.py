"""The output layers of MobileNet-YOLO, which write rows as DetectionOutput does."""

from collections.abc import Sequence

import numpy as np

from ...devices.formats import Array
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ANY, ArrayLayer, Traits, image_shape, positive, sigmoid
from .boxes import DETECTION_COLUMNS, best_first, corners, suppress, write_detections
from .checks import all_positive, not_negative, peek_finite

_BOX_CHANNELS = 5  # x, y, width, height and objectness; the classes follow


class _YoloOutput(ArrayLayer):
    """Each bottom is a grid with `num_box` predictions in a cell. Labels start at 1, and NMS ignores them."""

    traits = Traits(bottoms=(1, ANY), tops=(1, 1), tops_with_gradient=0, placement="host", row_axis=2)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        self._boxes = positive("num_box", settings.num_box)
        self._channels = _BOX_CHANNELS + positive("num_classes", settings.num_classes)
        self._least_score = not_negative("confidence_threshold", settings.confidence_threshold)
        # Here an overlap that equals the threshold suppresses too.
        self.most_overlap = float(np.nextafter(np.float32(not_negative("nms_threshold", settings.nms_threshold)), -1))
        biases = all_positive("biases", settings.biases)
        if len(biases) % 2:
            raise ModelError(f"has {len(biases)} biases; they must be pairs of width and height")
        self.anchors = self._anchors_in_cells(np.reshape(biases, (-1, 2)), len(bottom))
        top[0].reshape(1, 1, 1, DETECTION_COLUMNS)

    def _anchors_in_cells(self, biases: Array, grids: int) -> Array:
        """(grids, num_box, 2)"""
        raise NotImplementedError

    def _candidates(self, objectness: Array, logits: Array) -> tuple[Array, Array, Array]:
        """The prediction, class and score of all that pass the confidence threshold."""
        raise NotImplementedError

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        wanted = image_shape(bottom[0])[0], self._boxes * self._channels
        for blob in bottom:
            if image_shape(blob)[:2] != wanted:
                raise ModelError(f"num_box and num_classes need bottoms whose shapes start {wanted}, not {blob.shape}")

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        grids = [peek_finite(blob, "predictions") for blob in bottom]
        with np.errstate(all="ignore"):
            write_detections(top[0], [self._detect(image) for image in zip(*grids)])

    def _detect(self, grids: Sequence[Array]) -> Array:
        rows = np.concatenate([self._decode(grid, anchors) for grid, anchors in zip(grids, self.anchors)])
        rows = rows[best_first(rows[:, 1])]
        return rows[suppress(rows[:, 2:], self.most_overlap)]

    def _decode(self, grid: Array, anchors: Array) -> Array:
        height, width = grid.shape[1:]
        predictions = grid.transpose(1, 2, 0).reshape(-1, self._channels)
        chosen, classes, scores = self._candidates(sigmoid(np, predictions[:, 4]), predictions[:, _BOX_CHANNELS:])
        cell, anchor = np.divmod(chosen, self._boxes)
        centres = np.column_stack([cell % width, cell // width]) + sigmoid(np, predictions[chosen, :2])
        boxes = corners(centres, np.exp(predictions[chosen, 2:4]) * anchors[anchor]) / ((width, height) * 2)
        return np.column_stack([classes + 1, scores, boxes])


@register_layer("YoloDetectionOutput")
class YoloDetectionOutputLayer(_YoloOutput):
    """score = sigmoid(objectness) * max(softmax(classes)); box = (cell + sigmoid(xy), exp(wh) * bias) / grid size."""

    settings_field = "yolo_detection_output_param"

    def _anchors_in_cells(self, biases: Array, grids: int) -> Array:
        if len(biases) < self._boxes:
            raise ModelError(f"num_box {self._boxes} needs {2 * self._boxes} biases, not {biases.size}")
        return np.stack([biases[: self._boxes]] * grids)

    def _candidates(self, objectness: Array, logits: Array) -> tuple[Array, Array, Array]:
        scores = objectness / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        chosen = np.flatnonzero(scores >= self._least_score)
        return chosen, logits[chosen].argmax(axis=1), scores[chosen]


@register_layer("Yolov3DetectionOutput")
class Yolov3DetectionOutputLayer(_YoloOutput):
    """score = sigmoid(objectness) * sigmoid(class); box = (cell + sigmoid(xy), exp(wh) * bias / scale) / grid size."""

    settings_field = "yolov3_detection_output_param"

    def _anchors_in_cells(self, biases: Array, grids: int) -> Array:
        mask, scales = list(self.settings.mask), all_positive("anchors_scale", self.settings.anchors_scale)
        if self.settings.mask_group_num != grids or len(scales) < grids or len(mask) != grids * self._boxes:
            raise ModelError(
                f"{grids} bottoms need mask_group_num {grids}, {grids} anchors_scale and {grids * self._boxes} mask "
                f"values, not {self.settings.mask_group_num}, {len(scales)} and {len(mask)}"
            )
        if max(mask) >= len(biases):
            raise ModelError(f"mask {max(mask)} is not one of the {len(biases)} pairs of biases")
        return biases[mask].reshape(grids, self._boxes, 2) / np.reshape(scales[:grids], (grids, 1, 1))

    def _candidates(self, objectness: Array, logits: Array) -> tuple[Array, Array, Array]:
        likely = np.flatnonzero(objectness > self._least_score)
        scores = objectness[likely, None] * sigmoid(np, logits[likely])
        chosen, classes = np.nonzero(scores > self._least_score)
        return likely[chosen], classes, scores[chosen, classes]
