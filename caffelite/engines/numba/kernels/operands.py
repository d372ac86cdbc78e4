"""The steps that all traversals of the softmax family share."""

from typing import Any, NamedTuple

from numba.extending import intrinsic

from .arguments import Distributions
from .compiler import inlined
from .formulas import read_label
from .job import Job
from .memory import position, store, stream
from .vectors import full, lanes, lowest_finite

_LEAST_ALIGNED = 128


class Scratch(NamedTuple):
    """One thread's own memory."""

    values: Any
    report: Any  # in float64: the loss, the labels counted, whether one was bad, and its value


@inlined
def take_label(given: Distributions, own: Scratch, distribution: int) -> Any:
    label = given.second[distribution]
    counted, bad, on_label, on_every_class = read_label(
        label, given.class_weights, given.channels, given.ignored, given.smoothing
    )
    own.report[1] += counted
    if bad:
        own.report[2], own.report[3] = 1, label
    return counted, on_label, on_every_class


@inlined
def lowest(job: Job, like: Any) -> Any:
    """The lowest finite number, not -inf: a run of -inf masks must give exp(-inf - max) = 0, not NaN."""
    return lowest_finite(like) if job.has_max else full(like, 0)


@intrinsic
def as_type_of(_: Any, like: Any, array: Any) -> Any:
    return like(like, array), lambda _, builder, __, values: builder.bitcast(values[1], values[0].type)


@inlined
def stream_lead(given: Distributions, start: int, count: int) -> int:
    """How many outputs from `start` on come before the first whole line."""
    return -(position(given.output) + start) % lanes(given.output) if given.streams or count >= _LEAST_ALIGNED else 0


@inlined
def runs(like: Any, first: int, end: int, *lead: int) -> Any:
    """Any `lead`, the whole vectors, and the rest, each as (first, end, a vector's lanes if they are whole or else 0).

    A loop over these is unrolled, so the middle one tests no count.
    """
    middle = min(first + lead[0], end) if lead else first
    rest = end - (end - middle) % lanes(like)
    return ((first, middle, 0), (middle, rest, lanes(like)), (rest, end, 0))[0 if lead else 1 :]


@inlined
def write(given: Distributions, at: int, count: int, is_line: bool, values: Any) -> None:
    if is_line and given.streams:
        stream(given.output, at, values)
    else:
        store(given.output, at, count, values)
