"""Concat and Slice, in either layout."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ... import ops
from ...blob import Value
from ...devices import cuda
from ...devices.launch import Function, Launch, by_value
from ..kernel import AxisKernel, Operands

_PARTS_A_LAUNCH = 8


class JoinKernel(AxisKernel):
    op: ops.Join

    def _copy(self, io: Operands, field: str, wanted: Sequence[bool], to_parts: bool) -> list[Launch]:
        (whole,), parts = (io.bottom, io.top) if self.op.slices else (io.top, io.bottom)
        of_whole, of_parts = (io.read, io.write) if to_parts else (io.write, io.read)

        def address(value: Value) -> int:
            return cuda.address(of_parts(getattr(value, field), self.activation(value)))

        array, rows = of_whole(getattr(whole, field), self.format), self.extent.outer
        addresses = [address(value) if used else 0 for value, used in zip(parts, wanted)]
        widths = [size * self.extent.inner for size in self.op.sizes]
        pack = math.gcd(self.element.per_pack, *widths)
        starts, launches = [0, *itertools.accumulate(width // pack for width in widths)], []
        for first in range(0, len(parts), _PARTS_A_LAUNCH):
            own, bounds = addresses[first : first + _PARTS_A_LAUNCH], starts[first : first + _PARTS_A_LAUNCH + 1]
            function = Function(__file__, "join", self.element, pack, len(own), to_parts)
            launches.append(
                function.over(rows * (bounds[-1] - bounds[0]), by_value(own + bounds, np.int64), starts[-1], array)
            )
        return launches

    def forward(self, io: Operands) -> list[Launch]:
        return self._copy(io, "data", [True] * len(self.op.sizes), to_parts=self.op.slices)

    def backward(self, io: Operands) -> list[Launch]:
        wanted = [True] * len(self.op.sizes) if self.op.slices else io.propagate_down
        return self._copy(io, "diff", wanted, to_parts=not self.op.slices)
