from typing import Any

import numpy as np

from ..errors import DataError
from ..layers.forks.boxes import best_first, suppress
from ._arrays import numbers

_NOWHERE = -(2.0**50) + np.array([0, 0, 1, 1])  # to OpenCV, boxes with no area overlap each other and nothing else


def NMSBoxes(
    bboxes: Any, scores: Any, score_threshold: float, nms_threshold: float, eta: float = 1.0, top_k: int = 0
) -> Any:
    """The indices, best first, of the (x, y, width, height) boxes that stay. As in OpenCV, none gives `()`."""
    boxes, scores = numbers(bboxes, "bboxes").astype(float), numbers(scores, "scores").astype(np.float32).ravel()
    if boxes.size != 4 * len(scores) or (boxes.size and boxes.shape[-1] != 4):
        raise DataError(f"{len(scores)} scores need as many boxes of 4 numbers, not an array of shape {boxes.shape}")
    if not (score_threshold >= 0 and nms_threshold >= 0 and eta > 0):
        raise DataError(
            f"the thresholds {score_threshold} and {nms_threshold} cannot be negative, and eta {eta} must be above 0"
        )
    if not np.isfinite(boxes).all():
        raise DataError("bboxes holds a value that is not finite")
    chosen = np.flatnonzero(scores > np.float32(score_threshold))
    chosen = chosen[best_first(scores[chosen], top_k if top_k > 0 else None)]
    starts, sizes = np.split(boxes.reshape(-1, 4)[chosen], 2, axis=1)
    corners = np.hstack([starts, starts + sizes])
    corners[sizes.prod(axis=1) == 0] = _NOWHERE
    kept = chosen[suppress(corners, nms_threshold, eta=min(eta, 1))]
    return kept.astype(np.int32) if len(kept) else ()
