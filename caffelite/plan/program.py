"""Bound steps, run one by one or replayed as CUDA graphs."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..devices import cuda
from ..devices.formats import Format
from ..devices.launch import Launch
from ..devices.tensor import Tensor
from ..engines.kernel import Operands
from .node import Node, blame


class Step(NamedTuple):
    io: Operands
    launches: Sequence[Launch]
    replayable: bool
    node: Node | None = None

    def run(self) -> None:
        try:
            for tensor, format in self.io.reads:
                tensor.read(format)
            for tensor, format in self.io.writes:
                tensor.written(format)
            for launch in self.launches:
                launch()
        except Exception:
            with blame(self.io.place):
                raise


Timer = Callable[[Node | None, Callable[[], None]], None]  # runs a layer's work, and times it


class Replay:
    """Consecutive replayable steps. The first run loads and allocates, the second captures, the rest replay.

    What the steps need from outside is brought up to date before each replay. So the graph holds only
    conversions of what it wrote itself, and those are the same every time.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        needs: dict[tuple[Tensor, Format], None] = {}
        self._written: set[Tensor] = set()
        for step in steps:
            needs.update(dict.fromkeys(access for access in step.io.reads if access[0] not in self._written))
            self._written.update(tensor for tensor, _ in step.io.writes)
        self._needs = list(needs)
        # After an update, redo the narrow copies of the weights inside the graph, not one by one before the next.
        self._renewed = [(tensor, format) for tensor, format in needs if tensor.arena and tensor in self._written]
        # A weight shared between two channels-last shapes has one buffer for both, so both cannot be ready.
        self._possible = len({id(tensor.buffer(format)) for tensor, format in needs}) == len(needs)
        self._has_run = False
        self._graph: Launch | None = None
        self._outcome: list[tuple[Tensor, tuple[Format, ...]]] = []

    def _run_steps(self) -> None:
        for step in self._steps:
            step.run()
        for tensor, format in self._renewed:
            tensor.read(format)

    def run(self) -> None:
        if not (self._has_run and self._possible):
            self._run_steps()
            self._has_run = True
            return
        for tensor, format in self._needs:
            if format not in tensor.current:
                tensor.read(format)
        if self._graph is None:
            self._graph = cuda.capture(self._run_steps)
            self._outcome = [(tensor, tensor.current) for tensor in self._written]
        self._graph()
        for tensor, current in self._outcome:
            tensor.current = current


class Program:
    """Steps bound to buffers, for one set of shapes. It is disposable: it holds no values."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = [step for step in steps if step.launches]
        self._parts: list[Step | Replay] = []
        for replayable, run in itertools.groupby(self._steps, lambda step: step.replayable):
            consecutive = list(run)
            self._parts += [Replay(consecutive)] if replayable else consecutive
        self._generations = {t: t.generation for step in steps for t, _ in step.io.reads + step.io.writes}

    def is_bound(self) -> bool:
        """False once a blob has outgrown the buffer that a step points to."""
        return all(tensor.generation == generation for tensor, generation in self._generations.items())

    def run(self, timer: Timer | None = None) -> None:
        for tensor in self._generations:
            tensor.notice_edits()
        if timer:
            for step in self._steps:
                timer(step.node, step.run)
        else:
            for part in self._parts:
                part.run()
