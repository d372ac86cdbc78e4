"""Running a job of the softmax family over a blob, split among threads."""

import math

import numpy as np

from ... import ops
from ...devices.cores import thread_count
from ...devices.formats import Array, Extent
from ...devices.launch import Launch
from ...devices.memory import aligned_zeros
from ...errors import DataError
from .kernels.arguments import LANES, REPORT, Columns, Distributions
from .kernels.job import CHUNK, Job, column_scratch, row_scratch
from .threads import launch

_LEAST_VALUES_PER_UNIT = 1 << 14
_SHORTEST_ROW = 48
_TURNED_VALUES = 1 << 11  # two such tiles fit an L1 cache
_LARGEST_TILE, _WIDEST_TILE = 1 << 18, 1024
_STREAMED_BYTES = 16 << 20  # a larger output would not stay in the cache anyway


def _way(extent: Extent) -> tuple[bool, int]:
    """Whether rows are long or are turned into columns, and the width of a tile of columns in whole vectors."""
    if extent.inner > 1:
        return False, max(1, min(_LARGEST_TILE // extent.channels, _WIDEST_TILE, extent.inner + 15) // 16) * 16
    if extent.channels < _SHORTEST_ROW:
        return True, _TURNED_VALUES // extent.channels // 16 * 16
    return extent.channels > CHUNK, 0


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
        outer, channels, inner = extent
        special, width = _way(extent)
        weights = np.asarray(labels.class_weights or np.ones(channels), first.dtype) if labels else first
        ignored = math.nan if labels is None or labels.ignored is None else float(labels.ignored)
        # Streaming saves reading the output's lines, which a job in place has done already.
        streams = extent.size * first.itemsize >= _STREAMED_BYTES and output is not first and output is not second
        second, output = (first if array is None else array for array in (second, output))  # one type, one kernel
        smoothing = float(labels.smoothing if labels else 0)
        size = column_scratch(channels, width) if width else row_scratch(channels)
        self._labels, self._most_units = labels, max(1, min(outer * inner, extent.size // _LEAST_VALUES_PER_UNIT))
        self._given = Distributions(
            *(job, special, first, second, output, weights, ignored, smoothing, channels, inner, width, streams),
            *(1.0, outer * inner, 0, None, size + -size % LANES, None),
        )
        self.launch: Launch = int
        self._bind(1.0)  # now, while another engine can still take over

    def _bind(self, factor: float) -> None:
        given, units = self._given, min(self._most_units, thread_count()) if self._most_units > 1 else 1
        if (units, factor) != (given.units, given.factor):
            scratch, reports = aligned_zeros(units * given.scratch_size, given.first.dtype), np.zeros((units, REPORT))
            self._given = given = given._replace(factor=factor, units=units, scratch=scratch, reports=reports)
            self.launch = launch(Columns(given) if given.width else given, units)

    def run(self, factor: float = 1.0) -> tuple[float, int]:
        """`factor` scales a loss's gradients. Returns the sum of the losses, and how many labels counted."""
        self._bind(factor)
        given = self._given
        given.reports.fill(0)
        self.launch()
        loss, counted = 0.0, 0
        for its_loss, its_count, bad, label in given.reports[:, :4].tolist():
            if bad and self._labels:
                raise DataError(self._labels.complaint(label))
            loss, counted = loss + its_loss, counted + int(its_count)
        return loss, counted
