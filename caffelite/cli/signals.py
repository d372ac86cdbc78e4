"""Turning signals into requests that a solver acts on between iterations."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from ..solvers.parallel import mpi
from ..solvers.solver import SNAPSHOT, STOP

EFFECTS = {"stop": STOP, "snapshot": SNAPSHOT, "none": 0}
# mpirun kills its ranks soon after a SIGINT or SIGTERM, but passes these two on and waits.
RELAYS = {STOP: "SIGUSR1", SNAPSHOT: "SIGUSR2"}


class Requests:
    def __init__(self, on_interrupt: str, on_hang_up: str, comm: Any = None) -> None:
        effects = {"SIGINT": EFFECTS[on_interrupt], "SIGHUP": EFFECTS[on_hang_up], "SIGTERM": STOP}
        effects |= {name: request for request, name in RELAYS.items()}
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._effects = {
            getattr(signal, name): effects[name] for name in effects if hasattr(signal, name) and in_main_thread
        }
        self._comm, self._pending = comm, 0

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._receive) for number in self._effects}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._pending == self._effects[number] == STOP and self._comm is None:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the iteration's end
        self._pending = max(self._pending, self._effects[number])

    def take(self) -> int:
        """Under MPI every rank gets the same answer."""
        request = self._pending
        self._pending -= request * (self._pending == request)
        return request if self._comm is None else self._comm.allreduce(request, mpi().MAX)
