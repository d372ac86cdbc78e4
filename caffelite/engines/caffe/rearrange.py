"""Crops, transpositions and repeats, as one copy between two sets of strides."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Format, Shape
from ...devices.launch import Function, Launch, by_value
from ..kernel import Operands, Setting, TunedKernel


class _Axis(NamedTuple):
    size: int
    source: int
    target: int


def _strides(view: Shape, format: Format) -> list[int]:
    """Of a view that splits the axes of a tensor in this format."""
    plain = [math.prod(view[axis + 1 :]) for axis in range(len(view))]
    if not format.channels_last:
        return plain
    _, channels, inner = format.channels_last
    return [step * channels if step < inner else step // inner if step < channels * inner else step for step in plain]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """In the target's order from the innermost, and as few as can be."""
    found: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.target)):
        if found and axis[1:] == (found[-1].source * found[-1].size, found[-1].target * found[-1].size):
            found[-1] = found[-1]._replace(size=found[-1].size * axis.size)
        else:
            found.append(axis)
    return found or [_Axis(1, 1, 1)]


class RearrangeKernel(TunedKernel):
    op: ops.Rearrange

    def __init__(self, op: ops.Rearrange, setting: Setting) -> None:
        super().__init__(op, setting)
        sizes = tuple(op.cuts[axis].size for axis in op.order)
        self._below = self._format(op.shape, op.view)
        # Once whole axes have changed places, the top's axis 1 is seldom channels.
        self.channels_last &= op.view != op.shape or list(op.order) == sorted(op.order)
        self._above = self._format(op.result, sizes)
        self.channels_last &= self._above == self.plain.with_channels_last(op.result)
        below, above = _strides(op.view, self._below), _strides(sizes, self._above)
        self._start = sum(cut.start * stride for cut, stride in zip(op.cuts, below))
        self._axes = [_Axis(op.cuts[at].size, op.cuts[at].step * below[at], to) for at, to in zip(op.order, above)]

    def _format(self, shape: Shape, view: Shape) -> Format:
        """Channels-last only if no axis of the view straddles the channels."""
        ends = {math.prod(view[axis:]) for axis in range(len(view) + 1)}
        fits = ends.issuperset(math.prod(shape[axis:]) for axis in (1, 2))
        return self.plain.with_channels_last(shape) if self.channels_last and fits else self.plain

    def _copy(self, axes: list[_Axis], summed: _Axis, source: Array, target: Array) -> Launch:
        (size, *strides), *others = _merged(axes)
        steps = self._start, size, summed.source, *(stride for axis in others for stride in axis[1:])
        pack = math.gcd(self.element.per_pack, *steps) if strides == [1, 1] else 1
        table = [size // pack, *(stride * pack for stride in strides), *(each for axis in others for each in axis)]
        function = Function(__file__, "rearrange", self.element, pack, 1 + len(others), summed.size > 1)
        return function.over(math.prod(table[::3]), by_value(table, np.int64), *summed[:2], source, target)

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self._below), io.write(io.top[0].data, self._above)
        return [self._copy(self._axes, _Axis(1, 0, 0), x[self._start :], y)]

    def backward(self, io: Operands) -> list[Launch]:
        dy, dx = io.read(io.top[0].diff, self._above), io.write(io.bottom[0].diff, self._below)
        axes = [_Axis(size, above, below) for size, below, above in self._axes]
        (summed,) = [axis for axis in axes if not axis.target] or [_Axis(1, 0, 0)]
        copy = self._copy([axis for axis in axes if axis.target], summed, dy, dx[self._start :])
        count = io.bottom[0].count
        return [copy] if io.top[0].count >= count else [functools.partial(cuda.clear, dx[:count]), copy]
