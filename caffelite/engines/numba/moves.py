"""Layers and steps that only move values."""

import itertools
import math

import numpy as np

from ... import ops
from ...devices.cores import thread_count
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ...devices.lost import EngineLost
from ...devices.tensor import Tensor
from ..kernel import Operands, Setting
from .bands import banded
from .base import HostKernel, offsets
from .cuts import rows_per_unit
from .epilogue import affine
from .kernels.arguments import Finish, Permutation, Rows
from .threads import launch

_LEAST_SHARED, _ROW = 1 << 19, 1 << 11  # values of a copy


def copy_rows(x: Array, x_rows: Array, y: Array, y_step: int, length: int, lead: int = 0) -> Launch:
    rows, each = len(x_rows), rows_per_unit(len(x_rows), length + 2 * lead)
    return launch(Rows(x, x_rows, y, y_step, lead, length, rows, each), blocks_for(rows, each))


def copy_on_threads(source: Array, target: Array) -> bool:
    """False if it has not. A user's array has no room around it, so the kernel takes only whole rows."""
    if source.size < _LEAST_SHARED or thread_count() == 1 or np.may_share_memory(source, target):
        return False
    if source.shape != target.shape or not all(a.dtype == np.float32 and a.flags.carray for a in (source, target)):
        return False
    (rows, rest), source, target = divmod(source.size, _ROW), source.reshape(-1), target.reshape(-1)
    try:
        copy_rows(source, offsets((rows, _ROW)), target, _ROW, _ROW)()
    except EngineLost:
        return False
    target[len(target) - rest :] = source[len(source) - rest :]
    return True


class JoinKernel(HostKernel):
    op: ops.Join

    def __init__(self, op: ops.Join, setting: Setting) -> None:
        super().__init__(op, setting)
        self._in_place = not (op.slices or setting.backward)
        inside = sum(map(bool, setting.bottom_portions)) * self._in_place
        self._whole_inside = setting.top_portions[0] if self._in_place else None
        self.channels_last = bool(inside or self._whole_inside) or (self.channels_last and op.axis == 1)
        self.note = f"{inside} of its {len(op.sizes)} parts lie inside the whole" if inside else ""

    def _move(self, io: Operands, field: str, joins: bool, wanted: list[bool]) -> list[Launch]:
        (whole,), parts = (io.bottom, io.top) if self.op.slices else (io.top, io.bottom)
        outer, channels, inner = self.op.extent.as_rows() if self.channels_last else self.op.extent
        format, launches = self.inside(self.activation(whole), self._whole_inside), []
        joined = (io.write if joins else io.read)(getattr(whole, field), format)
        for value, size, end in itertools.compress(
            zip(parts, self.op.sizes, itertools.accumulate(self.op.sizes)), wanted
        ):
            part = (io.read if joins else io.write)(getattr(value, field), self.activation(value))
            sides = (part, size * inner), (joined[(end - size) * inner :], channels * inner + format.gap)
            (source, step), target = sides if joins else sides[::-1]
            launches.append(copy_rows(source, offsets((outer, step)), *target, size * inner))
        return launches

    def forward(self, io: Operands) -> list[Launch]:
        copied = [True] * len(self.op.sizes)
        for at, (value, portion) in enumerate(zip(io.bottom, self.setting.bottom_portions) if self._in_place else ()):
            # A kernel that cannot skip the gaps has asked for a buffer of its own by now.
            if portion and not value.data.has_buffer(format := self.activation(value)):
                io.read(value.data, self.inside(format, portion))
                copied[at] = False
        # A step with no launch would not record where the values now lie.
        return self._move(io, "data", not self.op.slices, copied) or [copy_rows(None, offsets((0, 0)), None, 0, 0)]

    def backward(self, io: Operands) -> list[Launch]:
        wanted = [True] * len(io.top) if self.op.slices else list(io.propagate_down)
        return self._move(io, "diff", self.op.slices, wanted)


class ShuffleKernel(HostKernel):
    op: ops.Shuffle

    def __init__(self, op: ops.Shuffle, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = True

    def _shuffle(self, io: Operands, source: Tensor, target: Tensor, groups: int) -> list[Launch]:
        format, (rows, channels, _) = self.rows_of(self.op.shape), self.op.extent.as_rows()
        sources, each = (
            offsets((channels // groups, 1), (groups, channels // groups)),
            rows_per_unit(rows, 4 * channels),
        )
        given = Permutation(io.read(source, format), sources, io.write(target, format), channels, rows, each)
        return [banded(launch(given, blocks_for(rows, each)), self.setting, self.op.shape)]

    def forward(self, io: Operands) -> list[Launch]:
        return self._shuffle(io, io.bottom[0].data, io.top[0].data, self.op.groups)

    def backward(self, io: Operands) -> list[Launch]:
        return self._shuffle(io, io.top[0].diff, io.bottom[0].diff, self.op.extent.channels // self.op.groups)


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
