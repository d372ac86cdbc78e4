"""Binding matrix products: how operands are laid out, and how the work is cut into units."""

from typing import NamedTuple

from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from .calls import per_unit
from .kernels.arguments import Finish, Pack, Product
from .native import machine
from .threads import launch

_BLOCK = 768  # values of k: a block of the right operand stays near the L1 cache, and its sums stay accurate
_SPAN_BLOCK = 96  # a weight gradient reads a line of the left operand for each k, so fewer fit
_UNIT_WORK = 1 << 18  # multiplications: some microseconds
_FEW_ROWS = 256
_FEW_WEIGHTS = 1 << 15
_UNIT_ROWS = 96
_ENOUGH_UNITS = 16


class Left(NamedTuple):
    array: Array
    rows: Array  # offsets
    depths: Array
    group: int = 0  # the step from one group to the next


class Right(NamedTuple):
    """Its columns are contiguous, at least within a panel."""

    array: Array
    columns: int
    step: int
    group: int = 0
    panel: int = 0  # the step from one panel to the next, if it is packed


class Result(NamedTuple):
    array: Array
    rows: Array
    group: int = 0
    span: int = 0


def packed_size(depth: int, columns: int, groups: int = 1) -> int:
    width = machine().tile[1]
    return groups * blocks_for(columns, width) * width * depth


def packed(array: Array, depth: int, columns: int) -> Right:
    width = machine().tile[1]
    return Right(array, columns, width, packed_size(depth, columns), depth * width)


def pack(source: Array, depths: Array, across: Array, target: Array, groups: int = 1, group: int = 0) -> Launch:
    """Lay out a right operand as panels that the product reads from end to end."""
    width, contiguous = machine().tile[1], bool((across[1:] - across[:-1] == 1).all())
    given = Pack(
        source, depths, across, group, target, len(depths), len(across), width, each := per_unit(width), contiguous
    )
    return launch(given, groups * blocks_for(len(depths), each) * blocks_for(len(across), width))


def _even(count: int, most: int, multiple: int = 1) -> int:
    """The size of nearly equal parts of about `most`."""
    return blocks_for(blocks_for(count, blocks_for(count, max(most, 1))), multiple) * multiple


def multiply(
    a: Left, b: Right, y: Result, finish: Finish | None = None, groups: int = 1, span: int = 0, adds: bool = False
) -> Launch:
    """The cut depends on the shapes alone, and each sum is one thread's, so any thread count gives the same bits."""
    (height, width), rows, depth = machine().tile, len(a.rows), len(a.depths)
    span = span or depth
    batches = groups * blocks_for(depth, span)
    # With few rows and many weights, a unit takes them all, so that each weight is read once.
    wanted = blocks_for(_ENOUGH_UNITS, batches * blocks_for(b.columns, width))
    by_columns = rows <= _FEW_ROWS and batches * span * b.columns > _FEW_WEIGHTS
    most_rows = blocks_for(rows, wanted) if by_columns else min(_UNIT_ROWS, blocks_for(batches * rows, _ENOUGH_UNITS))
    most_rows = max(most_rows, _UNIT_WORK // (span * b.columns))
    unit_rows = _even(rows, most_rows, height)
    least_columns = _UNIT_WORK // (span * unit_rows)
    wanted = blocks_for(4 * _ENOUGH_UNITS, batches * blocks_for(rows, unit_rows))
    unit_columns = _even(b.columns, max(least_columns, blocks_for(b.columns, wanted)), width)
    right = b.array, b.step, b.panel or width, b.group
    cut = groups, span, _even(span, _BLOCK if span == depth else _SPAN_BLOCK), unit_rows, unit_columns
    given = Product(*a, *right, *y, rows, depth, b.columns, *cut, adds, finish or Finish())
    return launch(given, batches * blocks_for(rows, unit_rows) * blocks_for(b.columns, unit_columns))
