"""Running a job of the softmax family over a blob, split among threads."""

import functools
import math

import numpy as np

from ... import ops
from ...devices.formats import Array, Extent
from ...devices.memory import aligned_zeros
from ...errors import DataError
from .job import Job
from .threads import run_all, split

_SHORTEST_ROW = 48
_TURNED_VALUES = 1 << 11  # two such tiles fit an L1 cache
_LARGEST_TILE, _WIDEST_TILE = 1 << 18, 1024
_STREAMED_BYTES = 16 << 20  # a larger output would not stay in the cache anyway


def _way(extent: Extent, chunk: int) -> tuple[str, int]:
    """The traversal, and the width of its tiles in whole vectors."""
    if extent.inner > 1:
        return "columns", max(1, min(_LARGEST_TILE // extent.channels, _WIDEST_TILE, extent.inner + 15) // 16) * 16
    if extent.channels < _SHORTEST_ROW:
        return "tiny rows", _TURNED_VALUES // extent.channels // 16 * 16
    return "short rows" if extent.channels <= chunk else "long rows", 0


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
        """With `labels`, `second` holds them."""
        from . import columns, rows
        from .operands import Arguments
        from .reduction import compiled

        outer, channels, inner = extent
        way, width = _way(extent, rows.CHUNK)
        self._function, self._dtype, self._labels = compiled(job, way), first.dtype, labels
        weights = np.asarray(labels.class_weights or np.ones(channels), first.dtype) if labels else first
        ignored = math.nan if labels is None or labels.ignored is None else float(labels.ignored)
        # Streaming saves reading the output's lines, which a job in place has done already.
        streams = extent.size * first.itemsize >= _STREAMED_BYTES and output is not first and output is not second
        second, output = (first if array is None else array for array in (second, output))  # Numba wants one type
        smoothing = labels.smoothing if labels else 0.0
        self._given = Arguments(first, second, output, weights, ignored, smoothing, channels, inner, width, streams)
        self._ranges = split(outer * inner, extent.size)
        self._scratch_size = columns.scratch_size(channels, width) if width else rows.scratch_size(channels)

    def run(self, factor: float = 1.0) -> tuple[float, int]:
        """`factor` scales a loss's gradients. Returns the sum of the losses, and how many labels counted."""
        from .operands import Scratch

        own = [Scratch(aligned_zeros(self._scratch_size, self._dtype), np.zeros(4)) for _ in self._ranges]
        scale = self._dtype.type(factor)
        run_all(
            [
                functools.partial(self._function, self._given, mine, *span, scale)
                for mine, span in zip(own, self._ranges)
            ]
        )
        loss, counted = 0.0, 0
        for its_loss, its_count, bad, label in (scratch.report.tolist() for scratch in own):
            if bad and self._labels:
                raise DataError(self._labels.complaint(label))
            loss, counted = loss + its_loss, counted + int(its_count)
        return loss, counted
