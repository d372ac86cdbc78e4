"""DetectionOutput. Its top's shape depends on the data, so the layer runs itself and calls this kernel."""

import numpy as np

from ... import ops
from ...devices.formats import Array
from ..kernel import Setting
from .base import HostKernel
from .kernels.arguments import CENTER_SIZE, CORNER, CORNER_SIZE, DETECTION, Boxes
from .threads import launch

CODES = {"CORNER": CORNER, "CENTER_SIZE": CENTER_SIZE, "CORNER_SIZE": CORNER_SIZE}


class DetectionKernel(HostKernel):
    op: ops.Detection

    def __init__(self, op: ops.Detection, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False

    def __call__(self, priors: Array, offsets: Array, scores: Array) -> Array:
        op, (count, box_classes, _), classes = self.op, offsets.shape, scores.shape[1]
        tried = min(count, count if op.most_tried is None else op.most_tried)
        kept = min(tried, tried if op.most_kept is None else op.most_kept)
        rows, counts = np.empty((classes, kept, DETECTION), np.float32), np.empty(classes, np.int64)
        priors, offsets, scores = map(np.ascontiguousarray, (priors, offsets, scores))
        arrays = priors, offsets, scores, np.empty((classes, count), np.int64), rows, counts
        rules = CODES[op.code], op.clips, op.background, op.least_score, op.threshold, op.eta
        launch(Boxes(*arrays, count, classes, box_classes, tried, kept, *rules), classes)()
        return rows[np.arange(kept) < counts[:, None]]
