"""Turning signals into requests that a solver acts on between iterations."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from ..solvers.requests import Request, Requests

EFFECTS = {"stop": Request.STOP, "snapshot": Request.SNAPSHOT, "none": Request.NONE}
# mpirun kills its ranks soon after a SIGINT or SIGTERM, but passes SIGUSR1 and SIGUSR2 on and waits.
_FIXED_EFFECTS = {"SIGTERM": Request.STOP, "SIGUSR1": Request.STOP, "SIGUSR2": Request.SNAPSHOT}
_ECHO_SECONDS = 1  # wrappers such as `timeout` deliver one interrupt twice


@contextmanager
def listening(on_interrupt: str, on_hang_up: str) -> Iterator[Requests]:
    named = {"SIGINT": EFFECTS[on_interrupt], "SIGHUP": EFFECTS[on_hang_up], **_FIXED_EFFECTS}
    named["SIGBREAK"] = named["SIGHUP"]  # Ctrl-Break stands in on Windows, which has no other signal to spare
    in_main_thread = threading.current_thread() is threading.main_thread()
    effects = {getattr(signal, name): named[name] for name in named if hasattr(signal, name) and in_main_thread}
    requests, first_interrupt = Requests(), None

    def receive(number: int, _: FrameType | None) -> None:
        nonlocal first_interrupt
        if number == signal.SIGINT and effects[number] == Request.STOP:
            first_interrupt = first_interrupt or time.monotonic()
            if time.monotonic() - first_interrupt > _ECHO_SECONDS:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
        requests.ask(effects[number])

    before = {number: signal.signal(number, receive) for number in effects}
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
