"""Allocating buffers on either device."""

from typing import Any

import numpy as np

from ..errors import ModelError
from . import cuda
from .formats import Array, Format

_PADDING = 16  # elements: kernels move whole 16-byte packs
_CACHE_LINE = 64
_MARGIN = 2 * _CACHE_LINE
PINNED_BYTES = range(1 << 20, 1 << 30)  # less gains nothing, and more would lock up too much of the host's memory


def aligned_zeros(count: int, dtype: Any, pinned: bool = False) -> Array:
    """A host array that starts on a cache line, so that no vector straddles two. Vectors may read around its ends."""
    size = np.dtype(dtype).itemsize
    total = count * size + 2 * _MARGIN + _CACHE_LINE
    if pinned:
        (array := cuda.pinned_bytes(total).view(dtype)).fill(0)
    else:
        array = np.zeros(total // size, dtype)
    return array[(_MARGIN + -array.ctypes.data % _CACHE_LINE) // size :][:count]


def allocate(count: int, format: Format, pinned: bool = False) -> Array:
    """A zeroed buffer. The host's pages cost nothing until they are touched, unless `pinned` for fast uploads."""
    count += -count % _PADDING
    if format.gpu:
        return cuda.zeros(count, format.element.storage)
    try:
        return aligned_zeros(count, format.element.storage, pinned)
    except MemoryError:
        raise ModelError(f"the host has no room for {count * format.element.size} more bytes") from None
