"""A small pool of threads. Unlike those of concurrent.futures, they cannot keep the interpreter from exiting."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from ..devices.cores import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_NAME = "caffelite-data"
_MOST_THREADS = 12  # more only queue for the GIL
_QUICK, _GRACE = 2e-4, 2e-3  # seconds for an item, and for all of them beside that


class Workers:
    """Threads start when first needed, and end with the `with` block."""

    def __init__(self) -> None:
        self._size = min(usable_cores(), _MOST_THREADS)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _thread in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns once no thread is at work, with the results in order or the error of the first item that failed."""
        helpers = min(self._size, len(items)) - 1
        results: list[Any] = [None] * len(items)
        errors: dict[int, Exception] = {}
        waiting = list(range(len(items)))[::-1]
        finished: queue.SimpleQueue[None] = queue.SimpleQueue()

        def work() -> None:
            while not errors:
                try:
                    at = waiting.pop()
                except IndexError:
                    break
                try:
                    results[at] = function(items[at])
                except Exception as error:
                    errors[at] = error
            finished.put(None)

        while len(self._threads) < helpers:
            thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
            thread.start()
            self._threads.append(thread)
        for _ in range(helpers):
            self._jobs.put(work)
        try:
            work()
            for _ in range(max(helpers, 0) + 1):
                finished.get()
        finally:
            waiting.clear()  # after Ctrl-C, the helpers stop too
        if errors:
            raise errors[min(errors)]
        return results

    def map_if_slow(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """As `map`, but by this thread alone while that is quick: cached files take less time than passing the GIL."""
        results: list[Result] = []
        start = time.perf_counter()
        while len(results) < len(items) and time.perf_counter() - start < _GRACE + _QUICK * len(results):
            results.append(function(items[len(results)]))
        return results + self.map(function, items[len(results) :])

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job
