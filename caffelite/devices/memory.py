"""Allocating buffers on either device."""

from typing import Any

import numpy as np

from ..errors import OutOfMemoryError
from . import cuda
from .formats import Array, Format

_PADDING = 16  # elements: kernels move whole 16-byte packs
_CACHE_LINE = 64
_MARGIN = 2 * _CACHE_LINE


def aligned_zeros(count: int, dtype: Any) -> Array:
    """A host array that starts on a cache line, so that no vector straddles two. Vectors may read around its ends."""
    size = np.dtype(dtype).itemsize
    array = np.zeros(count + (2 * _MARGIN + _CACHE_LINE) // size, dtype)
    return array[(_MARGIN + -array.ctypes.data % _CACHE_LINE) // size :][:count]


def allocate(count: int, format: Format) -> Array:
    """A zeroed buffer. The host's pages cost nothing until they are touched."""
    count += -count % _PADDING
    if format.gpu:
        return cuda.zeros(count, format.element.storage)
    try:
        return aligned_zeros(count, format.element.storage)
    except MemoryError:
        raise OutOfMemoryError(f"the host has no room for {count * format.element.size} more bytes") from None


class Tables:
    """Kernels count here what they build for one shape alone, so that a plan can tell what a bound pass weighs."""

    bytes_made = 0
