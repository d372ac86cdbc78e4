"""Walking along each row. Memory is read once; while a chunk is worked on, the next is prefetched."""

from typing import Any

import numpy as np

from .arguments import Distributions
from .compiler import inlined
from .formulas import dense_target, finish, keeps_powers, output, padding, terms
from .job import CHUNK, LABELS, LOSS, NO_TARGETS, STAGED, Job
from .maths import exp
from .memory import fetch, load, prefetch, store
from .operands import Scratch, lowest, runs, stream_lead, take_label, write
from .vectors import full, lane_numbers, lanes, max_of_lanes, maximum, sum_of_lanes, where

_CACHED_ROW = 1 << 16


@inlined
def _row_target(job: Job, given: Distributions, start: int, channel: int, count: int, label: Any) -> Any:
    if job.targets == NO_TARGETS:
        return full(given.first, 0)
    if job.targets != LABELS:
        return dense_target(job, load(given.second, start + channel, count, 0))
    index, on_label, on_every_class = label
    spread = load(given.class_weights, channel, count, 0) * on_every_class
    return spread + where(lane_numbers(spread) == index - channel, on_label, 0)


@inlined
def _highest(xs: Any, first: int, end: int, so_far: Any) -> Any:
    step, other = lanes(xs), so_far
    while first + 2 * step <= end:
        so_far, other = maximum(so_far, fetch(xs, first)), maximum(other, fetch(xs, first + step))
        first += 2 * step
    for i in range(first, end, step):
        other = maximum(other, load(xs, i, end - i, -np.inf))
    return full(xs, max_of_lanes(maximum(so_far, other)))


@inlined
def _sum_chunk(job: Job, is_long: bool, given: Distributions, kept: Any, start: int, at: int, row: Any) -> Any:
    """`row` is the label and the maximum so far."""
    (label, highest), xs, stop = row, given.first, min(at + CHUNK, given.channels)
    keeps, ahead = keeps_powers(job) & (at < STAGED), CHUNK if is_long else max(given.channels, 512)
    a = b = c = full(xs, 0)
    # The gradient of a log-softmax does not sum its first input, and a long row of that would leave the cache again.
    wanted = given.second if job.log and not job.has_max and given.channels > _CACHED_ROW else xs
    written = wanted if given.streams or job.result == LOSS else given.output
    for first, end, whole in runs(xs, at, stop):
        for i in range(first, end, lanes(xs)):
            prefetch(wanted, start + i + ahead)
            prefetch(written, start + i + ahead)
            if job.targets > LABELS and (is_long or job.result == LOSS):
                prefetch(given.second, start + i + ahead)
            t = _row_target(job, given, start, i, whole or end - i, label)
            term = terms(job, load(xs, start + i, whole or end - i, padding(job)), t, highest)
            a, b, c = a + term[0], b + term[1], c + term[2]
            if keeps:
                store(kept, i, lanes(xs), term[0])
    if keeps & is_long:
        kept[given.scratch_size - STAGED // CHUNK + at // CHUNK] = max_of_lanes(highest)
    return sum_of_lanes(a), sum_of_lanes(b), sum_of_lanes(c)


@inlined
def _write_chunk(job: Job, is_long: bool, given: Distributions, kept: Any, start: int, at: int, row: Any) -> None:
    """`row` is the label, the maximum, what `finish` gave, and the gradient's factor."""
    (label, highest, finished, scale), step = row, lanes(kept)
    stop, keeps = min(at + CHUNK, given.channels), keeps_powers(job) & (at < STAGED)
    ahead = max(given.channels, 512) if given.channels <= _CACHED_ROW else CHUNK
    if keeps & is_long:
        finished = finished * exp(kept[given.scratch_size - STAGED // CHUNK + at // CHUNK] - highest)
    for first, end, whole in runs(kept, at, stop, stream_lead(given, start + at, stop - at)):
        for i in range(first, end, step):
            if keeps:
                x = fetch(kept, i)
            else:
                x = load(given.first, start + i, whole or end - i, 0)
                x = exp(x - highest) if keeps_powers(job) else x
            if job.targets > LABELS:
                prefetch(given.second, start + i + ahead)
            if is_long and not keeps:
                prefetch(given.first, start + i + CHUNK)
            t = _row_target(job, given, start, i, whole or end - i, label)
            write(given, start + i, whole or end - i, whole > 0, output(job, x, t, highest, finished, scale))


@inlined
def _sum_row(job: Job, is_long: bool, given: Distributions, kept: Any, start: int, label: Any) -> Any:
    """The maximum, and what `finish` gives."""
    xs = given.first
    highest, total, mass, weighted = lowest(job, xs), 0.0, 0.0, 0.0
    for at in range(0, given.channels if is_long else 1, CHUNK):
        if job.has_max:
            before, highest = highest, _highest(xs, start + at, start + min(at + CHUNK, given.channels), highest)
            drop = max_of_lanes(before) - max_of_lanes(highest)
            if at and drop:
                total, weighted = total * np.exp(np.float64(drop)), weighted + (mass * drop if mass else 0.0)
        sums = _sum_chunk(job, is_long, given, kept, start, at, (label, highest))
        if at:
            total, mass, weighted = total + sums[0], mass + sums[1], weighted + sums[2]
        else:
            total, mass, weighted = sums
    return highest, finish(job, full(xs, total), full(xs, mass), full(xs, weighted))


@inlined
def along_rows(job: Job, is_long: bool, given: Distributions, own: Scratch, first: int, end: int, factor: Any) -> None:
    real = type(factor)
    for row in range(first, end):
        start, counted, label = row * given.channels, True, (0, real(0), real(0))
        if job.targets == LABELS:
            counted, on_label, on_every_class = take_label(given, own, row)
            label = int(given.second[row]) if counted else 0, on_label, on_every_class
        highest, finished = _sum_row(job, is_long, given, own.values, start, label)
        if job.result == LOSS:
            own.report[0] += max_of_lanes(finished) if counted else 0
            continue
        found = label, highest, finished, full(finished, factor if counted else 0)
        for at in range(0, given.channels if is_long else 1, CHUNK):
            _write_chunk(job, is_long, given, own.values, start, at, found)
