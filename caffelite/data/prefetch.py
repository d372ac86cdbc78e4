"""Reading batches ahead of the net, on a thread that knows nothing of the net and so cannot keep it alive."""

import collections
import contextlib
import itertools
import os
import queue
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from ..devices.formats import Shape
from ..errors import CaffeliteError
from .slot import Slot
from .workers import THREAD_NAME, Workers

_PATIENCE = 2.0  # seconds to wait for a thread to end; a read from a dead disk never does

Fill = Callable[[int, Slot], None]  # takes the number of the batch's first sample


class Reader(Protocol):
    """A data set whose every batch follows from a seed and the number of its first sample."""

    def shapes(self, seed: int) -> list[Shape]:
        """Those of the tops for the first batch. This also checks what can be checked quickly."""

    def open(self, seed: int, workers: Workers) -> AbstractContextManager[Fill]:
        """All handles and caches belong to the result, which one thread uses."""


class _Lane:
    def __init__(self, depth: int, gpu: bool) -> None:
        self.slots = [Slot(gpu) for _ in range(depth)]
        self.free: queue.SimpleQueue[Slot | None] = queue.SimpleQueue()
        self.ready: queue.SimpleQueue[tuple[Slot, BaseException | None]] = queue.SimpleQueue()
        for slot in self.slots:
            self.free.put(slot)


class Prefetcher:
    """The batches that start at samples `first`, `first + stride` and so on.

    Several lanes take turns, each with its own thread, workers and slots, so that one's workers are busy while
    another waits for its slowest picture and packs its batch.
    """

    def __init__(self, reader: Reader, seed: int, first: int, stride: int, depth: int, gpu: bool, lanes: int) -> None:
        self._gpu, self._process = gpu, os.getpid()
        self._closed = False
        self._lanes = collections.deque(_Lane(-(-depth // lanes), gpu) for _ in range(lanes))
        self._threads = [
            threading.Thread(
                target=self._run,
                args=(lane, reader, seed, first + at * stride, lanes * stride),
                name=THREAD_NAME,
                daemon=True,
            )
            for at, lane in enumerate(self._lanes)
        ]
        for thread in self._threads:
            thread.start()

    def serves(self, gpu: bool) -> bool:
        """A forked child has this object, but not its threads."""
        return gpu == self._gpu and self._process == os.getpid() and not self._closed

    def take(self) -> tuple[Slot, BaseException | None]:
        """The next batch, or the error met in reading it. Either way the slot must be given back before the next."""
        return self._lanes[0].ready.get()

    def give_back(self, slot: Slot) -> None:
        self._lanes[0].free.put(slot)
        self._lanes.rotate(-1)

    def close(self) -> None:
        """The garbage collector may call this on any thread, even one that the reader is waiting for."""
        self._closed = True
        if self._process == os.getpid():
            for lane in list(self._lanes):
                lane.free.put(None)
            if threading.current_thread().name != THREAD_NAME:
                for thread in self._threads:
                    thread.join(_PATIENCE)

    def _run(self, lane: _Lane, reader: Reader, seed: int, first: int, stride: int) -> None:
        with contextlib.ExitStack() as stack:
            workers, fill = stack.enter_context(Workers()), None
            for start in itertools.count(first, stride):
                if (slot := lane.free.get()) is None or self._closed:
                    break
                try:
                    fill = fill or stack.enter_context(reader.open(seed, workers))
                    fill(start, slot)
                except BaseException as error:
                    lane.ready.put((slot, _detached(error)))
                else:
                    lane.ready.put((slot, None))
        for slot in lane.slots:
            slot.wait()  # pinned memory must not be reused while it is still being uploaded


def _detached(error: BaseException) -> BaseException:
    """Without the reader's variables, which would keep its files mapped for as long as the error is held."""
    if isinstance(error, CaffeliteError):
        return type(error)(*error.args)
    traceback.clear_frames(error.__traceback__)
    return error
