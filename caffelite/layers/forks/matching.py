"""Which of SSD's priors answers for which box, in one image."""

import heapq

import numpy as np

from ...devices.formats import Array
from .boxes import overlaps

UNMATCHED, BARRED = -1, -2  # in place of a box's index
_LEAST_OVERLAP = 1e-6


def match(priors: Array, boxes: Array, barred: Array, threshold: float) -> tuple[Array, Array]:
    """Each prior's box, and its highest overlap with any.

    The free prior and free box that overlap most are paired, again and again. Then each other prior takes its best
    box, if their overlap reaches the threshold. Ties go to the first prior, then to the first box.
    """
    matches, highest = np.full(len(priors), UNMATCHED), np.zeros(len(priors), priors.dtype)
    taken, queue = barred.copy(), list[tuple[float, int, int]]()

    def look_for_prior(box: int) -> Array:
        shared = overlaps(boxes[box : box + 1], priors)[0]
        shared[taken | ~(shared > _LEAST_OVERLAP)] = 0
        if shared.any():
            heapq.heappush(queue, (-shared.max(), shared.argmax(), box))
        return shared

    for box in range(len(boxes)):
        shared = look_for_prior(box)
        matches[(shared > highest) & (shared >= threshold)] = box
        np.maximum(highest, shared, out=highest)
    while queue:
        _, prior, box = heapq.heappop(queue)
        if taken[prior]:
            look_for_prior(box)
        else:
            matches[prior], taken[prior] = box, True
    return np.where(barred, BARRED, matches), highest
