"""The softmax family on CPU threads."""

import numpy as np

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch
from ..kernel import AxisKernel, Operands, Setting, Unsupported
from .kernels.job import (
    DENSE,
    DIVERGENCE,
    INPUT_GRADIENT,
    LABELS,
    LOSS,
    SOFTMAX,
    SOFTMAX_GRADIENT,
    TARGET_GRADIENT,
    Job,
)
from .walk import Walk


class _FamilyKernel(AxisKernel):
    def _softmax(self, x: Array, y: Array, log: bool) -> Launch:
        return Walk(Job(SOFTMAX, has_max=True, log=log), self.extent, x, output=y).launch


class SoftmaxKernel(_FamilyKernel):
    """FAST is computed as ACCURATE."""

    op: ops.Softmax

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        return [self._softmax(x, y, self.op.algorithm == "LOG")]

    def backward(self, io: Operands) -> list[Launch]:
        y, dy = io.read(io.top[0].data, self.format), io.read(io.top[0].diff, self.format)
        job = Job(SOFTMAX_GRADIENT, has_max=False, log=self.op.algorithm == "LOG", targets=DENSE)
        return [Walk(job, self.extent, y, dy, io.write(io.bottom[0].diff, self.format)).launch]


class SoftmaxLossKernel(_FamilyKernel):
    op: ops.SoftmaxLoss

    def __init__(self, op: ops.SoftmaxLoss, setting: Setting) -> None:
        super().__init__(op, setting)
        if 1 < self.extent.inner < 16 and self.extent.channels > 1 << 18:
            raise Unsupported("its tiles would be far larger than so few, so long columns")

    def _walk(self, io: Operands, result: int, output: Array = None) -> Walk:
        x, targets = (io.read(value.data, self.format) for value in io.bottom)
        labels = self.op.targets if isinstance(self.op.targets, ops.Labels) else None
        kind = LABELS if labels else DENSE if self.op.targets == "dense" else DIVERGENCE
        return Walk(Job(result, self.op.from_logits, targets=kind), self.extent, x, targets, output, labels)

    def forward(self, io: Operands) -> list[Launch]:
        walk, x = self._walk(io, LOSS), io.read(io.bottom[0].data, self.format)
        loss, divisor = io.write(io.top[0].data, self.format), io.write(io.saved[0].data, self.format)
        statistics = io.write(io.saved[1].data, self.format)

        def add_up() -> None:
            statistics[0] = 0
            total, counted = walk.run()
            divisor[0] = used = self.op.divisor or max(counted, 1)
            with np.errstate(over="ignore"):
                loss[0] = total / used

        return [add_up, *(self._softmax(x, io.write(value.data, self.format), False) for value in io.top[1:])]

    def backward(self, io: Operands) -> list[Launch]:
        weight, divisor = io.read(io.top[0].diff, self.format), io.read(io.saved[0].data, self.format)
        walks = [
            self._walk(io, result, io.write(value.diff, self.format))
            for result, value, wanted in zip((INPUT_GRADIENT, TARGET_GRADIENT), io.bottom, io.propagate_down)
            if wanted
        ]
        return [lambda: [walk.run(float(weight[0]) / max(float(divisor[0]), 1)) for walk in walks]]
