"""Convolutions and inner products of bfloat16 values with float32 sums, and the pooling between them.

SIDE rows of the image are unfolded into the L1 cache, a chunk of their depth at a time, while the weights stream past.
"""

from typing import Any

from .arguments import LANES
from .bfloat import add_pairs, as_halves, fetch_narrow, fetch_wide, on_tiles, put_narrow, put_wide, shape_tiles
from .compiler import inlined
from .memory import entry, fence, fetch, prefetch, present, skip, store
from .narrow_arguments import AMX, PIECE, SIDE, NarrowPack, NarrowPool, NarrowProduct
from .vectors import full, is_nan, lowest_finite, maximum, multiply_add, where

_BLOCK = SIDE * SIDE
_QUARTERS = ("0", 0), ("1", LANES), ("2", _BLOCK // 2), ("3", _BLOCK // 2 + LANES)  # tiles of sums, and their places


@inlined
def _unfold(given: NarrowProduct, x: Any, first: int, rows: int, chunk: int, a: Any) -> None:
    """Each piece overwrites what the one before wrote past its end."""
    down, across, line = given.down, given.across, given.across.input * given.channels
    pieces = range(entry(given.chunk_starts, chunk), entry(given.chunk_starts, chunk + 1), PIECE)
    image, left = divmod(first, across.output)
    image, top = divmod(image, down.output)
    for row in range(rows):
        for piece in pieces:
            i = top * down.stride - down.pad + entry(given.pieces, piece)
            j = (left * across.stride - across.pad) * given.channels + entry(given.pieces, piece + 1)
            source, length = skip(x, (image * down.input + i) * line + j), entry(given.pieces, piece + 2)
            target = skip(a, row * (given.chunk + SIDE) + entry(given.pieces, piece + 3))
            end = min(length, line - j) if 0 <= i < down.input else 0
            if j >= 0 and end == length:
                for k in range(0, length, SIDE):
                    put_narrow(target, k, fetch_narrow(given.way, source, k, ()))
            else:
                for k in range(0, length, SIDE):
                    put_narrow(target, k, fetch_narrow(given.way, source, k, (-j - k, end - k)))
        left += 1
        if left == across.output:
            left, top, image = (0, top + 1, image) if top + 1 < down.output else (0, 0, image + 1)


@inlined
def _block_in_tiles(sums: Any, adds: bool, a: Any, pitch: int, b: Any, depth: int) -> None:
    for tile, at in _QUARTERS:
        if adds:
            on_tiles("tileloadd64", tile, (skip(sums, at), 4 * SIDE))
        else:
            on_tiles("tilezero", tile, ())
    for k in range(0, depth, SIDE):
        on_tiles("tileloaddt164", "6", (skip(b, k * SIDE), 2 * SIDE))  # with a hint to leave `a` in the L1 cache
        on_tiles("tileloadd64", "4", (skip(a, k), 2 * pitch))
        on_tiles("tdpbf16ps", "046", ())
        on_tiles("tileloadd64", "5", (skip(a, LANES * pitch + k), 2 * pitch))
        on_tiles("tdpbf16ps", "256", ())
        on_tiles("tileloaddt164", "7", (skip(b, k * SIDE + _BLOCK // 2), 2 * SIDE))
        on_tiles("tdpbf16ps", "147", ())
        on_tiles("tdpbf16ps", "357", ())
    for tile, at in _QUARTERS:
        on_tiles("tilestored64", tile, (skip(sums, at), 4 * SIDE))


@inlined
def _row_so_far(sums: Any, row: int, adds: bool) -> Any:
    return (fetch(sums, row * SIDE), fetch(sums, row * SIDE + LANES)) if adds else (full(sums, 0), full(sums, 0))


@inlined
def _add_to_row(way: int, totals: Any, a: Any, at: int, weights: Any) -> Any:
    return add_pairs(way, totals[0], a, at, weights[0]), add_pairs(way, totals[1], a, at, weights[1])


@inlined
def _block_in_vectors(way: int, sums: Any, adds: bool, a: Any, pitch: int, b: Any, depth: int, rows: int) -> None:
    for i in range(0, rows, 4):
        p, q = _row_so_far(sums, i, adds), _row_so_far(sums, i + 1, adds)
        r, s = _row_so_far(sums, i + 2, adds), _row_so_far(sums, i + 3, adds)
        for step in range(0, depth, SIDE):
            for k in range(step, step + SIDE, 2):
                line, at = skip(b, (step + k) * LANES), i * pitch + k
                weights = fetch_narrow(way, line, 0, ()), fetch_narrow(way, line, _BLOCK // 2, ())
                p, q = _add_to_row(way, p, a, at, weights), _add_to_row(way, q, a, at + pitch, weights)
                r, s = _add_to_row(way, r, a, at + 2 * pitch, weights), _add_to_row(way, s, a, at + 3 * pitch, weights)
        for number, totals in enumerate((*p, *q, *r, *s)):
            store(sums, i * SIDE + number * LANES, LANES, totals)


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
    left, right = _tables(given, sums, channel), _tables(given, sums, channel + LANES)
    for row in range(rows):
        at = (first + row) * given.y_pixel + channel
        if given.ahead:
            if present(given.finish.addend):
                prefetch(given.finish.addend, at + given.ahead * given.y_pixel)
            if not given.streams:
                prefetch(given.y, at + given.ahead * given.y_pixel)
        x = _finished(given, fetch(sums, row * SIDE), left, at)
        y = _finished(given, fetch(sums, row * SIDE + LANES), right, at + LANES)
        put_wide(given.way, given.y, at, count, given.streams, x, y)


@inlined
def multiply(given: NarrowProduct, unit: int, own: Any) -> None:
    """Neighbouring units have the same columns, whose weights then stay in a thread's L2 cache."""
    unit, row_unit = divmod(unit, (given.rows - 1) // given.unit_rows + 1)
    group, column_unit = divmod(unit, (given.columns - 1) // given.unit_columns + 1)
    columns = range(column_unit * given.unit_columns, min((column_unit + 1) * given.unit_columns, given.columns), SIDE)
    x, pitch = skip(given.x, group * (given.channels // given.groups)), given.chunk + SIDE
    weights = skip(given.weights, group * (given.columns + -given.columns % SIDE) * given.depth)
    a, blocks = as_halves(own), skip(own, LANES * pitch)
    if given.way == AMX:
        shape_tiles()
    for first in range(row_unit * given.unit_rows, min((row_unit + 1) * given.unit_rows, given.rows), SIDE):
        rows = min(SIDE, given.rows - first)
        for chunk in range((given.depth - 1) // given.chunk + 1):
            _unfold(given, x, first, rows, chunk, a)
            k = chunk * given.chunk
            depth = min(given.chunk, given.depth - k)
            for n in columns:
                sums = skip(blocks, (n - columns.start) * SIDE if given.depth > given.chunk else 0)
                b = skip(weights, n * given.depth + k * SIDE)
                if given.way == AMX:
                    _block_in_tiles(sums, chunk > 0, a, pitch, b, depth)
                else:
                    _block_in_vectors(given.way, sums, chunk > 0, a, pitch, b, depth, rows)
                if k + depth == given.depth:
                    _write(given, sums, first, rows, group * given.columns + n, given.columns - n)
    if given.way == AMX:
        on_tiles("tilerelease", "", ())
    if given.streams:
        fence()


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
            put_wide(given.way, given.y, (unit * across.output + column) * given.y_pixel + c, channels - c, False, x, y)
