"""Upsample and Unpooling by Pooling's mask, in either layout."""

import functools
import math
from typing import Any

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.launch import Function, Launch, by_value
from ..kernel import Operands, Setting, TunedKernel, Unsupported


class UnpoolKernel(TunedKernel):
    op: ops.Unpool

    def __init__(self, op: ops.Unpool, setting: Setting) -> None:
        super().__init__(op, setting)
        if math.prod(op.shape[2:]) >= 2**31:
            raise Unsupported("a plane is too large for its 32-bit coordinates")
        depth = op.shape[1] if self.channels_last else 1
        self._sides = by_value([math.prod(op.shape[2:]), math.prod(op.size), depth], np.int64)

    def _places(self, io: Operands) -> tuple[Any, ...]:
        mask = io.bottom[1]
        places = io.read(mask.data, self.activation(mask)._replace(element=self.element.wide))
        return mask.count, self._sides, places, io.fault(self.op.complaint)

    def forward(self, io: Operands) -> list[Launch]:
        bottom, top = io.bottom[0], io.top[0]
        x, y = io.read(bottom.data, self.activation(bottom)), io.write(top.data, self.activation(top))
        sources = io.scratch(top.count, "int32")[: top.count]
        return [
            functools.partial(cuda.fill_bytes, sources, 0xFF),
            Function(__file__, "claim_places", self.element.wide).over(*self._places(io), sources),
            Function(__file__, "unpool", self.element).over(top.count, self._sides, sources, x, y),
        ]

    def backward(self, io: Operands) -> list[Launch]:
        bottom, top = io.bottom[0], io.top[0]
        dy, dx = io.read(top.diff, self.activation(top)), io.write(bottom.diff, self.activation(bottom))
        return [Function(__file__, "unpool_backward", self.element).over(*self._places(io), dy, dx)]
