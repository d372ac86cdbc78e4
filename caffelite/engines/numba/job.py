"""Which member of the softmax family a compiled function computes. This module does not need Numba."""

from typing import NamedTuple

SOFTMAX, SOFTMAX_GRADIENT, LOSS, INPUT_GRADIENT, TARGET_GRADIENT = range(5)
NO_TARGETS, LABELS, DENSE, DIVERGENCE = range(4)


class Job(NamedTuple):
    result: int
    has_max: bool  # the first input is logits
    log: bool = False
    targets: int = NO_TARGETS  # dy counts as DENSE
