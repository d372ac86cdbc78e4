"""The losses across many distributions side by side, with a lane for each, and any job on short rows.

A tile of columns is copied into scratch memory, worked on there, and copied out. That turns short rows into columns
too, and avoids the cache conflicts of a long stride. While one tile is worked on, the next is prefetched.
"""

from typing import Any

from .arguments import Distributions
from .compiler import inlined
from .formulas import dense_target, finish, keeps_powers, output, terms
from .job import GAP, LABELS, LOSS, Job
from .memory import ACROSS, load, load_across, prefetch, skip, store, store_across
from .operands import Scratch, lowest, runs, stream_lead, take_label, write
from .vectors import full, lanes, maximum, sum_of_lanes, where

_CHANNELS_PER_SUM = 256  # adding in two levels keeps a long column's sum accurate


@inlined
def _copy_in(given: Distributions, array: Any, start: int, count: int, tile: Any) -> None:
    for c in range(given.channels):
        for j in range(0, count, lanes(tile)):
            store(
                tile, c * (given.width + GAP) + j, lanes(tile), load(array, start + c * given.inner + j, count - j, 0)
            )


@inlined
def _copy_out(given: Distributions, start: int, count: int, tile: Any) -> None:
    step = lanes(tile)
    for c in range(given.channels):
        row, stored = c * (given.width + GAP), start + c * given.inner
        for first, end, whole in runs(tile, 0, count, stream_lead(given, stored, count)):
            for j in range(first, end, step):
                write(given, stored + j, whole or end - j, whole > 0, load(tile, row + j, step, 0))


@inlined
def _turn(given: Distributions, rows: Any, start: int, count: int, tile: Any, to_tile: bool) -> None:
    """Copy `count` rows into the columns of a tile, or back."""
    step, channels, pitch = lanes(rows), given.channels, given.width + GAP
    whole = count - count % step if channels >= ACROSS else 0
    for j in range(0, whole, step):
        for block in range(0, channels, ACROSS):
            c = min(block, channels - ACROSS)  # the last block overlaps the one before
            at, stored = c * pitch + j, start + j * channels + c
            if to_tile:
                vectors = load_across(rows, stored, channels)
                for k in range(ACROSS):
                    store(tile, at + k * pitch, step, vectors[k])
            else:
                a, b = load(tile, at, step, 0), load(tile, at + pitch, step, 0)
                store_across(
                    rows,
                    stored,
                    channels,
                    (a, b, load(tile, at + 2 * pitch, step, 0), load(tile, at + 3 * pitch, step, 0)),
                )
    for c in range(channels if whole < count else 0):
        for j in range(whole, count):
            in_tile, in_rows = c * pitch + j, start + j * channels + c
            if to_tile:
                tile[in_tile] = rows[in_rows]
            else:
                rows[in_rows] = tile[in_tile]


@inlined
def _labels(given: Distributions, own: Scratch, first: int, count: int) -> Any:
    """A vector of labels, and one that is 1 where the label counts and 0 elsewhere."""
    spare = 2 * given.channels * (given.width + GAP)
    for j in range(count):
        own.values[spare + j] = take_label(given, own, first + j)[0]
    return load(given.second, first, count, 0), load(own.values, spare, count, 0)


@inlined
def _target(job: Job, given: Distributions, ts: Any, at: int, channel: int, labels: Any) -> Any:
    if job.targets != LABELS:
        return dense_target(job, load(ts, at, lanes(ts), 0)) if job.targets > LABELS else full(ts, 0)
    spread = given.smoothing / given.channels
    return where(labels == channel, 1 - given.smoothing + spread, spread) * given.class_weights[channel]


@inlined
def _work_on_tile(
    job: Job, given: Distributions, own: Scratch, first: int, count: int, factor: Any, upcoming: int
) -> None:
    """Results replace the first input. `upcoming` is where the next tile starts in memory."""
    channels, pitch, step, xs = given.channels, given.width + GAP, lanes(own.values), own.values
    ts, zero = skip(xs, channels * pitch), full(xs, 0)
    next_channel, next_lanes = (step, channels) if given.inner == 1 else (given.inner, 1)
    for j in range(0, count, step):
        labels, counted = zero, full(xs, 1)
        if job.targets == LABELS:
            labels, counted = _labels(given, own, first + j, min(step, count - j))
        highest = lowest(job, xs)
        for c in range(channels if job.has_max else 0):
            highest = maximum(highest, load(xs, c * pitch + j, step, 0))
        total = mass = weighted = zero
        for block in range(0, channels, _CHANNELS_PER_SUM):
            a = b = d = zero
            for c in range(block, min(block + _CHANNELS_PER_SUM, channels)):
                at, ahead = c * pitch + j, upcoming + c * next_channel + j * next_lanes
                prefetch(given.first, ahead)
                if job.targets > LABELS:
                    prefetch(given.second, ahead)
                term = terms(job, load(xs, at, step, 0), _target(job, given, ts, at, c, labels), highest)
                a, b, d = a + term[0], b + term[1], d + term[2]
                if keeps_powers(job):
                    store(xs, at, step, term[0])
            total, mass, weighted = total + a, mass + b, weighted + d
        finished = finish(job, total, mass, weighted)
        if job.result == LOSS:
            store(xs, j, step, where(counted == 0, 0, finished))
            own.report[0] += sum_of_lanes(load(xs, j, count - j, 0))
            continue
        for c in range(channels):
            at = c * pitch + j
            t = _target(job, given, ts, at, c, labels)
            store(xs, at, step, output(job, load(xs, at, step, 0), t, highest, finished, counted * factor))


@inlined
def across_columns(
    job: Job, turns: bool, given: Distributions, own: Scratch, first: int, end: int, factor: Any
) -> None:
    """It `turns` rows, which are so short that they would leave lanes idle, into columns."""
    channels, inner, xs = given.channels, given.inner, own.values
    ts = skip(xs, channels * (given.width + GAP))
    while first < end:
        outer, position = divmod(first, inner)
        start, count = outer * channels * inner + position, min(given.width, end - first)
        if turns:
            upcoming = start + count * channels
            _turn(given, given.first, start, count, xs, True)
            if job.targets > LABELS:
                _turn(given, given.second, start, count, ts, True)
        else:
            count = min(count, inner - position)
            upcoming = start + count if position + count < inner else (outer + 1) * channels * inner
            _copy_in(given, given.first, start, count, xs)
            if job.targets > LABELS:
                _copy_in(given, given.second, start, count, ts)
        _work_on_tile(job, given, own, first, count, factor, upcoming)
        if job.result != LOSS and turns:
            _turn(given, given.output, start, count, xs, False)
        elif job.result != LOSS:
            _copy_out(given, start, count, xs)
        first += count
