"""Concat and Slice, in either layout."""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.launch import Function, Launch, by_value
from ..kernel import AxisKernel, Operands, Setting

_PARTS_A_LAUNCH = 8


def _runs(copied: Container[int], parts: int) -> Iterator[list[int]]:
    """Neighbouring parts that one launch can copy."""
    for (_, copies), run in itertools.groupby(range(parts), lambda at: (at // _PARTS_A_LAUNCH, at in copied)):
        if copies:
            yield list(run)


def _nothing() -> None:
    """Keeps a step that only records where values now lie."""


class JoinKernel(AxisKernel):
    op: ops.Join

    def __init__(self, op: ops.Join, setting: Setting) -> None:
        self._portions = setting.top_portions if op.slices else setting.bottom_portions
        inside = sum(map(bool, self._portions))
        super().__init__(op, replace(setting, channels_last=True) if inside else setting)
        self.note = f"{inside} of its {len(op.sizes)} parts lie inside the whole" if inside else ""

    def _copy(self, io: Operands, field: str, wanted: Sequence[bool], to_parts: bool) -> list[Launch]:
        (whole,), parts = (io.bottom, io.top) if self.op.slices else (io.top, io.bottom)
        of_whole, of_parts = (io.read, io.write) if to_parts else (io.write, io.read)
        array, rows = of_whole(getattr(whole, field), self.format), self.extent.outer
        addresses: dict[int, int] = {}
        for at, (value, portion) in enumerate(zip(parts, self._portions)):
            if wanted[at]:
                buffer = of_parts(getattr(value, field), self.activation(value).inside(getattr(portion, field, None)))
                addresses |= {} if portion else {at: cuda.address(buffer)}
        widths = [size * self.extent.inner for size in self.op.sizes]
        pack = math.gcd(self.element.per_pack, *widths)
        starts, launches = [0, *itertools.accumulate(width // pack for width in widths)], []
        for neighbours in _runs(addresses, len(parts)):
            own, bounds = [addresses[at] for at in neighbours], starts[neighbours[0] : neighbours[-1] + 2]
            function = Function(__file__, "join", self.element, pack, len(own), to_parts)
            launches.append(
                function.over(rows * (bounds[-1] - bounds[0]), by_value(own + bounds, np.int64), starts[-1], array)
            )
        return launches or [_nothing]

    def forward(self, io: Operands) -> list[Launch]:
        return self._copy(io, "data", [True] * len(self.op.sizes), to_parts=self.op.slices)

    def backward(self, io: Operands) -> list[Launch]:
        wanted = [True] * len(self.op.sizes) if self.op.slices else io.propagate_down
        return self._copy(io, "diff", wanted, to_parts=not self.op.slices)
