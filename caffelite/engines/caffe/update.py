"""A solver's launches: the update over the flat arenas, and the watch on the loss. None of them waits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Element, Format
from ...devices.launch import THREADS, Function, Launch, by_value
from ...devices.tensor import Arena
from ..kernel import Operands
from .channels import WARP

_SUMMING_BLOCKS = 1024
_EXPONENT_BITS = {"float64": 0x7FF0, "float32": 0x7F80, "bfloat16": 0x7F80, "float16": 0x7C00}  # in the top two bytes


class Learnt(NamedTuple):
    weights: Array
    narrow: Array  # their copy, or None
    offset: int  # of its diff and histories, in their arenas
    lr_mult: float
    decay_mult: float


class Suspect(NamedTuple):
    values: Array
    size: int
    format: Format
    layer: int


def _uploaded(table: Array) -> Array:
    words = cuda.zeros(table.nbytes // 8, "int64")
    cuda.upload(words, table.view(np.int64).reshape(-1))
    return words


def set_rates(rates: ops.Rates, stored: Array) -> None:
    Function(__file__, "set_rates", "void").bind(1, 1, by_value(rates, np.float64), stored)()


def update(
    io: Operands,
    op: ops.Update,
    narrow: Element,
    learnt: Sequence[Learnt],
    arenas: Sequence[Arena],
    rates: Array,
    status: Array,
) -> list[Launch]:
    """`arenas` are the diffs and the histories."""
    element, size, launches = arenas[0].element, arenas[0].size, []
    diffs, *histories = (arena.buffer(gpu=True) for arena in arenas)
    pages = np.zeros(size // Arena.ALIGNMENT, "int64, int64, float64, float64, int64")
    for weights, copy, offset, *multipliers in learnt:
        starts = np.arange(0, weights.size, Arena.ALIGNMENT)
        own = pages[offset // Arena.ALIGNMENT :][: len(starts)]
        own["f0"] = cuda.address(weights) + starts * element.size
        own["f1"] = 0 if copy is None else cuda.address(copy) + starts * narrow.size
        own["f2"], own["f3"], own["f4"] = *multipliers, weights.size - starts
    packs, measured = size // element.per_pack, op.clips or op.scaled
    if measured:
        partials = io.scratch(_SUMMING_BLOCKS, "float64")
        launches += [
            Function(__file__, "sum_squares", element).bind(_SUMMING_BLOCKS, THREADS, packs, diffs, partials),
            Function(__file__, "gradient_factor", op.scaled).bind(1, THREADS, _SUMMING_BLOCKS, partials, rates, status),
        ]
    table, layout = _uploaded(pages), (element, narrow, Arena.ALIGNMENT)
    page_rates = io.scratch(len(pages), "float64") if op.larc else None
    if op.larc:
        squares = io.scratch(2 * len(pages), "float64")
        firsts = _uploaded(np.array([each.offset // Arena.ALIGNMENT for each in learnt], np.int64))
        per_parameter = Function(__file__, "larc_rates", *layout, measured)
        launches += [
            Function(__file__, "page_squares", *layout).over(len(pages) * WARP, table, diffs, squares),
            per_parameter.bind(len(learnt), THREADS, firsts, rates, status, table, squares, page_rates),
        ]
    function = Function(__file__, "update", *layout, op.rule, op.l1, measured)
    return [*launches, function.over(packs, rates, status, table, page_rates, diffs, histories[0], histories[-1])]


def scale_loss_weights(weights: Array, element: Element, status: Array, undo: bool) -> Launch:
    return Function(__file__, "scale_loss_weights", element, undo).over(weights.size, status, weights)


def record_losses(
    tops: Sequence[tuple[Array, float]], element: Element, status: Array, ring: Array, fault: int
) -> list[Launch]:
    return [
        Function(__file__, "record_loss", element, at == 0, at == len(tops) - 1).bind(
            1, THREADS, values.size, values, weight, status, ring, ring.size, fault
        )
        for at, (values, weight) in enumerate(tops)
    ]


def find_culprit(suspects: Sequence[Suspect], status: Array) -> Launch:
    def row(values: Array, count: int, format: Format, layer: int) -> tuple[int, ...]:
        element, width = format.element, format.channels_last.channels if format.channels_last else count
        return cuda.address(values), count, width, format.gap, element.size, _EXPONENT_BITS[element.name], layer

    rows = [row(*suspect) for suspect in suspects]
    table = _uploaded(np.array(rows, np.int64))
    return Function(__file__, "find_culprit", "void").bind(
        cuda.chip().multiprocessors, THREADS, len(rows), table, status
    )
