"""Threads for the host's large copies and checksums, which one core cannot do at the speed of memory."""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

from . import cores
from .interrupts import uninterrupted

MOST_THREADS = 16

_calls: "queue.SimpleQueue[Job]"
_started: int


def _forget_threads() -> None:
    global _calls, _started
    _calls, _started = queue.SimpleQueue(), 0


def _serve(calls: "queue.SimpleQueue[Job]") -> None:
    while True:
        calls.get().help()


def thread_count() -> int:
    return min(cores.thread_count(), MOST_THREADS)


class Job:
    """Calls of `work`, one for each item, which begin at once on other threads.

    `finish` does whatever they have not begun, so a job may start jobs, and needs no thread to be free. That is also
    why this is no ThreadPoolExecutor, which refuses work once the main thread has ended, and hangs in a forked child.
    """

    def __init__(self, work: Callable[[Any], object], items: Iterable[Any], helpers: int) -> None:
        global _started
        self._work, self._items = work, collections.deque(items)
        self._count, self._outcomes = len(self._items), queue.SimpleQueue[BaseException | None]()
        with contextlib.suppress(RuntimeError):  # the system allows no more
            while helpers > 0 and _started < thread_count():  # all, since jobs overlap
                threading.Thread(target=_serve, args=[_calls], name="caffelite-copy", daemon=True).start()
                _started += 1
        for _ in range(min(helpers, _started, self._count)):
            _calls.put(self)

    def help(self) -> None:
        while True:
            try:
                item = self._items.popleft()
            except IndexError:
                return
            try:
                self._work(item)
                self._outcomes.put(None)
            except BaseException as error:
                self._outcomes.put(error)

    def finish(self) -> None:
        """Call it `uninterrupted`, or threads may go on writing to memory that has other uses by then."""
        self.help()
        errors = [self._outcomes.get() for _ in range(self._count)]
        del self._work  # a thread that wakes late must not keep the arrays alive
        for error in filter(None, errors):
            raise error


def share_out(work: Callable[[Any], object], items: list[Any], most_threads: int) -> None:
    """Call `work` with each item, on several threads. It must spend its time without the GIL."""
    if most_threads > 1 and (helpers := min(thread_count(), len(items), most_threads) - 1) > 0:
        with uninterrupted():
            Job(work, items, helpers).finish()
    else:
        for item in items:
            work(item)


_forget_threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
