"""Convolutions and inner products of bfloat16 values with float32 sums, and the pooling between them.

SIDE rows of the image are unfolded into the L1 cache, a chunk of their depth at a time, while the weights stream past.
"""

from typing import Any

from .arguments import LANES
from .bfloat import (
    add_pairs,
    as_halves,
    fetch_narrow,
    fetch_wide,
    on_tiles,
    prefetch_lines,
    put_narrow,
    put_wide,
    put_woven,
    shape_tiles,
)
from .compiler import inlined
from .memory import entry, fetch, prefetch, present, skip, store
from .narrow_arguments import AMX, PIECE, SIDE, NarrowPack, NarrowPlanes, NarrowPool, NarrowProduct
from .vectors import full, is_nan, lowest_finite, maximum, multiply_add, where

_BLOCK = SIDE * SIDE
_QUARTERS = ("0", 0), ("1", LANES), ("2", _BLOCK // 2), ("3", _BLOCK // 2 + LANES)  # tiles of sums, and their places
_ROWS_AT_ONCE = 8  # without tiles. Each dot product waits six cycles for its sum, and AMD's cores start two a cycle.
_PLACES = tuple(range(0, _ROWS_AT_ONCE * SIDE, LANES))


@inlined
def _unfold(given: NarrowProduct, x: Any, first: int, rows: int, chunk: int, a: Any) -> None:
    """Each piece overwrites what the one before wrote past its end."""
    down, across, line = given.down, given.across, given.across.input * given.channels
    image, left = divmod(first, across.output)
    image, top = divmod(image, down.output)
    while rows:
        run = min(rows, across.output - left)
        for piece in range(entry(given.chunk_starts, chunk), entry(given.chunk_starts, chunk + 1), PIECE):
            i, length = top * down.stride - down.pad + entry(given.pieces, piece), entry(given.pieces, piece + 2)
            j = (left * across.stride - across.pad) * given.channels + entry(given.pieces, piece + 1)
            source, target = skip(x, (image * down.input + i) * line), skip(a, entry(given.pieces, piece + 3))
            for _ in range(run):
                if not 0 <= i < down.input:  # a load from an unmapped page is very slow, even with every lane masked
                    for k in range(0, length, SIDE):
                        put_narrow(target, k, full(given.finish.factors, 0))
                elif j < 0 or j + length > line:
                    for k in range(0, length, SIDE):
                        bounds = -j - k, min(length, line - j) - k
                        put_narrow(target, k, fetch_narrow(given.way, source, j + k, bounds))
                else:
                    put_narrow(target, 0, fetch_narrow(given.way, source, j, ()))
                    for k in range(SIDE, length, SIDE):
                        put_narrow(target, k, fetch_narrow(given.way, source, j + k, ()))
                j, target = j + across.stride * given.channels, skip(target, given.pitch)
        a, rows, left = skip(a, run * given.pitch), rows - run, 0
        top, image = (top + 1, image) if top + 1 < down.output else (0, image + 1)


@inlined
def _padded_place(given: NarrowProduct, row: int) -> tuple[int, int, int]:
    line, j = divmod(row, given.across.padded)
    return *divmod(line, given.down.padded), j


@inlined
def _next_place(given: NarrowProduct, image: int, i: int, j: int) -> tuple[int, int, int]:
    if j + 1 < given.across.padded:
        return image, i, j + 1
    return (image, i + 1, 0) if i + 1 < given.down.padded else (image + 1, 0, 0)


@inlined
def _pad(given: NarrowProduct, x: Any, first: int, rows: int, a: Any) -> None:
    down, across, (image, i, j) = given.down, given.across, _padded_place(given, first)
    for row in range(rows):
        at = ((image * down.input + i - down.pad) * across.input + j - across.pad) * given.channels
        exists = image < given.batch and 0 <= i - down.pad < down.input and 0 <= j - across.pad < across.input
        for k in range(0, given.channels // given.groups, SIDE):
            values = fetch_narrow(given.way, x, at + k, ()) if exists else full(given.finish.factors, 0)
            put_narrow(a, row * given.pitch + k, values)
        image, i, j = _next_place(given, image, i, j)


@inlined
def _left(given: NarrowProduct, a: Any, k: int) -> Any:
    return skip(a, entry(given.pieces, k // SIDE) if given.slides else k)


@inlined
def _add_in_tiles(given: NarrowProduct, sums: Any, adds: bool, a: Any, b: Any, depth: int) -> None:
    for tile, at in _QUARTERS:
        if adds:
            on_tiles("tileloadd64", tile, (skip(sums, at), 4 * SIDE))
        else:
            on_tiles("tilezero", tile, ())
    for k in range(0, depth, SIDE):
        left, right = _left(given, a, k), skip(b, k * SIDE)
        on_tiles("tileloadd64", "6", (right, 2 * SIDE))
        on_tiles("tileloadd64", "4", (left, 2 * given.pitch))
        on_tiles("tileloadd64", "7", (skip(right, _BLOCK // 2), 2 * SIDE))
        on_tiles("tileloadd64", "5", (skip(left, LANES * given.pitch), 2 * given.pitch))
        for quarter, tiles in enumerate(("046", "256", "147", "357")):
            on_tiles("tdpbf16ps", tiles, ())
            # A tile cannot be loaded until its last use is over, so the load itself must not wait for the L2 cache.
            prefetch_lines(right, 2 * _BLOCK + quarter * _BLOCK // 4, SIDE // 4)


@inlined
def _add_to_rows(given: NarrowProduct, totals: Any, a: Any, weights: Any) -> Any:
    added: Any = ()
    for number, total in enumerate(totals):
        added = *added, add_pairs(given.way, total, a, number // 2 * given.pitch, weights[number % 2])
    return added


@inlined
def _add_in_vectors(given: NarrowProduct, sums: Any, adds: bool, a: Any, b: Any, depth: int, rows: int) -> None:
    for i in range(0, rows, _ROWS_AT_ONCE):
        totals: Any = ()
        for at in _PLACES:
            totals = *totals, fetch(sums, i * SIDE + at) if adds else full(sums, 0)
        for step in range(0, depth, SIDE):
            left = skip(_left(given, a, step), i * given.pitch)
            for k in range(0, SIDE, 2):
                line = skip(b, step * SIDE + k * LANES)
                weights = fetch_narrow(given.way, line, 0, ()), fetch_narrow(given.way, line, _BLOCK // 2, ())
                totals = _add_to_rows(given, totals, skip(left, k), weights)
        for number, total in enumerate(totals):
            store(sums, i * SIDE + number * LANES, LANES, total)


@inlined
def _tables(given: NarrowProduct, sums: Any, channel: int) -> Any:
    factors, biases, slopes = full(sums, 1), full(sums, 0), full(sums, 0)
    if present(given.finish.factors):
        factors, biases = fetch(given.finish.factors, channel), fetch(given.finish.biases, channel)
    return factors, biases, fetch(given.finish.slopes, channel) if present(given.finish.slopes) else slopes


@inlined
def _finished(given: NarrowProduct, x: Any, tables: Any, at: int) -> Any:
    finish, x = given.finish, multiply_add(x, tables[0], tables[1])
    if present(finish.addend):
        x = x + fetch_wide(finish.addend, at)
    if present(finish.slopes):
        x = where(x > 0, x, x * tables[2])
    x = where(x < finish.lowest, finish.lowest, x)
    return where(x > finish.highest, finish.highest, x)


@inlined
def _write(given: NarrowProduct, sums: Any, first: int, rows: int, channel: int, count: int) -> None:
    left, right, row = _tables(given, sums, channel), _tables(given, sums, channel + LANES), 0
    while row < rows:
        pixel, run, passed = first, rows, rows
        if given.slides:  # the results for padding are passed over
            down, across, (image, i, j) = given.down, given.across, _padded_place(given, first + row)
            pixel, passed = (image * down.output + i) * across.output + j, across.padded - j
            run = min(across.output - j, rows - row) if i < down.output else 0
        for number in range(run):
            at, own = (pixel + number) * given.y_pixel + channel, skip(sums, (row + number) * SIDE)
            if present(given.finish.addend):
                prefetch(given.finish.addend, at + SIDE * given.y_pixel)
            prefetch(given.y, at + SIDE * given.y_pixel)
            x, y = _finished(given, fetch(own, 0), left, at), _finished(given, fetch(own, LANES), right, at + LANES)
            put_wide(given.way, given.y, at, count, x, y)
        row += passed


@inlined
def multiply(given: NarrowProduct, unit: int, own: Any) -> None:
    """Neighbouring units have the same columns, whose weights then stay in a thread's L2 cache.

    Each block's results are written while the tiles work on the next.
    """
    unit, row_unit = divmod(unit, (given.rows - 1) // given.unit_rows + 1)
    group, column_unit = divmod(unit, (given.columns - 1) // given.unit_columns + 1)
    columns = range(column_unit * given.unit_columns, min((column_unit + 1) * given.unit_columns, given.columns), SIDE)
    start, end = row_unit * given.unit_rows, min((row_unit + 1) * given.unit_rows, given.rows)
    x, copy = skip(given.x, group * (given.channels // given.groups)), as_halves(skip(own, SIDE * given.unit_columns))
    weights = skip(given.weights, group * (given.columns + -given.columns % SIDE) * given.depth)
    unwritten = own, 0, 0, 0, 0
    if given.slides:
        _pad(given, x, start, end - start + given.reach, copy)
    if given.way == AMX:
        shape_tiles()
    for first in range(start, end, SIDE):
        rows, a = min(SIDE, end - first), skip(copy, (first - start) * given.pitch if given.slides else 0)
        for chunk in range((given.depth - 1) // given.chunk + 1):
            if not given.slides:
                _unfold(given, x, first, rows, chunk, a)
            k = chunk * given.chunk
            depth = min(given.chunk, given.depth - k)
            for n in columns:
                sums = skip(own, (n - columns.start) * SIDE if given.depth > given.chunk else 0)
                b = skip(weights, n * given.depth + k * SIDE)
                if given.way == AMX:
                    _add_in_tiles(given, sums, chunk > 0, a, b, depth)
                if unwritten[2]:
                    _write(given, *unwritten)
                if given.way == AMX:
                    for tile, at in _QUARTERS:
                        on_tiles("tilestored64", tile, (skip(sums, at), 4 * SIDE))
                else:
                    _add_in_vectors(given, sums, chunk > 0, a, b, depth, rows)
                whole = rows if k + depth == given.depth else 0
                unwritten = sums, first, whole, group * given.columns + n, given.columns - n
    _write(given, *unwritten)
    if given.way == AMX:
        on_tiles("tilerelease", "", ())


@inlined
def _plane(given: NarrowPlanes, number: int, at: int) -> Any:
    return fetch_narrow(given.way, given.x, min(number, given.channels - 1) * given.area + at, ())


@inlined
def weave(given: NarrowPlanes, unit: int) -> None:
    image, part = divmod(unit, (given.area - 1) // given.unit_area + 1)
    for pixel in range(part * given.unit_area, min((part + 1) * given.unit_area, given.area), SIDE):
        start = image * given.channels * given.area
        at = start + pixel
        planes = _plane(given, 0, at), _plane(given, 1, at), _plane(given, 2, at), _plane(given, 3, at)
        put_woven(given.y, start + pixel * given.channels, given.area - pixel, given.channels, planes)


@inlined
def pack(given: NarrowPack, unit: int, own: Any) -> None:
    """A unit is a panel."""
    group, panel = divmod(unit, (given.columns - 1) // SIDE + 1)
    padded, x = given.depth + -given.depth % SIDE, skip(given.x, group * given.columns * given.column_step)
    for step in range(0, padded, SIDE):
        for j in range(SIDE):
            n, place = panel * SIDE + j, j // LANES * (_BLOCK // 2) + j % LANES * 2
            for k in range(step, step + SIDE):
                at = place + (k - step) // 2 * SIDE + k % 2
                own[at] = 0
                if k < given.depth and n < given.columns:
                    own[at] = x[n * given.column_step + entry(given.depths, k)]
        for at in range(0, _BLOCK, SIDE):
            put_narrow(given.y, (unit * padded + step) * SIDE + at, fetch_narrow(given.way, own, at, ()))


@inlined
def _larger(so_far: Any, x: Any) -> Any:
    return where(is_nan(x), x, maximum(so_far, x))


@inlined
def largest(given: NarrowPool, unit: int, own: Any) -> None:
    down, across, channels = given.down, given.across, given.channels
    image, row = divmod(unit, down.output)
    top = row * down.stride - down.pad
    for column in range(across.output):
        left = column * across.stride - across.pad
        for c in range(0, channels, SIDE):
            x = y = lowest_finite(own)
            for i in range(max(top, 0), min(top + down.kernel, down.input)):
                for j in range(max(left, 0), min(left + across.kernel, across.input)):
                    at = ((image * down.input + i) * across.input + j) * channels + c
                    x, y = _larger(x, fetch_wide(given.x, at)), _larger(y, fetch_wide(given.x, at + LANES))
            put_wide(given.way, given.y, (unit * across.output + column) * given.y_pixel + c, channels - c, x, y)
