"""The two ways to walk over distributions: along a long row, or across many distributions side by side.

Inner loops run from 0 over slices, which is the form that Numba lets LLVM vectorise.
"""

import functools
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from .formulas import dense_target, finish, inlined, output, read_label, terms
from .job import LABELS, LOSS, NO_TARGETS, SOFTMAX, Job
from .maths import add_in_any_order, exp, from_order_key, order_key

CHUNK = 4096  # values of a row that stay in the L1 cache, and whose float32 sum is still accurate
PER_COLUMN = 6


class Arguments(NamedTuple):
    first: Any
    second: Any  # dy, dense targets or labels
    output: Any
    class_weights: Any
    ignored: float
    smoothing: float
    channels: int
    inner: int


class Scratch(NamedTuple):
    """One thread's own memory."""

    tiles: Any  # (3, channels, width) for columns, (1, 1, CHUNK) for rows
    per_column: Any  # (PER_COLUMN, width)
    sums: Any  # (3, width), in float64
    report: Any  # in float64: the loss, the labels counted, whether one was bad, and its value


@inlined
def _label(given: Arguments, own: Scratch, distribution: int) -> Any:
    label = given.second[distribution]
    counted, bad, on_label, on_every_class = read_label(label, given.class_weights, given.ignored, given.smoothing)
    own.report[1] += counted
    if bad:
        own.report[2], own.report[3] = 1, label
    return counted, on_label, on_every_class


@inlined
def _row_target(job: Job, seconds: Any, i: int, label: Any, on_label: Any, on_every_class: Any) -> Any:
    if job.targets == NO_TARGETS:
        return on_label
    if job.targets == LABELS:
        return on_every_class * seconds[i] + (on_label if np.int32(i) == label else type(on_label)(0))
    return dense_target(job, seconds[i])


@inlined
def _row_chunk(job: Job, given: Arguments, row: int, at: int) -> Any:
    """A chunk of the first input, and the same of the second input or of the class weights."""
    start, count = row * given.channels + at, min(CHUNK, given.channels - at)
    if job.targets == LABELS:
        return given.first[start : start + count], given.class_weights[at : at + count]
    return given.first[start : start + count], given.second[start : start + count]


@inlined
def _rows(job: Job, given: Arguments, own: Scratch, first: int, end: int, factor: Any) -> None:
    real, staged = type(factor), own.tiles[0, 0]
    keeps_powers = job.result == SOFTMAX and not job.log and given.channels <= CHUNK
    for row in range(first, end):
        counted, label, on_label, on_every_class = True, 0, real(0), real(0)
        if job.targets == LABELS:
            counted, on_label, on_every_class = _label(given, own, row)
            label = int(given.second[row]) if counted else 0
        # The lowest finite number, not -inf: a run of -inf masks must give exp(-inf - max) = 0, not NaN.
        highest = real(np.finfo(real).min) if job.has_max else real(0)
        total, mass, weighted = 0.0, 0.0, 0.0
        for at in range(0, given.channels, CHUNK):
            xs, seconds = _row_chunk(job, given, row, at)
            if job.has_max:
                key = order_key(highest)
                for i in range(len(xs)):
                    key = max(key, order_key(xs[i]))
                drop, highest = highest - from_order_key(key), from_order_key(key)
                if at:
                    total, weighted = total * exp(np.float64(drop)), weighted + (mass * drop if mass else 0.0)
            a, b, c = real(0), real(0), real(0)
            for i in range(len(xs)):
                t = _row_target(job, seconds, i, np.int32(label - at), on_label, on_every_class)
                term = terms(job, xs[i], t, highest)
                a, b, c = add_in_any_order(a, term[0]), add_in_any_order(b, term[1]), add_in_any_order(c, term[2])
                if job.result == SOFTMAX and not job.log:
                    staged[i] = term[0]
            total, mass, weighted = total + a, mass + b, weighted + c
        finished = finish(job, real(total), real(mass), real(weighted))
        if job.result == LOSS:
            own.report[0] += finished if counted else 0
            continue
        scale = factor if counted else real(0)
        for at in range(0, given.channels, CHUNK):
            xs, seconds = _row_chunk(job, given, row, at)
            ys = given.output[row * given.channels + at :]
            if keeps_powers:
                for i in range(len(xs)):
                    ys[i] = staged[i] * finished
                continue
            # LLVM falls back on scalar code if a loop's output is also its input.
            in_place = given.output.ctypes.data in (given.first.ctypes.data, given.second.ctypes.data)
            results = staged if in_place else ys
            for i in range(len(xs)):
                t = _row_target(job, seconds, i, np.int32(label - at), on_label, on_every_class)
                results[i] = output(job, xs[i], t, highest, finished, scale)
            for i in range(len(xs) if in_place else 0):
                ys[i] = staged[i]


