"""Timing a net's passes, whole and layer by layer."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..devices import cuda
from ..devices.mode import synchronize
from ..errors import ModelError
from ..plan.node import Node
from ..plan.plan import Plan
from .tables import named_rows, table

_WARM_UPS = 3  # to compile, to capture and to replay


class LayerTimes(NamedTuple):
    """A layer that is fused into another, or has nothing to do, counts no passes of its own."""

    name: str
    type: str
    engine: str
    forward_passes: int
    forward_ms: float  # the mean
    backward_passes: int
    backward_ms: float


@dataclass(frozen=True)
class Profile:
    """`forward_ms` and `backward_ms` are for whole passes. On a GPU those are replayed, and beat the layers' sum."""

    layers: Sequence[LayerTimes]
    forward_ms: float
    backward_ms: float

    def __str__(self) -> str:
        """Splits that had nothing to do are left out, and so is a backward pass that ran no layer."""
        shown = [row for row in self.layers if row.type != "Split" or row.forward_passes or row.backward_passes]
        rows: list[tuple[object, ...]] = [("engine", "passes", "forward ms", "passes", "backward ms")]
        for row in shown:
            rows.append(
                (row.engine, *_cells(row.forward_passes, row.forward_ms), *_cells(row.backward_passes, row.backward_ms))
            )
        rows.append(("", "", f"{self.forward_ms:.3f}", "", f"{self.backward_ms:.3f}"))
        columns = 5 if any(row.backward_passes for row in shown) else 3
        names = [("layer", "type"), *((row.name, row.type) for row in shown), ("whole pass", "")]
        return "\n".join(named_rows(names, table([row[:columns] for row in rows], right_from=1)))


def _cells(passes: int, ms: float) -> tuple[object, str]:
    return (passes, f"{ms:.3f}") if passes else ("-", "-")


class _Stopwatch:
    def __init__(self, gpu: bool) -> None:
        self._gpu = gpu
        self._spans: dict[Node | None, list[tuple[Any, Any]]] = defaultdict(list)
        self._now: Callable[[], Any] = cuda.timed_event if self._gpu else time.perf_counter

    def __call__(self, node: Node | None, work: Callable[[], None]) -> None:
        start = self._now()
        work()
        self._spans[node].append((start, self._now()))

    def of(self, node: Node, on_gpu: bool) -> tuple[int, float]:
        spans = self._spans[node]
        passes = len(spans) // (2 if on_gpu and node.has_prelude else 1)
        total = sum(cuda.ms_between(start, end) if self._gpu else 1000 * (end - start) for start, end in spans)
        return passes, total / max(passes, 1)


def _whole_ms(run: Callable[[], None]) -> float:
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return 1000 * (time.perf_counter() - start)


def measure(plan: Plan, iterations: int, backward: bool) -> Profile:
    if iterations < 1:
        raise ModelError(f"iterations is {iterations}; it must be at least 1")
    last = len(plan.graph.nodes) - 1
    passes = [functools.partial(run, 0, last) for run in (plan.forward, plan.backward)[: 1 + backward]]
    times = [[_whole_ms(run) for run in passes] for _ in range(_WARM_UPS + iterations)][_WARM_UPS:]
    watches = _Stopwatch(plan.gpu), _Stopwatch(plan.gpu)
    try:
        for _ in range(iterations):
            for run, watch in zip(passes, watches):
                plan.timer = watch
                run()
    finally:
        plan.timer = None
    synchronize()
    rows = [
        LayerTimes(node.name, node.layer.type, choice.engine, *forward, *backward_times)
        for node, choice in plan.choices().items()
        for forward, backward_times in [[watch.of(node, choice.runner.gpu) for watch in watches]]
    ]
    forward_ms, backward_ms = [*(sum(column) / iterations for column in zip(*times)), 0.0][:2]
    return Profile(rows, forward_ms, backward_ms)
