"""Kernels that only move values."""

import numpy as np

from .arguments import LANES, Permutation, Rows, Transposition
from .compiler import inlined
from .memory import ACROSS, entry, fetch, load_across, skip, store
from .vectors import full


@inlined
def copy_rows(given: Rows, unit: int) -> None:
    lead, length, zero = given.lead, given.length, full(given.y, 0)
    for row in range(unit * given.unit_rows, min((unit + 1) * given.unit_rows, given.rows)):
        y, source = skip(given.y, row * given.y_step), entry(given.x_rows, row)
        for j in range(0, lead, LANES):
            store(y, j, lead - j, zero)
            store(y, lead + length + j, lead - j, zero)
        for j in range(0, length, LANES):
            store(y, lead + j, length - j, zero if source < 0 else fetch(given.x, source + j))


@inlined
def permute(given: Permutation, unit: int) -> None:
    channels, first = given.channels, unit * given.unit_rows
    end = min(first + given.unit_rows, given.rows)
    for row in range(first, end, ACROSS):  # several rows share each entry of the table
        for c in range(channels):
            source = entry(given.sources, c)
            for i in range(ACROSS):
                start = min(row + i, end - 1) * channels
                given.y[start + c] = given.x[start + source]


@inlined
def transpose(given: Transposition, unit: int) -> None:
    rows, columns = given.rows, given.columns
    unit, column_unit = divmod(unit, (columns - 1) // given.unit_columns + 1)
    outer, row_unit = divmod(unit, (rows - 1) // given.unit_rows + 1)
    x, y = skip(given.x, outer * rows * columns), skip(given.y, outer * rows * columns)
    first_column, end_row = column_unit * given.unit_columns, min((row_unit + 1) * given.unit_rows, rows)
    end_column = min(first_column + given.unit_columns, columns)
    for r in range(row_unit * given.unit_rows, end_row, LANES):
        if given.terms or end_row < LANES:
            for c in range(first_column, end_column):
                for i in range(r, min(r + LANES, end_row)):
                    total = np.float64(y[c * rows + i] if given.terms else x[i * columns + c])
                    for term in range(given.terms):
                        total += x[(term * given.outer * rows + i) * columns + c]
                    y[c * rows + i] = total
            continue
        top = min(r, end_row - LANES)  # the last block overlaps the one before
        for c in range(first_column, end_column, ACROSS):
            vectors = load_across(x, top * columns + c, columns)
            for k in range(ACROSS):
                if c + k < end_column:
                    store(y, (c + k) * rows + top, LANES, vectors[k])
