"""The losses that are a sum of a term for each value. Targets stay wide, and follow the layout of the scores."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value
from ..kernel import Operands, Setting, TunedKernel


class PointwiseLossKernel(TunedKernel):
    op: ops.PointwiseLoss

    def __init__(self, op: ops.PointwiseLoss, setting: Setting) -> None:
        super().__init__(op, setting)
        self._scores = self.plain.with_channels_last(op.shape) if self.channels_last else self.plain
        self._targets, self.channels_last = self._scores._replace(element=self.element.wide), False
        self._packs = blocks_for(math.prod(op.shape), self.element.wide.per_pack)

    def _inputs(self, io: Operands) -> tuple[Any, ...]:
        op, labels = self.op, self.op.labels
        addresses = [cuda.address(io.read(value.data, self._targets)) for value in io.bottom[1:]]
        targets = [*addresses, 0, 0][:3] + ([io.fault(labels.complaint), labels.classes] if labels else [0, 0])
        constants = by_value([op.constant, math.nan if op.ignored is None else op.ignored], np.float64)
        return io.bottom[0].count, constants, by_value(targets, np.int64), io.read(io.bottom[0].data, self._scores)

    def _total(self, io: Operands, loss: Array, divisor: Array) -> list[Launch]:
        blocks = min(blocks_for(self._packs), 16 * cuda.chip().multiprocessors)
        totals, fixed = io.scratch(2 * blocks, "float64"), float(self.op.divisor or 0)
        add = Function(__file__, "pointwise_loss", self.element, self.op.term)
        return [
            add.bind(blocks, THREADS, *self._inputs(io), totals),
            Function(__file__, "divide_loss", self.element.wide).bind(1, THREADS, totals, blocks, fixed, loss, divisor),
        ]

    def forward(self, io: Operands) -> list[Launch]:
        return self._total(io, io.write(io.top[0].data, self.wide), None)

    def backward(self, io: Operands) -> list[Launch]:
        divisor = None if self.op.divisor else io.scratch(1, self.element.wide.storage)
        launches = [] if divisor is None else self._total(io, None, divisor)
        sides = zip(io.bottom, (self._scores, self._targets), io.propagate_down)
        diffs = [io.write(value.diff, format) if wanted else None for value, format, wanted in sides]
        share = io.read(io.top[0].diff, self.wide), float(self.op.divisor or 0), divisor
        function = Function(__file__, "pointwise_loss_backward", self.element, self.op.term)
        return [*launches, function.over(self._packs, *self._inputs(io), *share, *diffs)]
