"""OpenCV's INTER_LINEAR for 8-bit images: two taps an axis, no antialiasing, and its fixed-point rounding."""

import numpy as np

from ..devices.formats import Array

_ONE = 2048  # weights have 11 bits


def _taps(old: int, new: int, clamp_weights: bool) -> tuple[Array, Array, Array, Array]:
    """For each new position, the two old ones and their weights."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    if clamp_weights:
        centres = centres.clip(0, old - 1)
    below = np.floor(centres)
    share, first = centres - below, below.astype(np.intp)
    weights = (np.rint(part * _ONE).astype(np.int32) for part in (1 - share, share))
    return first.clip(0, old - 1), (first + 1).clip(0, old - 1), next(weights), next(weights)


def resize(image: Array, height: int, width: int) -> Array:
    """`image` is (channels, height, width)."""
    if image.shape[1:] == (height, width):
        return image
    left, right, left_weight, right_weight = _taps(image.shape[2], width, clamp_weights=True)
    upper, lower, upper_weight, lower_weight = _taps(image.shape[1], height, clamp_weights=False)

    def weighted(plane: Array, rows: Array, weight: Array) -> Array:
        lines = plane[rows]
        sums = lines.take(left, axis=1) * left_weight
        sums += lines.take(right, axis=1) * right_weight
        sums >>= 4
        sums *= weight[:, None]
        sums >>= 16
        return sums

    resized = np.empty((len(image), height, width), np.uint8)
    for plane, target in zip(image, resized):  # one at a time, so that the sums stay in the cache
        target[...] = weighted(plane, upper, upper_weight) + weighted(plane, lower, lower_weight) + 2 >> 2
    return resized
