"""What a traversal is given, and the steps that all traversals share."""

from typing import Any, NamedTuple

import numpy as np

from .formulas import inlined, read_label
from .job import Job
from .memory import store, stream
from .vectors import LINE, full, lanes

_SHORTEST_STREAM = 64


class Arguments(NamedTuple):
    first: Any
    second: Any  # dy, dense targets or labels
    output: Any
    class_weights: Any
    ignored: float
    smoothing: float
    channels: int
    inner: int
    width: int  # of a tile of columns
    streams: bool


class Scratch(NamedTuple):
    """One thread's own memory."""

    values: Any
    report: Any  # in float64: the loss, the labels counted, whether one was bad, and its value


@inlined
def take_label(given: Arguments, own: Scratch, distribution: int) -> Any:
    label = given.second[distribution]
    counted, bad, on_label, on_every_class = read_label(label, given.class_weights, given.ignored, given.smoothing)
    own.report[1] += counted
    if bad:
        own.report[2], own.report[3] = 1, label
    return counted, on_label, on_every_class


@inlined
def lowest(job: Job, like: Any) -> Any:
    """The lowest finite number, not -inf: a run of -inf masks must give exp(-inf - max) = 0, not NaN."""
    return full(like, np.finfo(like.dtype).min if job.has_max else 0)


@inlined
def stream_lead(given: Arguments, start: int, count: int) -> int:
    """How far before `start` a run of outputs begins, so that its vectors are whole lines. -1: it does not stream."""
    if not given.streams or count < _SHORTEST_STREAM:
        return -1
    return (np.int64(given.output.ctypes.data) % LINE // given.output.itemsize + start) % lanes(given.output)


@inlined
def write(given: Arguments, at: int, count: int, lead: int, values: Any) -> None:
    if lead >= 0 and count >= lanes(given.output):
        stream(given.output, at, values)
    else:
        store(given.output, at, count, values)
