"""Allocating buffers on either device."""

from typing import Any

import numpy as np

from ..errors import ModelError
from . import cuda
from .formats import Array, Format

_PADDING = 16  # elements: kernels move whole 16-byte packs
_CACHE_LINE = 64


def aligned_zeros(count: int, dtype: Any) -> Array:
    """A host array that starts on a cache line, so that no vector straddles two."""
    size = np.dtype(dtype).itemsize
    array = np.zeros(count + _CACHE_LINE // size, dtype)
    return array[-array.ctypes.data % _CACHE_LINE // size :][:count]


def allocate(count: int, format: Format) -> Array:
    """A zeroed buffer. The host's pages cost nothing until they are touched."""
    count += -count % _PADDING
    if format.gpu:
        return cuda.zeros(count, format.element.storage)
    try:
        return aligned_zeros(count, format.element.storage)
    except MemoryError:
        raise ModelError(f"the host has no room for {count * format.element.size} more bytes") from None
