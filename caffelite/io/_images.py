"""Loading, resizing and cropping images, which are height x width x channels arrays."""

import os
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from ..devices.formats import Array
from ..process.files import FilePath
from ._errors import BadValueError, MissingImageError, UnreadableImageError

_LUMINANCE = np.array([0.2125, 0.7154, 0.0721])  # scikit-image's weights, which pycaffe uses
_GREY_MODES = ("1", "L", "LA")
_WHITE_16_BIT = 65535


def load_image(filename: FilePath | IO[bytes], color: bool = True) -> Array:
    """A float32 image in [0, 1]: H x W x 3 in RGB order, or H x W x 1 without `color`. Alpha is dropped."""
    from PIL import Image

    try:
        with Image.open(filename) as picture:
            mode = picture.mode
            if mode[0] in "IF":
                stored = np.asarray(picture)
            else:
                stored = np.asarray(picture.convert("L" if mode in _GREY_MODES else "RGBA" if mode == "P" else "RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        kind = MissingImageError if isinstance(error, FileNotFoundError) else UnreadableImageError
        name = os.fspath(filename) if isinstance(filename, os.PathLike) else filename
        raise kind(f"{name}: cannot be read as an image: {getattr(error, 'strerror', None) or error}") from None
    if mode == "I" and not 0 <= stored.min() <= stored.max() <= _WHITE_16_BIT:
        raise UnreadableImageError(f"{filename}: has values from {stored.min()} to {stored.max()}, beyond 16 bits")

    image = np.atleast_3d(stored)[:, :, :3].astype(np.float32)
    image /= {"I": _WHITE_16_BIT, "F": 1}.get(mode[0], 255)
    if image.shape[2] == 1:
        return image.repeat(3, axis=2) if color else image
    return image if color else (image @ _LUMINANCE).astype(np.float32)[:, :, np.newaxis]


def resize_image(im: Array, new_dims: Any, interp_order: int = 1) -> Array:
    """A float32 copy of `im` at (height, width), interpolated by a spline of order 0 (nearest) to 5."""
    from scipy.ndimage import zoom  # type: ignore[import-untyped,unused-ignore]
    from skimage.transform import resize

    im, size = as_image(im), height_and_width(new_dims)
    if interp_order not in range(6):
        raise BadValueError(f"interp_order is {interp_order!r}; it must be from 0 to 5")
    # The two libraries align pixels differently, and pycaffe chooses between them by the channels.
    if im.ndim == 2 or im.shape[2] in (1, 3):
        floats = im if im.dtype == np.float32 else im.astype(np.float64)
        resized = resize(floats, size, order=interp_order)
    else:
        resized = zoom(im, (size[0] / im.shape[0], size[1] / im.shape[1], 1), order=interp_order)
    return resized.astype(np.float32)


def oversample(images: Iterable[Array], crop_dims: Any) -> Array:
    """Ten crops of each image, as 10N x H x W x C: the four corners and the centre, and then their mirrors."""
    images = [np.atleast_3d(as_image(image)) for image in images]
    height, width = height_and_width(crop_dims)
    channels = {image.shape[2] for image in images}
    if len(channels) != 1:
        raise BadValueError(f"oversample needs images with one number of channels; these have {sorted(channels)}")
    crops = np.empty((len(images), 2, 5, height, width, *channels), np.float32)
    for image, (plain, mirrored) in zip(images, crops):
        plain[4] = centre_crop(image, (height, width))
        plain[:4] = image[:height, :width], image[:height, -width:], image[-height:, :width], image[-height:, -width:]
        mirrored[...] = plain[:, :, ::-1]
    return crops.reshape(-1, *crops.shape[3:])


def centre_crop(image: Array, crop_dims: Any) -> Array:
    height, width = height_and_width(crop_dims)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    if top < 0 or left < 0:
        raise BadValueError(f"a crop of {height} x {width} does not fit in an image of shape {image.shape}")
    return image[top : top + height, left : left + width]


def as_image(given: Any) -> Array:
    image = np.asarray(given)
    if image.ndim not in (2, 3) or not image.size or image.dtype.kind not in "buif":
        raise BadValueError(
            "an image is a height x width x channels array of numbers, "
            f"but this {type(given).__name__} has shape {image.shape} and type {image.dtype}"
        )
    return image


def height_and_width(dims: Any) -> tuple[int, int]:
    """Scripts also pass floats, and whole shapes that end with the channels."""
    sizes = np.asarray(dims)
    if sizes.shape not in ((2,), (3,)) or sizes.dtype.kind not in "uif" or not all(1 <= n < 2**31 for n in sizes):
        raise BadValueError(f"a size is a positive height and width, not {dims!r}")
    return round(sizes[0].item()), round(sizes[1].item())
