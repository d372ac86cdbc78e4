"""What the detectors share. It all runs on the host, and a box is a row of (x1, y1, x2, y2)."""

from collections.abc import Sequence

import numpy as np

from ...blob import Blob
from ...devices.formats import Array

DETECTION_COLUMNS = 7  # image, label, score and a box
_BLOCK = 128  # candidates whose overlaps are found in one go


def corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def apply_offsets(centres: Array, sizes: Array, offsets: Array) -> Array:
    """Offsets are (dx, dy, log of the growth in width, the same in height), relative to the boxes' sizes."""
    return corners(centres + offsets[..., :2] * sizes, np.exp(offsets[..., 2:]) * sizes)


def best_first(scores: Array, limit: int | None = None) -> Array:
    """The indices of the `limit` highest scores. Of equal scores, the earlier comes first."""
    if limit and limit < len(scores):
        contenders = np.flatnonzero(scores >= np.partition(scores, -limit)[-limit])
        return contenders[best_first(scores[contenders])[:limit]]
    return np.argsort(-scores, kind="stable")[:limit]


def suppress(boxes: Array, threshold: float, limit: int | None = None, eta: float = 1.0) -> Array:
    """Greedy non-maximum suppression of boxes that come best first. Returns the indices of the first `limit` to stay.

    A box goes if its overlap with one that stayed is above the threshold. While the threshold is above 0.5, each box
    that stays multiplies it by `eta`.
    """
    kept: list[int] = []
    for start in range(0, len(boxes), _BLOCK):
        block = boxes[start : start + _BLOCK]
        worst = _overlaps(block, boxes[kept]).max(axis=1, initial=-np.inf)
        alive = np.flatnonzero(worst <= threshold)
        worst, among = worst[alive], _overlaps(block[alive], block[alive])
        for at, index in enumerate(alive.tolist()):
            if len(kept) == limit:
                return np.array(kept, int)
            if worst[at] <= threshold:
                kept.append(start + index)
                np.maximum(worst, among[at], out=worst)
                threshold *= eta if threshold > 0.5 else 1
    return np.array(kept, int)


def _overlaps(first: Array, second: Array) -> Array:
    """The intersection over the union of each pair."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None, :]
    sides = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0)
    shared = sides[0] * sides[1]
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return np.divide(shared, union, out=shared, where=shared > 0)


def numbered(images: Sequence[Array], columns: int) -> Array:
    """The rows of all images in one table of `columns` columns, the first of which is the image's index."""
    tables = (np.column_stack([np.full(len(rows), index), rows]) for index, rows in enumerate(images))
    return np.concatenate([np.empty((0, columns)), *tables])


def write_detections(top: Blob, images: Sequence[Array]) -> None:
    """From each image's rows of (label, score, box). If there are none at all, each image gets one row of -1."""
    if not any(len(rows) for rows in images):
        images = [np.full((1, DETECTION_COLUMNS - 1), -1)] * len(images)
    table = numbered(images, DETECTION_COLUMNS)
    top.reshape(1, 1, *table.shape)
    top.data[...] = table
