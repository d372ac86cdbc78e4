"""Swapping the last two of three axes."""

from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from .calls import per_unit
from .kernels.arguments import Transposition
from .threads import launch

_SIDE = 128  # of a block that is transposed within the cache


def transpose(x: Array, y: Array, outer: int, rows: int, columns: int, terms: int = 0) -> Launch:
    unit_rows = max(_SIDE, per_unit(columns) // _SIDE * _SIDE)
    unit_columns = max(_SIDE, per_unit(rows) // _SIDE * _SIDE)
    given = Transposition(x, y, outer, rows, columns, terms, unit_rows, unit_columns)
    return launch(given, outer * blocks_for(rows, unit_rows) * blocks_for(columns, unit_columns))
