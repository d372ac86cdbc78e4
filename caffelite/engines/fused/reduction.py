"""Binding a job of the softmax family to the traversal that suits its shape."""

from typing import Any

import numpy as np

from ...devices import cuda
from ...devices.formats import Array, Extent
from ...devices.launch import Function, Launch
from ..kernel import Operands
from . import regimes
from .regimes import Job

MOST_CHANNELS = 2**30  # the kernels count channels in an int, and look some way past the last one

# The same fields, in the same order, as Arguments in jobs.cuh.
_POINTERS = "first second output labels class_weights loss_weight divisor block_losses fault mailboxes"
_SIZES = "outer channels inner parts tiles span alignment prefetch"
_ARGUMENTS = np.dtype(
    [(name, np.int64) for name in f"{_POINTERS} {_SIZES}".split()] + [("ignored", float), ("smoothing", float)]
)
_MAILBOX_WORDS = 18  # Team::MAILBOX
_MOST_BLOCKS = 2**31 - 1
_LOSS_BLOCKS_PER_MULTIPROCESSOR = 64  # few enough for one block to add up their losses in microseconds


def bind_job(io: Operands, job: Job, extent: Extent, **fields: Any) -> Launch:
    """`fields` are those of Arguments that the job reads, as arrays or numbers."""
    return _bind(io, job, extent, fields)[0]


def bind_loss(
    io: Operands, job: Job, extent: Extent, fixed_divisor: int | None, loss: Array, divisor: Array, **fields: Any
) -> list[Launch]:
    launch, blocks = _bind(io, job, extent, fields)
    finish = Function(__file__, "finish_loss", job.element.wide)
    return [launch, finish.bind(1, 1024, fields["block_losses"], blocks, float(fixed_divisor or 0), loss, divisor)]


def _bind(io: Operands, job: Job, extent: Extent, fields: dict[str, Any]) -> tuple[Launch, int]:
    multiprocessors = cuda.chip().multiprocessors
    regime = regimes.choose(job, extent, multiprocessors)
    blocks = min(regime.blocks, _MOST_BLOCKS if job.writes else _LOSS_BLOCKS_PER_MULTIPROCESSOR * multiprocessors)
    if not job.writes:
        fields["block_losses"] = io.scratch(2 * blocks, "float64")
    if regime.parts > 1:
        fields["mailboxes"] = cuda.zeros(blocks * _MAILBOX_WORDS, "uint64")
    io.owned.append(fields)

    arguments = np.zeros(1, _ARGUMENTS)
    sizes = {name: value for name, value in (extent._asdict() | regime._asdict()).items() if name in _SIZES.split()}
    for name, value in (fields | sizes).items():
        if value is not None:
            arguments[name] = value if isinstance(value, int | float) else cuda.address(value)
    function = Function(__file__, regime.kernel, job.name, regime.threads, *regime.sizes)
    return function.bind(blocks, regime.threads, arguments, cooperative=regime.parts > 1), blocks
