"""What the CPU's races share: timing contenders, and checking that they agree."""

import statistics
import time

import numpy as np

_BURST = 0.08  # seconds
_LONGEST_PAUSE = 30  # hundredths of a second


def timed(call):
    def seconds():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return seconds


def _let_threads_sleep():
    """The last contender's threads spin for a while after its call."""
    for _ in range(_LONGEST_PAUSE):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.003:
            return


def race(contenders, rounds):
    """Median seconds. They take turns, so that a drift in the machine's speed touches all alike.

    A short call is repeated, and its first time in each turn, which wakes the threads, does not count.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, seconds in contenders.items():
            _let_threads_sleep()
            burst = [seconds()]
            while sum(burst) < _BURST:
                burst.append(seconds())
            times[name] += burst[1:] or burst
    return {name: statistics.median(each) for name, each in times.items()}


def check(what, got, want, tolerance=1e-4):
    error = np.abs(np.ravel(got) - np.ravel(want)).max() / np.abs(want).max()
    if not error <= tolerance:
        raise SystemExit(f"{what}: the results differ by {error:.1e}")
