"""The steps that all traversals of the softmax family share."""

from typing import Any, NamedTuple

from .arguments import Distributions
from .compiler import inlined
from .formulas import read_label
from .job import Job
from .memory import position, store, stream
from .vectors import full, lanes, lowest_finite

_SHORTEST_STREAM = 64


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


@inlined
def stream_lead(given: Distributions, start: int, count: int) -> int:
    """How far before `start` a run of outputs begins, so that its vectors are whole lines. -1: it does not stream."""
    if not given.streams or count < _SHORTEST_STREAM:
        return -1
    return (position(given.output) + start) % lanes(given.output)


@inlined
def write(given: Distributions, at: int, count: int, lead: int, values: Any) -> None:
    if lead >= 0 and count >= lanes(given.output):
        stream(given.output, at, values)
    else:
        store(given.output, at, count, values)
