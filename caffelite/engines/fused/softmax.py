"""The softmax family in one launch a direction, for rows and for spatial layouts."""

import math
from typing import Any

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Extent, Format
from ...devices.launch import Launch
from ..kernel import AxisKernel, Operands, Setting, Unsupported
from .jobs import Job, gradient_job, loss_job, softmax_job
from .reduction import MOST_CHANNELS, bind_job, bind_loss, bind_total
from .regimes import choose


class _FamilyKernel(AxisKernel):
    def __init__(self, op: ops.AxisOp, setting: Setting) -> None:
        super().__init__(op, setting)
        if self.extent.channels > MOST_CHANNELS:
            raise Unsupported(f"its axis is longer than {MOST_CHANNELS}")

    def _softmax(self, io: Operands, x: Array, y: Array, log: bool) -> Launch:
        return bind_job(io, softmax_job(self.element, log), self.extent, first=x, output=y)


class SoftmaxKernel(_FamilyKernel):
    """FAST is computed as ACCURATE: the values are in registers anyway, so the maximum is free."""

    op: ops.Softmax

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        return [self._softmax(io, x, y, self.op.algorithm == "LOG")]

    def backward(self, io: Operands) -> list[Launch]:
        y, dy = io.read(io.top[0].data, self.format), io.read(io.top[0].diff, self.format)
        job = gradient_job(self.element, self.op.algorithm == "LOG")
        return [bind_job(io, job, self.extent, first=y, second=dy, output=io.write(io.bottom[0].diff, self.format))]


def worth_recalling(loss: Job, gradient: Job, extent: Extent) -> bool:
    """Whether the loss can leave its statistics, and the gradient would need several blocks to find them again."""
    leaves = choose(loss, extent, cuda.chip()).kernel in ("rows", "long_rows", "strips")
    return leaves and choose(gradient, extent, cuda.chip()).kernel in ("cluster_rows", "long_rows", "strips")


def _label_fields(io: Operands, labels: ops.Labels, wide: Format) -> dict[str, Any]:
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
            return {"first": x} | _label_fields(io, self.op.targets, self.wide)
        return {"first": x, "second": io.read(io.bottom[1].data, self.format)}

    def _recalls(self, io: Operands) -> bool:
        possible = self.op.from_logits and self.setting.backward and io.saved[1].count > 2
        return possible and worth_recalling(self._job("LOSS"), self._job("INPUT_GRADIENT"), self.extent)

    def forward(self, io: Operands) -> list[Launch]:
        inputs, saved = self._inputs(io), io.write(io.saved[1].data, self.wide)
        statistics = saved[2:] if self._recalls(io) else None
        loss, divisor = io.write(io.top[0].data, self.wide), io.write(io.saved[0].data, self.wide)
        add, totals = bind_loss(io, self._job("LOSS"), self.extent, statistics=statistics, **inputs)
        return [
            add,
            bind_total(totals, self.element.wide, self.op.divisor, statistics is not None, loss, divisor, saved),
            *(self._softmax(io, inputs["first"], io.write(value.data, self.format), False) for value in io.top[1:]),
        ]

    def backward(self, io: Operands) -> list[Launch]:
        inputs = self._inputs(io)
        inputs |= {"loss_weight": io.read(io.top[0].diff, self.wide), "divisor": io.read(io.saved[0].data, self.wide)}
        if self._recalls(io) and io.propagate_down[0]:
            saved = io.update(io.saved[1].data, self.wide)
            inputs["statistics"], output = saved[2:], io.write(io.bottom[0].diff, self.format)
            return [  # the first launch does nothing, unless another engine ran the forward pass
                bind_loss(io, self._job("LOSS"), self.extent, remembered=saved, **inputs)[0],
                bind_job(io, self._job("RECALLED_GRADIENT"), self.extent, output=output, **inputs),
            ]
        return [
            bind_job(io, self._job(result), self.extent, output=io.write(value.diff, self.format), **inputs)
            for result, value, wanted in zip(("INPUT_GRADIENT", "TARGET_GRADIENT"), io.bottom, io.propagate_down)
            if wanted
        ]
