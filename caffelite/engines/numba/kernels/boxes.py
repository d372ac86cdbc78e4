"""SSD's decoding and greedy non-maximum suppression. A unit is one class of one image."""

from typing import Any

import numpy as np

from .arguments import CENTER_SIZE, CORNER_SIZE, DETECTION, Boxes
from .compiler import inlined
from .maths import exp
from .memory import skip
from .vectors import full, max_of_lanes


@inlined
def sink(heap: Any, count: int, at: int, scores: Any, step: int) -> None:
    """The top of the heap has the highest score, and of equal ones the earliest."""
    while 2 * at + 1 < count:
        best = at
        for child in range(2 * at + 1, min(2 * at + 3, count)):
            mine, theirs = scores[heap[child] * step], scores[heap[best] * step]
            if mine > theirs or (mine == theirs and heap[child] < heap[best]):
                best = child
        if best == at:
            break
        heap[at], heap[best] = heap[best], heap[at]
        at = best


@inlined
def _decode(given: Boxes, prior: Any, offsets: Any, box: Any) -> None:
    for axis in range(2):
        low, high, first, second = prior[axis], prior[axis + 2], offsets[axis], offsets[axis + 2]
        size, half = high - low, np.float32(0.5)
        if given.code == CENTER_SIZE:
            centre, reach = (low + high) * half + first * size, max_of_lanes(exp(full(box, second))) * size * half
            low, high = centre - reach, centre + reach
        elif given.code == CORNER_SIZE:
            low, high = low + first * size, high + second * size
        else:
            low, high = low + first, high + second
        box[axis], box[axis + 2] = low, high
    for at in range(4 if given.clips else 0):
        box[at] = 0 if box[at] < 0 else 1 if box[at] > 1 else box[at]


@inlined
def overlap(a: Any, b: Any) -> Any:
    """The intersection over the union."""
    width = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0])
    height = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1])
    shared = np.maximum(width, np.float32(0)) * np.maximum(height, np.float32(0))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared) if shared > 0 else shared


@inlined
def detect(given: Boxes, label: int) -> None:
    """Candidates leave a heap one by one, so only those that are looked at are sorted and decoded."""
    scores, heap, count = skip(given.scores, label), skip(given.heaps, label * given.prior_count), np.int64(0)
    for prior in range(0 if label == given.background else given.prior_count):
        if scores[prior * given.classes] > np.float32(given.least_score):
            heap[count] = prior
            count += 1
    for at in range(count // 2 - 1, -1, -1):
        sink(heap, count, at, scores, given.classes)
    rows, kept, threshold = skip(given.rows, label * given.most_kept * DETECTION), 0, given.threshold
    for _ in range(min(int(count), given.most_tried)):
        if kept == given.most_kept:
            break
        prior, row = heap[0], skip(rows, kept * DETECTION)
        count -= 1
        heap[0] = heap[count]
        sink(heap, count, np.int64(0), scores, given.classes)
        offsets = skip(given.offsets, 4 * (prior * given.box_classes + label % given.box_classes))
        row[0], row[1] = label, scores[prior * given.classes]
        _decode(given, skip(given.priors, 4 * prior), offsets, skip(row, 2))
        rival = 0
        while rival < kept and overlap(skip(row, 2), skip(rows, rival * DETECTION + 2)) <= np.float32(threshold):
            rival += 1
        if rival == kept:
            kept, threshold = kept + 1, threshold * given.eta if threshold > 0.5 else threshold
    given.counts[label] = kept
