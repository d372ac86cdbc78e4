"""DetectionOutput in float32. It runs as the layer's prelude, inside the CUDA graph, and the layer reads its tables."""

from ... import ops
from ...devices.formats import FLOAT32
from ...devices.launch import Function, Launch, by_value
from ..kernel import Operands, Setting, TunedKernel, Unsupported

_THREADS = 512  # as in detection.cu
_MOST_SCORES = 2**24  # of an image, so that float32 holds any count of rows


class DetectionKernel(TunedKernel):
    op: ops.Detection

    def __init__(self, op: ops.Detection, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False
        if self.wide.element is not FLOAT32:
            raise Unsupported("its kernel for this layer is for float32")
        if op.priors * op.classes > _MOST_SCORES:
            raise Unsupported(f"it takes at most {_MOST_SCORES} scores for an image")

    def forward(self, io: Operands) -> list[Launch]:
        op, (images, rows, _) = self.op, io.saved[0].shape
        tried = op.priors if op.most_tried is None else min(op.priors, op.most_tried)
        kept, lists = min(tried, rows - 1), images * op.classes
        fields = op.priors, op.classes, op.box_classes, op.variance_in_target, op.clips, op.background, tried, kept
        rules, amounts = by_value(fields, "int32"), map(float, (op.least_score, op.threshold, op.eta))
        inputs = [io.read(value.data, self.wide) for value in io.bottom[:3]]
        keys = io.scratch(lists * op.priors, "uint64")
        found = io.scratch(4 * lists * kept, "float32"), io.scratch(lists * kept, "float32"), io.scratch(lists, "int32")
        suppress, gather = Function(__file__, "suppress", op.code), Function(__file__, "gather_detections", FLOAT32)
        return [
            suppress.bind(lists, _THREADS, rules, *amounts, *inputs, keys, *found),
            gather.bind(images, _THREADS, rules, rows - 1, *found, io.write(io.saved[0].data, self.wide)),
        ]
