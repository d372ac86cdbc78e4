"""Bound steps, run one by one or replayed as CUDA graphs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..devices import cuda, edits
from ..devices.formats import Format
from ..devices.launch import Launch
from ..devices.tensor import Tensor
from ..engines.kernel import Operands
from .node import Node, blame
from .overlap import run_in_lanes
from .series import Series, in_series

Timer = Callable[[Node | None, Callable[[], None]], None]  # runs a layer's work, and times it


class Step(NamedTuple):
    io: Operands
    launches: Sequence[Launch]
    replayable: bool
    node: Node | None = None

    def run(self) -> None:
        try:
            self.io.run(self.launches)
        except Exception:
            with blame(self.io.place):
                raise

    def parts(self) -> Iterator["Step"]:
        """Itself and the steps that its kernel added, where they launch anything."""
        steps = [self, *(self._replace(io=io, launches=io.launches) for io in self.io.later)]
        return (step for step in steps if step.launches)

    def run_parts(self) -> None:
        for step in self.parts():
            step.run()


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
            self._written.update([tensor for tensor, _ in step.io.writes] + step.io.skipped)
        self._inputs = [(tensor, format) for tensor, format in needs if not tensor.arena]
        self._weights = [(tensor, format) for tensor, format in needs if tensor.arena]
        self._weights_checked: object = None
        self._writes_weights = any(tensor.arena for tensor in self._written)
        self._derived = [derived for step in steps for derived in step.io.derived_arrays]
        # After an update, redo the narrow copies of the weights inside the graph, not one by one before the next.
        self._renewed = [(tensor, format) for tensor, format in needs if tensor.arena and tensor in self._written]
        # A weight shared between two channels-last shapes has one buffer for both, so both cannot be ready.
        buffers = [tensor.buffer(format) for tensor, format in needs]
        self._possible = len(set(map(id, buffers))) == len(buffers)
        self._has_run = False
        self._graph: Launch | None = None
        self._outcome: list[tuple[Tensor, tuple[Format, ...]]] = []

    def _renewals(self) -> Iterator[Step]:
        for number, (tensor, format) in enumerate(self._renewed):
            io = Operands(self._steps[-1].io.workspace, "converting the weights", lane=number % Operands.LANES)
            io.read(tensor, format)
            yield Step(io, [], True)

    def run(self) -> None:
        if not (self._has_run and self._possible):
            for step in [*self._steps, *self._renewals()]:
                step.run()
            self._has_run = True
            return
        needs = self._inputs
        if self._weights_checked is not Tensor.parameter_epoch:
            self._weights_checked, needs = Tensor.parameter_epoch, needs + self._weights
            for derived in self._derived:
                derived.refresh()
        for tensor, format in needs:
            if format not in tensor.current:
                tensor.read(format)
        if self._graph is None:
            self._graph = cuda.capture(lambda: run_in_lanes([*self._steps, *self._renewals()]))
            self._outcome = [(tensor, tensor.current) for tensor in self._written]
        self._graph()
        for tensor, current in self._outcome:
            tensor.current = current
            tensor.version += 1
        if self._writes_weights:
            Tensor.parameter_epoch = object()


class Program:
    """Steps bound to buffers, for one set of shapes. It is disposable: it holds no values."""

    def __init__(self, bound: Sequence[Step], gpu: bool = False, weight: float = 0) -> None:
        self.weight = weight  # its share of its stage's cache
        self._bound, self._gpu = [step for step in bound if any(step.parts())], gpu
        steps = [part for step in bound for part in step.parts()]
        self._parts: list[Step | Replay | Series] = []
        for replayable, run in itertools.groupby(steps, lambda step: step.replayable):
            consecutive = list(run)
            self._parts += [Replay(consecutive)] if replayable else in_series(consecutive)
        self.is_native = all(isinstance(part, Series) for part in self._parts)
        self._tensors = list(dict.fromkeys(tensor for step in steps for tensor in step.io.tensors()))
        self._generations = [tensor.generation for tensor in self._tensors]
        self._viewed, self._views_seen = self._tensors, object()

    def is_bound(self) -> bool:
        """False once a blob has outgrown the buffer that a step points to."""
        return [tensor.generation for tensor in self._tensors] == self._generations

    def _leased(self) -> list[Tensor]:
        """A pass has pushed the tensors out of the cache, so asking them all would take a tenth of a small one."""
        if self._views_seen is not Tensor.view_epoch:
            self._views_seen, self._viewed = Tensor.view_epoch, self._tensors
        self._viewed = [each for each in self._viewed if each.lease or (each.was_viewed and not each.arena)]
        return [tensor for tensor in self._viewed if tensor.lease]

    def run(self, timer: Timer | None = None) -> None:
        leased = self._leased()
        edits.notice_edits(leased)
        if timer:
            for step in self._bound:
                timer(step.node, step.run_parts)
        else:
            for part in self._parts:
                part.run()
        for tensor in leased:
            tensor.refresh_view(self._gpu)
