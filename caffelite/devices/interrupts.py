"""Putting off Ctrl-C, and other signals whose handlers may raise, until some work is whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class Gate:
    """While it is entered, the signals' Python handlers are called through it. Opening and closing it is cheap.

    Masking would not do: another thread would take the signal, and Python would still run its handler.
    """

    def __init__(self, yields_to_repeats: bool = True) -> None:
        self._yields = yields_to_repeats
        self._handlers: dict[int, Callable[[int, Any], object]] = {}
        self._waiting: dict[int, Any] | None = None

    def __enter__(self) -> Self:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting = None
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:  # unless the user has set another meanwhile
                signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        waiting = self._waiting
        if waiting is not None and not (self._yields and number in waiting):
            waiting[number] = frame
            return
        if waiting:
            del waiting[number]
        self._handlers[number](number, frame)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """A second Ctrl-C gets through, so that a user's layer that hangs can still be stopped."""
        waiting = self._waiting = {}
        try:
            yield
        finally:
            self._waiting = None
            for number, frame in waiting.items():
                self._handlers[number](number, frame)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For work that ends by itself within seconds, and that would leave a library half loaded if it were cut."""
    with Gate(yields_to_repeats=False) as gate, gate.closed():
        yield
