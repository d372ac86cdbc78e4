"""The process's random state: a NumPy generator, and a count of Dropout masks that a GPU can advance by itself."""

import operator
from typing import Any

import numpy as np

from ..blob import Value, blob_of
from ..devices.formats import FLOAT64, Array

MASK_BITS = 16
_GOLDEN, _MIXERS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))

_generator: "np.random.Generator | None" = None  # made on first use: importing numpy.random is slow
_masks = Value(FLOAT64, (1,))  # starts at a random whole number, well below 2 ** 53


def set_random_seed(seed: int) -> None:
    """Make fillers, Dropout and data layers repeatable from now on."""
    _start(operator.index(seed) % 2**64)


def _start(seed: int | None) -> None:
    global _generator
    _generator = np.random.default_rng(seed)
    blob_of(_masks).data[...] = _generator.spawn(1)[0].integers(2**52)


def generator() -> "np.random.Generator":
    if _generator is None:
        _start(None)
    assert _generator
    return _generator


def mask_count() -> Value:
    generator()
    return _masks


def state() -> dict[str, Any]:
    """Plain data, which JSON can hold."""
    return {"generator": generator().bit_generator.state, "masks": int(_masks.data.peek()[0])}


def restore(saved: dict[str, Any]) -> None:
    generator().bit_generator.state = saved["generator"]
    blob_of(_masks).data[...] = saved["masks"]


def _mix(words: Array) -> Array:
    """SplitMix64's output function."""
    for shift, factor in _MIXERS:
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))


def mask_bits(xp: Any, number: Array, count: int) -> Array:
    """16 random bits for each of `count` values: the same on every engine for the mask of one `number`."""
    steps = xp.arange(-(-count // 4), dtype=np.uint64) * np.uint64(_GOLDEN)
    return _mix(_mix(number.astype(np.uint64)) + steps).view(np.uint16)[:count]
