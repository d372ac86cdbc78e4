"""From images to a batch, with OpenCV's bilinear resizing."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..blob import Blob
from ..data.resize import Axis, resample
from ..devices.formats import Array
from ..errors import DataError
from ._arrays import normalise, numbers

CV_8U, CV_32F = 0, 5


def _axes(old: Sequence[int], new: Sequence[int], crop: bool) -> list[Axis]:
    if not crop:
        return [Axis(count, count / size) for size, count in zip(old, new)]
    factor = float(max(np.float32(count) / np.float32(size) for size, count in zip(old, new)))
    whole = [round(size * factor) for size in old]
    factor = 1 if whole == list(old) else factor
    return [Axis(count, factor, (size - count) // 2) for size, count in zip(whole, new)]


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
        source = image.transpose(2, 0, 1)
        if image.shape[:2] != sides:
            source = resample(source, *_axes(image.shape[:2], sides, crop))
        for plane, channel in zip(planes, order):
            plane[...] = source[channel]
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
