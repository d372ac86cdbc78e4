"""Rearrangements that sit between convolutions, where plain maths would change the layout twice and cut the graph."""

import functools

from ... import ops
from ...blob import Value
from ...devices import cuda
from ...devices.convert import converter
from ...devices.launch import Function, Launch
from ...devices.tensor import Tensor
from ..kernel import AxisKernel, Kernel, Operands, Setting, TunedKernel


class ShuffleKernel(AxisKernel):
    op: ops.Shuffle

    def _shuffle(self, io: Operands, groups: int, source: Tensor, target: Tensor) -> list[Launch]:
        function, arrays = (
            Function(__file__, "shuffle", self.element),
            (io.read(source, self.format), io.write(target, self.format)),
        )
        return [function.over(self.extent.size, *self.extent[1:], groups, *arrays)]

    def forward(self, io: Operands) -> list[Launch]:
        return self._shuffle(io, self.op.groups, io.bottom[0].data, io.top[0].data)

    def backward(self, io: Operands) -> list[Launch]:
        return self._shuffle(io, self.extent.channels // self.op.groups, io.top[0].diff, io.bottom[0].diff)


class ChannelsLastKernel(TunedKernel):
    """The top's plain copy is what the bottom's channels-last copy would be."""

    def __init__(self, op: ops.ChannelsLast, setting: Setting) -> None:
        super().__init__(op, setting)
        self._rows = self.plain.with_channels_last(op.shape)
        self._below, self.channels_last = self._rows if self.channels_last else self.plain, False

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self._below), io.write(io.top[0].data, self.plain)
        return [converter(io.top[0].count, x, self._below, y, self._rows)]

    def backward(self, io: Operands) -> list[Launch]:
        dy, dx = io.read(io.top[0].diff, self.plain), io.write(io.bottom[0].diff, self._below)
        return [converter(io.top[0].count, dy, self._rows, dx, self._below)]


class ConstantKernel(Kernel):
    op: ops.Constant
    replayable = True

    def forward(self, io: Operands) -> list[Launch]:
        top = io.top[0]
        table = Value(self.element, (top.count,)).data
        table.expose(gpu=False)[: top.count] = self.op.values().ravel()
        source, target = io.read(table, self.plain), io.write(top.data, self.plain)
        return [converter(top.count, source, self.plain, target, self.plain)]

    def backward(self, io: Operands) -> list[Launch]:
        diffs = [io.write(value.diff, self.plain) for value, wanted in zip(io.bottom, io.propagate_down) if wanted]
        return [functools.partial(cuda.clear, diff) for diff in diffs]
