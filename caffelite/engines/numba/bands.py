"""Neighbouring layers in one sweep: a thread takes a band of the picture's rows through all of them.

Each layer is bound by itself, and says how its rows follow from its input's. When a pass joins its launches, those
whose tops only the next one reads are swept, if that should be faster. The results are the same, bit for bit.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...devices.cores import thread_count
from ...devices.formats import Array, Shape
from ...devices.launch import Launch, blocks_for
from ..kernel import Setting
from .calls import Call
from .cuts import CACHED, WAIT, product_time, shared_product_time
from .kernels.arguments import LANES, Affine, Neighbours, Permutation
from .kernels.conv_arguments import Product, Strips, Sweep, Windows
from .sweep import ROOM, fields_of, own_buffers, sweep

_WHOLE = 1 << 40  # rows or columns in a unit
# Times, as in cuts.py.
_BARRIER = 1500  # for each thread
_STAGE = 500
_FAR = 1.5  # to write and read a value that does not stay in its core's cache
_STRAYING = 0.06  # for each thread, the share of a small blob that another core reads
_FASTEST_PACE = 96  # see Product
_HELD = CACHED  # values between the stages of a band


class Band(NamedTuple):
    images: int
    window: ops.Window
    channels: int
    filters: int
    hands_on: bool = False  # only the next layer reads its results

    @property
    def rows(self) -> int:
        return self.images * self.window.output[0]

    @property
    def row_size(self) -> int:
        return self.window.output[1] * self.filters

    def rows_read(self, rows: int) -> int:
        """At most, for so many rows of results."""
        height, results, kernel, _, stride, gap = (each[0] for each in vars(self.window).values())
        reach = (kernel - 1) * gap + 1
        if not rows % results:
            return rows // results * height
        return (rows - 1) * stride + reach

    def span_read(self, first: Array, end: Array) -> tuple[Array, Array]:
        height, results, kernel, pad, stride, gap = (each[0] for each in vars(self.window).values())
        (image, top), (last_image, bottom) = divmod(first, results), divmod(end - 1, results)
        top, bottom = top * stride - pad, bottom * stride - pad + (kernel - 1) * gap
        return image * height + top.clip(0, height - 1), last_image * height + bottom.clip(0, height - 1) + 1


def banded(launch: Any, setting: Setting, shape: Shape, filters: int = 0, window: ops.Window | None = None) -> Launch:
    """Mark a launch that reads images of this shape, and writes channels-last ones."""
    if len(shape) == 4 and not setting.backward:
        window = window or ops.Window(shape[2:], shape[2:], (1, 1), (0, 0), (1, 1), (1, 1))
        launch.call.band = Band(shape[0], window, shape[1], filters or shape[1], setting.hands_on)
        if setting.hands_on:  # now, while another engine can still take over
            _load_kernel()
    return launch


@functools.cache
def _load_kernel() -> None:
    Call(Sweep(words := np.zeros(1, np.int64), 0, words, 0, words, 0, words), 0)


def _source(given: Any) -> str:
    return "a" if isinstance(given, Product) else "x"


def _work(given: Any, band: Band, rows: int) -> float:
    pixels = rows * band.window.output[1]
    if isinstance(given, Product):
        return given.groups * product_time(pixels, given.depth, given.columns)
    each = math.prod(band.window.kernel) * (given.depth or 2 if isinstance(given, Strips) else 3) + 10
    return pixels * blocks_for(band.filters, LANES) * each * (4 if isinstance(given, Permutation | Neighbours) else 1)


def _apart(call: Call, threads: int) -> float:
    given, band = call.arguments, call.band
    if isinstance(given, Product):
        return shared_product_time(given.groups, given.rows, given.depth, given.columns, given.block, threads)[0]
    return _work(given, band, band.rows) / call.units * blocks_for(call.units, threads)


def _together(calls: Sequence[Call], rows: int, threads: int) -> float:
    """With bands of so many rows of the last results."""
    turns, time, held = blocks_for(blocks_for(calls[-1].band.rows, rows), threads), 0.0, 0
    products = [call.arguments for call in calls if isinstance(call.arguments, Product)]
    weights = sum(each.groups * each.depth * each.columns for each in products)
    for call in reversed(calls):
        held += rows * call.band.row_size * (call is not calls[-1])
        time += _work(call.arguments, call.band, rows) + _STAGE
        rows = min(call.band.rows_read(rows), call.band.images * call.band.window.input[0])
    # Nothing has prefetched a thread's first band, and a tall one pushes the next out of the cache.
    read = rows * calls[0].band.window.input[1] * calls[0].band.channels
    held += read
    spilled = max(held - _HELD, 0) * _FAR + weights * (held + weights > 2 * CACHED)
    return (turns + WAIT * (threads > 1)) * (time + spilled) + weights + read if held < ROOM // 2 else math.inf


def _band_rows(band: Band, threads: int) -> set[int]:
    height = band.window.output[0]
    shares = (blocks_for(band.rows, threads * turns) for turns in (1, 2, 3, 4))
    return {*shares, *(blocks_for(height, parts) for parts in (1, 2, 3, 4, 6, 8, 14, 28, height))}


def _best(calls: Sequence[Call], threads: int) -> tuple[float, list[tuple[int, int]]]:
    """The least time, and for each sweep that gives it the number of calls and the rows of a band."""
    found: list[tuple[float, list[tuple[int, int]]]] = [(0, [])]
    for end, last in enumerate(calls, 1):
        size = last.band.rows * last.band.row_size / threads
        after = _BARRIER * threads + size * _FAR * (1 if size > CACHED / 2 else min(_STRAYING * threads, 1))
        ways = [(_apart(last, threads), 1, 0)]
        for count in range(2, end + 1):
            ways += [
                (_together(calls[end - count : end], n, threads), count, n) for n in _band_rows(last.band, threads)
            ]
        time, count, rows = min((time + found[end - count][0] + after, count, rows) for time, count, rows in ways)
        found.append((time, [*found[end - count][1], (count, rows)]))
    return found[-1]


def _for_rows(call: Call, first: Array, end: Array) -> tuple[Any, int, dict[str, Array]]:
    """Its arguments as a stage, the units that those have, and what varies with the band."""
    given, band = call.arguments, call.band
    width, units = band.window.output[1], 1
    if isinstance(given, Product):
        varying = {"a_rows": first * width, "y_rows": first * width, "rows": (end - first) * width}
        return given._replace(unit_rows=_WHOLE, unit_columns=_WHOLE), given.groups, varying
    if isinstance(given, Strips | Windows):
        return given._replace(unit_rows=_WHOLE, unit_channels=_WHOLE), units, {"first_row": first, "end_row": end}
    start = first * band.row_size
    if isinstance(given, Affine):
        varying = {"x": start + first * width * given.gap, "y": start, "addend": start}
        return given._replace(unit_size=_WHOLE), units, varying | {"size": (end - first) * band.row_size}
    return given._replace(unit_rows=_WHOLE), units, {"x": start, "y": start, "rows": (end - first) * width}


def _with_next_band(given: Product, first: Call, span: tuple[Array, Array], pixels: int) -> tuple[Product, Array]:
    """A sweep's last product prefetches the rows that its first call will read next. Also gives where those start."""
    _, ends = first.band.span_read(*span)
    row = first.band.window.input[1] * (first.band.channels + getattr(first.arguments, "gap", 0))
    size = 0 if isinstance(first.arguments, Product) else int(np.diff(ends).max(initial=0)) * row // given.groups
    pace = blocks_for(4 * size * 4 * LANES, pixels * given.depth * blocks_for(given.columns, LANES))
    source = getattr(first.arguments, _source(first.arguments))
    return given._replace(coming=source, coming_group=size, coming_pace=min(pace, _FASTEST_PACE)), ends * row


