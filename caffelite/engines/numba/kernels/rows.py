"""Walking along each row. Memory is read once; while a chunk is worked on, the next is prefetched."""

from typing import Any

import numpy as np

from .arguments import Distributions
from .compiler import inlined
from .formulas import dense_target, finish, keeps_powers, output, padding, terms
from .job import CHUNK, LABELS, LOSS, NO_TARGETS, STAGED, Job
from .maths import exp
from .memory import load, prefetch, store
from .operands import Scratch, lowest, stream_lead, take_label, write
from .vectors import full, lane_numbers, lanes, max_of_lanes, maximum, sum_of_lanes, where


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
def along_rows(job: Job, is_long: bool, given: Distributions, own: Scratch, first: int, end: int, factor: Any) -> None:
    real, xs, channels, step, kept = type(factor), given.first, given.channels, lanes(given.first), own.values
    chunks, chunk_maxima = (channels + CHUNK - 1) // CHUNK if is_long else 1, given.scratch_size - STAGED // CHUNK
    ahead = CHUNK if is_long else max(channels, 512)
    for row in range(first, end):
        start, counted, label = row * channels, True, (0, real(0), real(0))
        if job.targets == LABELS:
            counted, on_label, on_every_class = take_label(given, own, row)
            label = int(given.second[row]) if counted else 0, on_label, on_every_class
        highest, total, mass, weighted = lowest(job, xs), 0.0, 0.0, 0.0
        for chunk in range(chunks):
            at = chunk * CHUNK
            stop, keeps = min(at + CHUNK, channels), keeps_powers(job) and at < STAGED
            if job.has_max:
                before = highest
                for i in range(at, stop, step):
                    highest = maximum(highest, load(xs, start + i, stop - i, -np.inf))
                highest = full(xs, max_of_lanes(highest))
                drop = max_of_lanes(before) - max_of_lanes(highest)
                if chunk and drop:
                    total, weighted = total * np.exp(np.float64(drop)), weighted + (mass * drop if mass else 0.0)
            a = b = c = full(xs, 0)
            for i in range(at, stop, step):
                prefetch(xs, start + i + ahead)
                if job.targets > LABELS:
                    prefetch(given.second, start + i + ahead)
                t = _row_target(job, given, start, i, stop - i, label)
                term = terms(job, load(xs, start + i, stop - i, padding(job)), t, highest)
                a, b, c = a + term[0], b + term[1], c + term[2]
                if keeps:
                    store(kept, i, step, term[0])
            if keeps and is_long:
                kept[chunk_maxima + chunk] = max_of_lanes(highest)
            sums = sum_of_lanes(a), sum_of_lanes(b), sum_of_lanes(c)
            if chunk:
                total, mass, weighted = total + sums[0], mass + sums[1], weighted + sums[2]
            else:
                total, mass, weighted = sums
        finished = finish(job, full(xs, total), full(xs, mass), full(xs, weighted))
        if job.result == LOSS:
            own.report[0] += max_of_lanes(finished) if counted else 0
            continue
        scale = full(xs, factor if counted else 0)
        for chunk in range(chunks):
            at = chunk * CHUNK
            stop, keeps, own_finished = min(at + CHUNK, channels), keeps_powers(job) and at < STAGED, finished
            if keeps and is_long:
                own_finished = finished * exp(kept[chunk_maxima + chunk] - highest)
            lead = stream_lead(given, start + at, stop - at)
            for line in range(at - max(lead, 0), stop, step):
                i = max(line, at)
                count = min(line + step, stop) - i
                x = load(kept, i, step, 0) if keeps else load(xs, start + i, count, 0)
                x = exp(x - highest) if keeps_powers(job) and not keeps else x
                t = _row_target(job, given, start, i, count, label)
                write(given, start + i, count, lead, output(job, x, t, highest, own_finished, scale))
