"""3 x 3 convolution in true float32 by Winograd's F(4 x 4, 3 x 3): a quarter of the multiplications, on cuBLASLt."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import FLOAT32, Array, Shape
from ...devices.launch import Function, Launch, blocks_for, by_value
from ..kernel import Operands, Setting
from . import lt
from .channels import Coefficients
from .head import Arrays, Candidate, Direction, HeadKernel

_TERMS = 36
_FEWEST_CHANNELS = 8  # of a group
_PIECE_BYTES = 256 << 20  # of spectra at a time
_PRODUCT_TILE = 128 * 64  # about what one block of a matrix product computes
_SHORTEST_SPLIT = 256  # tiles


def suits_winograd(op: ops.Conv, setting: Setting) -> bool:
    """The transforms would magnify the rounding of any narrower type."""
    window = op.window
    if setting.element is not FLOAT32 or setting.tf32 or op.transposed:
        return False
    if (window.kernel, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)) or max(window.pad) > 2:
        return False
    return min(op.channels, op.filters) >= _FEWEST_CHANNELS * op.groups and max(window.input) < 2**27


@dataclass(frozen=True)
class _Cut:
    """How the tiles are shared out among launches."""

    grid: Shape  # of one image
    firsts: range
    splits: int  # of each piece, for the weights' gradient, whose few results would leave most of the GPU idle

    @property
    def count(self) -> int:
        return self.firsts.step


class WinogradKernel(HeadKernel):
    op: ops.Conv

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        self._depth, self._filters = op.channels // op.groups, op.filters // op.groups  # of a group
        self._pairs = op.filters * self._depth
        super().__init__(op, setting, channels_last=True)

    def _cut(self, direction: Direction) -> _Cut:
        op, splits = self.op, 1
        grid = tuple(blocks_for(size, 4) for size in (op.window.input if direction == "data" else op.window.output))
        tiles = op.batch * math.prod(grid)
        count = blocks_for(tiles, blocks_for(tiles * _TERMS * (op.channels + op.filters) * FLOAT32.size, _PIECE_BYTES))
        if direction == "weights":
            blocks = _TERMS * op.groups * blocks_for(self._filters * self._depth, _PRODUCT_TILE)
            splits = max(min(blocks_for(8 * cuda.chip().multiprocessors, blocks), count // _SHORTEST_SPLIT), 1)
        return _Cut(grid, range(0, tiles, count + -count % splits), splits)

    def _product(self, direction: Direction, cut: _Cut) -> lt.Product:
        sizes = {
            "forward": (self._filters, cut.count, self._depth, True, False),
            "data": (self._depth, cut.count, self._filters, False, False),
            "weights": (self._depth, self._filters, cut.count // cut.splits, False, True),
        }[direction]
        return lt.Product(*sizes, FLOAT32, FLOAT32, tf32=False, batch=_TERMS * self.op.groups * cut.splits)

    def _side(self, cut: _Cut, first: int, above: bool, gap: int, pad: Shape = (0, 0)) -> tuple[int, Any]:
        """The number of threads, and a Side as in winograd.cu."""
        op = self.op
        sizes, channels = (op.window.output, op.filters) if above else (op.window.input, op.channels)
        fields = op.batch, *sizes, channels, gap, op.groups, *pad, *cut.grid, first, cut.count
        return cut.count * channels, by_value(fields, np.int64)

    def _spectra(self, io: Operands, cut: _Cut) -> list[Array]:
        """Room for those of the bottom, of the weights and of the top."""
        counts = cut.count * self.op.channels, self._pairs * cut.splits, cut.count * self.op.filters
        return [io.scratch(_TERMS * count, FLOAT32.storage) for count in counts]

    def _slide(self, back: bool, cut: _Cut, way: lt.Way, io: Operands, arrays: Arrays) -> list[Launch]:
        below, weights, above = self._spectra(io, cut)
        if back:
            given, gaps, pad = Coefficients(), (0, self.gap_below), tuple(2 - size for size in self.op.window.pad)
        else:
            given = Coefficients(bias=arrays.bias, slopes=arrays.slopes, activation=self.op.epilogue.activation)
            gaps, pad = (self.gap_below, self.gap_above), self.op.window.pad
        (source, factors), (target, products) = [(arrays.below, below), (arrays.above, above)][:: -1 if back else 1]
        spread, gather = Function(__file__, "to_spectra", "BT"), Function(__file__, "from_spectra", given.rectifier)
        multiply = way.bind(io, weights, factors, products)
        launches = [Function(__file__, "weight_spectra", back).over(self._pairs, self._depth, arrays.weights, weights)]
        for first in cut.firsts:
            results = self._side(cut, first, not back, gaps[1])
            launches += [
                spread.over(*self._side(cut, first, back, gaps[0], pad), source, factors),
                multiply,
                gather.over(*results, *given.arguments, products, arrays.addend, target),
            ]
        return launches

    def _weights(self, cut: _Cut, way: lt.Way, io: Operands, arrays: Arrays) -> list[Launch]:
        (below, weights, above), launches = self._spectra(io, cut), []
        of_data, of_diff = (Function(__file__, "to_spectra", matrix) for matrix in ("BT", "A"))
        multiply, each = way.bind(io, below, above, weights), self._filters * self._depth
        add = Function(__file__, "add_weight_spectra", "void").over(
            self._pairs, each, cut.splits, weights, arrays.weights
        )
        for first in cut.firsts:
            launches += [
                of_data.over(*self._side(cut, first, False, self.gap_below, self.op.window.pad), arrays.below, below),
                of_diff.over(*self._side(cut, first, True, 0), arrays.above, above),
                multiply,
                add,
            ]
        return launches

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        cut = self._cut(direction)
        run = self._weights if direction == "weights" else functools.partial(self._slide, direction == "data")
        for number, way in enumerate(lt.ways(self._product(direction, cut))):
            yield Candidate(f"Winograd #{number}", functools.partial(functools.partial, run, cut, way))
