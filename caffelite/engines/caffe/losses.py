"""The losses that are a sum of a term for each value. Targets stay wide, and follow the layout of the scores."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value
from ..kernel import Operands, Setting, TunedKernel
from .teams import Sets, Teams


class PointwiseLossKernel(TunedKernel):
    op: ops.PointwiseLoss

    def __init__(self, op: ops.PointwiseLoss, setting: Setting) -> None:
        super().__init__(op, setting)
        self._scores = self.plain.with_channels_last(op.shape) if self.channels_last else self.plain
        self._targets, self.channels_last = self._scores._replace(element=self.element.wide), False
        self._packs = blocks_for(math.prod(op.shape), self.element.wide.per_pack)

    def _inputs(self, io: Operands) -> tuple[list[Launch], tuple[Any, ...]]:
        """What must run first, and the arguments with which both passes start."""
        op, count, wide = self.op, io.bottom[0].count, self.element.wide
        arrays = [*(io.read(value.data, self._targets) for value in io.bottom[1:]), None, None, None][:4]
        ignored, launches, items = math.nan if op.ignored is None else float(op.ignored), [], (0, 0)
        if op.labels:
            items = io.fault(op.labels.complaint), op.labels.classes
        elif op.balanced:
            arrays[3], items = io.scratch(op.balanced, wide.storage), (0, count // op.balanced)
            arguments = ignored, arrays[0], io.fault(op.unbalanced), arrays[3]
            teams = Teams(Sets(1, 1, op.balanced, items[1]), wide)
            launches = teams.launches(io, __file__, "share_of_ones", (), 2, *arguments)
        targets = by_value([*(0 if array is None else cuda.address(array) for array in arrays), *items], np.int64)
        x = io.read(io.bottom[0].data, self._scores)
        return launches, (count, by_value([op.constant, ignored], np.float64), targets, x)

    def _total(self, io: Operands, inputs: tuple[Any, ...], loss: Array, divisor: Array) -> list[Launch]:
        blocks = min(blocks_for(self._packs), 16 * cuda.chip().multiprocessors)
        totals, fixed = io.scratch(2 * blocks, "float64"), float(self.op.divisor or 0)
        return [
            Function(__file__, "pointwise_loss", self.element, self.op.term).bind(blocks, THREADS, *inputs, totals),
            Function(__file__, "divide_loss", self.element.wide).bind(1, THREADS, totals, blocks, fixed, loss, divisor),
        ]

    def forward(self, io: Operands) -> list[Launch]:
        launches, inputs = self._inputs(io)
        return launches + self._total(io, inputs, io.write(io.top[0].data, self.wide), None)

    def backward(self, io: Operands) -> list[Launch]:
        (launches, inputs), divisor = self._inputs(io), None
        if self.op.divisor is None:
            launches += self._total(io, inputs, None, divisor := io.scratch(1, self.element.wide.storage))
        sides = zip(io.bottom, (self._scores, self._targets), io.propagate_down)
        diffs = [io.write(value.diff, format) if wanted else None for value, format, wanted in sides]
        share = io.read(io.top[0].diff, self.wide), float(self.op.divisor or 0), divisor
        function = Function(__file__, "pointwise_loss_backward", self.element, self.op.term)
        return [*launches, function.over(self._packs, *inputs, *share, *diffs)]
