"""One block of memory for many tensors, of which only some are in use at any time."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from . import cuda
from .formats import BYTE, Array, Format
from .memory import allocate

if TYPE_CHECKING:
    from .tensor import Tensor

_ALIGNMENT = 512
_MOST_IN_A_BLOCK = 2048  # packing takes time in proportion to the square of this
# Sharing would order branches that could overlap, which matters most where blobs are small.
SMALLEST_ON_GPU = 2 << 20
_ROOM_FOR_SMALL = 24 << 20
_RESTS = 160, 64, 24, 8  # moments
_MARGINS = 64, 8, 2, 0  # moments around a loan in which its place is idle too, so that fewer steps wait for it


def _lowest_gap(offsets: Array, sizes: Array, size: int) -> int:
    order = np.argsort(offsets)
    gaps = np.maximum.accumulate(np.append(0, offsets[order] + sizes[order]))
    return int(gaps[np.append(offsets[order] - gaps[:-1] >= size, True).argmax()])


def pack(sizes: Array, starts: Array, ends: Array) -> Array:
    """Offsets at which no two blocks overlap while both are alive: largest first, each in the lowest gap."""
    offsets = np.full(len(sizes), -1, np.int64)
    for at in np.argsort(-sizes, kind="stable"):
        rivals = (offsets >= 0) & (starts <= ends[at]) & (ends >= starts[at])
        offsets[at] = _lowest_gap(offsets[rivals], sizes[rivals], sizes[at])
    return offsets


def _pack_loosely(sizes: Array, starts: Array, ends: Array) -> Array | None:
    """For small blobs: a place rests between two of them for as long as room allows. None if sharing gains little."""
    if sizes.sum() <= _ROOM_FOR_SMALL:
        return None
    for rest in _RESTS:
        offsets = pack(sizes, starts, ends + rest)
        if (size := (offsets + sizes).max()) <= _ROOM_FOR_SMALL:
            return offsets
    return offsets if size < sizes.sum() / 2 else None


class _Layout(NamedTuple):
    block: Array
    offsets: Array
    sizes: Array
    starts: Array
    ends: Array


class SharedMemory:
    """Holds one copy of each tensor on each device. `lives` are each tensor's first and last moments, inclusive.

    Tensors that have grown get a new block together. The others keep their place, and so their values.
    """

    def __init__(self, lives: Mapping["Tensor", tuple[int, int]], size_on_gpu: int) -> None:
        # The tensors hold this object, and their memory must go with them and not wait for the garbage collector.
        self._lives, self._size_on_gpu = WeakKeyDictionary(lives), size_on_gpu
        self._places = [WeakKeyDictionary[Any, Any]() for _ in ("host", "gpu")]  # None once it has been taken
        self._latest_on_gpu: _Layout | None = None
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
        room = self._element_size(tensor, format.gpu)
        if places[tensor] is None or format.element.size > room or (format.gpu and format.element.size < room):
            return None
        place, places[tensor] = places[tensor], None
        return place.view(format.element.storage)

    def lend(self, size: int, moment: int, lent: Sequence[Array], from_top: bool) -> Array | None:
        """Bytes on the GPU that no tensor uses at that moment, apart from those already `lent`. None without room."""
        if self._latest_on_gpu is None:
            return None
        (block, offsets, sizes, starts, ends), size = self._latest_on_gpu, size + -size % _ALIGNMENT
        loans = [(at, loan.size) for loan in lent if 0 <= (at := cuda.address(loan) - cuda.address(block)) < block.size]
        for margin in _MARGINS:
            alive = (starts <= moment + margin) & (ends >= moment - margin)
            firsts, lengths = np.array([*zip(offsets[alive], sizes[alive]), *loans], np.int64).reshape(-1, 2).T
            offset = _lowest_gap(block.size - firsts - lengths if from_top else firsts, lengths, size)
            if offset + size <= block.size:
                return block[block.size - offset - size if from_top else offset :][:size]
        return None

    def _element_size(self, tensor: "Tensor", gpu: bool) -> int:
        return self._size_on_gpu if gpu else tensor.element.size

    def _lay_out(self, gpu: bool) -> None:
        sizes = {t: t.capacity * self._element_size(t, gpu) for t in self._lives if t not in self._places[gpu]}
        places: dict[Tensor, Array | None] = dict.fromkeys(sizes)
        for small in True, False:
            padded = [
                (t, s + -s % _ALIGNMENT) for t, s in sizes.items() if s and (gpu and s < SMALLEST_ON_GPU) == small
            ]
            for first in range(0, len(padded), _MOST_IN_A_BLOCK):
                tensors, lengths = zip(*padded[first : first + _MOST_IN_A_BLOCK])
                starts, ends = np.array([self._lives[tensor] for tensor in tensors]).T
                offsets = (_pack_loosely if small else pack)(np.array(lengths), starts, ends)
                if offsets is None:
                    continue
                block = allocate(int((offsets + lengths).max()), Format(gpu, BYTE))
                places |= {t: block[at : at + size] for t, size, at in zip(tensors, lengths, offsets.tolist())}
                if gpu and not small:
                    self._latest_on_gpu = _Layout(block, offsets, np.array(lengths), starts, ends)
        self._places[gpu].update(places)
