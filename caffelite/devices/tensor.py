"""Flat storage with lazily made copies by device, number type and layout."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..errors import ModelError
from . import cuda, faults
from .convert import converter
from .formats import Array, Element, Format

_PADDING = 8  # elements: kernels move whole 16-byte packs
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


class _Lease:
    """Every view given to a user refers to one of these, so a weak reference tells whether any is left."""

    def __init__(self, buffer: Array, format: Format) -> None:
        self.buffer = buffer
        if not format.gpu:
            self.__array_interface__ = buffer.__array_interface__


class Tensor:
    """`count` numbers. Until first written they are zeros, and take no memory."""

    # Replaced whenever any shape changes or any buffer moves: while it stays, no plan needs checking.
    epoch: ClassVar[object] = object()

    def __init__(self, element: Element) -> None:
        self.element = element
        self.count = 0
        self.generation = 0  # counts the times that the buffers moved
        self.current: tuple[Format, ...] = ()  # the copies that are up to date; the first is the one last written
        self.arena: Arena | None = None
        self._offset = 0
        self._capacity = 0
        self._buffers: dict[tuple[bool, Element, bool], Array] = {}
        self._lease: weakref.ref[_Lease] | None = None
        self._leased_format = self.plain(gpu=False)

    def plain(self, gpu: bool) -> Format:
        """The format that users see."""
        return Format(gpu, self.element)

    def resize(self, count: int) -> None:
        """Within its capacity a tensor keeps its memory and values; beyond it, it starts again from zeros."""
        Tensor.epoch = object()
        if count == self.count:
            return
        self.notice_edits()
        self.count, self.current = count, self.current[:1]
        if count > self._capacity:
            self._capacity, self._buffers, self.current, self.arena, self._lease = count, {}, (), None, None
            self.generation += 1

    def buffer(self, format: Format) -> Array:
        """The memory of one copy, whether or not it is up to date. It may be longer than `count`."""
        slot = format.gpu, format.element, format.channels_last is not None
        if slot not in self._buffers:
            if self.arena and format == self.plain(format.gpu):
                self._buffers[slot] = self.arena.buffer(format.gpu)[self._offset : self._offset + self._capacity]
            else:
                self._buffers[slot] = allocate(self._capacity, format)
        return self._buffers[slot]

    def lies_in_arena(self, gpu: bool) -> bool:
        return self.arena is not None and (
            gpu or np.may_share_memory(self.buffer(self.plain(gpu)), self.arena.buffer(gpu))
        )

    def read(self, format: Format) -> Array:
        """Bring one copy up to date."""
        target = self.buffer(format)
        if self.current and format not in self.current and self.count:
            self._convert_to(format)
            # Two channels-last orders of one tensor share a buffer, so the new one ousts the old.
            kept = (old for old in self.current if self.buffer(old) is not target)
            self.current = (*kept, format)
        return target

    def written(self, format: Format) -> None:
        self.current = (format,)

    def _convert_to(self, format: Format) -> None:
        source, on_gpu = self.current[0], self.plain(gpu=True)
        if not format.gpu:
            cuda.download(self.buffer(format)[: self.count], self.read(on_gpu)[: self.count])
        elif not source.gpu and format == on_gpu:
            cuda.upload(self.buffer(format)[: self.count], self.buffer(source)[: self.count])
        else:
            if not source.gpu or (source.channels_last and format.channels_last not in (None, source.channels_last)):
                source = on_gpu
            cuda.activate()
            converter(self.count, self.read(source), source, self.buffer(format), format)()

    def peek(self) -> Array:
        """The values on the host, for reading only: the other copies stay up to date."""
        self.notice_edits()
        values = self.read(self.plain(gpu=False))[: self.count]
        faults.raise_reported()
        return values

    def expose(self, gpu: bool) -> Array:
        """A flat view that the user may write through, now or later."""
        format = self.plain(gpu)
        self.notice_edits()
        downloads = not gpu and bool(self.current) and format not in self.current
        buffer = self.read(format)
        if downloads:
            faults.raise_reported()
        self.written(format)
        lease = self._lease() if self._lease else None
        if lease is None or lease.buffer is not buffer:
            lease = _Lease(buffer, format)
            self._lease, self._leased_format = weakref.ref(lease), format
        return cuda.view_owned_by(lease, buffer) if gpu else np.asarray(lease)

    def notice_edits(self) -> None:
        """A view that was alive at any time since the last call may have been written through."""
        if self._lease:
            if self._leased_format in self.current:
                self.written(self._leased_format)
            if self._lease() is None:
                self._lease = None

    def move_into(self, arena: "Arena", offset: int) -> None:
        host, values = self.plain(gpu=False), self.peek() if self.current else None
        # A user's layer may have kept a view from its `setup`: then the host's copy stays where it is.
        held = {slot: buffer for slot, buffer in self._buffers.items() if self._lease and not slot[0]}
        self.arena, self._offset, self._capacity, self._buffers = arena, offset, self.count, held
        self.generation += 1
        Tensor.epoch = object()
        if values is not None:
            self.buffer(host)[: self.count] = values
            self.written(host)


class Arena:
    """One allocation on each device behind the plain copies of many tensors, so that one launch covers them all."""

    ALIGNMENT = 256  # elements

    def __init__(self, tensors: Sequence[Tensor], element: Element) -> None:
        self.element = element
        self.offsets: list[int] = []
        self.size = 0
        self._buffers: dict[bool, Array] = {}
        for tensor in tensors:
            self.offsets.append(self.size)
            self.size += tensor.count + -tensor.count % self.ALIGNMENT
        for tensor, offset in zip(tensors, self.offsets):
            tensor.move_into(self, offset)

    def buffer(self, gpu: bool) -> Array:
        if gpu not in self._buffers:
            self._buffers[gpu] = allocate(self.size, Format(gpu, self.element))
        return self._buffers[gpu]
