"""Counter-based random numbers: each depends on a seed, a purpose and its own number, and on no earlier draw."""

import enum

import numpy as np

from ..devices.formats import Array

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Purpose(enum.IntEnum):
    """Snapshots resume by these numbers, so they never change."""

    SKIP = 1
    WINDOW = 2
    ORDER = 3
    ROW_ORDER = 4
    CHOICE = 5


def _scramble(words: Array) -> Array:
    """SplitMix64's output function."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def draws(seed: int, purpose: Purpose, first: int, count: int) -> Array:
    """The non-negative 63-bit integers numbered `first` and on."""
    key = _scramble(np.array([seed], np.uint64) + np.array([purpose], np.uint64) * _GOLDEN_RATIO)
    words = _scramble(key + np.arange(first, first + count, dtype=np.uint64) * _GOLDEN_RATIO)
    return (words >> np.uint64(1)).view(np.int64)


def permutation(seed: int, purpose: Purpose, first: int, count: int) -> Array:
    """A random order for the `count` samples that start at number `first`."""
    return np.argsort(draws(seed, purpose, first, count), kind="stable")


def random_skip(seed: int, limit: int) -> int:
    """How many samples `rand_skip: limit` passes over."""
    return int(draws(seed, Purpose.SKIP, 0, 1)[0]) % max(limit, 1)
