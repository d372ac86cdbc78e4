"""The memory in which one batch travels from its reader to the net."""

import math
from typing import Any

import numpy as np

from ..devices import cuda
from ..devices.formats import Array, Shape
from ..errors import DataError

_ALIGNMENT = 256

Layout = tuple[tuple[Shape, Any], ...]  # each array's shape and dtype


def _sizes(layout: Layout) -> list[int]:
    return [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout]


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _carve(memory: Array, layout: Layout) -> list[Array]:
    arrays, start = [], 0
    for (shape, dtype), size in zip(layout, _sizes(layout)):
        arrays.append(memory[start : start + size].view(dtype).reshape(shape))
        start += _padded(size)
    return arrays


class Slot:
    """A batch's arrays in one buffer, so that one copy uploads them. For the GPU it is pinned, and has a twin there."""

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        self.arrays: list[Array] = []
        self._layout: Layout = ()
        self._size = 0
        self._memory: Array = np.empty(0, np.uint8)
        self._twin: Array = None
        self._twin_arrays: list[Array] = []
        self._leading: list[Array] = []
        self._leading_memory: Array = None
        self._last_use: Any = None  # an event

    def wait(self) -> None:
        """Until the GPU has finished with the last batch."""
        if self._last_use:
            self._last_use.synchronize()

    def lay_out(self, *layout: tuple[Shape, Any]) -> list[Array]:
        """The arrays for the next batch, to be filled."""
        self.wait()
        self._leading = []
        if layout != self._layout:
            size = max(sum(map(_padded, _sizes(layout))), _ALIGNMENT)
            if size > self._memory.size:
                try:
                    self._memory = cuda.pinned_bytes(size) if self.gpu else np.empty(size, np.uint8)
                except MemoryError:
                    raise DataError(f"the host has no room for a batch of {size} bytes") from None
            self.arrays, self._layout, self._size, self._twin_arrays = _carve(self._memory, layout), layout, size, []
        return self.arrays

    def lead_with(self, shape: Shape, dtype: Any) -> Array:
        """After `lay_out`: an array that comes before the others, and that the reader fills on the GPU itself."""
        [size] = _sizes(layout := ((shape, dtype),))
        if self._leading_memory is None or self._leading_memory.size < size:
            self._leading_memory = cuda.zeros(size, "uint8")
        self._leading = _carve(self._leading_memory, layout)
        return self._leading[0]

    def upload(self) -> list[Array]:
        """The arrays on the GPU, for the kernels queued between this call and `mark_used`. The host does not wait."""
        if not self._twin_arrays:
            if self._twin is None or self._twin.size < self._size:
                self._twin = cuda.zeros(self._size, "uint8")
                self.mark_used()
            self._twin_arrays = _carve(self._twin, self._layout)
        cuda.upload_ahead(self._twin, self._memory[: self._size], self._last_use)
        return self._leading + self._twin_arrays

    def mark_used(self) -> None:
        self._last_use = cuda.record_event()
