"""SSD's three kinds of mAP, from DetectionEvaluate's rows."""

from collections.abc import Callable

import numpy as np

from ..devices.formats import Array


def _best_from_here(precisions: Array) -> Array:
    return np.maximum.accumulate(precisions[::-1])[::-1]


def _eleven_points(precisions: Array, boxes: int) -> float:
    hits_needed = -(-np.arange(11) * boxes // 10)  # in whole numbers, so that a recall of exactly 0.7 counts
    reached = hits_needed[hits_needed <= len(precisions)]
    return _best_from_here(precisions)[np.maximum(reached - 1, 0)].sum() / 11


# From the precision at each true detection, best first, and the number of boxes.
AP_VERSIONS: dict[str, Callable[[Array, int], float]] = {
    "Integral": lambda precisions, boxes: precisions.sum() / boxes,
    "MaxIntegral": lambda precisions, boxes: _best_from_here(precisions).sum() / boxes,
    "11point": _eleven_points,
}


def average_precisions(rows: Array, version: str) -> tuple[float, dict[int, float]]:
    """The mean over all classes, and the value of each class that was detected. The others count as 0."""
    counts, found = rows[rows[:, 0] == -1], rows[(rows[:, 0] != -1) & rows[:, 3:].any(axis=1)]
    found = found[np.lexsort((-found[:, 2], found[:, 1]))]
    labels, starts = np.unique(found[:, 1], return_index=True)
    by_class = {}
    for label, true in zip(labels, np.split(found[:, 3], starts[1:])):
        boxes, ranks = int(counts[counts[:, 1] == label, 2].sum(dtype=float)), np.flatnonzero(true) + 1
        precisions = np.arange(1, len(ranks) + 1) / ranks
        by_class[int(label)] = float(AP_VERSIONS[version](precisions, boxes)) if len(ranks) else 0.0
    return sum(by_class.values()) / max(len(np.unique(counts[:, 1])), 1), by_class
