"""Turning a request for a pass into programs, and keeping the recent ones."""

import contextlib
import functools
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, TypeVar

from ..blob import Value
from ..devices import cuda, faults
from ..devices.formats import PRECISIONS
from ..devices.mode import gpu_mode
from ..devices.reuse import SharedMemory
from ..devices.tensor import Tensor
from ..engines import GPU_ENGINES, check_engine
from ..engines.operands import Workspace
from ..errors import ModelError
from . import memory
from .graph import Graph
from .node import Node
from .program import Program, Timer
from .select import Choice, Selector
from .tasks import Binding, ClearGradients, HandOver, LayerTask, Refill, Task

_PASSES_KEPT = 32
_SHAPES_KEPT = 32  # for each pass: enough for an image pyramid
_MOST_OUTGROWN = 16 << 20

Cached = TypeVar("Cached")


def _recent(cache: OrderedDict[Hashable, Cached], limit: int, key: Hashable, make: Callable[[], Cached]) -> Cached:
    if key not in cache:
        cache[key] = make()
        if len(cache) > limit:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]


def _holding_device(gpu: bool) -> contextlib.AbstractContextManager[object]:
    if not gpu:
        return contextlib.nullcontext()
    cuda.activate()
    return cuda.launch_lock


class Stage:
    """Consecutive tasks whose shapes are all known before the first one runs."""

    def __init__(self, tasks: Sequence[Task], selector: Selector, workspace: Workspace) -> None:
        self._tasks, self._selector, self._workspace = tasks, selector, workspace
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._program = Program([])
        self._checked_for: tuple[object, bool] | None = None

    def run(self, timer: Timer | None) -> None:
        gpu = gpu_mode()
        with _holding_device(gpu):
            if self._checked_for != (now := (Tensor.epoch, gpu)):
                key = gpu, tuple([task.reshape() for task in self._tasks])
                if key not in self._programs or not self._programs[key].is_bound():
                    self._programs = OrderedDict(item for item in self._programs.items() if item[1].is_bound())
                self._program = _recent(self._programs, _SHAPES_KEPT, key, lambda: self._bind(gpu))
                self._checked_for = now
            self._program.run(timer)

    def _bind(self, gpu: bool) -> Program:
        nodes = sorted({task.node for task in self._tasks if task.node}, key=lambda node: node.index)
        backward = all(task.backward for task in self._tasks if task.node)
        binding = Binding(gpu, self._workspace, self._selector, self._selector.choose(nodes, gpu, backward))
        outgrown, steps = self._workspace.outgrown, [task.bind(binding) for task in self._tasks]
        if self._workspace.outgrown - outgrown > _MOST_OUTGROWN:  # the earlier steps would keep those blocks
            steps = [task.bind(binding) for task in self._tasks]
        return Program(steps, gpu)


