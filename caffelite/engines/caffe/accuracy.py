"""Accuracy, with no wait for the host."""

import functools
import math

from ... import ops
from ...devices import cuda
from ...devices.launch import Function, Launch
from ..kernel import AxisKernel, Operands
from .channels import WARP


class AccuracyKernel(AxisKernel):
    op: ops.Accuracy

    def forward(self, io: Operands) -> list[Launch]:
        (outer, classes, inner), labels, tally = self.extent, self.op.labels, io.scratch(2, "uint64")[:2]
        settings = classes, inner, self.op.top_k, math.nan if labels.ignored is None else float(labels.ignored)
        inputs = io.read(io.bottom[0].data, self.format), io.read(io.bottom[1].data, self.wide)
        count = Function(__file__, "count_hits", self.element)
        return [
            functools.partial(cuda.clear, tally),
            count.over(outer * inner * WARP, *settings, *inputs, tally, io.fault(labels.complaint)),
            Function(__file__, "share_of_hits", self.element.wide).over(1, tally, io.write(io.top[0].data, self.wide)),
        ]
