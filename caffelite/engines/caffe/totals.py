"""Reduction, from either layout. Its top is wide, since it is often a loss."""

from ... import ops
from ...devices.formats import Array, Extent
from ...devices.launch import Launch
from ..kernel import Operands, Setting, TunedKernel
from .teams import Sets, Teams


class TotalKernel(TunedKernel):
    op: ops.Total

    def __init__(self, op: ops.Total, setting: Setting) -> None:
        super().__init__(op, setting)
        sets = Sets.of(op.shape, 0, op.axis, self.channels_last)
        self._format = self.plain.with_channels_last(op.shape) if sets and self.channels_last else self.plain
        self._teams, self.channels_last = (
            Teams(sets or Sets(1, *Extent.around(op.shape, 0, op.axis)), self.element),
            False,
        )

    def _launches(self, io: Operands, totals: Array, dx: Array) -> list[Launch]:
        arguments = self.op.factor, io.read(io.bottom[0].data, self._format), totals, dx
        return self._teams.launches(io, __file__, "total", (self.op.term,), int(dx is None), *arguments)

    def forward(self, io: Operands) -> list[Launch]:
        return self._launches(io, io.write(io.top[0].data, self.wide), None)

    def backward(self, io: Operands) -> list[Launch]:
        return self._launches(io, io.read(io.top[0].diff, self.wide), io.write(io.bottom[0].diff, self._format))