@inlined
def _move(given: Arguments, array: Any, tile: Any, first: int, width: int, to_tile: bool) -> None:
    """Copy distributions between an array and the columns of a tile."""
    channels, inner, done = given.channels, given.inner, 0
    while done < width:
        outer, position = divmod(first + done, inner)
        run, step = (width, channels) if inner == 1 else (min(width - done, inner - position), 1)
        for c in range(channels):
            stored, column = array[(outer * channels + c) * inner + position :], tile[c, done:]
            if inner > 1 and to_tile:
                for j in range(run):
                    column[j] = stored[j]
            elif inner > 1:
                for j in range(run):
                    stored[j] = column[j]
            elif to_tile:
                for j in range(run):
                    column[j] = stored[np.uint64(j * step)]
            else:
                for j in range(run):
                    stored[np.uint64(j * step)] = column[j]
        done += run


@inlined
def _column_targets(job: Job, given: Arguments, own: Scratch, first: int, width: int, factor: Any) -> None:
    """Fill the second tile with targets, and say what each column's output is scaled by."""
    real, ts, scales, counts = type(factor), own.tiles[1], own.per_column[2], own.per_column[3]
    for j in range(width):
        scales[j], counts[j] = factor, 1
    if job.targets == LABELS:
        on_labels, on_every_class = own.per_column[4], own.per_column[5]
        for j in range(width):
            counted, on_labels[j], on_every_class[j] = _label(given, own, first + j)
            scales[j], counts[j] = factor if counted else real(0), counted
        for c in range(given.channels):
            row, weight = ts[c], given.class_weights[c]
            for j in range(width):
                row[j] = on_every_class[j] * weight
        for j in range(width):
            if counts[j]:
                ts[int(given.second[first + j]), j] += on_labels[j]
    elif job.targets != NO_TARGETS:
        _move(given, given.second, ts, first, width, True)


@inlined
def _columns(job: Job, given: Arguments, own: Scratch, start: int, end: int, factor: Any) -> None:
    real, (xs, ts, ys) = type(factor), (own.tiles[0], own.tiles[1], own.tiles[2])
    highest, finished, scales, counts = own.per_column[0], own.per_column[1], own.per_column[2], own.per_column[3]
    totals, masses, weighted = own.sums[0], own.sums[1], own.sums[2]
    keeps_powers, scores = job.result == SOFTMAX and not job.log, job.result >= LOSS
    for first in range(start, end, len(highest)):
        width = min(len(highest), end - first)
        _move(given, given.first, xs, first, width, True)
        _column_targets(job, given, own, first, width, factor)
        for j in range(width):
            highest[j], totals[j] = real(np.finfo(real).min) if job.has_max else real(0), 0
        for j in range(width if scores else 0):
            masses[j], weighted[j] = 0, 0
        for c in range(given.channels if job.has_max else 0):
            x = xs[c]
            for j in range(width):
                highest[j] = x[j] if x[j] > highest[j] else highest[j]
        for c in range(given.channels):
            x, t, y = xs[c], ts[c], ys[c]
            for j in range(width):
                term = terms(job, x[j], dense_target(job, t[j]), highest[j])
                totals[j] += term[0]
                if scores:
                    masses[j] += term[1]
                    weighted[j] += term[2]
                if keeps_powers:
                    y[j] = term[0]
        for j in range(width):
            finished[j] = finish(job, real(totals[j]), real(masses[j]), real(weighted[j]))
        if job.result == LOSS:
            for j in range(width):
                own.report[0] += finished[j] if counts[j] else 0
            continue
        for c in range(given.channels):
            x, t, y = xs[c], ts[c], ys[c]
            for j in range(width):
                if keeps_powers:
                    y[j] *= finished[j]
                else:
                    y[j] = output(job, x[j], dense_target(job, t[j]), highest[j], finished[j], scales[j])
        _move(given, given.output, ys, first, width, False)


@functools.cache
def compiled(job: Job, along_rows: bool) -> Any:
    """A function of (Arguments, Scratch, first distribution, end, the gradients' factor)."""

    def rows(given: Arguments, own: Scratch, first: int, end: int, factor: Any) -> None:
        _rows(job, given, own, first, end, factor)

    def columns(given: Arguments, own: Scratch, first: int, end: int, factor: Any) -> None:
        _columns(job, given, own, first, end, factor)

    # Numba's disk cache goes by name, and watches only this file.
    inlined_source = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in ("formulas.py", "maths.py")))
    function = rows if along_rows else columns
    function.__qualname__ = "_".join([function.__name__, *(str(int(field)) for field in job), f"{inlined_source:x}"])
    return numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)(function)
