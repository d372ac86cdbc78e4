"""Binding matrix products, and how their operands are laid out."""

from typing import NamedTuple

import numpy as np

from ...devices.cores import thread_count
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from .base import whole_vectors
from .calls import per_unit
from .cuts import even_part, shared_product_time
from .kernels.arguments import LANES, Finish
from .kernels.conv_arguments import Pack, Product
from .native import machine
from .threads import launch

_BLOCK = 768  # values of k: a block of each operand stays in the L2 cache, and its sums stay accurate
_MOST_PAIRED = 40  # columns
_SPAN_BLOCK = 96  # a weight gradient reads a line of the left operand for each k, so fewer fit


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
    paired: bool = False  # see Product. There are then twice the columns.


class Result(NamedTuple):
    array: Array
    rows: Array
    group: int = 0
    span: int = 0


def packed_size(depth: int, columns: int, groups: int = 1) -> int:
    return groups * whole_vectors(columns) * depth


def packed(array: Array, depth: int, columns: int) -> Right:
    return Right(array, columns, LANES, packed_size(depth, columns), depth * LANES)


def pairing_pays(channels: int, columns: int) -> bool:
    """With AVX-512 a tile of few vectors waits for its loads. Taking two channels at once doubles its width."""
    return machine().lanes == LANES and columns <= _MOST_PAIRED and channels % 2 == 0 and channels >= LANES


def in_pairs(depths: Array, across: Array) -> tuple[Array, Array]:
    """Tables for packing a right operand that is `paired`."""
    return np.ascontiguousarray(depths[::2]), np.add.outer(across, depths[:2] - depths[0]).ravel()


def pack(source: Array, depths: Array, across: Array, target: Array, groups: int = 1, group: int = 0) -> Launch:
    """Lay out a right operand as panels, one vector wide, that the product reads from end to end."""
    each, contiguous = per_unit(LANES), bool((across[1:] - across[:-1] == 1).all())
    given = Pack(source, depths, across, group, target, len(depths), len(across), each, contiguous)
    return launch(given, groups * blocks_for(len(depths), each) * blocks_for(len(across), LANES))


def multiply(
    a: Left,
    b: Right,
    y: Result,
    finish: Finish | None = None,
    groups: int = 1,
    span: int = 0,
    adds: bool = False,
    whole: bool = False,
) -> Launch:
    """The blocks depend on the shapes alone, and each sum is one thread's, so any thread count gives the same bits.

    With `whole`, each group is one unit, whose results stay in the cache.
    """
    a = a._replace(depths=np.ascontiguousarray(a.depths[::2])) if b.paired else a
    rows, depth = len(a.rows), len(a.depths)
    span = span or depth
    batches, block = groups * blocks_for(depth, span), even_part(span, _BLOCK if span == depth else _SPAN_BLOCK)
    best = shared_product_time(batches, rows, span, b.columns, block, thread_count())[1]
    right, cut = (b.array, b.step, b.panel or LANES, b.group), (rows, b.columns) if whole else best
    manner = adds, finish or Finish(), bool(b.panel), b.paired, not whole, None, 0, 0
    given = Product._make((*a, *right, *y, rows, depth, b.columns, groups, span, block, *cut, *manner))
    return launch(given, batches * blocks_for(rows, cut[0]) * blocks_for(b.columns, cut[1]))
