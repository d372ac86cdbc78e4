"""The threads that run kernels.

The caller leads: it posts a call, and takes units until none is left, so it never waits for a helper to wake.
Between calls helpers watch for the next one, giving way to any other thread, and after a moment they sleep.
While one Python thread leads the team, others run their calls alone.
"""

import contextlib
import ctypes
import functools
import math
import operator
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...devices.launch import Launch
from ...errors import EngineError
from .calls import Call
from .kernels.arguments import CURSORS, DISMISSED, WORDS_APART, Board

MOST_THREADS = 1024
_VARIABLES = "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
_PATIENCE = 1000  # some tenths of a millisecond

_chosen: int | None = None
_team: "_Team | None" = None


def set_num_threads(count: int) -> None:
    """Run all later CPU passes on this many threads, the caller's among them. NumPy's BLAS follows too."""
    global _chosen, _team
    if not 1 <= (count := operator.index(count)) <= MOST_THREADS:
        raise EngineError(f"the number of threads must be from 1 to {MOST_THREADS}, not {count}")
    from threadpoolctl import threadpool_limits

    threadpool_limits(count, "blas")
    _chosen, old, _team = count, _team, None
    if old:
        old.dismiss()


def thread_count() -> int:
    """The number that was set, or that the environment gives, or else the cores that this process may use."""
    if _chosen:
        return _chosen
    for name in _VARIABLES:
        if text := os.environ.get(name, "").partition(",")[0].strip():  # OpenMP takes a list
            if not (text.isdecimal() and len(text) < 10 and int(text) <= MOST_THREADS):
                raise EngineError(f"{name} is {text!r}; it must be a number of threads, up to {MOST_THREADS}")
            if int(text):
                return int(text)
    return _cores()


@functools.cache
def _quota() -> float:
    """The cores' worth of time that a container allows."""
    try:
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(allowed) / int(period))
    except (OSError, ValueError):
        return math.inf


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(cores, _quota()))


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
        self.wake(MOST_THREADS)


def _assemble() -> _Team:
    global _team
    team = _Team(thread_count())
    if _team:  # another thread was quicker
        team.dismiss()
    else:
        _team = team
    return _team


def _run(call: Call) -> None:
    team = _team or _assemble()
    if team.sleepers and call.units > 1:
        team.wake(call.units - 1)
    team.take_part(call.address)


def launch(arguments: Any, units: int) -> Launch:
    """Compile the kernel that takes these arguments, if that is still to do, and bind it to them."""
    return functools.partial(_run, Call(arguments, units))


def _forget_team() -> None:
    global _team
    _team = None


if hasattr(os, "register_at_fork"):  # a child inherits the team but not its threads
    os.register_at_fork(after_in_child=_forget_team)
