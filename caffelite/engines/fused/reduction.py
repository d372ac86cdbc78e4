"""Binding a job of the softmax family to the traversal that suits its shape."""

from typing import Any

import numpy as np

from ...devices import cuda
from ...devices.formats import Array, Element, Extent
from ...devices.launch import MOST_BLOCKS, Function, Launch
from ..kernel import Operands
from . import regimes
from .jobs import Job, Regime
from .staged import LOSS_SHARED

MOST_CHANNELS = 2**30  # the kernels count channels in an int, and look some way past the last one

# The same fields, in the same order, as Arguments in jobs.cuh.
_POINTERS = """first second output labels class_weights loss_weight divisor
    block_losses fault mailboxes statistics remembered"""
_SIZES = (
    "outer channels inner parts tiles span alignment prefetch strips width lanes step rows halo slots pitch reciprocal"
)
_ARGUMENTS = np.dtype(
    [(name, np.int64) for name in f"{_POINTERS} {_SIZES}".split()] + [("ignored", float), ("smoothing", float)]
)
_HEADER_WORDS = 16  # Team::HEADER_WORDS
_LOSS_BLOCKS_PER_MULTIPROCESSOR = 64  # few enough for one block to add up their losses in microseconds


def bind_job(io: Operands, job: Job, extent: Extent, **fields: Any) -> Launch:
    """`fields` are those of Arguments that the job reads, as arrays or numbers."""
    inputs = [cuda.address(fields[name]) for name in ("first", "second") if name in fields]
    job = job._replace(apart=cuda.address(fields["output"]) not in inputs)
    regime = regimes.choose(job, extent, cuda.chip())
    if regime.kernel.startswith("cluster") and not _function(job, regime).fits_cluster(regime.threads):
        regime = regimes.choose(job._replace(clusters=False), extent, cuda.chip())
    return _bind(io, job, extent, regime, min(regime.blocks, MOST_BLOCKS), fields)


def bind_loss(io: Operands, job: Job, extent: Extent, **fields: Any) -> tuple[Launch, Array]:
    """Also returns the array in which each block leaves its loss and its count."""
    regime = regimes.choose(job, extent, cuda.chip())
    blocks = min(regime.blocks, _LOSS_BLOCKS_PER_MULTIPROCESSOR * cuda.chip().multiprocessors)
    totals = io.scratch(2 * blocks, "float64")[: 2 * blocks]
    return _bind(io, job, extent, regime, blocks, fields | {"block_losses": totals}), totals


def bind_total(totals: Array, wide: Element, fixed_divisor: float | None, left_statistics: bool, *to: Array) -> Launch:
    """`to` are the loss, the divisor, and the mark that tells of statistics."""
    function = Function(__file__, "finish_loss", wide)
    return function.bind(1, 1024, totals, totals.size // 2, float(fixed_divisor or 0), left_statistics, *to)


def _function(job: Job, regime: Regime) -> Function:
    threads = () if regime.shared else (regime.threads,)
    return Function(__file__, regime.kernel, job.name, *threads, *regime.sizes)


def _bind(io: Operands, job: Job, extent: Extent, regime: Regime, blocks: int, fields: dict[str, Any]) -> Launch:
    if team := regime.parts > 1 and job.sums > 0:
        letters = 2 * blocks // regime.parts * (regime.parts + 1) * max(1, regime.width + regime.halo)
        words = _HEADER_WORDS + letters * job.sums * job.words
        fields["mailboxes"] = io.workspace.block(("mailboxes", io.lane), words, "uint64")
    io.owned.append(fields)

    arguments = np.zeros(1, _ARGUMENTS)
    sizes = {name: value for name, value in (extent._asdict() | regime._asdict()).items() if name in _SIZES.split()}
    for name, value in (fields | sizes).items():
        if value is not None:
            arguments[name] = value if isinstance(value, int | float) else cuda.address(value)
    function = _function(job, regime)
    if regime.shared:
        function.allow_shared_memory(cuda.chip().shared_memory - LOSS_SHARED * (not job.writes))
    return function.bind(blocks, regime.threads, arguments, cooperative=team, shared=regime.shared)
