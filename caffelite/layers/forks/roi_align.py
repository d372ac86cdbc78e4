from collections.abc import Iterator, Sequence
from typing import Any

from ...devices.formats import Array
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import image_shape, positive
from .roi_pooling import RegionLayer

_MOST_SAMPLES = 256
_VALUES_AT_ONCE = 1 << 24
_ONNX_INT64 = 7


@register_layer("ROIAlign")
class ROIAlignLayer(RegionLayer):
    """y[r, c, i, j] = the mean of a grid of bilinear samples in bin (i, j) of ROI r, as in Mask R-CNN.

    That mean is a matrix on each side of the map, so neither pass scatters, and both add in a fixed order.
    """

    settings_field = "roi_align_param"
    _method = "ALIGN"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if self.layer_param.HasField("roi_pooling_param"):
            raise ModelError(
                "the forks whose ROIAlign reads roi_pooling_param sample in ways of their own, which caffelite lacks; "
                "for Mask R-CNN's way, write roi_align_param"
            )
        if self.settings.sampling_ratio > _MOST_SAMPLES:
            raise ModelError(f"sampling_ratio is {self.settings.sampling_ratio}; the limit is {_MOST_SAMPLES}")
        super().setup(bottom, top)
        self._samples = max(self.settings.sampling_ratio, 0)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._grid = positive("pooled_h", self.settings.pooled_h), positive("pooled_w", self.settings.pooled_w)
        self._shape_top(bottom, top, image_shape(bottom[0])[1])

    def _matrices(self, first: Array, last: Array, bins: int, size: int) -> Array:
        """On one axis, each cell's share of each bin: (ROIs, bins, size)."""
        xp, first, last = self.xp, first[:, None, None], last[:, None, None]
        length = xp.maximum(last - first, 1) / bins
        count = xp.full_like(length, self._samples) if self._samples else xp.ceil(length)
        first, length, count = (array.astype(float) for array in (first, length, count))
        starts, step = first + xp.arange(bins)[:, None] * length, length / count
        # Only the samples near the map are visited, so a huge ROI costs no more than one of its size.
        skipped = xp.maximum(xp.floor((-1 - starts) / step) - 1, 0)
        shares = xp.zeros((len(first), bins, size))
        for number in range(self._samples or min(int(count.max()), 2 * size + 6)):
            places = starts + (skipped + number + 0.5) * step
            counted = (skipped + number < count) & (places >= -1) & (places <= size)
            shares += xp.maximum(1 - abs(places.clip(0, size - 1) - xp.arange(size)), 0) * counted
        return shares / count

    def _groups(self, bottom: Blobs, dtype: Any) -> Iterator[tuple[int, Array, Array, Array]]:
        """An image, the indices of some of its ROIs, and their matrices down and across."""
        xp, rois, (_, channels, height, width) = self.xp, self._rois(bottom), bottom[0].shape
        most = max(_VALUES_AT_ONCE // (max(self._grid) * max(channels * width, height, width)), 1)
        for image in xp.unique(rois[:, 0]).tolist():
            own = xp.flatnonzero(rois[:, 0] == image)
            for chosen in (own[at : at + most] for at in range(0, len(own), most)):
                x1, y1, x2, y2 = rois[chosen][:, 1:].T * self._scale
                down = self._matrices(y1, y2, self._grid[0], height).astype(dtype).reshape(-1, height)
                yield int(image), chosen, down, self._matrices(x1, x2, self._grid[1], width).astype(dtype)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, (_, channels, height, width) = bottom[0].data, bottom[0].shape
        for image, chosen, down, across in self._groups(bottom, x.dtype):
            rows = down @ x[image].transpose(1, 0, 2).reshape(height, -1)
            bins = rows.reshape(len(chosen), -1, width) @ across.transpose(0, 2, 1)
            top[0].data[chosen] = bins.reshape(len(chosen), -1, channels, self._grid[1]).transpose(0, 2, 1, 3)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dx, (_, channels, height, width) = bottom[0].diff, bottom[0].shape
        dx[...] = 0
        for image, chosen, down, across in self._groups(bottom, dx.dtype):
            rows = top[0].diff[chosen].transpose(0, 2, 1, 3).reshape(len(chosen), -1, self._grid[1]) @ across
            dx[image] += (down.T @ rows.reshape(len(down), -1)).reshape(height, channels, width).transpose(1, 0, 2)

    def onnx(self, *bottom: Any) -> Any:
        rois = bottom[1].reshape(-1, 5)
        return bottom[0].op(
            "RoiAlign",
            rois.cut(1, 1),
            rois.take(0, axis=1).cast(_ONNX_INT64),
            output_height=self._grid[0],
            output_width=self._grid[1],
            spatial_scale=self._scale,
            sampling_ratio=self._samples,
            coordinate_transformation_mode="output_half_pixel",
        )
