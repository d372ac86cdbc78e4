"""Spreading a range of work over threads.

Kernels release the GIL and run on a plain pool. Unlike Numba's own, it sleeps when idle instead of spinning
against BLAS, may be used from several threads at once, and survives a fork.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

_LEAST_VALUES_PER_THREAD = 1 << 17  # waking a thread takes about as long as this many


def thread_count() -> int:
    """NUMBA_NUM_THREADS, or else the cores that this process may use."""
    from numba import config

    return config.NUMBA_NUM_THREADS


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """By process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(thread_count(), "caffelite")


def split(units: int, values: int) -> list[tuple[int, int]]:
    """One range of `units` for each thread that `values` of work can keep busy."""
    shares = max(1, min(thread_count(), units, values // _LEAST_VALUES_PER_THREAD))
    return [(units * share // shares, units * (share + 1) // shares) for share in range(shares)]


def run_all(calls: list[Callable[[], None]]) -> None:
    others = [_pool(os.getpid()).submit(call) for call in calls[1:]]
    try:
        calls[0]()
    finally:
        if others:
            wait(others)
    for other in others:
        other.result()
