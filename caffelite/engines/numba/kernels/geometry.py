"""How many sums fit the processor's registers. This module does not need Numba."""

import functools
from typing import NamedTuple

from ..native import machine
from .arguments import LANES


class Tile(NamedTuple):
    rows: int
    columns: int


@functools.cache
def tiles() -> tuple[Tile, ...]:
    """A matrix product's, from the narrowest. With AVX-512, those of one or two vectors wait for their loads."""
    if machine().lanes == LANES:
        return Tile(7, LANES), Tile(7, 2 * LANES), Tile(7, 3 * LANES), Tile(4, 4 * LANES), Tile(6, 4 * LANES)
    rows = {8: 6, 4: 5 if machine().registers > 16 else 2}[machine().lanes]
    return Tile(rows, LANES // 2), Tile(rows, LANES)


def next_tiles(rows: int, columns: int, shapes: int) -> tuple[int, int]:
    """Which tile takes the next columns, and for how many of the rows. The one before it takes any other rows."""
    if shapes == 2:
        return (1 if columns > LANES // 2 else 0), rows
    vectors = (columns - 1) // LANES + 1
    if vectors < 4 or vectors == 5 or vectors == 6 or vectors == 9:
        return min(vectors, 3) - 1, rows
    over = rows % 6
    return 4, rows if over == 0 or over == 5 else max(rows - over - (6 if over < 3 else 0), 0)


def strip() -> int:
    """The pixels of a row that a depthwise convolution sums at once."""
    return min(machine().lanes * machine().registers // (2 * LANES), 7)
