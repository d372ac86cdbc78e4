"""LRN within each channel, in either layout."""

from typing import Any

import numpy as np

from ... import ops
from ...devices.launch import Function, Launch, by_value
from ..kernel import Operands, Setting, TunedKernel, Unsupported

_WIDEST = 15


class PlaneLRNKernel(TunedKernel):
    op: ops.PlaneLRN

    def __init__(self, op: ops.PlaneLRN, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.size > _WIDEST:
            raise Unsupported(f"it needs local_size up to {_WIDEST}")

    def _inputs(self, io: Operands) -> tuple[Any, ...]:
        op, (bottom,) = self.op, io.bottom
        geometry = by_value([*op.shape[2:], op.shape[1] if self.channels_last else 1, op.size // 2], np.int64)
        return bottom.count, geometry, op.weight, op.beta, io.read(bottom.data, self.activation(bottom))

    def forward(self, io: Operands) -> list[Launch]:
        y = io.write(io.top[0].data, self.activation(io.top[0]))
        return [Function(__file__, "plane_lrn", self.element, False).over(*self._inputs(io), None, y, None, None)]

    def backward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.top[0])
        diffs = io.read(io.top[0].diff, format), io.write(io.bottom[0].diff, format)
        between = [io.scratch(io.top[0].count, self.element.wide.storage) for _ in range(2)]
        steps = (
            Function(__file__, "plane_lrn", self.element, True),
            Function(__file__, "plane_lrn_backward", self.element),
        )
        return [step.over(*self._inputs(io), *diffs, *between) for step in steps]
