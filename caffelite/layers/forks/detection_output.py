import math

import numpy as np

from ... import ops
from ...blob import blob_of
from ...devices.formats import Array
from ...errors import CaffeliteError, ModelError, logger
from ...layer import Blobs, register_layer
from ...proto.schema import enum_name, optional
from ..base import ArrayLayer, Traits, peek, positive
from .boxes import DETECTION_COLUMNS, best_first, decode, prior_count, suppress, write_detections
from .checks import not_negative, peek_finite
from .result_files import ResultFiles


@register_layer("DetectionOutput")
class DetectionOutputLayer(ArrayLayer):
    """y[0, 0] = rows of (image, label, score, x1, y1, x2, y2): the priors plus the offsets, after NMS in each class.

    The bottoms are the offsets, the scores and the priors. Rows are ordered by image, label and falling score.
    """

    # A fourth bottom is the image, which SSD draws on.
    traits = Traits(
        bottoms=(3, 4), tops=(1, 1), labels=(2,), shape_only=(3,), tops_with_gradient=0, placement="host", row_axis=2
    )
    settings_field = "detection_output_param"
    has_prelude = True

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, nms = self.settings, self.settings.nms_param
        self._classes = positive("num_classes", settings.num_classes)
        self._box_classes = 1 if settings.share_location else self._classes
        self._code_type = enum_name(settings, "code_type")
        not_negative("nms_threshold", nms.nms_threshold)
        if not 0 < nms.eta <= 1:
            raise ModelError(f"eta must be above 0 and at most 1, not {nms.eta:g}")
        self._least_score = optional(settings, "confidence_threshold", -math.inf)
        if math.isnan(self._least_score):
            raise ModelError("confidence_threshold is not a number")
        limits = optional(nms, "top_k", -1), settings.keep_top_k
        self._per_class, self._per_image = (None if limit < 0 else limit for limit in limits)
        if settings.visualize:
            logger.warning("layer %r: visualize is ignored; the detections are in its top", self.layer_param.name)
        self.reshape(bottom, top)  # which bounds num_classes
        self._files = self._result_files() if settings.save_output_param.output_directory else None
        self.carried_values = [self._files.pictures.position] if self._files else ()
        top[0].reshape(1, 1, 1, DETECTION_COLUMNS)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._priors = prior_count(bottom[0], bottom[1], bottom[2], self._classes, self._box_classes)
        limits = self._per_image, self._classes * min(self._priors, self._per_class or self._priors)
        rows = min(limit for limit in limits if limit is not None)
        self.save_for_backward((bottom[0].shape[0], 1 + rows, DETECTION_COLUMNS - 1))

    def _result_files(self) -> ResultFiles | None:
        """Published deploy prototxts name files on their authors' machines, and must run all the same."""
        labels = [label for label in range(self._classes) if label != self.settings.background_label_id]
        try:
            return ResultFiles(self.settings.save_output_param, labels)
        except CaffeliteError as error:
            logger.warning("layer %r: save_output_param is ignored: %s", self.layer_param.name, error)
            return None

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        tables = peek(blob_of(self.saved_values[0])) if self.on_gpu else None
        with np.errstate(all="ignore"):  # a box may grow to infinity, as it does in SSD
            if tables is None or tables[:, 0, 0].min() < 0:  # then the host says which value is not finite
                images = self._on_host(bottom)
            else:
                images = [table[1 : 1 + int(table[0, 0])] for table in tables]
            write_detections(top[0], images)
            if self._files:
                self._files.add(images)

    def _on_host(self, bottom: Blobs) -> list[Array]:
        num = bottom[0].shape[0]
        offsets = peek_finite(bottom[0], "offsets").reshape(num, self._priors, self._box_classes, 4)
        scores = peek_finite(bottom[1], "scores").reshape(num, self._priors, self._classes)
        priors, variances = peek_finite(bottom[2], "priors").reshape(2, self._priors, 1, 4)
        if not self.settings.variance_encoded_in_target:
            offsets = offsets * variances
        return [self._detect(priors[:, 0], *image) for image in zip(offsets, scores)]

    def _decode(self, priors: Array, offsets: Array) -> Array:
        boxes = decode(self._code_type, priors, offsets)
        return boxes.clip(0, 1) if self.settings.clip else boxes

    def _detect(self, priors: Array, offsets: Array, scores: Array) -> Array:
        """One image's rows of (label, score, box)."""
        if self.offered_kernel:
            rows = self.offered_kernel(priors, offsets, scores)
            return rows[np.sort(best_first(rows[:, 1], self._per_image))]
        nms, least = self.settings.nms_param, self._least_score
        found = [np.empty((0, DETECTION_COLUMNS - 1))]
        for label, column in enumerate(np.ascontiguousarray(scores.T)):
            candidates = np.flatnonzero(column > least)
            if label == self.settings.background_label_id or not len(candidates):
                continue
            candidates = candidates[best_first(column[candidates], self._per_class)]
            boxes = self._decode(priors[candidates], offsets[candidates, label % self._box_classes])
            kept = suppress(boxes, nms.nms_threshold, self._per_image, nms.eta)
            found.append(np.column_stack([np.full(len(kept), label), column[candidates[kept]], boxes[kept]]))
            if self._per_image and sum(map(len, found)) >= self._per_image:
                # Once the image has enough, later classes need only look at scores that would displace a row.
                rows = np.concatenate(found)
                best = best_first(rows[:, 1], self._per_image)
                found, least = [rows[np.sort(best)]], float(rows[best[-1], 1])
        return np.concatenate(found)

    def op(self) -> ops.Op:
        settings, nms = self.settings, self.settings.nms_param
        rules = settings.clip, settings.background_label_id, self._least_score, nms.nms_threshold, nms.eta
        sizes = self._priors, self._classes, self._box_classes, settings.variance_encoded_in_target
        return ops.Detection(*sizes, self._code_type, *rules, self._per_class, self._per_image)
