"""The two transforms of Winograd's F(4 x 4, 3 x 3) or F(2 x 4, 3 x 3), each applied down and then across."""

from typing import Any

from .arguments import LANES
from .compiler import inlined
from .conv_arguments import FAR, NEAR, TILE_INPUTS, TILE_OUTPUTS, Tiles
from .finish import finished
from .memory import fetch, on_stack, prefetch, skip, store
from .vectors import full, multiply_add

_ROW = TILE_INPUTS * LANES
_SQUARE = TILE_INPUTS * _ROW
_OUTPUTS = tuple(range(TILE_OUTPUTS))


@inlined
def _to_points(x: Any, step: int, y: Any, y_step: int) -> None:
    a, b, c, d, e = fetch(x, 0), fetch(x, step), fetch(x, 2 * step), fetch(x, 3 * step), fetch(x, 4 * step)
    store(y, 0, LANES, multiply_add(c, -2.5, a + e))
    store(y, 5 * y_step, LANES, multiply_add(d, -2.5, b + fetch(x, 5 * step)))
    even, odd = multiply_add(c, -2, e), multiply_add(b, -2, d)
    store(y, y_step, LANES, multiply_add(odd, NEAR, even))
    store(y, 2 * y_step, LANES, multiply_add(odd, -NEAR, even))
    even, odd = multiply_add(c, -0.5, e), multiply_add(b, -0.5, d)
    store(y, 3 * y_step, LANES, multiply_add(odd, FAR, even))
    store(y, 4 * y_step, LANES, multiply_add(odd, -FAR, even))


@inlined
def _from_points(x: Any, step: int, y: Any, y_step: int) -> None:
    b, c, d, e = fetch(x, step), fetch(x, 2 * step), fetch(x, 3 * step), fetch(x, 4 * step)
    near_even, near_odd, far_even, far_odd = b + c, (b - c) * NEAR, d + e, (d - e) * FAR
    store(y, 0, LANES, fetch(x, 0) + near_even + far_even)
    store(y, y_step, LANES, near_odd + far_odd)
    store(y, 2 * y_step, LANES, multiply_add(near_even, 0.5, far_even * 2))
    store(y, 3 * y_step, LANES, multiply_add(near_odd, 0.5, multiply_add(far_odd, 2, fetch(x, 5 * step))))


@inlined
def _to_four_points(x: Any, step: int, y: Any, y_step: int) -> None:
    """At 0, 1, -1 and infinity."""
    b, c = fetch(x, step), fetch(x, 2 * step)
    for at, point in enumerate((c - fetch(x, 0), c + b, c - b, fetch(x, 3 * step) - b)):
        store(y, at * y_step, LANES, point)


@inlined
def _from_four_points(x: Any, step: int, y: Any, y_step: int) -> None:
    b, c = fetch(x, step), fetch(x, 2 * step)
    store(y, 0, LANES, fetch(x, 0) + b + c)
    store(y, y_step, LANES, b - c + fetch(x, 3 * step))


@inlined
def _back(given: Tiles, points: Any, corner: int, c: int, rows: int, columns: int) -> None:
    square, halfway, step = on_stack(_SQUARE), on_stack(_SQUARE), given.point_step
    for j in range(TILE_INPUTS):
        column = skip(points, j * step), TILE_INPUTS * step, skip(halfway, j * LANES), _ROW
        if given.tile_height == TILE_OUTPUTS:
            _from_points(*column)
        else:
            _from_four_points(*column)
    for i in range(rows):
        _from_points(skip(halfway, i * _ROW), LANES, square, LANES)
        for j in _OUTPUTS:
            if j < columns:
                at = corner + (i * given.width + j) * given.pixel + c
                prefetch(given.images, at + TILE_OUTPUTS * given.pixel)
                store(given.images, at, given.channels - c, finished(given.finish, fetch(square, j * LANES), c, at))


@inlined
def _there(given: Tiles, points: Any, x: Any, top: int, left: int) -> None:
    square, halfway, step = on_stack(_SQUARE), on_stack(_SQUARE), given.point_step
    down, across, rows = given.width * given.pixel, given.pixel, given.tile_height + 2
    for i in range(2, rows):  # what the next tile adds
        for j in range(TILE_INPUTS, TILE_INPUTS + TILE_OUTPUTS):
            prefetch(x, i * down + j * across)
    if not (0 <= top <= given.height - rows and 0 <= left <= given.width - TILE_INPUTS):
        for i in range(rows):
            for j in range(TILE_INPUTS):
                exists = 0 <= top + i < given.height and 0 <= left + j < given.width
                store(square, i * _ROW + j * LANES, LANES, fetch(x, i * down + j * across) if exists else full(x, 0))
        x, down, across = square, _ROW, LANES
    for j in range(TILE_INPUTS):
        column = skip(x, j * across), down, skip(halfway, j * LANES), _ROW
        if given.tile_height == TILE_OUTPUTS:
            _to_points(*column)
        else:
            _to_four_points(*column)
    for i in range(rows):
        _to_points(skip(halfway, i * _ROW), LANES, skip(points, i * TILE_INPUTS * step), step)


@inlined
def transform(given: Tiles, unit: int) -> None:
    for number in range(unit * given.unit_tiles, min((unit + 1) * given.unit_tiles, given.size)):
        image, place = divmod(given.first + number, given.down * given.across)
        top, left = divmod(place, given.across)
        top, left = top * given.tile_height - given.top, left * TILE_OUTPUTS - given.left
        corner = ((image * given.height + top) * given.width + left) * given.pixel
        for c in range(0, given.channels, LANES):
            points = skip(given.tiles, number * given.tile_step + c)
            if given.back:
                _back(given, points, corner, c, min(given.tile_height, given.height - top), given.width - left)
            else:
                _there(given, points, skip(given.images, corner + c), top, left)
