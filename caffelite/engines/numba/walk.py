"""Running a job of the softmax family over a blob, split among threads."""

import functools
import math

import numpy as np

from ... import ops
from ...devices.formats import Array, Extent
from ...errors import DataError
from .job import Job
from .threads import run_all, split

_SHORTEST_ROW = 64  # a shorter one leaves vector lanes idle, so such rows go side by side instead
_TILE_VALUES = 1 << 15
_NARROWEST_TILE, _WIDEST_TILE = 16, 1024


class Walk:
    def __init__(
        self, job: Job, extent: Extent, first: Array, second: Array = None, output: Array = None, labels: ops.Labels | None = None
    ) -> None:
        """With `labels`, `second` holds them."""
        from .reduction import CHUNK, PER_COLUMN, Arguments, compiled

        outer, channels, inner = extent
        along_rows = inner == 1 and channels >= _SHORTEST_ROW
        self._function, self._dtype, self._labels = compiled(job, along_rows), first.dtype, labels
        weights = np.asarray(labels.class_weights or np.ones(channels), first.dtype) if labels else first
        ignored = math.nan if labels is None or labels.ignored is None else float(labels.ignored)
        second, output = (first if array is None else array for array in (second, output))  # Numba wants one type
        smoothing = labels.smoothing if labels else 0.0
        self._given = Arguments(first, second, output, weights, ignored, smoothing, channels, inner)
        self._ranges = split(outer * inner, extent.size)
        width = min(max(_TILE_VALUES // channels // 16 * 16, _NARROWEST_TILE), _WIDEST_TILE, outer * inner)
        self._scratch_shapes = (1, 1, CHUNK) if along_rows else (3, channels, width), (PER_COLUMN, width)

    def run(self, factor: float = 1.0) -> tuple[float, int]:
        """`factor` scales a loss's gradients. Returns the sum of the losses, and how many labels counted."""
        from .reduction import Scratch

        tiles, per_column = self._scratch_shapes
        own = [
            Scratch(np.empty(tiles, self._dtype), np.empty(per_column, self._dtype), np.empty((3, per_column[1])), np.zeros(4))
            for _ in self._ranges
        ]
        scale = self._dtype.type(factor)
        run_all([functools.partial(self._function, self._given, mine, *span, scale) for mine, span in zip(own, self._ranges)])
        loss, counted = 0.0, 0
        for its_loss, its_count, bad, label in (scratch.report.tolist() for scratch in own):
            if bad and self._labels:
                raise DataError(self._labels.complaint(label))
            loss, counted = loss + its_loss, counted + int(its_count)
        return loss, counted
