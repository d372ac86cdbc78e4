"""Pooling with Caffe's output sizes and divisors, in either layout."""

import math

import numpy as np

from ... import ops
from ...devices.formats import Array, Format
from ...devices.launch import Function, Launch, by_value
from ..kernel import Kernel, Operands, Setting, Unsupported


class PoolKernel(Kernel):
    op: ops.Pool

    def __init__(self, op: ops.Pool, setting: Setting) -> None:
        super().__init__(op, setting)
        self._axes = list(zip(op.window.input, op.window.output, op.window.kernel, op.window.pad, op.window.stride))
        if max(map(max, self._axes)) >= 2**29:
            raise Unsupported("a plane is too large for its 32-bit coordinates")

    def _launch(self, io: Operands, name: str, count: int, *arrays: Array) -> list[Launch]:
        depth = io.bottom[0].shape[1] if self.channels_last else 1
        pack = math.gcd(self.element.wide.per_pack, depth)
        function = Function(__file__, name, self.element, pack, self.op.method == "MAX")
        return [function.over(count // pack, by_value([*self._axes[0], *self._axes[1], depth], np.int32), *arrays)]

    def _winners(self, io: Operands) -> Format:
        return self.activation(io.top[0])._replace(element=self.element.wide)

    def forward(self, io: Operands) -> list[Launch]:
        x = io.read(io.bottom[0].data, self.activation(io.bottom[0]))
        y = io.write(io.top[0].data, self.activation(io.top[0]))
        winners = io.write(io.saved[0].data, self._winners(io)) if io.saved and self.setting.backward else None
        return self._launch(io, "pool", io.top[0].count, x, y, winners)

    def backward(self, io: Operands) -> list[Launch]:
        dy = io.read(io.top[0].diff, self.activation(io.top[0]))
        winners = io.read(io.saved[0].data, self._winners(io)) if io.saved else None
        dx = io.write(io.bottom[0].diff, self.activation(io.bottom[0]))
        return self._launch(io, "pool_backward", io.bottom[0].count, dy, winners, dx)
