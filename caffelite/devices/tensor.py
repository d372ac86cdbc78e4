"""Flat storage with lazily made copies by device, number type and layout."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from . import cuda, faults, staging
from .convert import converter
from .formats import Array, Element, Format
from .guests import Guest
from .memory import allocate
from .reuse import SharedMemory

if TYPE_CHECKING:
    from .edits import Span

_LARGE = 1 << 20  # elements
_MOST_IN_PASSING = 4 << 20  # elements of a weight that are on the GPU at once, on their way to another format


def _slot(format: Format) -> tuple[bool, Element, bool]:
    return format.gpu, format.element, format.channels_last is not None


class _Lease:
    """Every view given to a user refers to one of these, so a weak reference tells whether any is left."""

    pinned = False

    def __init__(self, buffer: Array, format: Format) -> None:
        self.buffer = buffer
        if not format.gpu:
            self.__array_interface__ = buffer.__array_interface__


def _view(lease: _Lease, format: Format) -> Array:
    return cuda.view_owned_by(lease, lease.buffer) if format.gpu else np.asarray(lease)


def is_leased(array: Array) -> bool:
    """Whether a NumPy array is a view of a tensor."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Lease)


class Tensor:
    """`count` numbers. Until first written they are zeros, and take no memory."""

    # Replaced whenever any shape changes or any buffer moves: while it stays, no plan needs checking.
    epoch: ClassVar[object] = object()
    # Replaced whenever a tensor in an arena is written or loses a copy: while it stays, no weights need checking.
    parameter_epoch: ClassVar[object] = object()
    # Replaced whenever a tensor gives its first view, or one in an arena takes a new lease.
    view_epoch: ClassVar[object] = object()

    def __init__(self, element: Element) -> None:
        self.element = element
        self.count = 0
        self.planned = True  # otherwise no plan depends on its size, so a new one leaves the epoch alone
        self.generation = 0  # counts the times that the buffers moved
        self.version = 0  # counts the times that it was written
        self.current: tuple[Format, ...] = ()  # the copies that are up to date; the first is the one last written
        self.arena: Arena | None = None
        self._shared: SharedMemory | None = None
        self.offset = 0  # in its arena
        self.capacity = 0
        self._buffers: dict[tuple[bool, Element, bool], Array] = {}
        self.lease: weakref.ref[_Lease] | None = None
        self.was_viewed = False
        self._leased_format = self.plain(gpu=False)
        self.checked: tuple[int, Span | None, object] = -1, None, None  # its version and digests at the last pass
        self._guests: list[Callable[[], None]] = []  # each takes back one's edits
        self.changes_in_passes = False  # some net's kernels write it
        self._watchers: tuple[weakref.WeakMethod[Callable[[Tensor], None]], ...] = ()

    def watch(self, method: Callable[["Tensor"], None]) -> None:
        """For as long as its object lives, call this before anything but a kernel may change the values."""
        self._watchers = (*(old for old in self._watchers if old() not in (None, method)), weakref.WeakMethod(method))

    def announce_change(self) -> None:
        for watcher in self._watchers:
            if method := watcher():
                method(self)

    def plain(self, gpu: bool) -> Format:
        """The format that users see."""
        return Format(gpu, self.element)

    def resize(self, count: int) -> None:
        """Within its capacity a tensor keeps its memory and values; beyond it, it starts again from zeros."""
        if self.planned:
            Tensor.epoch = object()
        if count == self.count:
            return
        self.announce_change()
        self.notice_edits()
        self.count, self.current = count, self.current[:1]
        # A large size that never got its memory, perhaps because it was refused, must not be asked for again.
        if count > self.capacity or (self.capacity > _LARGE and not self._buffers and not self.arena):
            self._start_again()

    def _start_again(self) -> None:
        self.capacity, self._buffers, self.current, self.arena, self.lease = self.count, {}, (), None, None
        self.generation += 1
        Tensor.epoch, self.checked = object(), (-1, None, None)
        if self._shared:
            self._shared.release(self)

    def shed(self) -> None:
        """Give up the values and the memory, if that is large and no user holds a view of it."""
        if self.capacity > _LARGE and not (self.lease and self.lease()):
            self._start_again()

    def share(self, memory: SharedMemory | None) -> None:
        """Give up the values, and take memory from there from now on."""
        self._shared, self._buffers, self.current = memory, {}, ()
        self.generation += 1
        Tensor.epoch = object()

    def gpu_buffers(self) -> list[Array]:
        return [buffer for (gpu, *_), buffer in self._buffers.items() if gpu]

    def has_buffer(self, format: Format) -> bool:
        return _slot(format) in self._buffers

    def buffer(self, format: Format) -> Array:
        """The memory of one copy, whether or not it is up to date. It may be longer than `count`."""
        if format.within and format.channels_last:
            _, channels, first = format.within
            wider = Format(format.gpu, format.element, format.channels_last._replace(channels=channels))
            return format.within.whole.buffer(wider)[first:]
        slot = _slot(format)
        if slot not in self._buffers:
            if self.arena and format == self.plain(format.gpu):
                self._buffers[slot] = self.arena.place(format.gpu, self.offset, self.capacity)
            else:
                shared = self._shared.take(self, format) if self._shared else None
                self._buffers[slot] = self._allocate(format) if shared is None else shared
        return self._buffers[slot]

    def _allocate(self, format: Format) -> Array:
        try:
            return allocate(self.capacity, format)
        except MemoryError:
            if self.count == self.capacity:
                raise
        self.capacity = self.count  # the copies that it has are merely longer than that
        return allocate(self.capacity, format)

    def lies_in_arena(self, gpu: bool) -> bool:
        if self.arena is None or gpu:
            return self.arena is not None and not self.arena.scattered
        return np.may_share_memory(self.buffer(self.plain(gpu)), self.arena.buffer(gpu))

    def read(self, format: Format) -> Array:
        """Bring one copy up to date."""
        target = self.buffer(format)
        if self.current and format not in self.current and self.count:
            self._convert_to(format)
            # Two channels-last orders of one tensor share a buffer, so the new one ousts the old.
            kept = (old for old in self.current if self.buffer(old) is not target)
            self.current = (*kept, format)
            if self.arena and format.channels_last:
                Tensor.parameter_epoch = object()
        return target

    def written(self, format: Format) -> None:
        self.current = (format,)
        self.version += 1
        if self.arena:
            Tensor.parameter_epoch = object()

    def _convert_to(self, format: Format) -> None:
        """A copy crosses between devices, or between two channels-last orders, by way of the plain format.

        One inside another tensor is only ever copied to or from its compact form.
        """
        source, plain = self.current[0], self.plain(format.gpu)
        if format.within:
            source = format.inside(None)
        elif source.inside(None) != format:
            source = source.inside(None)
        if source.gpu != format.gpu and format == plain:
            move = staging.upload if format.gpu else staging.download
            move(self.buffer(format)[: self.count], self.read(self.plain(source.gpu))[: self.count])
            return
        if format.gpu and not source.gpu and self._stays_off_gpu():
            self._upload_as(format)
            return
        if source.gpu != format.gpu or (
            source.channels_last and format.channels_last not in (None, source.channels_last)
        ):
            source = plain
        if format.gpu:
            cuda.activate()
        converter(self.count, self.read(source), source, self.buffer(format), format)()

    def _stays_off_gpu(self) -> bool:
        """Whether it is a weight whose plain copy no kernel has asked for, so that the host's can be the only one."""
        return self.arena is not None and self.arena.scattered and not self.has_buffer(self.plain(gpu=True))

    def _upload_as(self, format: Format) -> None:
        values, target, extent = self.read(self.plain(gpu=False)), self.buffer(format), format.channels_last
        row = extent.channels * extent.inner if extent else 1
        step = min(max(_MOST_IN_PASSING // row, 1) * row, self.count)
        passing = allocate(step, self.plain(gpu=True))
        for first in range(0, self.count, step):
            count = min(step, self.count - first)
            staging.upload(passing[:count], values[first : first + count])
            piece = format._replace(channels_last=extent and extent._replace(outer=count // row))
            converter(count, passing, self.plain(gpu=True), target[first:], piece)()

    def in_passing(self) -> Array:
        """The plain values on the GPU, for work that is queued at once. It need not keep them there."""
        if not self._stays_off_gpu() or (self.current and self.current[0].gpu):
            return self.read(self.plain(gpu=True))
        passing = allocate(self.count, self.plain(gpu=True))
        staging.upload(passing[: self.count], self.read(self.plain(gpu=False))[: self.count])
        return passing

    def overwrite(self, gpu: bool) -> Array:
        """The plain copy, for the caller to fill with new values: the old ones are not fetched."""
        self.announce_change()
        self.notice_edits()
        buffer = self.buffer(self.plain(gpu))
        self.written(self.plain(gpu))
        return buffer[: self.count]

    def peek(self) -> Array:
        """The values on the host, for reading only: the other copies stay up to date."""
        self.notice_edits()
        values = self.read(self.plain(gpu=False))[: self.count]
        faults.raise_reported()
        return values

    def expose(self, gpu: bool) -> Array:
        """A flat view that the user may write through, now or later."""
        format = self.plain(gpu)
        self.announce_change()
        self.notice_edits()
        downloads = not gpu and bool(self.current) and format not in self.current
        self.read(format)
        if downloads:
            faults.raise_reported()
        if self.is_pinned(not gpu):
            return self._guest_view(format)
        return self._leased_view(format)

    def _leased_view(self, format: Format) -> Array:
        buffer = self.buffer(format)
        self.written(format)
        lease = self.lease() if self.lease else None
        if lease is None or lease.buffer is not buffer:
            if self.arena or not self.was_viewed:
                self.was_viewed, Tensor.view_epoch = True, object()
            lease = _Lease(buffer, format)
            self.lease, self._leased_format = weakref.ref(lease), format
        return _view(lease, format)

    def pin(self, gpu: bool) -> Array:
        """As `expose`, but while the view lives it holds the true values, even if the other device is used."""
        self.announce_change()
        self.notice_edits()
        self.read(self.plain(gpu))
        view = self._leased_view(self.plain(gpu))
        lease = self.lease() if self.lease else None
        assert lease
        lease.pinned = True
        return view

    def is_pinned(self, gpu: bool) -> bool:
        lease = self.lease() if self.lease else None
        return lease is not None and lease.pinned and self._leased_format.gpu == gpu

    def _guest_view(self, format: Format) -> Array:
        def write(changed: Array, values: Array) -> None:
            self._notice_lease()
            self.read(format)[: self.count][changed] = values[changed]
            self.written(format)
            self.read(self._leased_format)

        def leave() -> None:
            self._guests.remove(hand_back)
            hand_back()

        guest = Guest(self.buffer(format)[: self.count])
        lease, hand_back = _Lease(guest.values, format), functools.partial(guest.hand_back, write)
        self._guests.append(hand_back)
        weakref.finalize(lease, leave).atexit = False
        return _view(lease, format)

    def notice_edits(self) -> None:
        """A view that was alive at any time since the last call may have been written through."""
        for hand_back in tuple(self._guests):
            hand_back()
        self._notice_lease()

    def is_viewed(self, gpu: bool) -> bool:
        return self.lease is not None and self._leased_format.gpu == gpu and self.lease() is not None

    def held_on_host(self) -> Array | None:
        """The values, if the one way for a user to change them unseen is a view on the host."""
        if self.is_viewed(gpu=False) and not self._guests and self._leased_format in self.current:
            return self._buffers[False, self.element, False][: self.count]
        return None

    def _notice_lease(self) -> None:
        if self.lease:
            if self._leased_format in self.current:
                self.written(self._leased_format)
            if self.lease() is None:
                self.lease = None

    def refresh_view(self, after_gpu: bool = False) -> None:
        """On the host a view stays live, even if a kernel has written another layout. A pinned one always does."""
        if self._leased_format in self.current:
            return
        if self.is_pinned(self._leased_format.gpu) or (self.lease and not (after_gpu or self._leased_format.gpu)):
            self.read(self._leased_format)

    def move_into(self, arena: "Arena", offset: int) -> None:
        host, values = self.plain(gpu=False), self.peek() if self.current else None
        # A user's layer may have kept a view from its `setup`: then the host's copy stays where it is.
        held = {slot: buffer for slot, buffer in self._buffers.items() if self.lease and not slot[0]}
        self.arena, self.offset, self.capacity, self._buffers = arena, offset, self.count, held
        self.generation += 1
        Tensor.epoch = object()
        if values is not None:
            self.buffer(host)[: self.count] = values
            self.written(host)


class Arena:
    """One allocation on each device behind the plain copies of many tensors, so that one launch covers them all.

    If it is `scattered`, its tensors have their own on the GPU: there inference needs few weights' plain copies.
    """

    ALIGNMENT = 256  # elements

    def __init__(self, tensors: Sequence[Tensor], element: Element, scattered: bool = False) -> None:
        self.element, self.scattered = element, scattered
        self.offsets: list[int] = []
        self.size = 0
        self._buffers: dict[bool, Array] = {}
        for tensor in tensors:
            self.offsets.append(self.size)
            self.size += tensor.count + -tensor.count % self.ALIGNMENT
        for tensor, offset in zip(tensors, self.offsets):
            tensor.move_into(self, offset)

    def place(self, gpu: bool, offset: int, count: int) -> Array:
        if gpu and self.scattered:
            return allocate(count + -count % self.ALIGNMENT, Format(gpu, self.element))[:count]
        return self.buffer(gpu)[offset : offset + count]

    def buffer(self, gpu: bool) -> Array:
        assert not (gpu and self.scattered)
        if gpu not in self._buffers:
            self._buffers[gpu] = allocate(self.size, Format(gpu, self.element))
        return self._buffers[gpu]
