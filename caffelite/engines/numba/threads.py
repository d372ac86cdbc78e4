"""The threads that run kernels.

The caller leads: it posts a call, and takes units until none is left, so it never waits for a helper to wake.
Between calls helpers watch for the next one, giving way to any other thread, and after a moment they sleep.
While one Python thread leads the team, others run their calls alone.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ...devices import cores
from ...devices.launch import Launch
from .calls import Call
from .kernels.arguments import CURSORS, DISMISSED, WORDS_APART, Board

_PATIENCE = 500  # under a millisecond

_team: "_Team | None" = None


class _Team:
    def __init__(self, seats: int) -> None:
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._words = np.zeros(CURSORS + WORDS_APART * seats, np.int64)
        self._call = Call(Board(self._words, seats, ctypes.cast(give_way, ctypes.c_void_p).value or 0, _PATIENCE), 1)
        take_part = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(int(self._call.words[0]))
        # The leader passes a call's address, and a helper the negative of its seat. ctypes lets go of the GIL.
        self.take_part: Callable[[int], None] = functools.partial(take_part, self._call.words[2:].ctypes.data)
        self.chosen = cores.chosen
        self.sleepers: list[threading.Lock] = []
        with contextlib.suppress(RuntimeError):  # if the system allows no more threads, the others do their share
            for seat in range(1, seats):
                threading.Thread(target=self._help, args=(seat,), name=f"caffelite-{seat}", daemon=True).start()

    def _help(self, seat: int) -> None:
        bed = threading.Lock()
        bed.acquire()
        while True:
            self.sleepers.append(bed)
            if self._words[DISMISSED]:
                return
            bed.acquire()
            self.take_part(-seat)

    def wake(self, most: int) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(most):
                self.sleepers.pop().release()

    def dismiss(self) -> None:
        self._words[DISMISSED] = 1
        self.wake(cores.MOST_THREADS)


def _assemble() -> _Team:
    global _team
    new = _Team(cores.thread_count())
    old, _team = _team, new
    if old:
        old.dismiss()
    return new


def _run(call: Call) -> None:
    team = _team if _team and _team.chosen == cores.chosen else _assemble()
    if team.sleepers and call.units > 1:
        team.wake(call.units - 1)
    team.take_part(call.address)


@functools.cache
def _load_teams_kernel() -> None:
    """While binding, when another engine can still take over."""
    Call(Board(np.zeros(1, np.int64), 1, 0, 0), 1)


def launch(arguments: Any, units: int) -> Launch:
    """Compile the kernel that takes these arguments, if that is still to do, and bind it to them."""
    _load_teams_kernel()
    return functools.partial(_run, Call(arguments, units))


def _forget_team() -> None:
    global _team
    _team = None


if hasattr(os, "register_at_fork"):  # a child inherits the team but not its threads
    os.register_at_fork(after_in_child=_forget_team)