def _sweep_of(calls: Sequence[Call], rows: int) -> Call | None:
    """None if a band would overwrite what another has still to read, or has no room."""
    read = [each for call in calls[:-1] for name, each in fields_of(call.arguments) if name == "addend"]
    read.append(getattr(calls[0].arguments, _source(calls[0].arguments)))
    firsts = np.arange(0, calls[-1].band.rows, rows)
    spans = [(firsts, np.minimum(firsts + rows, calls[-1].band.rows))]
    for call in calls[:0:-1]:
        spans.insert(0, call.band.span_read(*spans[0]))
    sizes = [int((end - first).max()) * call.band.row_size for call, (first, end) in zip(calls[:-1], spans)]
    if sum(sizes) > ROOM or any(np.may_share_memory(calls[-1].arguments.y, each) for each in read):
        return None
    buffers, stages = own_buffers(*sizes), []
    for at, call in enumerate(calls):
        given, units, varying = _for_rows(call, *spans[at])
        for name, link in (_source(given), at - 1), ("y", at):
            if 0 <= link < len(buffers):  # it is read as if the whole picture were there
                given = given._replace(**{name: buffers[link]})
                varying[name] = varying.get(name, 0) - spans[link][0] * calls[link].band.row_size
        if isinstance(given, Strips):
            given = given._replace(is_far=not at and not isinstance(calls[-1].arguments, Product))
        elif isinstance(given, Product):
            given = given._replace(is_far=at == len(buffers) or given.finish.addend is not None)
            if at and at == len(buffers):
                given, varying["coming"] = _with_next_band(given, calls[0], spans[0], rows * call.band.window.output[1])
        stages.append((Call(given, units), varying))
    return sweep(stages)


def _follows(before: Call, call: Call) -> bool:
    if not (before.band and before.band.hands_on and call.band):
        return False
    made = before.band.images, before.band.window.output, before.band.filters
    same = getattr(call.arguments, _source(call.arguments)) is before.arguments.y
    return same and made == (call.band.images, call.band.window.input, call.band.channels)


def swept(calls: Sequence[Call]) -> Iterator[Call]:
    starts = [at for at, call in enumerate(calls) if not (at and _follows(calls[at - 1], call))]
    for start, end in zip(starts, [*starts[1:], len(calls)]):
        for count, rows in _best(calls[start:end], thread_count())[1] if end - start > 1 else [(1, 0)]:
            run, start = calls[start : start + count], start + count
            yield from [whole] if count > 1 and (whole := _sweep_of(run, rows)) else run
