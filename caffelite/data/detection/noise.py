"""`noise_param`: filters for a resized picture. As in the fork, each that is set always applies."""

from random import Random
from typing import Any

import numpy as np

from ...devices.formats import Array
from ...errors import DataError, ModelError
from ..draws import Purpose, draws
from ..images import decode_image, encode_image
from .settings import per_channel, within

_LUMINANCE = np.array([1868, 9617, 4899]) / 2**14  # ITU-R 601, as OpenCV rounds it
_CROSS = np.array([[[0, 1, 0], [1, 1, 1], [0, 1, 0]]], bool)


def _bytes(values: Array) -> Array:
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _grey(image: Array) -> Array:
    return image[0] if len(image) == 1 else _bytes((image * _LUMINANCE[:, None, None]).sum(0))


def _equalised(image: Array) -> Array:
    """Only the luminance changes."""
    grey = _grey(image)
    above_darkest = np.bincount(grey.ravel(), minlength=256).cumsum() - np.count_nonzero(grey == grey.min())
    if not above_darkest[-1]:
        return image
    return _bytes(image + (np.rint(above_darkest * 255 / above_darkest[-1])[grey] - grey))


def _hsv(image: Array) -> Array:
    from skimage.color import rgb2hsv

    hsv = _bytes(rgb2hsv(image[::-1], channel_axis=0) * np.array([180, 255, 255])[:, None, None])
    hsv[0] %= 180
    return hsv


class Noise:
    def __init__(self, settings: Any) -> None:
        for name in "clahe", "convert_to_lab":
            if getattr(settings, name):
                raise ModelError(f"noise_param's {name} is not supported")
        within(settings, "jpeg", -1, 100)
        within(settings.saltpepper_param, "fraction", 0, 1)
        self._settings = type(settings).FromString(settings.SerializeToString())

    def __call__(self, image: Array, random: Random) -> Array:
        from scipy import ndimage

        settings = self._settings
        if len(image) != 3 and (len(image) != 1 or settings.convert_to_hsv):
            raise DataError(f"has {len(image)} channels, which this noise_param cannot take; set force_color")
        if settings.decolorize:
            image = np.broadcast_to(_grey(image), image.shape)
        if settings.gauss_blur:
            image = _bytes(ndimage.gaussian_filter(image, (0, 1.5, 1.5), output=np.float32, mode="mirror", radius=3))
        if settings.hist_eq:
            image = _equalised(image)
        if settings.jpeg > 0:
            image = decode_image(encode_image(image, "jpg", quality=int(settings.jpeg)), "as stored")
        if settings.erode:
            image = ndimage.minimum_filter(image, footprint=_CROSS, mode="nearest")
        if settings.posterize:
            image = image // 64 * 64 + 32
        if settings.inverse:
            image = ~image
        if settings.saltpepper:
            specks, pixels = settings.saltpepper_param, image[0].size
            places = draws(int(random.random() * 2**53), Purpose.CHOICE, 0, int(specks.fraction * pixels)) % pixels
            image = image.copy()
            image.reshape(-1, pixels)[:, places] = per_channel(specks.value, len(image), "saltpepper's value")[:, None]
        return _hsv(image) if settings.convert_to_hsv else image
