"""Which member of the softmax family a compiled function computes. This module does not need Numba."""

from typing import NamedTuple

SOFTMAX, SOFTMAX_GRADIENT, LOSS, INPUT_GRADIENT, TARGET_GRADIENT = range(5)
NO_TARGETS, LABELS, DENSE, DIVERGENCE = range(4)


class Job(NamedTuple):
    result: int
    has_max: bool  # the first input is logits
    log: bool = False
    targets: int = NO_TARGETS  # dy counts as DENSE


CHUNK = 2048  # values of a row that stay in the L1 cache, and whose float32 sum is still accurate
STAGED = 128 * CHUNK  # values of a row whose powers are kept; past these, a second `exp` is cheaper than the traffic
GAP = 16  # after each channel of a tile, so that its stride is no power of two
PLANE_SUMS = 3  # rows of a tile's width that come before the tile
KEPT_SLAB = 1 << 16  # values of a slab whose powers are kept, and which leave the next room in the cache


def row_scratch(channels: int) -> int:
    """The kept powers, then the maximum that each chunk of them was taken from."""
    return min(channels, STAGED) + 32 + STAGED // CHUNK


def column_scratch(channels: int, width: int) -> int:
    """A tile of each input, then room for one vector."""
    return (2 * channels + 1) * (width + GAP)
