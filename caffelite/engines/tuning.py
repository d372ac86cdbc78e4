"""Timing the ways to do one job on the GPU. Results are kept on disk, by chip and library version."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from ..devices import cuda, libraries
from ..devices.launch import Launch
from ..errors import logger
from ..process.cache import cache_folder, store

SMALLEST_TIMED = 10**6  # multiplications; below this every way takes as long as a launch
_SHAPES_TIMED = 8  # of one layer in one process, so that a net that meets a new size in every picture does not stall
_LONG_MS = 0.2  # one run of this length hides the host's time to launch it
_TURN_MS = 10.0  # a run may wait about so long for other processes on the GPU
_REPEATS, _BRIEF_REPEATS = 4, 12
_METHODS_VERSION = 6  # raise it when a kernel gains methods, or its speed changes

_shapes_met: dict[Hashable, set[Hashable]] = defaultdict(set)


def cache_path() -> Path:
    cudnn = "" if libraries.why_no_cudnn() else libraries.cudnn_version()
    versions = _METHODS_VERSION, cuda.chip().name, cudnn, libraries.cublas_version()
    return cache_folder() / f"timings-{hashlib.sha256(repr(versions).encode()).hexdigest()[:16]}.json"


def _load() -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(found := json.loads(cache_path().read_bytes()), dict):
            return found
    return {}


_known = functools.cache(_load)


def recall(job: str) -> tuple[str, float] | None:
    """The name of the fastest way, and its milliseconds."""
    match _known().get(job):
        case [str(name), float(ms)] if ms >= 0:
            return name, ms
    return None


def remember(job: str, name: str, ms: float) -> None:
    _known()[job] = [name, ms]
    with contextlib.suppress(OSError):
        store(cache_path(), json.dumps(_load() | _known(), indent=0).encode())


def may_time(layer: Hashable, shape: Hashable) -> bool:
    if not _shapes_met:
        logger.info("Timing this GPU's kernels for new shapes. Later runs find the results in %s", cache_path().parent)
    if len(_shapes_met[layer]) < _SHAPES_TIMED:
        _shapes_met[layer].add(shape)
    return shape in _shapes_met[layer]


def _repeated(launches: Sequence[Launch], times: int = 1) -> Launch:
    return lambda: [launch() for launch in [*launches] * times]


def _least(work: Launch, times: int, repeats: int = 1) -> Callable[[], float]:
    """All are queued before the host waits, or a GPU that others share would turn to them after every mark."""
    work()
    marks = [cuda.timed_event()]
    for _ in range(times):
        work()
        marks.append(cuda.timed_event())
    return lambda: min(itertools.starmap(cuda.ms_between, itertools.pairwise(marks))) / repeats


def trial(launches: Sequence[Launch], to_beat: float | None) -> Callable[[], float]:
    """What gives their milliseconds. With no time to beat they are known to be brief, and only that call waits."""
    run, repeats = _repeated(launches), _BRIEF_REPEATS if to_beat is None else _REPEATS
    if to_beat is None:
        run()
    elif (once := _least(run, 1)()) > 2 * to_beat + _TURN_MS or (
        once > _LONG_MS and (once := min(once, _least(run, 1 if once > _TURN_MS else 3)())) > _LONG_MS
    ):
        return lambda: once
    return _least(cuda.capture(_repeated(launches, repeats)), 3, repeats)
