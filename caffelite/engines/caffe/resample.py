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


class _Axis(NamedTuple):
    inputs: int
    outputs: int
    taps: int = 1
    table: Array = None  # see Band in resample.cu


class ResampleKernel(TunedKernel):
    op: ops.Resample

    def __init__(self, op: ops.Resample, setting: Setting) -> None:
        super().__init__(op, setting)
        if max(*op.shape[2:], *op.size) > _LONGEST_SIDE:
            raise Unsupported(f"a plane has a side longer than {_LONGEST_SIDE}")

    def _axis(self, io: Operands, axis: int, back: bool) -> _Axis:
        (rows, columns, weights), inputs, outputs = self.op.terms(axis), self.op.shape[2 + axis], self.op.size[axis]
        if back:
            rows, columns, inputs, outputs = columns, rows, outputs, inputs
        first, end = np.full(outputs, inputs - 1), np.zeros(outputs, int)
        np.minimum.at(first, rows, columns)
        np.maximum.at(end, rows, columns + 1)
        counts = np.maximum(end - first, 0)
        table = np.vstack([first, counts, np.zeros((counts.max(), outputs))])
        table[2 + columns - first[rows], rows] = weights
        tensor = Value(self.element.wide, table.shape).data
        tensor.expose(gpu=False)[: table.size] = table.ravel()
        return _Axis(inputs, outputs, len(table) - 2, io.read(tensor, self.wide))

    def _launch(
        self, types: tuple[Element, Element], planes: Shape, down: _Axis, across: _Axis, source: Array, target: Array
    ) -> Launch:
        (outer, depth), pixels = planes, down.outputs * across.outputs
        packed = (each := math.gcd(depth, *(element.per_pack for element in types))) > 1
        if not packed:
            plenty = outer * pixels * depth >= 32 * THREADS * cuda.chip().multiprocessors
            each = 8 if plenty and outer >= 8 else 1
        threads = outer * pixels * depth // each if packed else blocks_for(outer, each) * pixels * depth
        taps = max(down.taps, across.taps)
        function = Function(__file__, "resample", *types, each, packed, taps if taps <= 2 else 0)
        geometry = by_value([outer, down.outputs, across.outputs, depth, down.inputs, across.inputs], np.int64)
        return function.over(threads, geometry, down.table, across.table, source, target)

    def _launches(self, io: Operands, source: Array, target: Array, back: bool) -> list[Launch]:
        (images, channels), narrow, wide = self.op.shape[:2], self.element, self.element.wide
        outer, depth = (images, channels) if self.channels_last else (images * channels, 1)
        down, across = (self._axis(io, axis, back) for axis in range(2))
        if down.taps * across.taps <= _MOST_TAPS_AT_ONCE:
            return [self._launch((narrow, narrow), (outer, depth), down, across, source, target)]
        between, rows = io.scratch(outer * down.outputs * across.inputs * depth, wide.storage), down.outputs
        return [
            self._launch((narrow, wide), (outer, across.inputs * depth), down, _Axis(1, 1), source, between),
            self._launch((wide, narrow), (outer * rows, depth), _Axis(1, 1), across, between, target),
        ]

    def forward(self, io: Operands) -> list[Launch]:
        x = io.read(io.bottom[0].data, self.activation(io.bottom[0]))
        return self._launches(io, x, io.write(io.top[0].data, self.activation(io.top[0])), back=False)

    def backward(self, io: Operands) -> list[Launch]:
        dy = io.read(io.top[0].diff, self.activation(io.top[0]))
        return self._launches(io, dy, io.write(io.bottom[0].diff, self.activation(io.bottom[0])), back=True)
