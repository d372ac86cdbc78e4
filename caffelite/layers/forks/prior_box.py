import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import ops
from ...devices.formats import Array
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, image_shape
from .checks import all_positive

_SAME_RATIO = 1e-6


class _Grid(NamedTuple):
    """Boxes of one shape in a cell: one at its centre, or FaceBoxes' density^2 around it, row by row."""

    side: float
    ratio: float = 1.0
    density: int = 0

    @property
    def boxes(self) -> int:
        return max(self.density, 1) ** 2

    def corners(self) -> Array:
        """In pixels from the cell's centre."""
        spacing = int(self.side / self.density) if self.density else 0  # the ports work in whole numbers
        shifts = (np.arange(self.density) + 0.5) * spacing - self.side // 2 if self.density else [0.0]
        centres = np.stack(np.meshgrid(shifts, shifts), axis=-1).reshape(-1, 2)
        half = np.array([self.side * math.sqrt(self.ratio), self.side / math.sqrt(self.ratio)]) / 2
        return np.hstack([centres - half, centres + half])


@register_layer("PriorBox")
class PriorBoxLayer(ArrayLayer):
    """y[0, 0] = (centre -+ size / 2) / image size, for each cell of the first bottom and each size; y[0, 1] = variance.

    The second bottom is the image. Only the bottoms' shapes are read.
    """

    traits = Traits(
        bottoms=(2, 2), tops=(1, 1), backward_reads="neither", shape_only=(0, 1), tops_with_gradient=0, moves=True
    )
    settings_field = "prior_box_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._dense = bool(self.settings.fixed_size or self.settings.fixed_ratio or self.settings.density)
        self._grids = self._dense_boxes() if self._dense else self._single_boxes()
        self._variances = all_positive("variance", self.settings.variance) or [0.1]
        if len(self._variances) not in (1, 4):
            raise ModelError(f"has {len(self._variances)} variance values; give one or four")
        if not math.isfinite(self.settings.offset):
            raise ModelError(f"offset must be finite, not {self.settings.offset}")
        self._given_image, self._given_steps = self._pair("img_size", "img"), self._pair("step", "step")

    def _pair(self, both: str, stem: str) -> list[float]:
        """(width, height), or nothing if neither spelling is set."""
        settings, names = self.settings, [f"{stem}_w", f"{stem}_h"]
        if not any(settings.HasField(name) for name in names):
            names = [both] * 2 * settings.HasField(both)
        elif settings.HasField(both):
            raise ModelError(f"give {both}, or {stem}_h and {stem}_w, not both")
        return [all_positive(name, [getattr(settings, name)])[0] for name in names]

    def _ratios(self) -> list[float]:
        ratios = [1.0]
        for ratio in all_positive("aspect_ratio", self.settings.aspect_ratio):
            if all(abs(ratio - known) >= _SAME_RATIO for known in ratios):
                ratios += [ratio, 1 / ratio] if self.settings.flip else [ratio]
        return ratios

    def _single_boxes(self) -> list[_Grid]:
        settings, ratios = self.settings, self._ratios()
        smallest, largest = all_positive("min_size", settings.min_size), all_positive("max_size", settings.max_size)
        if not smallest:
            raise ModelError("min_size must be set")
        if len(largest) not in (0, len(smallest)) or any(high <= low for low, high in zip(smallest, largest)):
            raise ModelError(f"max_size {largest} must hold one larger value for each min_size {smallest}, or none")
        grids = []
        for at, side in enumerate(map(int, smallest)):  # SSD drops the fractions, and its nets were trained that way
            squares = [side, math.sqrt(side * int(largest[at]))] if largest else [side]
            grids += [_Grid(square) for square in squares] + [_Grid(side, ratio) for ratio in ratios[1:]]
        return grids

    def _dense_boxes(self) -> list[_Grid]:
        settings = self.settings
        sides, densities = all_positive("fixed_size", settings.fixed_size), list(settings.density)
        if settings.min_size or settings.max_size:  # the ports disagree on which would come first
            raise ModelError("give min_size and max_size, or FaceBoxes' fixed_size, fixed_ratio and density, not both")
        if not sides or len(densities) != len(sides) or min(densities) < 1:
            raise ModelError(f"needs one density above 0 for each fixed_size {sides}, not {densities}")
        if settings.fixed_ratio and settings.aspect_ratio:
            raise ModelError("give fixed_ratio or aspect_ratio, not both")
        ratios = all_positive("fixed_ratio", settings.fixed_ratio) or self._ratios()
        return [_Grid(side, ratio, density) for side, density in zip(sides, densities) for ratio in ratios]

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._cells = image_shape(bottom[0])[:1:-1]
        self._image: Sequence[float] = self._given_image or image_shape(bottom[1])[:1:-1]
        top[0].reshape(1, 2, math.prod(self._cells) * sum(grid.boxes for grid in self._grids) * 4)
        self._table: Array = None

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        if not isinstance(self._table, self.xp.ndarray):  # the shapes or the mode have changed
            self._table = self.xp.asarray(self._priors().astype(top[0].data.dtype))
        top[0].data[...] = self._table

    def op(self) -> ops.Op:
        return ops.Constant(self._priors)

    def _priors(self) -> Array:
        steps = self._given_steps or np.divide(self._image, self._cells)
        cells = np.stack(np.meshgrid(*(np.arange(count) for count in self._cells)), axis=-1).reshape(-1, 1, 2)
        centres = np.tile((cells + self.settings.offset) * steps, 2)
        boxes = (centres + np.concatenate([grid.corners() for grid in self._grids])) / np.tile(self._image, 2)
        if self._dense:  # each edge is held only on its own side
            boxes = boxes.clip([0, 0, -np.inf, -np.inf], [np.inf, np.inf, 1, 1])
        if self.settings.clip:
            boxes = boxes.clip(0, 1)
        return np.stack([boxes, np.broadcast_to(self._variances, boxes.shape)]).reshape(1, 2, -1)
