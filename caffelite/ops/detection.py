"""SSD's output and its loss."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..devices.formats import Array
from ..errors import DataError
from .base import Op


@dataclass(frozen=True)
class Detection(Op):
    """Decoding and suppression within each class. Its layer is not planned, and calls the kernel for each image.

    From (priors, 4), offsets of (priors, 1 or classes, 4) and scores of (priors, classes) to rows of (label, score,
    box), by label and falling score. A GPU's kernel runs as the layer's prelude instead, and saves a table for each
    image: a row that starts with the count, or -1 if an input is not finite, and then the best `most_kept` rows.
    """

    priors: int
    classes: int
    box_classes: int
    variance_in_target: bool
    code: str  # SSD's code_type
    clips: bool
    background: int
    least_score: float
    threshold: float
    eta: float
    most_tried: int | None  # of each class
    most_kept: int | None


@dataclass(frozen=True)
class BoxLabels:
    """Targets given as rows of (image, class, instance, x1, y1, x2, y2, difficult). A row of image -1 is no box."""

    COLUMNS: ClassVar[int] = 8

    rows: int
    images: int
    classes: int
    background: int

    def bad_image(self, value: float) -> str:
        return f"a box is in image {value:.9g}, which is not a whole number from 0 to {self.images - 1}, or -1 for none"

    def bad_class(self, value: float) -> str:
        if value == self.background:
            return f"a box has class {value:.0f}, which is the background_label_id; give objects other labels"
        hint = "; num_classes counts the background too" * (value == self.classes)
        return f"a box has class {value:.9g}, which is not a whole number from 0 to {self.classes - 1}{hint}"

    def bad_side(self, value: float) -> str:
        return f"a box has a width or height of {value:.6g}; its corners must be finite, in the order x1, y1, x2, y2"

    def boxes(self, values: Array) -> Array:
        """The rows that are boxes, by image. Raises DataError if one is bad."""
        rows = values.reshape(-1, self.COLUMNS)
        rows = rows[rows[:, 0] != -1]
        with np.errstate(all="ignore"):
            images, classes, sides = rows[:, 0], rows[:, 1], rows[:, 5:7] - rows[:, 3:5]
            images_fit, classes_fit = ((v >= 0) & (v == np.floor(v)) for v in (images, classes))
        for found, fit, complaint in (
            (images, images_fit & (images < self.images), self.bad_image),
            (classes, classes_fit & (classes < self.classes) & (classes != self.background), self.bad_class),
            (sides, (sides >= 0) & (sides < np.inf), self.bad_side),
        ):
            if not fit.all():
                raise DataError(complaint(float(found[~fit][0])))
        return rows[np.argsort(images, kind="stable")]


@dataclass(frozen=True)
class MultiBox(Op):
    """SSD's loss where priors are matched, all classes share a location, and the hardest negatives are mined.

    Saves the gradients of the offsets and of the scores, before the loss weight and the divisor, and then the divisor.
    """

    labels: BoxLabels
    priors: int
    classes: int
    object_class: int  # unless negative, what every box counts as
    uses_difficult: bool
    bars_crossing: bool  # priors with a corner outside the image are neither positives nor negatives
    match_overlap: float  # a prior that overlaps a box so much is a positive, even if it is not that box's best
    negative_overlap: float
    negatives_per_positive: float
    code: str  # SSD's code_type
    variance_in_target: bool
    inside_only: bool  # a prior's corner that is outside the image learns nothing
    smooth: bool  # smooth L1, or else L2
    logistic: bool  # or else softmax
    location_weight: float  # 0 leaves that term out, whatever the offsets hold
    scores_count: bool  # or else the confidence term is left out
    divisor: int | None  # None: the positives
