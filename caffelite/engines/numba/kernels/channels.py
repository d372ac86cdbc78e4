"""Maps and sums over rows of channels."""

from typing import Any

import numpy as np

from .arguments import JOIN_GRADIENT, LANES, NORMALISE, Affine, Gate, Neighbours, Squash, Sums, UnitRows
from .compiler import inlined
from .finish import finished
from .maths import exp, log, sigmoid, tanh
from .memory import entry, fetch, load, present, skip, store
from .vectors import full, lane_numbers, multiply_add, square_root, sum_of_lanes, where


@inlined
def affine(given: Affine, unit: int) -> None:
    at = unit * given.unit_size
    end, (periods, c) = min(at + given.unit_size, given.size), divmod(at, given.period)
    source = skip(given.x, periods * given.gap)
    while at < end:
        count = min(given.period - c, end - at)
        for j in range(0, count, LANES):
            x = fetch(source, at + j)
            if present(given.centres):
                x = x - fetch(given.centres, c + j)
            x = finished(given.finish, x, c + j, at + j)
            if present(given.others):
                x = multiply_add(fetch(given.others, at + j), fetch(given.other_factors, c + j), x)
            store(given.y, at + j, count - j, x)
        source, at, c = skip(source, given.gap), at + count, 0


@inlined
def gate(given: Gate, unit: int) -> None:
    first = unit * given.unit_size
    c = first % given.period
    for at in range(first, min(first + given.unit_size, given.size), LANES):
        signed, dy = fetch(given.signed, at), fetch(given.dy, at)
        dx = where(signed > 0, where(given.highest <= signed, 0, dy), dy * fetch(given.slopes, c))
        store(given.dx, at, given.size - at, dx)
        c = c + LANES if c + LANES < given.period else 0


@inlined
def squash(given: Squash, unit: int) -> None:
    for at in range(unit * given.unit_size, min((unit + 1) * given.unit_size, given.size), LANES):
        x = fetch(given.x, at)
        if present(given.dy):
            y = fetch(given.dy, at) * (1 - x) * (1 + x if given.is_tanh else x)
        elif given.is_tanh:
            y = tanh(x)
        else:
            y = sigmoid(x)
        store(given.y, at, given.size - at, y)


@inlined
def sums(given: Sums, unit: int) -> None:
    channels = given.channels
    for tap in range(given.taps):
        for c in range(0, channels, LANES):
            plain = products = centre = full(given.b, 0)
            if present(given.centres):
                centre = fetch(given.centres, c)
            for m in range(unit * given.unit_rows, min((unit + 1) * given.unit_rows, given.rows)):
                a = fetch(given.a, entry(given.a_rows, m) + entry(given.a_taps, tap) + c) - centre
                b = fetch(given.b, m * channels + c) - centre
                plain, products = plain + b, multiply_add(b, where(a > given.highest, given.highest, a), products)
            store(given.plain, unit * channels + c, channels - c, plain)
            store(given.products, (unit * given.taps + tap) * channels + c, channels - c, products)


@inlined
def unit_rows(given: UnitRows, unit: int) -> None:
    channels = given.channels
    for row in range(unit * given.unit_rows, min((unit + 1) * given.unit_rows, given.rows)):
        squares = full(given.x, 0)
        for c in range(0, channels, LANES):
            x = load(given.x, row * channels + c, channels - c, 0)
            squares = multiply_add(x, x, squares)
        factor = 1 / square_root(full(squares, sum_of_lanes(squares) + given.epsilon))
        for c in range(0, channels, LANES):
            at = row * channels + c
            store(given.y, at, channels - c, fetch(given.x, at) * factor * fetch(given.scales, c))


@inlined
def _region_sum(given: Neighbours, row: Any, c: int, squares: bool) -> Any:
    total, is_edge = full(row, 0), c < given.reach or c + LANES + given.reach > given.channels
    for start in range(c - given.reach, c + given.reach + 1):
        x = fetch(row, start)
        if is_edge:
            x = where(lane_numbers(x) < -start, 0, where(lane_numbers(x) < given.channels - start, x, 0))
        total = multiply_add(x, x, total) if squares else total + x
    return total


@inlined
def neighbours(given: Neighbours, unit: int) -> None:
    channels = given.channels
    for row in range(unit * given.unit_rows, min((unit + 1) * given.unit_rows, given.rows)):
        for c in range(0, channels, LANES):
            at = row * channels + c
            x = fetch(given.x, at)
            if given.step == JOIN_GRADIENT:
                around = _region_sum(given, skip(given.ratios, row * channels), c, np.bool_(False))
                store(given.y, at, channels - c, fetch(given.y, at) - 2 * given.weight * given.beta * x * around)
                continue
            scale = multiply_add(
                _region_sum(given, skip(given.x, row * channels), c, np.bool_(True)), given.weight, given.k
            )
            if given.beta == 0.75:  # nearly every net's
                root = square_root(scale)
                power = 1 / (root * square_root(root))
            else:
                power = exp(log(scale) * -given.beta)
            if given.step == NORMALISE:
                store(given.y, at, channels - c, x * power)
            else:
                direct = fetch(given.dy, at) * power
                store(given.y, at, channels - c, direct)
                store(given.ratios, at, channels - c, direct * x / scale)
