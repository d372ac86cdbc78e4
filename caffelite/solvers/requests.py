"""What may be asked of a running solver, from a signal handler or another thread."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from .parallel import Team, mpi


class Request(IntEnum):
    NONE = 0
    SNAPSHOT = 1
    STOP = 2  # which snapshots too


class Interrupted(Exception):
    """A test was left unfinished, because a stop was asked for."""


class Requests:
    def __init__(self) -> None:
        self._asked: set[Request] = set()
        self.on_take: Callable[[], object] = lambda: None

    def ask(self, request: Request) -> None:
        self._asked.add(request)

    def interrupt_if_stopping(self, _batch: int) -> None:
        if Request.STOP in self._asked:
            raise Interrupted

    def take(self, team: Team | None = None) -> Request:
        """The most urgent that any rank has had. All must call this together, and all get the same answer."""
        self.on_take()
        request = max(self._asked.copy(), default=Request.NONE)
        self._asked.discard(request)
        if team is None:
            return request
        shared = np.array([request], np.int32)
        team.comm.Allreduce(mpi().IN_PLACE, shared, mpi().MAX)
        return Request(shared[0])
