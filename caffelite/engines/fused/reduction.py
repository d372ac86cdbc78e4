"""Binding a job of the softmax family to the traversal that suits its shape."""

from typing import Any

import numpy as np

from ...devices import cuda
from ...devices.formats import Array, Extent
from ...devices.launch import MOST_BLOCKS, Function, Launch
from ..kernel import Operands
from . import regimes
from .regimes import Job, Regime

MOST_CHANNELS = 2**30  # the kernels count channels in an int, and look some way past the last one

# The same fields, in the same order, as Arguments in jobs.cuh.
_POINTERS = "first second output labels class_weights loss_weight divisor block_losses fault mailboxes"
_SIZES = "outer channels inner parts tiles span alignment prefetch"
_ARGUMENTS = np.dtype(
    [(name, np.int64) for name in f"{_POINTERS} {_SIZES}".split()] + [("ignored", float), ("smoothing", float)]
)
_MAILBOX_WORDS = 16  # Team::MAILBOX
_MOST_RESIDENT_BLOCKS = 4  # of a team kernel, on one multiprocessor
_LOSS_BLOCKS_PER_MULTIPROCESSOR = 64  # few enough for one block to add up their losses in microseconds


def bind_job(io: Operands, job: Job, extent: Extent, **fields: Any) -> Launch:
    """`fields` are those of Arguments that the job reads, as arrays or numbers."""
    regime = regimes.choose(job, extent, cuda.chip())
    if regime.kernel.startswith("cluster") and not _function(job, regime).fits_cluster(regime.threads):
        regime = regimes.choose(job._replace(clusters=False), extent, cuda.chip())
    return _bind(io, job, extent, regime, min(regime.blocks, MOST_BLOCKS), fields)


class LossTotal:
    """Adds up the losses of up to `pieces` launches."""

    def __init__(self, io: Operands, job: Job, pieces: int = 1) -> None:
        self._io, self._job, self._blocks = io, job, 0
        self._most_blocks = _LOSS_BLOCKS_PER_MULTIPROCESSOR * cuda.chip().multiprocessors
        self._block_losses = io.scratch(2 * pieces * self._most_blocks, "float64")

    def add(self, extent: Extent, **fields: Any) -> Launch:
        regime = regimes.choose(self._job, extent, cuda.chip())
        fields["block_losses"], blocks = self._block_losses[2 * self._blocks :], min(regime.blocks, self._most_blocks)
        self._blocks += blocks
        return _bind(self._io, self._job, extent, regime, blocks, fields)

    def finish(self, fixed_divisor: float | None, loss: Array, divisor: Array) -> Launch:
        function = Function(__file__, "finish_loss", self._job.element.wide)
        return function.bind(1, 1024, self._block_losses, self._blocks, float(fixed_divisor or 0), loss, divisor)


def _function(job: Job, regime: Regime) -> Function:
    return Function(__file__, regime.kernel, job.name, regime.threads, *regime.sizes)


def _bind(io: Operands, job: Job, extent: Extent, regime: Regime, blocks: int, fields: dict[str, Any]) -> Launch:
    if regime.parts > 1:
        words = (1 + _MOST_RESIDENT_BLOCKS * cuda.chip().multiprocessors) * _MAILBOX_WORDS
        fields["mailboxes"] = io.workspace.block(("mailboxes", io.lane), words, "uint64")
    io.owned.append(fields)

    arguments = np.zeros(1, _ARGUMENTS)
    sizes = {name: value for name, value in (extent._asdict() | regime._asdict()).items() if name in _SIZES.split()}
    for name, value in (fields | sizes).items():
        if value is not None:
            arguments[name] = value if isinstance(value, int | float) else cuda.address(value)
    return _function(job, regime).bind(blocks, regime.threads, arguments, cooperative=regime.parts > 1)
