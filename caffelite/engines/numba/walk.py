"""Running a job of the softmax family over a blob, split among threads."""

import math
from typing import NamedTuple

import numpy as np

from ... import ops
from ...devices.cores import thread_count
from ...devices.formats import Array, Extent
from ...devices.launch import blocks_for
from ...devices.memory import aligned_zeros
from ...errors import DataError
from .base import whole_vectors
from .calls import OWN_FLOATS
from .kernels.arguments import LANES, REPORT, Columns, Distributions, Slabs
from .kernels.job import CHUNK, GAP, KEPT_SLAB, LOSS, PLANE_SUMS, SOFTMAX_GRADIENT, Job, column_scratch, row_scratch
from .threads import launch

_LEAST_VALUES_PER_UNIT = 1 << 14
_MOST_UNITS = 256
_SHORTEST_ROW, _SHORTEST_GRADIENT_ROW = 32, 12
_TURNED_VALUES = 1 << 11  # two such tiles fit an L1 cache
_LARGEST_TILE, _WIDEST_TILE = 1 << 18, 1024
_PLANES_TILE, _NARROWEST_PLANES = 1 << 15, 128
_WIDEST_SLAB, _LEAST_SLAB_ROWS, _LEAST_SLAB_CHANNELS = 64, 2, 16
_STREAMED_BYTES = 8 << 20  # a larger output would not stay in the cache anyway
_NARROWEST_STREAMED = 96  # the ends of a run share their lines, and cannot be streamed
_MOST_WAYS = 8  # of a cache, for rows that lie a multiple of a page apart


class _Way(NamedTuple):
    special: bool
    width: int  # of a tile of columns, in whole vectors
    size: int  # the distributions, the slabs, or the tiles of planes
    scratch: int
    streams: bool
    slabs: bool = False


def _parts_to_share(count: int) -> int:
    """Into how many to cut each of so many things, so that no thread is left with a third more than its share."""
    threads = thread_count()
    return next(parts for parts in range(1, threads + 1) if 4 * (-count * parts % threads) < count * parts)


def _way(job: Job, extent: Extent, itemsize: int, streams: bool) -> _Way:
    outer, channels, inner = extent
    if inner == 1 and channels >= (_SHORTEST_GRADIENT_ROW if job.result == SOFTMAX_GRADIENT else _SHORTEST_ROW):
        return _Way(channels > CHUNK, 0, outer, row_scratch(channels), streams and channels >= _NARROWEST_PLANES)
    if inner == 1 or job.result >= LOSS:
        width = _TURNED_VALUES // channels if inner == 1 else min(_LARGEST_TILE // channels, _WIDEST_TILE, inner + 15)
        width = max(width // LANES, 1) * LANES
        return _Way(False, width, outer * inner, column_scratch(channels, width), streams and width >= 64)
    width = math.lcm(inner, LANES)
    if inner <= _WIDEST_SLAB and channels * inner >= _LEAST_SLAB_ROWS * width and channels >= _LEAST_SLAB_CHANNELS:
        width *= min(blocks_for(4 * LANES, width), blocks_for(channels * inner, 32 * width))  # for separate sums
        return _Way(False, width, outer, PLANE_SUMS * (width + GAP) + KEPT_SLAB + LANES, streams, slabs=True)
    may_stage = channels * (_NARROWEST_PLANES + 2 * GAP) < OWN_FLOATS  # otherwise only long runs count
    width = max(_PLANES_TILE // channels, _NARROWEST_PLANES) if may_stage else inner
    tiles = blocks_for(inner, min(width, _WIDEST_TILE))
    tiles = max(tiles, min(_parts_to_share(outer), channels * inner // _LEAST_VALUES_PER_UNIT))
    width = whole_vectors(blocks_for(inner, tiles))
    sums, tile = PLANE_SUMS * (width + GAP), (1 if job.has_max else 2) * channels * (width + GAP)
    streams = streams and width >= _NARROWEST_STREAMED
    clashes = channels > _MOST_WAYS and not inner * itemsize % 1024
    staged = clashes or (job.has_max and (streams or inner < LANES))
    staged &= (sums + tile + LANES) * itemsize <= 4 * OWN_FLOATS
    size = outer * blocks_for(inner, width)
    return _Way(staged, width, size, sums + staged * tile + LANES, streams and (staged or not job.has_max))


class Walk:
    def __init__(
        self,
        job: Job,
        extent: Extent,
        first: Array,
        second: Array = None,
        output: Array = None,
        labels: ops.Labels | None = None,
    ) -> None:
        """With `labels`, `second` holds them. Softmax and its gradient need only the `launch`."""
        _, channels, inner = extent
        weights = np.asarray(labels.class_weights or np.ones(channels), first.dtype) if labels else first
        ignored = math.nan if labels is None or labels.ignored is None else float(labels.ignored)
        # Streaming saves reading the output's lines, which a job in place has done already.
        streams = extent.size * first.itemsize >= _STREAMED_BYTES and output is not first and output is not second
        special, width, count, size, streams, self._slabs = _way(job, extent, first.itemsize, streams)
        second, output = (first if array is None else array for array in (second, output))  # one type, one kernel
        smoothing, size = float(labels.smoothing if labels else 0), whole_vectors(size)
        units = max(1, min(count, extent.size // _LEAST_VALUES_PER_UNIT, _MOST_UNITS))
        fits = size * first.itemsize <= 4 * OWN_FLOATS
        if not fits or job.result >= LOSS:  # each unit takes memory, or gives a report
            units = min(units, thread_count())
        scratch = None if fits else aligned_zeros(units * size, first.dtype)
        self._labels, self._given = (
            labels,
            Distributions(
                *(job, special, first, second, output, weights, ignored, smoothing, channels, inner, width, streams),
                *(1.0, count, units, scratch, size, np.zeros((units, REPORT))),
            ),
        )
        self._bind()

    def _bind(self) -> None:
        given = self._given
        tall = given.job.result < LOSS and given.channels * given.width > _LARGEST_TILE
        walked = Slabs(given) if self._slabs else Columns(given.inner == 1, tall, given) if given.width else given
        self.launch = launch(walked, given.units)

    def run(self, factor: float = 1.0) -> tuple[float, int]:
        """`factor` scales a loss's gradients. Returns the sum of the losses, and how many labels counted."""
        if factor != self._given.factor:
            self._given = self._given._replace(factor=factor)
            self._bind()
        given = self._given
        given.reports.fill(0)
        self.launch()
        loss, counted = 0.0, 0
        for its_loss, its_count, bad, label in given.reports[:, :4].tolist():
            if bad and self._labels:
                raise DataError(self._labels.complaint(label))
            loss, counted = loss + its_loss, counted + int(its_count)
        return loss, counted
