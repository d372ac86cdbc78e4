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
    return usable_cores()


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


@functools.cache
def _quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that a container or a service allows: the least of its cgroup and those above."""
    lines = (line.split(":", 2) for line in _words(root / "proc/self/cgroup"))  # id:controllers:path
    groups = {"/", *(line[2] for line in lines if len(line) == 3 and {"", "cpu"} & set(line[1].split(",")))}
    least, mount = math.inf, root / "sys/fs/cgroup"
    for folder in {each for group in groups for each in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents)}:
        version_1 = (mount / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period"))
        match _words(mount / folder / "cpu.max") or [word for path in version_1 for word in _words(path)]:
            case allowed, period if allowed.isdecimal() and period.isdecimal() and int(period):  # not "max" or -1
                least = min(least, math.ceil(int(allowed) / int(period)))
    return least


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(sharers: int = 1, neighbours: int = 1) -> int:
    """For one of `sharers` processes on these cores, and of `neighbours` in this container."""
    return max(int(min(len(allowed_cores()) / sharers, _quota() / neighbours)), 1)
