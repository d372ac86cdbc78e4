"""Layers and steps that only move values."""

import itertools
import math

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands, Setting
from .base import HostKernel, offsets
from .calls import per_unit
from .epilogue import affine
from .kernels.arguments import Finish, Rows
from .threads import launch


def copy_rows(x: Array, x_rows: Array, y: Array, y_step: int, length: int, lead: int = 0) -> Launch:
    rows, each = len(x_rows), per_unit(length + 2 * lead)
    return launch(Rows(x, x_rows, y, y_step, lead, length, rows, each), blocks_for(rows, each))


class JoinKernel(HostKernel):
    op: ops.Join

    def __init__(self, op: ops.Join, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last &= op.axis == 1

    def _move(self, io: Operands, field: str, joins: bool, wanted: list[bool]) -> list[Launch]:
        (whole,), parts = (io.bottom, io.top) if self.op.slices else (io.top, io.bottom)
        outer, channels, inner = self.op.extent.as_rows() if self.channels_last else self.op.extent
        joined, launches = (io.write if joins else io.read)(getattr(whole, field), self.activation(whole)), []
        for value, size, end in itertools.compress(
            zip(parts, self.op.sizes, itertools.accumulate(self.op.sizes)), wanted
        ):
            part = (io.read if joins else io.write)(getattr(value, field), self.activation(value))
            sides = (part, size * inner), (joined[(end - size) * inner :], channels * inner)
            (source, step), target = sides if joins else sides[::-1]
            launches.append(copy_rows(source, offsets((outer, step)), *target, size * inner))
        return launches

    def forward(self, io: Operands) -> list[Launch]:
        return self._move(io, "data", not self.op.slices, [True] * len(self.op.sizes))

    def backward(self, io: Operands) -> list[Launch]:
        wanted = [True] * len(io.top) if self.op.slices else list(io.propagate_down)
        return self._move(io, "diff", self.op.slices, wanted)


class ChannelsLastKernel(HostKernel):
    """After a convolution the values are in that order already."""

    op: ops.ChannelsLast

    def __init__(self, op: ops.ChannelsLast, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False

    def forward(self, io: Operands) -> list[Launch]:
        x = io.read(io.bottom[0].data, self.rows_of(self.op.shape))
        return [affine(math.prod(self.op.shape), x, io.write(io.top[0].data, self.plain), Finish())]

    def backward(self, io: Operands) -> list[Launch]:
        dx = io.write(io.bottom[0].diff, self.rows_of(self.op.shape))
        return [affine(math.prod(self.op.shape), io.read(io.top[0].diff, self.plain), dx, Finish())]
