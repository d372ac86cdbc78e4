"""The loops of augmentation. `render` releases the GIL, so that a pool of threads scales. This imports Numba."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from ...devices.formats import Array

LINEAR, AREA, NEAREST, CUBIC, LANCZOS4 = 1, 2, 3, 4, 5  # as in the schema
_ONE = 2048  # OpenCV's weights for 8-bit images have 11 bits
_RECTANGLE = numba.types.UniTuple(numba.int64, 4)  # left, top, width, height
_f32 = np.float32
_inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _entry(*types: Any, nogil: bool) -> Callable[[Any], Any]:
    def compile(function: Any) -> Any:
        try:
            return numba.njit([types], nogil=nogil, error_model="numpy", cache=True)(function)
        except Exception:  # there is nowhere to keep the code, or what was kept is damaged
            return numba.njit([types], nogil=nogil, error_model="numpy")(function)

    return compile


@_inner
def _uniform(key: int, number: int) -> float:
    """SplitMix64, as in `draws`."""
    word = np.uint64(key) + np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ word >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((word ^ word >> np.uint64(31)) >> np.uint64(11)) / 2.0**53


@_inner
def _satisfied(limits: Array, objects: Array, picture: Any, left: int, top: int, width: int, height: int) -> bool:
    for at in range(len(objects)):
        x0, x1 = picture[0] + picture[2] * objects[at, 2], picture[0] + picture[2] * objects[at, 4]
        y0, y1 = picture[1] + picture[3] * objects[at, 3], picture[1] + picture[3] * objects[at, 5]
        shared = max(min(x1, left + width) - max(x0, left), 0.0) * max(min(y1, top + height) - max(y0, top), 0.0)
        own, sample = max((x1 - x0) * (y1 - y0), shared, 1e-12), width * height
        if (
            limits[0] <= min(shared / (own + sample - shared), 1.0) <= limits[1]
            and limits[2] <= min(shared / sample, 1.0) <= limits[3]
            and limits[4] <= shared / own <= limits[5]
        ):
            return True
    return False


# It takes less time than getting the GIL back would.
@_entry(numba.float64[:, ::1], numba.float64[:, ::1], _RECTANGLE, numba.int64, numba.int64, numba.int64, nogil=False)
def sample_window(samplers: Array, objects: Array, picture: Any, width: int, height: int, key: int) -> Any:
    """One of the crops that pass, on a canvas of this size that has the rectangle `picture`.

    A row of `samplers` has the trials, the most to keep, the ranges of scale and ratio, whether there are constraints,
    and the ranges of overlap, sample coverage and object coverage.
    """
    chosen, kept, number = (0, 0, width, height), 0, 0
    for row in range(len(samplers)):
        sampler, found = samplers[row], 0
        for _ in range(int(sampler[0])):
            if found >= sampler[1]:
                break
            number += 5
            scale = sampler[2] + (sampler[3] - sampler[2]) * _uniform(key, number)
            ratio = sampler[4] + (sampler[5] - sampler[4]) * _uniform(key, number + 1)
            root = math.sqrt(min(max(ratio, scale * scale), 1 / (scale * scale)))
            across = min(max(int(scale * root * width + 0.5), 1), width)
            down = min(max(int(scale / root * height + 0.5), 1), height)
            left = int(_uniform(key, number + 2) * (width - across + 1))
            top = int(_uniform(key, number + 3) * (height - down + 1))
            if not sampler[6] or _satisfied(sampler[7:], objects, picture, left, top, across, down):
                found += 1
                kept += 1
                if _uniform(key, number + 4) * kept < 1:  # which leaves each with the same chance
                    chosen = left, top, across, down
    return chosen


@_inner
def _curve(mode: int, distance: float) -> float:
    if mode == LANCZOS4:
        angle = math.pi * distance
        return 4 * math.sin(angle) * math.sin(angle / 4) / (angle * angle) if distance > 1e-6 else 1.0
    if distance <= 1:
        return (1.25 * distance - 2.25) * distance * distance + 1
    return ((-0.75 * distance + 3.75) * distance - 6) * distance + 3


@_inner
def _taps(mode: int, shrinks: bool, old: int, new: int, start: int, extent: int, clamp: bool) -> tuple[Array, Array]:
    """OpenCV's places and weights, each (taps, new), for a window of `old` pixels.

    The places are in a patch that has the window's `extent` pixels from `start` on, between two pixels of filling.
    """
    step = 1 / (new / old)
    averages = mode == AREA and shrinks
    count = (
        int(step) + 2 if averages else 1 if mode == NEAREST else 4 if mode == CUBIC else 8 if mode == LANCZOS4 else 2
    )
    places, weights = np.empty((count, new), np.uint32), np.empty((count, new), np.int32)
    shares = np.empty(count, np.float64)
    for at in range(new):
        first = int(at * step)
        if mode == NEAREST or averages:
            for tap in range(count):
                covered = min(first + tap + 1.0, (at + 1) * step) - max(first + tap + 0.0, at * step)
                shares[tap] = max(covered, 0.0) if averages else 1.0
        elif mode == AREA:
            share = _f32(at + 1 - (first + 1) * (new / old))
            shares[1] = share - math.floor(share) if share > 0 else 0.0
        else:
            centre = float(_f32((at + 0.5) * step - 0.5))
            if clamp and mode == LINEAR:
                centre = min(max(centre, 0.0), old - 1.0)
            first = math.floor(centre) - count // 2 + 1
            for tap in range(count):
                shares[tap] = _f32(centre - first) if count == 2 else _curve(mode, abs(centre - first - tap))
        if count == 2 and not averages:
            weights[0, at], weights[1, at] = np.rint(_f32(1 - shares[1]) * _ONE), np.rint(shares[1] * _ONE)
        else:  # rounding the running sum keeps a flat colour flat
            total, running, given = 0.0, 0.0, 0
            for tap in range(count):
                total += shares[tap]
            for tap in range(count):
                running += shares[tap]
                weights[tap, at] = np.rint(running / total * _ONE) - given
                given += weights[tap, at]
        for tap in range(count):
            places[tap, at] = min(max(min(max(first + tap, 0), old - 1) - start, -1), extent) + 1
    return places, weights


@_inner
def _adjust(line: Array, factor: Any, shift: Any) -> None:
    if factor != 1 or shift != 0:
        for x in range(len(line)):
            line[x] = np.rint(min(max(line[x] * factor + shift, _f32(0)), _f32(255)))


@_inner
def _level(value: Any, chroma: Any, sextant: Any) -> Any:
    sextant -= _f32(6) * np.floor(sextant * _f32(1 / 6))
    return np.rint(value - chroma * min(max(min(sextant, _f32(4) - sextant), _f32(0)), _f32(1)))


@_inner
def _recolour(blues: Array, greens: Array, reds: Array, saturation: Any, turn: Any) -> None:
    """In HSV, with a hue from 0 to 6."""
    for x in range(len(blues)):
        blue, green, red = blues[x], greens[x], reds[x]
        value = max(blue, green, red)
        chroma = value - min(blue, green, red)
        lean = green - blue if value == red else blue - red if value == green else red - green
        base = _f32(0) if value == red else _f32(2) if value == green else _f32(4)
        hue = base + lean / max(chroma, _f32(1))
        hue = max((hue + _f32(6) if hue < _f32(0) else hue) + turn, _f32(0))
        chroma = min(chroma * saturation, value)
        blues[x] = _level(value, chroma, hue + _f32(1))
        greens[x] = _level(value, chroma, hue + _f32(3))
        reds[x] = _level(value, chroma, hue + _f32(5))


@_inner
def _read_row(part: Array, y: int, colour: Any, lines: Array) -> None:
    """Into `lines`, between their first and last values."""
    brightness, early_contrast, saturation, turn, late_contrast = colour
    channels, _, width = part.shape
    for channel in range(channels):
        source, line = part[channel, y], lines[channel, 1 : width + 1]
        for x in range(width):
            line[x] = source[x]
        _adjust(line, _f32(1), _f32(brightness))
        _adjust(line, _f32(early_contrast), _f32(0))
    if channels >= 3 and (saturation != 1 or turn != 0):
        end = width + 1
        _recolour(lines[0, 1:end], lines[1, 1:end], lines[2, 1:end], _f32(saturation), _f32(turn))
    for channel in range(channels):
        _adjust(lines[channel, 1 : width + 1], _f32(late_contrast), _f32(0))


@_inner
def _mix_columns(line: Array, places: Array, weights: Array, sums: Array) -> None:
    for x in range(len(sums)):
        sums[x] = 0
    for tap in range(len(places)):
        where, weight = places[tap], weights[tap]
        for x in range(len(sums)):
            sums[x] += _f32(weight[x]) * line[where[x]]


@_entry(
    numba.types.Array(numba.uint8, 3, "A", readonly=True),
    _RECTANGLE,
    numba.float32[::1],
    numba.types.UniTuple(numba.float64, 5),
    numba.int64,
    numba.uint8[:, :, ::1],
    nogil=True,
)
def render(part: Array, window: Any, filling: Array, colour: Any, mode: int, out: Array) -> None:
    """Resize a window to `out`. It holds `part`, distorted by `colour`, and elsewhere `filling`.

    `window` is where `part` starts in it (left, top), then its width and height. The window is never built: each row
    that is needed is read, distorted and resized across, and waits in a ring until the rows below have been too.
    """
    left, top, width, height = window
    channels, new_height, new_width = out.shape
    shrinks = new_width <= width and new_height <= height
    columns, column_weights = _taps(mode, shrinks, width, new_width, left, part.shape[2], True)
    rows, row_weights = _taps(mode, shrinks, height, new_height, top, part.shape[1], False)
    taps = len(rows)
    lines = np.empty((channels, part.shape[2] + 2), np.float32)
    ring = np.empty((taps, channels, new_width), np.float32)  # whole numbers below 2^24, so exact
    totals = np.empty(new_width, np.int32)
    truncates = taps == 2 and not (mode == AREA and shrinks)  # as OpenCV's two taps do
    newest = np.int64(-1)
    for y in range(new_height):
        for tap in range(taps):
            row = np.int64(rows[tap, y])
            if row > newest:
                newest, inside = row, 0 < row <= part.shape[1]
                if inside:
                    _read_row(part, row - 1, colour, lines)
                for channel in range(channels):
                    sums = ring[row % taps, channel]
                    if inside:
                        lines[channel, 0] = lines[channel, -1] = filling[channel]
                        _mix_columns(lines[channel], columns, column_weights, sums)
                    else:
                        for x in range(new_width):
                            sums[x] = filling[channel] * _ONE
        for channel in range(channels):
            for x in range(new_width):
                totals[x] = 2 if truncates else 1 << 19
            for tap in range(taps):
                sums, weight = ring[np.int64(rows[tap, y]) % taps, channel], row_weights[tap, y]
                before, after = (4, 16) if truncates else (2, 0)
                for x in range(new_width):
                    totals[x] += np.int32(weight * (np.int32(sums[x]) >> before)) >> after
            target, shift = out[channel, y], 2 if truncates else 20
            for x in range(new_width):
                target[x] = min(max(np.int32(totals[x] >> shift), np.int32(0)), np.int32(255))
