"""What the detectors share. It all runs on the host, and a box is a row of (x1, y1, x2, y2)."""

import math
import weakref
from collections.abc import Sequence

import numpy as np

from ...blob import Blob, value_of
from ...devices.formats import Array
from ...devices.tensor import Tensor
from ...errors import ModelError

DETECTION_COLUMNS = 7  # image, label, score and a box
_BLOCK = 128  # candidates whose overlaps are found in one go
_FACEBOXES_EXTRA = 21 - 3  # priors in a cell

# A table of detections does not show how many images it is for, since the last may have none.
_batch_sizes: "weakref.WeakKeyDictionary[Tensor, int]" = weakref.WeakKeyDictionary()


def rows_in(table: Blob, role: str, columns: int) -> int:
    if table.shape[-1:] != (columns,):
        raise ModelError(f"needs {role} of shape (1, 1, rows, {columns}), not {table.shape}")
    return table.count // columns


def prior_count(offsets: Blob, scores: Blob, priors: Blob, classes: int, box_classes: int) -> int:
    """Of an SSD head, whose shapes must agree."""
    if len(priors.shape) < 3 or priors.shape[1] != 2 or priors.shape[2] % 4 or priors.count != 2 * priors.shape[2]:
        raise ModelError(f"needs priors of shape (1, 2, 4 * priors), not {priors.shape}")
    count, (each_offsets, each_scores) = priors.shape[2] // 4, (math.prod(b.shape[1:]) for b in (offsets, scores))
    for blob, role, each in (offsets, "offsets", 4 * box_classes), (scores, "scores", classes):
        if blob.shape and blob.shape[0] == offsets.shape[0] and math.prod(blob.shape[1:]) == count * each:
            continue
        missing, hint = each_scores / classes - count, ""
        if missing > 0 and not missing % _FACEBOXES_EXTRA and each_offsets * classes == each_scores * 4 * box_classes:
            hint = (
                ". Is this the FaceBoxes authors' model? Their fork's PriorBox makes 21 boxes a cell from three "
                "min_size values, where SSD's makes 3. caffelite has SSD's, and the FaceBoxes ports' fixed_size and "
                "density"
            )
        raise ModelError(
            f"{count} priors and {classes} classes need {count * each} {role} for each image, but the offsets have "
            f"shape {offsets.shape} and the scores {scores.shape}{hint}"
        )
    return count


def corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def apply_offsets(centres: Array, sizes: Array, offsets: Array) -> Array:
    """Offsets are (dx, dy, log of the growth in width, the same in height), relative to the boxes' sizes."""
    return corners(centres + offsets[..., :2] * sizes, np.exp(offsets[..., 2:]) * sizes)


def decode(code: str, priors: Array, offsets: Array) -> Array:
    """The boxes that SSD's offsets stand for, by its `code_type`. The offsets have been multiplied by any variances."""
    sizes = priors[..., 2:] - priors[..., :2]
    if code == "CENTER_SIZE":
        return apply_offsets((priors[..., :2] + priors[..., 2:]) / 2, sizes, offsets)
    return priors + (offsets * np.tile(sizes, 2) if code == "CORNER_SIZE" else offsets)


def encode(code: str, priors: Array, boxes: Array) -> Array:
    """The reverse of `decode`."""
    sizes = priors[:, 2:] - priors[:, :2]
    if code == "CENTER_SIZE":
        shifts = ((boxes[:, :2] + boxes[:, 2:]) - (priors[:, :2] + priors[:, 2:])) / 2
        return np.hstack([shifts / sizes, np.log((boxes[:, 2:] - boxes[:, :2]) / sizes)])
    return (boxes - priors) / (np.tile(sizes, 2) if code == "CORNER_SIZE" else 1)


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
        worst = overlaps(block, boxes[kept]).max(axis=1, initial=-np.inf)
        alive = np.flatnonzero(worst <= threshold)
        worst, among = worst[alive], overlaps(block[alive], block[alive])
        for at, index in enumerate(alive.tolist()):
            if len(kept) == limit:
                return np.array(kept, int)
            if worst[at] <= threshold:
                kept.append(start + index)
                np.maximum(worst, among[at], out=worst)
                threshold *= eta if threshold > 0.5 else 1
    return np.array(kept, int)


def overlaps(first: Array, second: Array, inclusive: bool = False) -> Array:
    """The intersection over the union of each pair. `inclusive` corners are pixels that belong to the box."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None, :]
    sides, of_a, of_b = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), a[2:] - a[:2], b[2:] - b[:2]
    if inclusive:
        sides, of_a, of_b = (sides + 1) * (sides >= 0), of_a + 1, of_b + 1
    sides = sides.clip(0)
    shared = sides[0] * sides[1]
    union = of_a[0] * of_a[1] + of_b[0] * of_b[1] - shared
    return np.divide(shared, union, out=shared, where=shared > 0)


def numbered(images: Sequence[Array], columns: int) -> Array:
    """The rows of all images in one table of `columns` columns, the first of which is the image's index."""
    table, first = np.empty((sum(map(len, images)), columns)), 0
    for index, rows in enumerate(images):
        own = table[first : first + len(rows)]
        own[:, 0], own[:, 1:], first = index, rows, first + len(rows)
    return table


def write_detections(top: Blob, images: Sequence[Array]) -> None:
    """From each image's rows of (label, score, box). If there are none at all, each image gets one row of -1."""
    if not any(len(rows) for rows in images):
        images = [np.full((1, DETECTION_COLUMNS - 1), -1)] * len(images)
    table = numbered(images, DETECTION_COLUMNS)
    top.reshape(1, 1, *table.shape)
    top.data[...] = table
    _batch_sizes[value_of(top).data] = len(images)


def batch_size_of(detections: Blob) -> int | None:
    """None unless `write_detections` wrote them."""
    return _batch_sizes.get(value_of(detections).data)
