"""The threads that run kernels.

The caller leads: it posts a table of calls, and takes units until none is left, so it never waits for a helper to wake.
Between calls helpers watch for the next one, soon giving way to any other thread, and after a moment they sleep.
They never need the GIL. While one Python thread leads the team, others run their calls alone.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...devices import cores
from ...devices.joinable import Joinable
from ...devices.launch import Launch
from ...devices.memory import aligned_zeros
from .bands import swept
from .calls import OWN_FLOATS, Call
from .kernels.arguments import BEDS, SEATS, WORDS_APART, Board

_WAITS = 8, 1000, 10_000  # in pauses of 10 to 50 ns; see Board
_LONGEST_DEAF = 0.1  # seconds in native code, where Ctrl-C is not heard


class _Own(threading.local):
    """Each thread's scratch memory, which a kernel gets if it has a third parameter. Pages cost nothing until used."""

    def __init__(self) -> None:
        self.array = aligned_zeros(OWN_FLOATS, np.float32)
        self.address = self.array.ctypes.data


_own = _Own()
_team: "_Team | None" = None


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _on_lock(name: str, *arguments: int) -> Any:
    """Python's own locks are the portable way to sleep, and their C functions need no GIL."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(arguments))
    return kind((f"PyThread_{name}_lock", ctypes.pythonapi))(*arguments)


class _Team:
    def __init__(self, seats: int) -> None:
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self.words = aligned_zeros(SEATS + WORDS_APART * seats, np.int64)
        functions = give_way, ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock
        self._call = Call(Board(self.words, seats, *map(_address, functions), *_WAITS), 1)  # type: ignore[call-arg]
        take_part = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(int(self._call.words[0]))
        self.take_part: Callable[[int, int], None] = functools.partial(take_part, self._call.words[2:].ctypes.data)
        self.chosen = cores.chosen
        with contextlib.suppress(RuntimeError):  # if the system allows no more threads, the others do their share
            for seat in range(1, seats):
                bed = self.words[BEDS + WORDS_APART * seat] = _on_lock("allocate")
                _on_lock("acquire", bed, 0)
                weakref.finalize(self, _on_lock, "free", bed).atexit = False
                threading.Thread(target=self._help, args=(seat,), name=f"caffelite-{seat}", daemon=True).start()

    def _help(self, seat: int) -> None:
        self.take_part(-seat, _own.address)

    def dismiss(self) -> None:
        self.take_part(0, 0)


def _assemble() -> _Team:
    global _team
    new = _Team(cores.thread_count())
    old, _team = _team, new
    if old:
        old.dismiss()
    return new


def _lead(table: int) -> None:
    team = _team  # a name keeps its board alive, should another thread replace it
    if not team or team.chosen != cores.chosen:
        team = _assemble()
    team.take_part(table, _own.address)


class _Launch(Joinable):
    def __init__(self, call: Call) -> None:
        self.call = call

    def __call__(self) -> None:
        _lead(self.call.table)

    @staticmethod
    def join(launches: Sequence[Any]) -> Launch:
        return _Series(list(swept([launch.call for launch in launches])))


class _Series:
    """Calls with no Python between them. A series that takes long is cut into pieces, so that Ctrl-C is heard."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self._tables = [call.table for call in calls]

    def __call__(self) -> None:
        start = time.perf_counter()
        for table in self._tables:
            _lead(table)
        pieces = min(int((time.perf_counter() - start) / _LONGEST_DEAF) + 1, len(self._calls))
        if not pieces <= len(self._tables) < 2 * pieces:
            starts = np.arange(pieces + 1) * len(self._calls) // pieces
            words = np.insert(np.array([call.address for call in self._calls], np.int64), starts[1:], 0)
            tables = (words.ctypes.data + words.itemsize * (starts[:-1] + np.arange(pieces))).tolist()
            self._words, self._tables = words, tables


@functools.cache
def _load_teams_kernel() -> None:
    """While binding, when another engine can still take over."""
    Call(Board(np.zeros(1, np.int64), *[0] * 7), 1)


def launch(arguments: Any, units: int) -> Launch:
    """Compile the kernel that takes these arguments, if that is still to do, and bind it to them."""
    return launch_of(Call(arguments, units))


def launch_of(call: Call) -> Launch:
    _load_teams_kernel()
    return _Launch(call)


def _forget_team() -> None:
    global _team
    _team = None


if hasattr(os, "register_at_fork"):  # a child inherits the team but not its threads
    os.register_at_fork(after_in_child=_forget_team)
