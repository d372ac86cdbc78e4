"""How many threads the CPU's passes use."""

import functools
import math
import operator
import os
from pathlib import Path

from ..errors import EngineError

MOST_THREADS = 1024
_VARIABLES = "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"

chosen: int | None = None


def set_num_threads(count: int) -> None:
    """Run all later CPU passes on this many threads, the caller's among them. NumPy's BLAS follows too."""
    global chosen
    if not 1 <= (count := operator.index(count)) <= MOST_THREADS:
        raise EngineError(f"the number of threads must be from 1 to {MOST_THREADS}, not {count}")
    from threadpoolctl import threadpool_limits

    threadpool_limits(count, "blas")
    chosen = count


def thread_count() -> int:
    """The number that was set, or that the environment gives, or else the cores that this process may use."""
    if chosen:
        return chosen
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
