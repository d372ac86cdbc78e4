"""The softmax family in one launch a direction, for rows and for spatial layouts."""

import math
from typing import Any

from ... import ops
from ...devices.formats import Array, Element, Format
from ...devices.launch import Launch, template
from ..kernel import AxisKernel, Operands, Setting, Unsupported
from .reduction import MOST_CHANNELS, LossTotal, bind_job
from .regimes import Job


class _FamilyKernel(AxisKernel):
    def __init__(self, op: ops.AxisOp, setting: Setting) -> None:
        super().__init__(op, setting)
        if self.extent.channels > MOST_CHANNELS:
            raise Unsupported(f"its axis is longer than {MOST_CHANNELS}")

    def _softmax(self, io: Operands, x: Array, y: Array, log: bool) -> Launch:
        job = Job(template("SoftmaxForward", self.element, log), self.element, inputs=1)
        return bind_job(io, job, self.extent, first=x, output=y)


class SoftmaxKernel(_FamilyKernel):
    """FAST is computed as ACCURATE: the values are in registers anyway, so the maximum is free."""

    op: ops.Softmax

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        return [self._softmax(io, x, y, self.op.algorithm == "LOG")]

    def backward(self, io: Operands) -> list[Launch]:
        y, dy = io.read(io.top[0].data, self.format), io.read(io.top[0].diff, self.format)
        job = Job(template("SoftmaxBackward", self.element, self.op.algorithm == "LOG"), self.element, inputs=2)
        return [bind_job(io, job, self.extent, first=y, second=dy, output=io.write(io.bottom[0].diff, self.format))]


def loss_job(element: Element, targets: ops.Labels | str, from_logits: bool, result: str) -> Job:
    kind = targets.upper() if isinstance(targets, str) else "SMOOTHED_LABELS" if targets.smoothing else "LABELS"
    name = template("CrossEntropy", element, kind, from_logits, result)
    return Job(name, element, inputs=2 if isinstance(targets, str) else 1, writes=result != "LOSS")


def label_fields(io: Operands, labels: ops.Labels, wide: Format) -> dict[str, Any]:
    return {
        "labels": io.read(io.bottom[1].data, wide),
        "class_weights": io.constant(labels.class_weights, wide),
        "ignored": math.nan if labels.ignored is None else labels.ignored,
        "smoothing": labels.smoothing,
        "fault": io.fault(labels.complaint),
    }


class SoftmaxLossKernel(_FamilyKernel):
    op: ops.SoftmaxLoss

    def _job(self, result: str) -> Job:
        return loss_job(self.element, self.op.targets, self.op.from_logits, result)

    def _inputs(self, io: Operands) -> dict[str, Any]:
        x = io.read(io.bottom[0].data, self.format)
        if isinstance(self.op.targets, ops.Labels):
            return {"first": x} | label_fields(io, self.op.targets, self.wide)
        return {"first": x, "second": io.read(io.bottom[1].data, self.format)}

    def forward(self, io: Operands) -> list[Launch]:
        inputs, total = self._inputs(io), LossTotal(io, self._job("LOSS"))
        loss, divisor = io.write(io.top[0].data, self.wide), io.write(io.saved[0].data, self.wide)
        return [
            total.add(self.extent, **inputs),
            total.finish(self.op.divisor, loss, divisor),
            *(self._softmax(io, inputs["first"], io.write(value.data, self.format), False) for value in io.top[1:]),
        ]

    def backward(self, io: Operands) -> list[Launch]:
        inputs = self._inputs(io)
        inputs |= {"loss_weight": io.read(io.top[0].diff, self.wide), "divisor": io.read(io.saved[0].data, self.wide)}
        return [
            bind_job(io, self._job(result), self.extent, output=io.write(value.diff, self.format), **inputs)
            for result, value, wanted in zip(("INPUT_GRADIENT", "TARGET_GRADIENT"), io.bottom, io.propagate_down)
            if wanted
        ]
