"""Pooling over a grid of bins in each region of interest (ROI), which is a row of (image, x1, y1, x2, y2).

The bins' edges are found in float32 at every precision: where the forks' rounding moves an edge, it moves here too.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ... import ops
from ...devices.formats import Array, Shape
from ...errors import DataError, ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, image_shape, positive
from .checks import all_positive


class _Bins(NamedTuple):
    """Each is (ROIs, grid height, grid width). The ends are exclusive, and all lie within the map."""

    image: Array
    top: Array
    bottom: Array
    left: Array
    right: Array


class RegionLayer(ArrayLayer):
    """Takes maps and ROIs."""

    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="bottom", labels=(1,))
    _grid: Shape
    _method: Literal["MAX", "POSITION_SENSITIVE", "ALIGN"]
    _samples = 0

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._scale = all_positive("spatial_scale", [self.settings.spatial_scale])[0]

    def make_up_indices(self, position: int, array: Array, image: Shape, random: Any) -> None:
        if position == 1:
            corners = np.sort(random.random((len(array), 2, 2)), axis=1) * image[::-1]
            array.reshape(-1, 5)[:, 1:] = corners.reshape(-1, 4)

    def _shape_top(self, bottom: Blobs, top: Blobs, depth: int) -> None:
        shape = bottom[1].shape
        if len(shape) < 2 or bottom[1].count != 5 * shape[0]:
            raise ModelError(f"needs ROIs of shape (count, 5), each (image, x1, y1, x2, y2), not {shape}")
        top[0].reshape(shape[0], depth, *self._grid)
        self._op = ops.RegionPool(self._method, bottom[0].shape, top[0].shape, self._scale, self._samples)

    def op(self) -> ops.Op:
        return self._op

    def _rois(self, bottom: Blobs) -> Array:
        xp, rois, images = self.xp, bottom[1].data.reshape(-1, 5).astype(np.float32), bottom[0].shape[0]
        index = rois[:, 0]
        good = (index >= 0) & (index < images) & (index == xp.floor(index))
        good &= (abs(rois[:, 1:]) * max(self._scale, 1) < ops.RegionPool.FARTHEST).all(axis=1)
        if not good.all():
            at = int(good.argmin())
            raise DataError(self._op.complaint(at, rois[at]))
        return rois


class _RegionPooling(RegionLayer):
    def _edges(self, first: Array, last: Array, steps: Array) -> tuple[Array, Array]:
        """On one axis, the first cell of each bin and the one after its last. `steps` counts 0, 1, ..., bins."""
        raise NotImplementedError

    def _round(self, values: Array) -> Array:
        """As in C: halves go away from zero."""
        return self.xp.copysign(self.xp.floor(abs(values).astype(float) + 0.5), values).astype(np.float32)

    def _bins(self, bottom: Blobs) -> _Bins:
        xp, rois, sizes = self.xp, self._rois(bottom), bottom[0].shape[2:]
        edges = []
        for column, size, bins, spread in zip((2, 1), sizes, self._grid, (np.s_[:, :, None], np.s_[:, None, :])):
            steps = xp.arange(bins + 1, dtype=np.float32)
            pair = self._edges(rois[:, column, None], rois[:, column + 2, None], steps)
            edges += [edge.clip(0, size).astype(int)[spread] for edge in pair]
        return _Bins(*xp.broadcast_arrays(rois[:, 0].astype(int)[:, None, None], *edges))


@register_layer("ROIPooling")
class ROIPoolingLayer(_RegionPooling):
    """y[r, c, i, j] = max(x[image of r, c] over bin (i, j) of round(ROI r * spatial_scale)); an empty bin gives 0."""

    settings_field = "roi_pooling_param"
    _method = "MAX"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._grid = positive("pooled_h", self.settings.pooled_h), positive("pooled_w", self.settings.pooled_w)
        self._shape_top(bottom, top, image_shape(bottom[0])[1])

    def _edges(self, first: Array, last: Array, steps: Array) -> tuple[Array, Array]:
        xp, first, last = self.xp, self._round(first * self._scale), self._round(last * self._scale)
        places = steps * (xp.maximum(last - first + 1, 1) / (len(steps) - 1))
        return first + xp.floor(places[:, :-1]), first + xp.ceil(places[:, 1:])

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, (rois, channels, *grid) = self.xp.ascontiguousarray(bottom[0].data.transpose(0, 2, 3, 1)), top[0].shape
        y = self.xp.zeros((rois, *grid, channels), x.dtype)
        for chosen, (maxima,) in self._maxima([x], self._bins(bottom)):
            y.reshape(-1, channels)[chosen] = maxima
        top[0].data[...] = y.transpose(0, 3, 1, 2)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        xp, x, dx = self.xp, bottom[0].data, bottom[0].diff.reshape(-1)
        places = xp.arange(x.size).reshape(x.shape)
        maps = [xp.ascontiguousarray(array.transpose(0, 2, 3, 1)) for array in (x, places)]
        dy = top[0].diff.transpose(0, 2, 3, 1).reshape(-1, x.shape[1])
        dx[...] = 0
        for chosen, (_, winners) in self._maxima(maps, self._bins(bottom)):
            xp.add.at(dx, winners.ravel(), dy[chosen].ravel())

    def _maxima(self, maps: list[Array], bins: _Bins) -> Iterator[tuple[Array, list[Array]]]:
        """Yield the indices of some bins, and their maxima. `maps` holds the values, channels last, and maybe places.

        Four windows whose sides are powers of two cover any bin. So the maps are pooled to ever larger such windows,
        and the number of steps grows only with the logarithm of the bins' size.
        """
        xp, (image, top, bottom, left, right) = self.xp, (array.ravel() for array in bins)
        heights, widths = bottom - top, right - left
        for height, rows in self._doublings(maps, 1, int(heights.max()) if len(heights) else 0):
            of_height = xp.flatnonzero((heights >= height) & (heights < 2 * height))
            for width, windows in self._doublings(rows, 2, int(widths[of_height].max()) if len(of_height) else 0):
                chosen = of_height[(widths[of_height] >= width) & (widths[of_height] < 2 * width)]
                best: list[Array] = []
                for row in (top[chosen], bottom[chosen] - height)[: min(height, 2)]:
                    for column in (left[chosen], right[chosen] - width)[: min(width, 2)]:
                        found = [array[image[chosen], row, column] for array in windows]
                        best = self._larger(best, found) if best else found
                yield chosen, best

    def _doublings(self, maps: list[Array], axis: int, most: int) -> Iterator[tuple[int, list[Array]]]:
        """The maxima of every run of 1, 2, 4, ... cells along an axis."""
        for length in (1 << power for power in range(most.bit_length())):
            if half := length // 2:
                early, late = ((slice(None),) * axis + (part,) for part in (slice(-half), slice(half, None)))
                maps = self._larger([array[early] for array in maps], [array[late] for array in maps])
            yield length, maps

    def _larger(self, a: list[Array], b: list[Array]) -> list[Array]:
        """Of equal values, the earlier place wins."""
        values = self.xp.maximum(a[0], b[0])
        if len(a) == 1:
            return [values]
        return [values, self.xp.where((b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1])), b[1], a[1])]


@register_layer("PSROIPooling")
class PSROIPoolingLayer(_RegionPooling):
    """y[r, c, i, j] = mean(x[image of r, (c * group_size + i) * group_size + j] over bin (i, j) of ROI r), or else 0.

    A bin's sum takes four look-ups in a float64 table of running sums.
    """

    settings_field = "psroi_pooling_param"
    _method = "POSITION_SENSITIVE"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        side, depth = (positive(name, getattr(self.settings, name)) for name in ("group_size", "output_dim"))
        num, channels, height, width = image_shape(bottom[0])
        if channels != depth * side**2:
            raise ModelError(
                f"output_dim {depth} and group_size {side} need {depth * side**2} channels, not {bottom[0].shape}"
            )
        self._grid, self._table_shape = (side, side), (num, channels, height + 1, width + 1)
        self._shape_top(bottom, top, depth)

    def _edges(self, first: Array, last: Array, steps: Array) -> tuple[Array, Array]:
        xp, first, end = self.xp, self._round(first) * self._scale, (self._round(last) + 1) * self._scale
        places = steps * (xp.maximum(end - first, 0.1) / (len(steps) - 1)) + first
        return xp.floor(places[:, :-1]), xp.ceil(places[:, 1:])

    def _lookups(self, bottom: Blobs) -> tuple[list[tuple[int, Array]], Array]:
        """The sign of each of a bin's corners with its place in the table, and the bins' areas."""
        _, channels, height, width = self._table_shape
        image, top, end, left, right = (array[:, None] for array in self._bins(bottom))
        planes = (image * channels + self.xp.arange(channels).reshape(-1, *self._grid)) * (height * width)
        corners = (1, end, right), (-1, end, left), (-1, top, right), (1, top, left)
        return [(sign, planes + (row * width + column)) for sign, row, column in corners], (end - top) * (right - left)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        (lookups, areas), table = self._lookups(bottom), self.xp.zeros(self._table_shape)
        table[..., 1:, 1:] = bottom[0].data
        table = table.cumsum(axis=3).cumsum(axis=2).ravel()
        top[0].data[...] = self.xp.where(areas > 0, sum(sign * table[at] for sign, at in lookups) / areas, 0)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        (lookups, areas), table = self._lookups(bottom), self.xp.zeros(self._table_shape)
        shares = self.xp.where(areas > 0, top[0].diff / areas, 0).ravel()
        for sign, at in lookups:
            self.xp.add.at(table.reshape(-1), at.ravel(), sign * shares)
        bottom[0].diff[...] = table.cumsum(axis=3).cumsum(axis=2)[..., :-1, :-1]
