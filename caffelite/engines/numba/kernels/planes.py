"""Softmax and its gradient across planes, with a lane for each distribution.

A tile is some columns of every channel. If it is `staged`, the first pass copies it to scratch memory, where its rows
do not compete for the same sets of the cache. While one tile is worked on, the next is prefetched.
"""

from typing import Any, NamedTuple

from .arguments import Distributions
from .compiler import inlined
from .formulas import finish, keeps_powers, output, terms
from .job import GAP, NO_TARGETS, PLANE_SUMS
from .memory import fetch, load, prefetch, skip, store
from .operands import lowest, runs, stream_lead, write
from .vectors import full, lanes, maximum

_SMALL_TILE = 1024  # values, which take less time than memory does to answer
_AT_ONCE, _BELOW = 8, 16  # channels
_CHANNELS_PER_SUM = 512  # adding in levels keeps a long column's sum accurate


class _Rows(NamedTuple):
    values: Any
    pitch: int


@inlined
def _ask_below(tall: bool, rows: _Rows, c: int, j: int) -> None:
    """A tall tile comes from memory in each pass, in runs too short for the processor to foresee."""
    if tall:
        prefetch(rows.values, (c + _BELOW) * rows.pitch + j)


@inlined
def _find_highest(tall: bool, given: Distributions, xs: _Rows, copy: _Rows, count: int, highest: Any) -> None:
    for block in range(0, given.channels, _AT_ONCE):
        for first, end, whole in runs(highest, 0, count):
            for j in range(first, end, lanes(highest)):
                so_far = fetch(highest, j) if block else lowest(given.job, highest)
                for c in range(block, min(block + _AT_ONCE, given.channels)):
                    _ask_below(tall, xs, c, j)
                    x = load(xs.values, c * xs.pitch + j, whole or end - j, 0)
                    so_far = maximum(so_far, x)
                    if given.special:
                        store(copy.values, c * copy.pitch + j, lanes(x), x)
                store(highest, j, lanes(highest), so_far)


@inlined
def _add_up(given: Distributions, block: int, rows: Any, j: int, count: int, highest: Any, ahead: Any) -> Any:
    """`rows` are the two inputs, and where each is kept for the last pass."""
    job, (xs, ts, kept, kept_ts), total = given.job, rows, full(highest, 0)
    for c in range(block, min(block + _AT_ONCE, given.channels)):
        for array in ahead:
            prefetch(array, c * given.inner + j)
        x = load(xs.values, c * xs.pitch + j, count, 0)
        t = full(x, 0) if job.targets == NO_TARGETS else load(ts.values, c * ts.pitch + j, count, 0)
        term = terms(job, x, t, highest)[0]
        total = total + term
        if keeps_powers(job):
            store(kept.values, c * kept.pitch + j, lanes(x) if given.special else count, term)
        elif job.targets != NO_TARGETS and given.special:
            store(kept.values, c * kept.pitch + j, lanes(x), x)
            store(kept_ts.values, c * kept.pitch + j, lanes(x), t)
    return total


@inlined
def _find_sums(given: Distributions, rows: Any, count: int, highest: Any, finished: Any, ahead: Any) -> None:
    partial, step, zero = skip(finished, given.width + GAP), lanes(highest), full(highest, 0)
    for block in range(0, given.channels, _AT_ONCE):
        is_last = block + _AT_ONCE >= given.channels
        for first, end, whole in runs(highest, 0, count):
            for j in range(first, end, step):
                peak = fetch(highest, j) if given.job.has_max else zero
                total = _add_up(given, block, rows, j, whole or end - j, peak, ahead)
                if block % _CHANNELS_PER_SUM:
                    total = total + fetch(partial, j)
                if not is_last and (block + _AT_ONCE) % _CHANNELS_PER_SUM:
                    store(partial, j, step, total)
                    continue
                if block >= _CHANNELS_PER_SUM:
                    total = total + fetch(finished, j)
                store(finished, j, step, finish(given.job, total, zero, zero) if is_last else total)


@inlined
def _write(tall: bool, given: Distributions, rows: Any, start: int, count: int, sums: Any, upcoming: int) -> None:
    job, (xs, ts), (highest, finished), zero = given.job, rows, sums, full(sums[0], 0)
    for c in range(given.channels):
        row = start + c * given.inner
        lead = stream_lead(given, row, count)
        for first, end, whole in runs(highest, 0, count, lead):
            for j in range(first, end, lanes(highest)):
                x, t = fetch(xs.values, c * xs.pitch + j), zero
                _ask_below(tall, xs, c, j)
                if job.targets != NO_TARGETS:
                    t = fetch(ts.values, c * ts.pitch + j)
                    prefetch(given.second, upcoming + c * given.inner + j)
                found = fetch(highest, j) if job.has_max else zero, fetch(finished, j)
                write(given, row + j, whole or end - j, whole > 0, output(job, x, t, *found, zero))


@inlined
def across_planes(tall: bool, given: Distributions, own: Any, first: int, end: int) -> None:
    """`first` and `end` count tiles."""
    job, channels, inner, pitch = given.job, given.channels, given.inner, given.width + GAP
    highest, finished = own, skip(own, pitch)
    for tile in range(first, end):
        outer, position = divmod(tile, (inner - 1) // given.width + 1)
        start, count = outer * channels * inner + position * given.width, inner - position * given.width
        upcoming = start + given.width if count > given.width else (outer + 1) * channels * inner
        upcoming, count = upcoming + (_SMALL_TILE if channels * inner < _SMALL_TILE else 0), min(count, given.width)
        xs, ts = _Rows(skip(given.first, start), inner), _Rows(skip(given.second, start), inner)
        kept, kept_ts = _Rows(skip(given.output, start), inner) if keeps_powers(job) else xs, ts
        if given.special:
            kept = _Rows(skip(own, PLANE_SUMS * pitch), pitch)
            kept_ts = _Rows(skip(kept.values, channels * pitch), pitch)
        if job.has_max:
            _find_highest(tall, given, xs, kept, count, highest)
            xs = kept if given.special else xs
        upcoming = start + _BELOW * inner if tall else upcoming
        next_xs = skip(given.first, upcoming)
        ahead = next_xs, next_xs if given.streams else skip(given.output, upcoming)
        if job.targets != NO_TARGETS and tall:
            ahead = next_xs, skip(given.second, upcoming)
        _find_sums(given, (xs, ts, kept, kept_ts), count, highest, finished, ahead)
        _write(tall, given, (kept, kept_ts), start, count, (highest, finished), upcoming)
