"""What the CPU's races share: a zoo's nets, timing contenders, and checking that they agree."""

import json
import runpy
import statistics
import time

import numpy as np

import caffelite

_BURST = 0.08  # seconds
_LONGEST_PAUSE = 30  # hundredths of a second


def zoo_net(zoo, name, **options):
    """One of its architectures with drawn weights, and the shape of one picture."""
    folder, recipe = zoo / "architectures" / name, runpy.run_path(str(zoo / "check.py"))["recipe"]
    case = json.loads((folder / "case.json").read_text())
    net = caffelite.Net(folder / "deploy.prototxt", caffelite.TEST, **options)
    for layer, blobs in net.params.items():
        values = recipe(layer, net.layer_dict[layer].type, [blob.shape for blob in blobs], case["gains"].get(layer, 1))
        for blob, value in zip(blobs, values):
            blob.data[...] = value
    (given,) = case["inputs"].values()
    return net, given["shape"][1:]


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
