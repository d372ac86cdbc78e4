"""Pooling, depthwise convolution, their gradients, and the sum that undoes an unfolding."""

from typing import Any

from .arguments import LANES
from .compiler import inlined
from .conv_arguments import LARGEST, LARGEST_AND_WINNER, SHARED, WEIGHTED, WON, Windows
from .finish import finished
from .memory import entry, fetch, skip, store
from .vectors import full, is_nan, lowest_finite, maximum, multiply_add, where


@inlined
def _combined(given: Windows, start: int, channel: int, top: int, height: int, left: int, width: int) -> Any:
    """One vector of results. `top` and `left` are entries of the two tables."""
    way, down, across = given.way, given.down, given.across
    largest = LARGEST <= way <= LARGEST_AND_WINNER
    total = lowest_finite(given.x) if largest else full(given.x, 0)
    for i in range(height):
        row, number, so_far = start + entry(down.sources, top + i), entry(down.numbers, top + i), full(total, 0)
        for j in range(width):
            at, tap = row + entry(across.sources, left + j), number + entry(across.numbers, left + j)
            x = fetch(given.x, at)
            if largest:
                total = where(is_nan(x), x, maximum(total, x))
            elif way == WEIGHTED:
                total = multiply_add(x, fetch(given.extra, tap + channel), total)
            elif way == WON:
                total = total + where(fetch(given.extra, at) == tap, x, 0)
            else:
                so_far = multiply_add(x, across.shares[left + j], so_far)
        if way == SHARED:
            total = multiply_add(so_far, down.shares[top + i], total)
    return total


@inlined
def _winners(given: Windows, largest: Any, start: int, top: int, height: int, left: int, width: int) -> Any:
    """The first place in each window that holds its maximum, or -1."""
    down, across, winners = given.down, given.across, full(largest, -1)
    for i in range(top + height - 1, top - 1, -1):
        for j in range(left + width - 1, left - 1, -1):
            x = fetch(given.x, start + entry(down.sources, i) + entry(across.sources, j))
            winners = where(x == largest, entry(down.numbers, i) + entry(across.numbers, j), winners)
    return winners


@inlined
def _pixel(given: Windows, image: int, pixel: int, first: int, top: int, height: int, left: int, width: int) -> None:
    for group in range(given.groups if given.way == SHARED else 1):
        for c in range(first, min(first + given.unit_channels, given.channels), LANES):
            start, channel = image + group * given.x_group + c, group * given.channels + c
            total = _combined(given, start, channel, top, height, left, width)
            if given.way == LARGEST_AND_WINNER:
                winners = _winners(given, total, start, top, height, left, width)
                store(skip(given.extra, pixel), channel, given.channels - c, winners)
            if given.way <= WEIGHTED:
                total = finished(given.finish, total, channel, pixel + channel)
            store(given.y, pixel + channel, given.channels - c, total)


@inlined
def combine(given: Windows, unit: int) -> None:
    unit, first = divmod(unit, (given.channels - 1) // given.unit_channels + 1)
    down, across, first = given.down, given.across, first * given.unit_channels
    usual = 2 if given.way == LARGEST_AND_WINNER else 1 if given.way == WON else 3  # a constant, so its loops unroll
    first_row = given.first_row + unit * given.unit_rows
    for row in range(first_row, min(first_row + given.unit_rows, given.end_row)):
        number, i = divmod(row, down.results)
        image, top = number * given.x_image, entry(down.starts, i)
        height = entry(down.starts, i + 1) - top
        for j in range(across.results):
            pixel, left = (row * across.results + j) * given.groups * given.channels, entry(across.starts, j)
            width = entry(across.starts, j + 1) - left
            if given.way != SHARED and height == width == usual:
                _pixel(given, image, pixel, first, top, usual, left, usual)
            else:
                _pixel(given, image, pixel, first, top, height, left, width)
