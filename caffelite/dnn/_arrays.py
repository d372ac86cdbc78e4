"""OpenCV's conventions for arrays and scalars."""

from typing import Any

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError


def numbers(given: Any, name: str) -> Array:
    if given is None:
        raise DataError(f"{name} is None; was its file read? cv2.imread gives None for one that it cannot read")
    try:
        array = np.asarray(given)
    except ValueError:
        raise DataError(f"{name} has rows of different lengths") from None
    if array.dtype.kind not in "buif":
        raise DataError(f"{name} must hold numbers, not {array.dtype} (it is a {type(given).__name__})")
    return array


def as_shape(given: Any) -> Shape:
    sizes = numbers(given, "a shape")
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or sizes.min() < 0:
        raise DataError(f"a shape is a sequence of whole numbers that are not negative, not {repr(given)[:80]}")
    return tuple(sizes.tolist())


def normalise(blob: Array, scalefactor: float, mean: Any) -> None:
    """In place. Channels beyond the end of `mean` keep their values, so one number reaches channel 0 only."""
    means, factor = numbers(0 if mean is None else mean, "mean").ravel(), numbers(scalefactor, "scalefactor")
    if len(means) > 4 or factor.ndim:
        raise DataError(f"mean holds at most 4 numbers and scalefactor one, not {len(means)} and {factor.size}")
    if means.any() and blob.ndim < 2:
        raise DataError(f"a mean needs a blob with a channel axis, not one of shape {blob.shape}")
    if blob.dtype == np.uint8 and (means.any() or factor != 1):
        raise DataError("a blob of depth CV_8U takes no mean or scalefactor")
    for channel in np.flatnonzero(means[: blob.shape[1]]) if means.any() else ():
        blob[:, channel] -= np.float32(means[channel])
    if factor != 1:
        blob *= np.float32(factor)


def as_matrix(array: Array) -> Array:
    """A float32 copy with at least two axes: to OpenCV a vector is a column."""
    return np.array(array if array.ndim > 1 else array.reshape(-1, 1), np.float32)
