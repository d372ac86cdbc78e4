"""From images to a batch, with OpenCV's bilinear resizing."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..blob import Blob
from ..devices.formats import Array
from ..errors import DataError
from ._arrays import normalise, numbers

CV_8U, CV_32F = 0, 5
_ONE = 2048  # 8-bit images are resized with weights of 11 bits


class _Axis(NamedTuple):
    """`length` pixels from `start` on, of an axis enlarged by `factor`."""

    length: int
    factor: float
    start: int = 0

    def taps(self, old: int, clamp: bool) -> tuple[Array, Array]:
        """The two old pixels under each new one, and their weights. Each is (2, length)."""
        centres = ((np.arange(self.start, self.start + self.length) + 0.5) * (1 / self.factor) - 0.5).astype(np.float32)
        centres = centres.clip(0, old - 1) if clamp else centres
        below = np.floor(centres)
        places, shares = np.stack([below, below + 1]), centres - below
        return places.astype(np.intp).clip(0, old - 1), np.stack([1 - shares, shares])


def _axes(old: Sequence[int], new: Sequence[int], crop: bool) -> list[_Axis]:
    if not crop:
        return [_Axis(count, count / size) for size, count in zip(old, new)]
    factor = float(max(np.float32(count) / np.float32(size) for size, count in zip(old, new)))
    whole = [round(size * factor) for size in old]
    factor = 1 if whole == list(old) else factor
    return [_Axis(count, factor, (size - count) // 2) for size, count in zip(whole, new)]


def _resized(image: Array, down: _Axis, across: _Axis) -> Array:
    """From (height, width, channels) to (height, channels, width)."""
    height, width, channels = image.shape
    (rows, row_weights), (columns, column_weights) = down.taps(height, False), across.taps(width, True)
    is_bytes = image.dtype == np.uint8
    if is_bytes:
        row_weights, column_weights = (np.rint(part * _ONE).astype(np.int32) for part in (row_weights, column_weights))
    used, rows = np.unique(rows, return_inverse=True)
    lines = (image if len(used) == height else image[used]).reshape(len(used), -1)
    left, right = columns[:, None] * channels + np.arange(channels)[:, None]
    lines = lines.take(left, axis=1) * column_weights[0] + lines.take(right, axis=1) * column_weights[1]
    if is_bytes:
        lines >>= 4
    upper, lower = (lines[at] * weights[:, None, None] for at, weights in zip(rows.reshape(2, -1), row_weights))
    if is_bytes:
        upper >>= 16
        lower >>= 16
        upper += lower + 2
        return upper >> 2
    return np.rint(upper + lower) if image.dtype.kind in "iu" else upper + lower


def _image(given: Any) -> Array:
    image = numbers(given, "the image")
    if image.ndim not in (2, 3) or not image.size or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise DataError(f"an image is (height, width) or has 1, 3 or 4 channels after those, not shape {image.shape}")
    return np.atleast_3d(image)


def _height_and_width(size: Any, first: Array) -> tuple[int, int]:
    sides = numbers((0, 0) if size is None else size, "size")
    if not sides.any():
        return first.shape[:2]
    if sides.shape != (2,) or sides.dtype.kind == "f" or sides.min() < 1:
        raise DataError(f"size is {size!r}; it must be (width, height), both whole numbers above 0")
    return int(sides[1]), int(sides[0])


def blobFromImages(
    images: Iterable[Any],
    scalefactor: float = 1.0,
    size: Any = None,
    mean: Any = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = CV_32F,
) -> Array:
    """Resize to `size`, which is (width, height), swap channels 0 and 2, subtract `mean`, and scale; in that order.

    `crop` keeps the aspect ratio and cuts out the centre. Without a `size`, all images get the first one's.
    """
    arrays = [_image(image) for image in images]
    if len(kinds := {(array.shape[2], array.dtype.name) for array in arrays}) != 1:
        raise DataError(f"needs images that are alike in channels and type, not {sorted(kinds) or 'none'}")
    if ddepth not in (CV_8U, CV_32F) or (ddepth == CV_8U and arrays[0].dtype != np.uint8):
        raise DataError(f"ddepth is {ddepth!r}; it must be CV_32F, or CV_8U for uint8 images")
    sides, channels = _height_and_width(size, arrays[0]), arrays[0].shape[2]
    shape = len(arrays), channels, *sides
    blob = np.empty(Blob(shape).shape, np.uint8 if ddepth == CV_8U else np.float32)  # Blob refuses absurd sizes
    order = [2, 1, 0, 3][:channels] if swapRB and channels > 1 else range(channels)
    for image, planes in zip(arrays, blob):
        fits = image.shape[:2] == sides
        lines = image.transpose(0, 2, 1) if fits else _resized(image, *_axes(image.shape[:2], sides, crop))
        for plane, channel in zip(planes, order):
            plane[...] = lines[:, channel]
    normalise(blob, scalefactor, mean)
    return blob


def blobFromImage(
    image: Any,
    scalefactor: float = 1.0,
    size: Any = None,
    mean: Any = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = CV_32F,
) -> Array:
    """`blobFromImages` for a batch of one."""
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)