class Plan:
    def __init__(self, graph: Graph, precision: str, deterministic: bool = False) -> None:
        self.graph = graph
        self.selector = Selector(precision, graph.fusions, graph.joints, deterministic)
        self.timer: Timer | None = None
        self._workspace = Workspace()
        self._passes: OrderedDict[Hashable, list[Callable[[Timer | None], None]]] = OrderedDict()
        self._share_memory(backward_once=False)
        if engine := os.environ.get("CAFFELITE_ENGINE", "").strip().upper():
            self.prefer(engine)

    def _share_memory(self, backward_once: bool) -> None:
        graph, self._backward_once = self.graph, backward_once
        self._spent_from = 0 if backward_once else len(graph.nodes)  # these layers' saved blobs have been reused
        lives = memory.lives(graph, backward_once) if graph.dropped else {}
        self.transient = {tensor for tensor, (_, last) in lives.items() if last < len(graph.nodes)}
        self._workspace.lender = SharedMemory(lives, PRECISIONS[self.selector.precision].size)

    def train(self, key: Hashable, make_tasks: Callable[[], Sequence[Task]]) -> None:
        """Run tasks that hold both passes. From now on gradients take over the memory of the blobs outside `keep`."""
        if self.graph.dropped:
            if not self._backward_once:
                self._share_memory(backward_once=True)
                self.forget()
            self._spent_from = 0
        self.run(key, make_tasks)

    def run(self, key: Hashable, make_tasks: Callable[[], Sequence[Task]]) -> None:
        """Run the pass that `key` names."""
        faults.raise_reported()
        for stage in _recent(self._passes, _PASSES_KEPT, key, lambda: self._stages(make_tasks())):
            stage(self.timer)

    def _stages(self, tasks: Sequence[Task]) -> list[Callable[[Timer | None], None]]:
        """A layer that runs itself may give its tops any shape, so what follows it is planned only once it has run."""
        stages: list[Callable[[Timer | None], None]] = []
        for planned, run in itertools.groupby(tasks, lambda task: task.node is None or task.node.planned):
            if planned:
                stages.append(Stage(list(run), self.selector, self._workspace).run)
            else:
                stages += [functools.partial(self._run_unbound, task) for task in run if isinstance(task, LayerTask)]
        return stages

    def _run_unbound(self, task: LayerTask, timer: Timer | None) -> None:
        choice = self.selector.choose([task.node], gpu_mode())[task.node]
        on_gpu = choice.engine in GPU_ENGINES
        if timer:
            timer(task.node, lambda: task.run_unbound(on_gpu, choice.kernel))
        else:
            task.run_unbound(on_gpu, choice.kernel)

    def forward(self, first: int, last: int) -> None:
        self.run(("forward", first, last), functools.partial(self.forward_tasks, first, last))
        if self._backward_once and first <= self._spent_from:
            self._spent_from = last + 1

    def backward(self, first: int, last: int) -> None:
        if last >= self._spent_from:
            raise ModelError("a net that has been trained with `keep` needs a forward pass before each backward pass")
        if self._backward_once:
            self._spent_from = first
        self.run(("backward", first, last), functools.partial(self.backward_tasks, first, last))

    def clear_gradients(self) -> None:
        self.run("clear", lambda: [ClearGradients(self.graph.parameters)])

    def forward_tasks(self, first: int = 0, last: int | None = None) -> list[Task]:
        nodes = self._between(first, last)
        written = [value for node in nodes if node.traits.role != "input" for value in node.top]
        read = [value for node in nodes for value in (node.top if node.traits.role == "input" else node.bottom)]
        return self._with_hand_overs([LayerTask(node, backward=False) for node in nodes], read, written, "data")

    def backward_tasks(self, first: int = 0, last: int | None = None, refill: bool = True) -> list[Task]:
        nodes = [node for node in reversed(self._between(first, last)) if node.runs_backward]
        written = [value for node in nodes for value, wanted in zip(node.bottom, node.propagate_down) if wanted]
        # Only a layer that runs backward could have left a gradient for an earlier value of a name.
        fed = {
            v for n in self.graph.nodes if n.runs_backward for v, wanted in zip(n.bottom, n.propagate_down) if wanted
        }
        read = [value for node in nodes for value in node.top if value in fed]
        tasks: list[Task] = []
        waiting = {self.graph.fusions.get(node) for node in nodes if refill} - {None}
        for node in nodes:
            if (fusion := self.graph.fusions.get(node)) in waiting and fusion:
                waiting.remove(fusion)
                tasks += [Refill(fusion.refilled, node)] * bool(fusion.refilled)
            tasks.append(LayerTask(node, backward=True))
        return self._with_hand_overs(tasks, read, written, "diff")

    def _between(self, first: int, last: int | None) -> list[Node]:
        last = len(self.graph.nodes) - 1 if last is None else last
        self.graph.check_cut(first, last)
        return self.graph.nodes[first : last + 1]

    def _with_hand_overs(
        self, tasks: Sequence[Task], read: Sequence[Value], written: Sequence[Value], field: Literal["data", "diff"]
    ) -> list[Task]:
        """Users see one array for each name: a pass starts from it, and leaves the name's newest value in it."""
        named, name_of, made_here = self.graph.named, self.graph.name_of, set(written)
        taken = {name_of[value]: value for value in read if value not in made_here}
        left = {name_of[value]: value for value in written if named[name_of[value]] not in self.graph.dropped}
        if field == "diff":  # there a loss weight must survive
            weighted = {name for node in self.graph.nodes for name, w in zip(node.top_names, node.loss_weights) if w}
            left = {name: value for name, value in left.items() if name not in weighted}
        return [
            *(HandOver(name, named[name], value, field) for name, value in taken.items() if value is not named[name]),
            *tasks,
            *(HandOver(name, value, named[name], field) for name, value in left.items() if value is not named[name]),
        ]

    def reshape(self, unplanned_too: bool = True) -> None:
        for task in self.forward_tasks():
            if unplanned_too or task.node is None or task.node.planned:
                task.reshape()

    def choices(self) -> dict[Node, Choice]:
        """What the next pass will use."""
        self.reshape(unplanned_too=False)
        with _holding_device(gpu_mode()):
            return self.selector.choose(self.graph.nodes, gpu_mode())

    def set_engine(self, nodes: Sequence[Node], engine: str) -> None:
        before = [(node.engine, node.strict) for node in nodes]
        try:
            for node in nodes:
                node.engine, node.strict = engine, True
                if engine != "DEFAULT":
                    with _holding_device(gpu_mode()):
                        self.selector.choose([node], gpu_mode())
        except Exception:
            for node, old in zip(nodes, before):
                node.engine, node.strict = old
            raise
        self.forget()

    def prefer(self, engine: str) -> None:
        """As if the prototxt named it for every layer."""
        check_engine(engine)
        for node in self.graph.nodes:
            node.engine, node.strict = engine, False
        self.forget()

    def forget(self) -> None:
        """Drop every bound pass, after a change of engines or of parameters' memory."""
        self._passes.clear()
        self._workspace.derived.clear()
