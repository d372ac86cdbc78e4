"""The two transforms of Winograd's F(4 x 4, 3 x 3), each applied down and then across."""

from typing import Any

import numpy as np

from .arguments import FAR, LANES, NEAR, TILE_INPUTS, TILE_OUTPUTS, Tiles
from .compiler import inlined
from .finish import finished
from .memory import fetch, on_stack, skip, store
from .vectors import full, multiply_add

_SQUARE = TILE_INPUTS * TILE_INPUTS * LANES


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
def transform(given: Tiles, unit: int) -> None:
    square, halfway, channels, pitch = (
        on_stack(_SQUARE),
        on_stack(_SQUARE),
        given.channels,
        given.width * given.channels,
    )
    pixel: Any = np.int64(LANES)  # a literal would be a type of its own, and be compiled again
    row = TILE_INPUTS * pixel
    for number in range(unit * given.unit_tiles, min((unit + 1) * given.unit_tiles, given.size)):
        image, place = divmod(given.first + number, given.down * given.across)
        top, left = divmod(place, given.across)
        top, left = top * TILE_OUTPUTS - given.top, left * TILE_OUTPUTS - given.left
        corner = (image * given.height + top) * pitch + left * channels
        is_inside = 0 <= top <= given.height - TILE_INPUTS and 0 <= left <= given.width - TILE_INPUTS
        for c in range(0, channels, LANES):
            points, step = skip(given.tiles, number * given.tile_step + c), given.point_step
            if given.back:
                for j in range(TILE_INPUTS):
                    _from_points(skip(points, j * step), TILE_INPUTS * step, skip(halfway, j * LANES), row)
                for i in range(min(TILE_OUTPUTS, given.height - top)):
                    _from_points(skip(halfway, i * row), pixel, square, pixel)
                    for j in range(min(TILE_OUTPUTS, given.width - left)):
                        at = corner + i * pitch + j * channels + c
                        store(given.images, at, channels - c, finished(given.finish, fetch(square, j * LANES), c, at))
                continue
            x, down, across = skip(given.images, corner + c), pitch, channels
            if not is_inside:
                for i in range(TILE_INPUTS):
                    for j in range(TILE_INPUTS):
                        exists = 0 <= top + i < given.height and 0 <= left + j < given.width
                        values = fetch(x, i * pitch + j * channels) if exists else full(x, 0)
                        store(square, i * row + j * LANES, LANES, values)
                x, down, across = square, row, pixel
            for j in range(TILE_INPUTS):
                _to_points(skip(x, j * across), down, skip(halfway, j * LANES), row)
            for i in range(TILE_INPUTS):
                _to_points(skip(halfway, i * row), pixel, skip(points, i * TILE_INPUTS * step), step)
