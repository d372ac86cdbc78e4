"""OpenCV's INTER_LINEAR: two taps an axis, no antialiasing, and for 8-bit images its fixed-point rounding."""

from typing import NamedTuple

import numpy as np

from ..devices.formats import Array

_ONE = 2048  # the weights for 8-bit images have 11 bits


class Axis(NamedTuple):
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


def resize(image: Array, height: int, width: int) -> Array:
    """`image` is (channels, height, width)."""
    if image.shape[1:] == (height, width):
        return image
    return resample(image, Axis(height, height / image.shape[1]), Axis(width, width / image.shape[2]))


def resample(image: Array, down: Axis, across: Axis) -> Array:
    """`image` is (channels, height, width). Bytes give bytes; other types give floats, whole for whole numbers."""
    (rows, row_weights), (columns, column_weights) = down.taps(image.shape[1], False), across.taps(image.shape[2], True)
    is_bytes = image.dtype == np.uint8
    if is_bytes:
        row_weights, column_weights = (np.rint(part * _ONE).astype(np.int32) for part in (row_weights, column_weights))
    used, rows = np.unique(rows, return_inverse=True)
    resized = np.empty((len(image), down.length, across.length), np.uint8 if is_bytes else np.float32)
    needed = image if len(used) == image.shape[1] else image[:, used]
    for lines, target in zip(needed, resized):  # one at a time, so that the sums stay in the cache
        # `take` is the quicker, but it would first copy all of a plane whose channels are interleaved.
        left, right = (lines.take(at, axis=1) if lines.flags.c_contiguous else lines[:, at] for at in columns)
        sums = left * column_weights[0]
        sums += right * column_weights[1]
        if is_bytes:
            sums >>= 4
        upper, lower = pair = sums[rows.reshape(2, -1)]
        pair *= row_weights[:, :, None]
        if is_bytes:
            pair >>= 16
        upper += lower
        if is_bytes:
            upper += 2
            upper >>= 2
        target[...] = np.rint(upper) if not is_bytes and image.dtype.kind in "iu" else upper
    return resized
