"""Letting the steps of a CUDA graph overlap wherever they touch different memory."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..devices import cuda
from ..devices.formats import Array
from ..engines.kernel import Operands

if TYPE_CHECKING:
    from .program import Step

_EVERYTHING = 0, 2**62, True
_MOST_STEPS = 2048  # between two joins of all lanes: each step is compared with all before it


def _span(buffer: Array, written: bool) -> tuple[int, int, bool]:
    return cuda.address(buffer), cuda.address(buffer) + buffer.nbytes, written


def _accesses(io: Operands) -> Iterator[tuple[int, int, bool]]:
    """Each lane has scratch memory of its own, so only what it borrows counts."""
    if io.barrier:
        yield _EVERYTHING
    yield from (_span(loan, True) for loan in io.borrowed)
    for tensor, format in io.writes:
        yield _span(tensor.buffer(format), True)
    for tensor, format in io.reads:
        yield _span(tensor.buffer(format), False)
        if tensor.current and format not in tensor.current:  # the step converts it, maybe by way of a third copy
            yield from (_span(buffer, True) for buffer in tensor.gpu_buffers())


def run_in_lanes(steps: Sequence["Step"]) -> None:
    """During a capture."""
    for first in range(0, len(steps), _MOST_STEPS):
        _overlap(steps[first : first + _MOST_STEPS])


def _overlap(steps: Sequence["Step"]) -> None:
    """A lane keeps its order, and waits for the last step in each other lane that it clashes with."""
    if len({step.io.lane for step in steps}) == 1:
        for step in steps:
            step.run()
        return
    lanes, marks = cuda.Lanes(), list[Any]()
    history, used = np.empty((64, 4), np.int64), 0  # start, end, whether written, step
    for number, step in enumerate(steps):
        own, (starts, ends, written, earlier) = list(_accesses(step.io)), history[:used].T
        clashes = np.zeros(used, bool)
        for start, end, writes in own:
            clashes |= (starts < end) & (ends > start) & (writes | (written == 1))
        latest = {steps[at].io.lane: marks[at] for at in earlier[clashes].tolist()}
        marks.append(lanes.run(step.io.lane, [mark for lane, mark in latest.items() if lane != step.io.lane], step.run))
        if used + len(own) > len(history):
            history = np.resize(history, (2 * (used + len(own)), 4))
        history[used : used + len(own)] = np.reshape([(*access, number) for access in own], (-1, 4))
        used += len(own)
    lanes.join()
