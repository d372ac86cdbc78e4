"""Class labels and loss normalisation, for the layers that score distributions."""

from typing import Any

from ..blob import Blob
from ..devices.formats import Array, Extent
from ..errors import DataError, ModelError
from ..ops import Labels
from ..proto.schema import enum_name


def check_label_count(scores: Blob, extent: Extent, labels: Blob) -> None:
    if not extent.channels:
        raise ModelError(f"scores of shape {scores.shape} have no classes")
    if labels.count != extent.outer * extent.inner:
        raise ModelError(
            f"scores of shape {scores.shape} need {extent.outer * extent.inner} labels, one class index for each "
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


def loss_divisor(settings: Any, extent: Extent, default: str = "VALID") -> int | None:
    """What a LossParameter divides by; None if that is the number of labels that are not ignored."""
    if settings.HasField("normalization"):
        mode = enum_name(settings, "normalization")
    elif settings.HasField("normalize"):
        mode = "VALID" if settings.normalize else "BATCH_SIZE"
    else:
        mode = default
    if mode == "VALID" and settings.HasField("ignore_label"):
        return None
    return max(1, {"BATCH_SIZE": extent.outer, "NONE": 1}.get(mode, extent.outer * extent.inner))
