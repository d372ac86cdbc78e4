"""Interp, Upsample and Unpooling without a mask, in either layout."""

import math
from typing import NamedTuple

import numpy as np

from ... import ops
from ...blob import Value
from ...devices import cuda
from ...devices.formats import Array, Element, Shape
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value
from ..kernel import Operands, Setting, TunedKernel, Unsupported

_LONGEST_SIDE = 2**24  # the tables hold places as floats
_MOST_TAPS_AT_ONCE = 25  # beyond it, one axis and then the other reads less
_MOST_LOADS = 16  # that a thread has under way


class _Axis(NamedTuple):
    inputs: int
    outputs: int
    taps: int
    row: int
    table: Array  # see Geometry in resample.cu

    @property
    def fixed_taps(self) -> int:
        return self.taps if self.taps <= 2 else 0


class ResampleKernel(TunedKernel):
    op: ops.Resample

    def __init__(self, op: ops.Resample, setting: Setting) -> None:
        super().__init__(op, setting)
        if max(*op.shape[2:], *op.size) > _LONGEST_SIDE or max(op.shape[3], op.size[1]) * op.shape[1] >= 2**31:
            raise Unsupported("a plane is too large for its 32-bit coordinates")

    def _axis(self, io: Operands, inputs: int, outputs: int, rows: Array, columns: Array, weights: Array) -> _Axis:
        first, end = np.full(outputs, inputs - 1), np.zeros(outputs, int)
        np.minimum.at(first, rows, columns)
        np.maximum.at(end, rows, columns + 1)
        counts = np.maximum(end - first, 0)
        taps = int(counts.max())
        table = np.zeros((outputs, 4 * blocks_for(2 + taps, 4)))
        table[:, 0], table[:, 1], table[rows, 2 + columns - first[rows]] = first, counts, weights
        tensor = Value(self.element.wide, table.shape).data
        tensor.expose(gpu=False)[: table.size] = table.ravel()
        return _Axis(inputs, outputs, taps, table.shape[1], io.read(tensor, self.wide))

    def _launch(
        self, types: tuple[Element, Element], planes: Shape, down: _Axis, across: _Axis, source: Array, target: Array
    ) -> Launch:
        (outer, depth), widest = planes, min(element.per_pack for element in types)
        pack, lines, spreads = math.gcd(depth, widest), outer * down.outputs, across.outputs >= across.inputs
        columns = math.gcd(across.outputs, widest, 4) if depth == 1 and spreads and across.fixed_taps else 1
        length, each = across.outputs * depth // (pack * columns), 1
        if down.fixed_taps and lines * length >= 8 * THREADS * cuda.chip().multiprocessors:
            loads = columns * down.taps * min(across.taps, 4)
            each = max(min(_MOST_LOADS // loads, _MOST_LOADS // pack, 8), 2)
        function = Function(__file__, "resample", *types, pack, columns, each, down.fixed_taps, across.fixed_taps)
        sizes = down.outputs, across.outputs, depth, down.inputs, across.inputs, down.row, across.row
        arguments = lines, by_value(sizes, np.int32), down.table, across.table, source, target
        return function.over(blocks_for(lines, each) * length, *arguments)

    def _launches(self, io: Operands, source: Array, target: Array, back: bool) -> list[Launch]:
        op, narrow, wide = self.op, self.element, self.element.wide
        outer, depth = op.shape[:2] if self.channels_last else (op.shape[0] * op.shape[1], 1)

        def along(at: int) -> _Axis:
            (above, below, weights), inputs, outputs = op.terms(at), op.shape[2 + at], op.size[at]
            if back:
                return self._axis(io, outputs, inputs, below, above, weights)
            return self._axis(io, inputs, outputs, above, below, weights)

        down, across = along(0), along(1)
        if down.taps * across.taps <= _MOST_TAPS_AT_ONCE:
            return [self._launch((narrow, narrow), (outer, depth), down, across, source, target)]
        between = io.scratch(outer * down.outputs * across.inputs * depth, wide.storage)
        same = self._axis(io, 1, 1, np.zeros(1, int), np.zeros(1, int), np.ones(1))
        return [
            self._launch((narrow, wide), (outer, across.inputs * depth), down, same, source, between),
            self._launch((wide, narrow), (outer * down.outputs, depth), same, across, between, target),
        ]

    def forward(self, io: Operands) -> list[Launch]:
        x = io.read(io.bottom[0].data, self.activation(io.bottom[0]))
        return self._launches(io, x, io.write(io.top[0].data, self.activation(io.top[0])), back=False)

    def backward(self, io: Operands) -> list[Launch]:
        dy = io.read(io.top[0].diff, self.activation(io.top[0]))
        return self._launches(io, dy, io.write(io.bottom[0].diff, self.activation(io.bottom[0])), back=True)
