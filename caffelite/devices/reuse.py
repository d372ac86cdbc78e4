"""One block of memory for many tensors, of which only some are in use at any time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from .formats import BYTE, Array, Format
from .memory import allocate

if TYPE_CHECKING:
    from .tensor import Tensor

_ALIGNMENT = 512
_MOST_IN_A_BLOCK = 2048  # packing takes time in proportion to the square of this
# Sharing would order branches that could overlap, which matters most where blobs are small.
SMALLEST_ON_GPU = 2 << 20


def pack(sizes: Array, starts: Array, ends: Array) -> Array:
    """Offsets at which no two blocks overlap while both are alive: largest first, each in the lowest gap."""
    offsets = np.full(len(sizes), -1, np.int64)
    for at in np.argsort(-sizes, kind="stable"):
        rivals = np.flatnonzero((offsets >= 0) & (starts <= ends[at]) & (ends >= starts[at]))
        rivals = rivals[np.argsort(offsets[rivals])]
        gaps = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        offsets[at] = gaps[np.append(offsets[rivals] - gaps[:-1] >= sizes[at], True).argmax()]
    return offsets


class SharedMemory:
    """Holds one copy of each tensor on each device. `lives` are each tensor's first and last moments, inclusive.

    Tensors that have grown get a new block together. The others keep their place, and so their values.
    """

    def __init__(self, lives: Mapping["Tensor", tuple[int, int]], size_on_gpu: int) -> None:
        # The tensors hold this object, and their memory must go with them and not wait for the garbage collector.
        self._lives, self._size_on_gpu = WeakKeyDictionary(lives), size_on_gpu
        self._places = [WeakKeyDictionary[Any, Any]() for _ in ("host", "gpu")]  # None once it has been taken
        for tensor in lives:
            tensor.share(self)

    def release(self, tensor: "Tensor") -> None:
        for places in self._places:
            places.pop(tensor, None)

    def take(self, tensor: "Tensor", format: Format) -> Array | None:
        """None if this copy needs memory of its own."""
        places = self._places[format.gpu]
        if tensor not in places:
            self._lay_out(format.gpu)
        if places[tensor] is None or format.element.size != self._element_size(tensor, format.gpu):
            return None
        place, places[tensor] = places[tensor], None
        return place.view(format.element.storage)

    def _element_size(self, tensor: "Tensor", gpu: bool) -> int:
        return self._size_on_gpu if gpu else tensor.element.size

    def _lay_out(self, gpu: bool) -> None:
        sizes = {t: t.capacity * self._element_size(t, gpu) for t in self._lives if t not in self._places[gpu]}
        padded = [
            (t, size + -size % _ALIGNMENT) for t, size in sizes.items() if size >= (SMALLEST_ON_GPU if gpu else 1)
        ]
        places: dict[Tensor, Array | None] = dict.fromkeys(sizes)
        for first in range(0, len(padded), _MOST_IN_A_BLOCK):
            tensors, lengths = zip(*padded[first : first + _MOST_IN_A_BLOCK])
            offsets = pack(np.array(lengths), *np.array([self._lives[tensor] for tensor in tensors]).T)
            block = allocate(int((offsets + lengths).max()), Format(gpu, BYTE))
            places |= {t: block[offset : offset + size] for t, size, offset in zip(tensors, lengths, offsets.tolist())}
        self._places[gpu].update(places)
