"""Letting the steps of a CUDA graph overlap wherever they touch different memory."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..devices import cuda
from ..devices.formats import Array, Format
from ..devices.tensor import Tensor
from ..engines.kernel import Operands

if TYPE_CHECKING:
    from .program import Step

_MOST_STEPS = 2048  # between two joins of all lanes: each step is compared with all before it


class _Access(NamedTuple):
    start: int
    end: int
    written: bool
    whole: int = 0  # identifies the tensor that it is a part of: its other parts interleave, but do not clash


def _span(buffer: Array, written: bool) -> _Access:
    return _Access(cuda.address(buffer), cuda.address(buffer) + buffer.nbytes, written)


def _copy(tensor: Tensor, format: Format, written: bool) -> _Access:
    return _span(tensor.buffer(format), written)._replace(whole=id(format.within.whole) if format.within else 0)


def _accesses(io: Operands) -> Iterator[_Access]:
    """Each lane has scratch memory of its own, so only what it borrows counts."""
    if io.barrier:
        yield _Access(0, 2**62, True)
    yield from (_span(loan, True) for loan in io.borrowed)
    yield from (_copy(tensor, format, True) for tensor, format in io.writes)
    for tensor, format in io.reads:
        converts = bool(tensor.current) and format not in tensor.current
        yield _copy(tensor, format, converts)
        if converts:  # maybe by way of a third copy
            yield from (_span(buffer, True) for buffer in tensor.gpu_buffers())
            yield from (_copy(tensor, source, False) for source in tensor.current if source.within)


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
    history, used = np.empty((64, 5), np.int64), 0  # accesses, each with its step
    for number, step in enumerate(steps):
        own, (starts, ends, written, wholes, earlier) = list(_accesses(step.io)), history[:used].T
        clashes = np.zeros(used, bool)
        for start, end, writes, whole in own:
            interleaved = bool(whole) & (wholes == whole) & (starts != start)
            clashes |= (starts < end) & (ends > start) & (writes | (written == 1)) & ~interleaved
        latest = {steps[at].io.lane: marks[at] for at in earlier[clashes].tolist()}
        marks.append(lanes.run(step.io.lane, [mark for lane, mark in latest.items() if lane != step.io.lane], step.run))
        if used + len(own) > len(history):
            history = np.resize(history, (2 * (used + len(own)), 5))
        history[used : used + len(own)] = np.reshape([(*access, number) for access in own], (-1, 5))
        used += len(own)
    lanes.join()
