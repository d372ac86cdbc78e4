"""Softmax as Caffe stages it: channel_max, channel_sub, exp, channel_sum and channel_div, over a scale buffer.

Values between stages are wide, so that a narrow type is rounded to only once.
"""

from typing import Any

from ... import ops
from ...devices.formats import Array, Element
from ...devices.launch import Function, Launch
from ..kernel import AxisKernel, Operands


class StagedSoftmaxKernel(AxisKernel):
    op: ops.Softmax

    def _reduce(self, name: str, element: Element, *arrays: Array) -> Launch:
        outer, channels, inner = self.extent
        lanes = 32 if inner == 1 and channels >= 32 else 1
        return Function(__file__, name, element, lanes).over(outer * inner * lanes, channels, inner, *arrays)

    def _spread(self, name: str, types: tuple[Any, ...], *arrays: Array) -> Launch:
        return Function(__file__, name, *types).over(self.extent.size, *self.extent[1:], *arrays)

    def _each(self, name: str, element: Element, *arrays: Array) -> Launch:
        return Function(__file__, f"staged::{name}", element).over(self.extent.size, *arrays)

    def _buffers(self, io: Operands) -> tuple[Array, Array]:
        wide = self.element.wide.storage
        return io.scratch(self.extent.outer * self.extent.inner, wide), io.scratch(self.extent.size, wide)

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        return self.forward_on(io, x, y)

    def forward_on(self, io: Operands, x: Array, y: Array) -> list[Launch]:
        (scale, work), stored, wide = self._buffers(io), self.element, self.element.wide
        shift = [
            self._reduce("channel_max", stored, x, scale),
            self._spread("channel_sub", (stored, wide, False), x, scale, work),
        ]
        if self.op.algorithm == "LOG":
            powers = io.scratch(self.extent.size, wide.storage)
            return [
                *shift,
                self._each("exp", wide, work, powers),
                self._reduce("channel_sum", wide, powers, scale),
                self._spread("channel_sub", (wide, stored, True), work, scale, y),
            ]
        fast = self.op.algorithm == "FAST"
        return [
            *([self._each("exp", stored, x, work)] if fast else [*shift, self._each("exp", wide, work, work)]),
            self._reduce("channel_sum", wide, work, scale),
            self._spread("channel_div", (wide, stored), work, scale, y),
        ]

    def backward(self, io: Operands) -> list[Launch]:
        y, dy = io.read(io.top[0].data, self.format), io.read(io.top[0].diff, self.format)
        return self.backward_on(io, y, dy, io.write(io.bottom[0].diff, self.format))

    def backward_on(self, io: Operands, y: Array, dy: Array, dx: Array) -> list[Launch]:
        (scale, work), stored = self._buffers(io), self.element
        if self.op.algorithm == "LOG":
            return [
                self._reduce("channel_sum", stored, dy, scale),
                self._each("exp", stored, y, work),
                self._spread("channel_sub_scaled", (stored,), dy, work, scale, dx),
            ]
        return [
            self._reduce("channel_dot", stored, dy, y, scale),
            self._spread("channel_sub", (stored, stored.wide, False), dy, scale, work),
            self._each("mul", stored, y, work, dx),
        ]
