"""Class labels and loss normalisation, for the layers that score distributions."""

import math
from typing import Any

from ..blob import Blob
from ..devices.formats import Array, Extent, Shape
from ..errors import DataError, ModelError
from ..ops import Labels
from ..proto.schema import enum_name, optional


def check_label_count(scores: Shape, extent: Extent, labels: Blob) -> None:
    if labels.count != extent.outer * extent.inner:
        raise ModelError(
            f"scores of shape {scores} need {extent.outer * extent.inner} labels, one class index for each "
            f"distribution, but the labels of shape {labels.shape} number {labels.count}"
        )


def read_labels(xp: Any, values: Array, extent: Extent, labels: Labels) -> tuple[Array, Array]:
    """Indices that are safe to use, and which of them count; both (outer, 1, inner)."""
    values = values.reshape(extent.outer, 1, extent.inner)
    counted = xp.ones(values.shape, bool) if labels.ignored is None else values != labels.ignored
    bad = counted & ~((values >= 0) & (values < labels.classes) & (values == xp.floor(values)))
    if bad.any():
        raise DataError(labels.complaint(float(values[bad][0])))
    return xp.where(counted, values, 0).astype(int), counted


def labels_for_loss(settings: Any, classes: int) -> Labels:
    """From a LossParameter."""
    weights = tuple(settings.class_weighting) if optional(settings, "weight_by_label_freqs", True) else ()
    if settings.weight_by_label_freqs and not weights:
        raise ModelError("weight_by_label_freqs needs one class_weighting value for each class")
    if not 0 <= settings.label_smoothing <= 1:
        raise ModelError(f"label_smoothing is {settings.label_smoothing:g}; it must be from 0 to 1")
    if len(weights) not in (0, classes):
        raise ModelError(f"has {len(weights)} class_weighting values for {classes} classes")
    if bad := [weight for weight in weights if not 0 <= weight < math.inf]:
        raise ModelError(f"class_weighting {bad[0]:g} must be finite and not negative")
    return Labels(classes, optional(settings, "ignore_label"), settings.label_smoothing, weights, settings="loss_param")


def normalization(settings: Any, default: str = "VALID") -> str:
    """A LossParameter's, in either spelling."""
    if settings.HasField("normalization"):
        return enum_name(settings, "normalization")
    if settings.HasField("normalize"):
        return "VALID" if settings.normalize else "BATCH_SIZE"
    return default


def loss_divisor(settings: Any, extent: Extent, default: str = "VALID") -> float | None:
    """What a LossParameter divides by; None if that is the number of labels that are not ignored."""
    mode = normalization(settings, default)
    if mode == "PRE_FIXED":
        if not 0 <= settings.pre_fixed_normalizer < math.inf:
            raise ModelError(f"pre_fixed_normalizer {settings.pre_fixed_normalizer:g} must be finite and not negative")
        return max(1, settings.pre_fixed_normalizer)
    if mode == "VALID" and settings.HasField("ignore_label"):
        return None
    return max(1, {"BATCH_SIZE": extent.outer, "NONE": 1}.get(mode, extent.outer * extent.inner))
