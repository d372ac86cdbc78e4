"""Softmax and its gradient for a small inner size, where a lane for each distribution would leave vectors part empty.

A slab is walked from end to end, as rows of a `width` that holds whole channels and whole vectors. So each column
stays in one distribution, and the columns of each are merged after a pass.
"""

from typing import Any

from .arguments import Distributions
from .compiler import inlined
from .formulas import finish, keeps_powers, output, padding, terms
from .job import GAP, KEPT_SLAB, NO_TARGETS, PLANE_SUMS
from .maths import exp
from .memory import fetch, load, prefetch, skip, store
from .operands import lowest, runs, stream_lead, write
from .vectors import full, lanes, maximum

_AT_ONCE = 4  # rows
_ROWS_PER_SUM = 512  # adding in levels keeps a long column's sum accurate
_LEAST_AHEAD = 2048  # values


@inlined
def _merge(given: Distributions, columns: Any, is_max: bool) -> None:
    """Every column gets its distribution's maximum or finished sum, and so does one vector more."""
    inner, step, zero = given.inner, lanes(columns), full(columns, 0)
    for i in range(0, inner, step):
        merged = fetch(columns, i)
        for j in range(i + inner, given.width, inner):
            merged = maximum(merged, fetch(columns, j)) if is_max else merged + fetch(columns, j)
        store(columns, i, inner - i, merged if is_max else finish(given.job, merged, zero, zero))
    for j in range(inner, given.width + step):
        columns[j] = columns[j - inner]


@inlined
def _find_highest(given: Distributions, xs: Any, size: int, highest: Any) -> None:
    width = given.width
    for block in range(0, size, _AT_ONCE * width):
        for j in range(0, width, lanes(xs)):
            so_far = fetch(highest, j) if block else lowest(given.job, highest)
            for at in range(block + j, min(block + _AT_ONCE * width, size), width):
                prefetch(xs, at + _LEAST_AHEAD)
                so_far = maximum(so_far, load(xs, at, size - at, padding(given.job)))
            store(highest, j, lanes(xs), so_far)
    _merge(given, highest, True)


@inlined
def _add_rows(given: Distributions, slab: Any, first: int, end: int, sums: Any) -> None:
    (xs, ts, kept, size), job, width, (highest, partial) = slab, given.job, given.width, sums
    ahead, zero = max(size, _LEAST_AHEAD) if size <= KEPT_SLAB else _LEAST_AHEAD, full(xs, 0)
    for block in range(first, end, _AT_ONCE * width):
        for j in range(0, width, lanes(xs)):
            peak, total = fetch(highest, j) if job.has_max else zero, fetch(partial, j) if block > first else zero
            for at in range(block + j, min(block + _AT_ONCE * width, end), width):
                t = zero
                prefetch(xs, at + ahead)
                if job.targets != NO_TARGETS:
                    prefetch(ts, at + ahead)
                    t = load(ts, at, size - at, 0)
                term = terms(job, load(xs, at, size - at, padding(job)), t, peak)[0]
                total = total + term
                if keeps_powers(job) & (size <= KEPT_SLAB):
                    store(kept, at, lanes(xs), term)
            store(partial, j, lanes(xs), total)


@inlined
def _write(given: Distributions, slab: Any, start: int, highest: Any, finished: Any) -> None:
    (xs, ts, kept, size), job, zero, j = slab, given.job, full(highest, 0), 0
    for first, end, whole in runs(xs, 0, size, stream_lead(given, start, size)):
        for at in range(first, end, lanes(xs)):
            peak, t = fetch(highest, j) if job.has_max else zero, zero
            if keeps_powers(job) & (size <= KEPT_SLAB):
                x = fetch(kept, at)
            else:
                prefetch(xs, at + _LEAST_AHEAD)
                x = exp(fetch(xs, at) - peak) if keeps_powers(job) else fetch(xs, at)
            if job.targets != NO_TARGETS:
                prefetch(ts, at + _LEAST_AHEAD)
                t = fetch(ts, at)
            write(given, start + at, whole or end - at, whole > 0, output(job, x, t, peak, fetch(finished, j), zero))
            j += whole or end - at
            j = j - given.width if j >= given.width else j


@inlined
def along_slabs(given: Distributions, own: Any, first: int, end: int) -> None:
    size, pitch, part = given.channels * given.inner, given.width + GAP, _ROWS_PER_SUM * given.width
    highest, finished, partial = own, skip(own, pitch), skip(own, 2 * pitch)
    for start in range(first * size, end * size, size):
        slab = skip(given.first, start), skip(given.second, start), skip(own, PLANE_SUMS * pitch), size
        if given.job.has_max:
            _find_highest(given, slab[0], size, highest)
        for at in range(0, size, part):
            _add_rows(given, slab, at, min(at + part, size), (highest, partial if at else finished))
            for j in range(0, given.width if at else 0, lanes(own)):
                store(finished, j, lanes(own), fetch(finished, j) + fetch(partial, j))
        _merge(given, finished, False)
        _write(given, slab, start, highest, finished)
