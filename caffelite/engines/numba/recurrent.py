"""LSTM and RNN: the engine's products on packed weights, and one fused cell kernel for each step."""

import functools

from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands
from ..recurrent import Advance, Feed, RecurrentKernel, Retreat, Rows
from .base import HostKernel, floats, offsets, scratch
from .calls import per_unit
from .channels import ChannelSums
from .kernels.arguments import CellAdvance, CellFeed, CellRetreat, Streams
from .products import Left, Result, Right, multiply, pack, packed, packed_size
from .threads import launch

_CELL_WORK = 16  # a unit of a cell takes about as long as moving so many values


class CellKernel(RecurrentKernel, HostKernel):
    def weights(self, io: Operands, index: int, transposed: bool) -> Right:
        rows, columns = io.params[index].shape
        depths, across = (offsets((rows, columns)), offsets((columns, 1)))[:: -1 if transposed else 1]

        def make(own: Operands) -> tuple[Array, list[Launch]]:
            target = floats(packed_size(len(depths), len(across)))
            return target, [pack(own.read(own.params[index].data, self.plain), depths, across, target)]

        return packed(io.derived(("recurrent panels", index, transposed), make), len(depths), len(across))

    def multiply(self, a: Rows, weights: Right, result: Rows, add: bool = False) -> Launch:
        left = Left(a.array, offsets((a.rows, a.columns)), offsets((a.columns, 1)))
        return multiply(left, weights, Result(result.array, offsets((result.rows, result.columns))), adds=add)

    def add_outer(self, io: Operands, a: Rows, b: Rows, total: Array) -> list[Launch]:
        panels = scratch(io, packed_size(b.rows, b.columns))
        left = Left(a.array, offsets((a.columns, 1)), offsets((a.rows, a.columns)))
        result = Result(total, offsets((a.columns, b.columns)))
        return [
            pack(b.array, offsets((b.rows, b.columns)), offsets((b.columns, 1)), panels),
            multiply(left, packed(panels, b.rows, b.columns), result, adds=True),
        ]

    def add_rows(self, io: Operands, a: Rows, total: Array) -> list[Launch]:
        return ChannelSums(io, (a.rows, a.columns), a.array).added_to(total)

    def clear(self, array: Array) -> Launch:
        return functools.partial(array.fill, 0)

    def cell(self, rows: int, width: int, arrays: Feed | Advance | Retreat) -> Launch:
        streams = Streams(rows, width, per_unit(_CELL_WORK * width))
        units = blocks_for(rows, streams.unit_rows)
        if isinstance(arrays, Feed):
            return launch(CellFeed(streams, *arrays), units)
        if isinstance(arrays, Advance):
            return launch(CellAdvance(streams, self.op.lstm, *arrays), units)
        return launch(CellRetreat(streams, self.op.lstm, self.op.clip, *arrays), units)
