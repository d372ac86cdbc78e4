"""LRN across channels, in either layout."""

import math

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Function, Launch
from ..kernel import AxisKernel, Operands, Setting, Unsupported

_WIDEST = 15


class LRNKernel(AxisKernel):
    op: ops.LRN

    def __init__(self, op: ops.LRN, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.size > _WIDEST or not (op.k > 0 and op.alpha >= 0):
            raise Unsupported(f"it needs local_size up to {_WIDEST}, k above 0 and alpha from 0")

    def _launch(self, name: str, *arrays: Array) -> list[Launch]:
        op, (_, channels, inner) = self.op, self.extent
        pack = math.gcd(self.element.per_pack, channels) if inner == 1 else 1
        function = Function(__file__, name, self.element, pack, op.size // 2)
        return [function.over(self.extent.size // pack, channels, inner, op.k, op.alpha / op.size, op.beta, *arrays)]

    def forward(self, io: Operands) -> list[Launch]:
        return self._launch("lrn", io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format))

    def backward(self, io: Operands) -> list[Launch]:
        x, dy = io.read(io.bottom[0].data, self.format), io.read(io.top[0].diff, self.format)
        return self._launch("lrn_backward", x, dy, io.write(io.bottom[0].diff, self.format))
