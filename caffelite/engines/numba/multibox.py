"""MultiBoxLoss on CPU threads, an image to each."""

import numpy as np

from ... import ops
from ...devices.launch import Launch
from ..kernel import Operands, Setting
from .base import HostKernel, scratch
from .detection import CODES
from .kernels.arguments import Matching
from .threads import launch

_AS_IN_THE_OP = (
    *("classes", "object_class", "bars_crossing", "match_overlap", "negative_overlap", "negatives_per_positive"),
    *("variance_in_target", "inside_only", "smooth", "logistic", "location_weight", "scores_count"),
)


class MultiBoxKernel(HostKernel):
    op: ops.MultiBox

    def __init__(self, op: ops.MultiBox, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False

    def forward(self, io: Operands) -> list[Launch]:
        op, images = self.op, self.op.labels.images
        offsets, scores, priors, labels = (io.read(value.data, self.plain)[: value.count] for value in io.bottom)
        *gradients, divisor = (io.write(value.data, self.plain) for value in io.saved)
        loss, rows = io.write(io.top[0].data, self.plain), len(labels) // op.labels.COLUMNS
        boxes, starts = np.empty((rows, op.labels.COLUMNS), np.float32), np.empty(images + 1, np.int64)
        sums = np.empty((images, 2))
        arguments = Matching(
            offsets=offsets,
            scores=scores,
            priors=priors,
            boxes=boxes,
            starts=starts,
            box_overlaps=np.empty(rows, np.float32),
            box_priors=np.empty(rows, np.int64),
            matches=io.scratch(images * op.priors, "int64"),
            marks=io.scratch(images * op.priors, "int64"),
            hardness=scratch(io, images * op.priors),
            offset_gradients=gradients[0],
            score_gradients=gradients[1],
            sums=sums,
            prior_count=op.priors,
            background=op.labels.background,
            code=CODES[op.code],
            **{name: getattr(op, name) for name in _AS_IN_THE_OP},
        )

        def prepare() -> None:
            found = op.labels.boxes(labels)
            found = found if op.uses_difficult else found[found[:, 7] == 0]
            boxes[: len(found)], starts[:] = found, np.searchsorted(found[:, 0], np.arange(images + 1))
            for gradient in gradients:
                gradient.fill(0)

        def add_up() -> None:
            with np.errstate(all="ignore"):
                total, positives = sums.sum(axis=0)
                divisor[0] = op.divisor or max(positives, 1)
                loss[0] = total / divisor[0]

        return [prepare, launch(arguments, images), add_up]

    def backward(self, io: Operands) -> list[Launch]:
        weight, divisor = io.read(io.top[0].diff, self.plain), io.read(io.saved[2].data, self.plain)
        pairs = [
            (io.read(saved.data, self.plain)[: value.count], io.write(value.diff, self.plain)[: value.count])
            for value, saved, wanted in zip(io.bottom, io.saved, io.propagate_down)
            if wanted
        ]

        def scale() -> None:
            with np.errstate(all="ignore"):
                for gradient, diff in pairs:
                    np.multiply(gradient, weight[0] / max(divisor[0], 1), out=diff)

        return [scale]
