"""Launching the kernels that walk over sets of values as in teams.cuh."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...devices import cuda
from ...devices.formats import Element, Extent, Shape
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value, power_of_two
from ..kernel import Operands

_LINE, _SECTOR = 128, 32  # bytes
_MOST_STEPS_ALONE = 32  # for each thread; beyond it, a second launch costs less than an idle GPU


class Sets(NamedTuple):
    images: int
    repeats: int
    width: int
    inner: int

    @classmethod
    def of(cls, shape: Shape, axis: int, axes: int, channels_last: bool) -> "Sets | None":
        """One for each place on those axes, in Caffe's order. None if channels-last values do not lie so."""
        images, channels, pixels = Extent.around(shape, 1)
        if not channels_last or axis + axes <= 1 or not axes:
            return cls(1, *Extent.around(shape, axis, axes))
        return {
            (0, 2): cls(images, pixels, channels, 1),
            (1, 1): cls(1, images * pixels, channels, 1),
            (2, len(shape) - 2): cls(1, images, pixels, channels),
        }.get((axis, axes))


def team_size(teams: int, steps: int, lane_bytes: int = _LINE) -> int:
    """How many threads share a team's steps. Neighbouring teams' loads, of `lane_bytes` each, are side by side."""
    full = 2 * THREADS * cuda.chip().multiprocessors
    size = min(power_of_two(blocks_for(steps, 4)), THREADS // min(max(_LINE // lane_bytes, 1), power_of_two(teams)))
    if teams * size >= full:
        return size
    return min(power_of_two(steps), THREADS // min(max(_SECTOR // lane_bytes, 1), power_of_two(teams)))


class Teams:
    def __init__(self, sets: Sets, element: Element, unbroken: int = 0) -> None:
        """No pack crosses a multiple of `unbroken`."""
        if sets.width == 1:
            sets = Sets(1, 1, sets.images, sets.repeats * sets.inner)
        self._sets, self._element, self._columns = sets, element, sets.inner == 1
        self._pack = pack = math.gcd(element.per_pack, sets.width if self._columns else sets.inner, unbroken)
        if self._columns:
            self._units, self._steps = sets.images * sets.width // pack, sets.repeats
            size = team_size(self._units, self._steps, pack * element.size)
        else:
            self._units, self._steps = sets.width, sets.repeats * sets.inner // pack
            size = max(team_size(self._units, self._steps), min(power_of_two(self._steps), 8))
        self._lanes, self._turns = THREADS // size, blocks_for(self._steps, size)
        self._tiles = blocks_for(self._units, self._lanes)

    def launches(
        self, io: Operands, module_file: str, name: str, variant: tuple[Any, ...], sums: int, *arguments: Any
    ) -> list[Launch]:
        """The kernel finds `sums` sums of each set."""
        full, partials = cuda.chip().multiprocessors, None
        if not sums:
            phases, splits = ["MAP"], min(blocks_for(16 * full, self._tiles), blocks_for(self._turns, 2))
        elif self._tiles >= 2 * full or self._turns <= _MOST_STEPS_ALONE:
            phases, splits = ["WHOLE"], 1
        else:
            # Every block adds up all the partial sums of its sets, which must stay less work than its own share.
            splits = min(
                blocks_for(8 * full, self._tiles), blocks_for(self._turns, 4), math.isqrt(self._steps // 4) + 1
            )
            count = self._sets.images * self._sets.width * sums * splits
            phases, partials = ["SUM", "FINISH"], io.scratch(count, self._element.wide.storage)
        walk, fixed = by_value([*self._sets, self._lanes, splits], np.int64), (self._element, self._pack, self._columns)
        functions = (Function(module_file, name, *fixed, phase, *variant) for phase in phases)
        return [each.bind(self._tiles * splits, THREADS, walk, partials, *arguments) for each in functions]
