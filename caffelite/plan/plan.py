"""Turning a request for a pass into stages, and keeping the recent ones."""

import functools
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from ..blob import Blob, Value
from ..devices import cores, faults
from ..devices.formats import PRECISIONS
from ..devices.lost import again_if_lost
from ..devices.mode import gpu_mode
from ..devices.reuse import SharedMemory
from ..devices.turns import Turns
from ..engines import Registry, find_engine, spelt_engine
from ..engines.operands import Workspace
from ..errors import ModelError
from ..process.recent import Recent
from . import memory
from .graph import Graph
from .hiding import Hiding, InnerBlob, can_hide
from .node import Node
from .program import Timer
from .select import Choice, Selector
from .stage import Stage, holding_device
from .tasks import ClearGradients, HandOver, LayerTask, Refill, Task, with_preludes

_WHOLE_PASSES_KEPT = 32  # or as many short ones as have that many layers


class _Pass(NamedTuple):
    stages: list[Callable[[bool, Timer | None], None]]
    tasks: int


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ModelError(f"precision is {precision!r}; it must be one of {', '.join(PRECISIONS)}")


class Plan:
    def __init__(self, graph: Graph, deterministic: bool = False, may_hide: bool = False) -> None:
        self.graph, self.deterministic = graph, deterministic
        self.selector = Selector(graph, deterministic)
        self.timer: Timer | None = None
        self._workspace = Workspace()
        self.turns = Turns()
        self.callbacks: dict[str, list[Callable[[int], object]]] = {}  # by moment, such as "after_forward"
        self._engines_seen = Registry.revision, cores.chosen
        self.own_gpu_mode: bool | None = None  # in place of the process's
        self._passes = Recent[_Pass](_WHOLE_PASSES_KEPT * (len(graph.nodes) + 4), lambda each: 1 + each.tasks)
        self._share_memory(backward_once=False)
        self.hiding = Hiding(self, may_hide and not deterministic and can_hide(graph))
        if engine := os.environ.get("CAFFELITE_ENGINE", "").strip():
            self.prefer(spelt_engine(engine, graph.allow_python))

    @property
    def gpu(self) -> bool:
        return gpu_mode() if self.own_gpu_mode is None else self.own_gpu_mode

    def _share_memory(self, backward_once: bool) -> None:
        graph, self._backward_once = self.graph, backward_once
        self._spent_from = 0 if backward_once else len(graph.nodes)  # these layers' saved blobs have been reused
        lives = memory.lives(graph, backward_once) if graph.dropped else {}
        self.transient = {tensor for tensor, (_, last) in lives.items() if last < len(graph.nodes)}
        self._workspace.lender = SharedMemory(lives, PRECISIONS[graph.precision].size)

    def public_blob(self, name: str) -> Blob:
        return InnerBlob(self, name) if self.hiding.may_hide(name) else self.graph.public_blob(name, self.turns)

    def rearrange(self, keep: Sequence[str] | None) -> None:
        """Change `keep`. The blobs that were or will be dropped lose their values."""
        graph, before, spent_from = self.graph, self.graph.dropped, self._spent_from
        graph.arrange(keep)
        changed = before | graph.dropped
        kept = {value.data for value in graph.name_of if value not in changed}
        for tensor in {value.data for value in changed} - kept:
            tensor.share(None)
        self._workspace = Workspace()
        self._share_memory(backward_once=False)
        self._spent_from = spent_from
        self.forget()

    def train(self, key: Hashable, make_tasks: Callable[[], Sequence[Task]]) -> None:
        """Run tasks that hold both passes. From now on gradients take over the memory of the blobs outside `keep`."""
        self.hiding.stop()
        if self.graph.dropped:
            if not self._backward_once:
                self._share_memory(backward_once=True)
                self.forget()
            self._spent_from = 0
        self.run(key, make_tasks)
        if not self.graph.dropped:
            self._spent_from = len(self.graph.nodes)

    def require_forward(self) -> None:
        """What a backward pass would read is gone."""
        self._spent_from = 0

    def run(self, key: Hashable, make_tasks: Callable[[], Sequence[Task]]) -> None:
        """Run the pass that `key` names."""
        faults.raise_reported()
        with self.turns.lock:
            if self._engines_seen != (now := (Registry.revision, cores.chosen)):
                self._engines_seen = now
                self.forget()
            try:
                for stage in self._passes.get(key, lambda: self._staged(make_tasks())).stages:
                    stage(self.gpu, self.timer)
            except MemoryError:
                self.shed_memory()
                raise

    def shed_memory(self) -> None:
        """What a pass got before it ran out would leave no room for a smaller one."""
        inputs = {self.graph.named[name].data for name in self.graph.inputs}
        weights = {value.diff for value, _ in self.graph.losses}
        values = (value for node in self.graph.nodes for value in (*node.top, *node.saved))
        for tensor in {tensor for value in values for tensor in (value.data, value.diff)} - inputs - weights:
            tensor.shed()
        self._workspace = Workspace()
        self._share_memory(self._backward_once)
        self.require_forward()
        self.forget()

    def _staged(self, tasks: Sequence[Task]) -> _Pass:
        """A layer that runs itself may give its tops any shape, so what follows it is planned only once it has run."""
        stages: list[Callable[[bool, Timer | None], None]] = []
        for alone, run in itertools.groupby(
            with_preludes(tasks), lambda task: task.node if task.node and task.node.cuts_pass else None
        ):
            if alone is None or alone.planned:
                stages.append(Stage(list(run), self.selector, self._workspace).run)
            else:
                stages += [functools.partial(self._run_unbound, task) for task in run if isinstance(task, LayerTask)]
        return _Pass(stages, len(tasks))

    def _run_unbound(self, task: LayerTask, gpu: bool, timer: Timer | None) -> None:
        again_if_lost(lambda: self._choose_and_run(task, gpu, timer))

    def _choose_and_run(self, task: LayerTask, gpu: bool, timer: Timer | None) -> None:
        node = task.node
        key = gpu, [value.shape for value in node.bottom]
        choice = task.chosen[1] if task.chosen and task.chosen[0] == key else self.selector.choose([node], gpu)[node]
        on_gpu = choice.runner.gpu
        if on_gpu and node.has_prelude:  # the GPU would be done before a new choice was made
            task.chosen = key, choice
        if timer:
            timer(task.node, lambda: task.run_unbound(on_gpu, choice.kernel))
        else:
            task.run_unbound(on_gpu, choice.kernel)

    def forward(self, first: int, last: int) -> None:
        with self.hiding.forward(first, last):
            self.run(("forward", first, last), functools.partial(self.forward_tasks, first, last))
        if first <= self._spent_from:
            self._spent_from = last + 1 if self._backward_once else max(last + 1, self._spent_from)

    def backward(self, first: int, last: int) -> None:
        if last >= self._spent_from:
            raise ModelError(
                "a net that has been trained with `keep` needs a forward pass before each backward pass"
                if self._backward_once
                else "a net that is a copy, or that ran out of memory, needs a forward pass before a backward pass"
            )
        if first or last < len(self.graph.nodes) - 1:
            self.hiding.stop()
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
        read = [value for node in nodes for value in node.top if value in self.graph.fed]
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
            weighted = {name_of[value] for value, _ in self.graph.losses}
            left = {name: value for name, value in left.items() if name not in weighted}
        return [
            *(HandOver(name, named[name], value, field) for name, value in taken.items() if value is not named[name]),
            *tasks,
            *(HandOver(name, value, named[name], field) for name, value in left.items() if value is not named[name]),
        ]

    def reshape(self, unplanned_too: bool = True) -> None:
        with self.turns.lock:
            for task in self.forward_tasks():
                if unplanned_too or task.node is None or task.node.planned:
                    task.reshape()

    def choices(self) -> dict[Node, Choice]:
        """What the next pass will use."""
        with self.turns.lock:
            self.reshape(unplanned_too=False)
            self.hiding.before_first_pass()
            with holding_device(self.gpu):
                return self.selector.choose(self.graph.nodes, self.gpu)

    def set_engine(self, nodes: Sequence[Node], engine: str) -> None:
        find_engine(engine, self.graph.allow_python)
        self.hiding.settle()
        before = [(node.engine, node.strict) for node in nodes]
        try:
            for node in nodes:
                node.engine, node.strict = engine, True
                if engine != "DEFAULT":
                    with holding_device(self.gpu):
                        self.selector.choose([node], self.gpu)
        except Exception:
            for node, old in zip(nodes, before):
                node.engine, node.strict = old
            raise
        self.forget()

    def set_precision(self, nodes: Sequence[Node], precision: str) -> None:
        check_precision(precision)
        if PRECISIONS[precision].wide is not PRECISIONS[self.graph.precision].wide:
            raise ModelError(
                f"{nodes[0].place}: cannot run in {precision} in a net of {self.graph.precision}: "
                "fp64 stores every blob in float64, so it is for all of a net's layers or for none"
            )
        self.hiding.settle()
        for node in nodes:
            node.precision = precision
        self.graph.has_fp16 = any(node.precision == "fp16" for node in self.graph.nodes)
        self.forget()

    def prefer(self, engine: str) -> None:
        """As if the prototxt named it for every layer."""
        find_engine(engine, self.graph.allow_python)
        self.hiding.settle()
        for node in self.graph.nodes:
            node.engine, node.strict = engine, False
        self.forget()

    def forget(self) -> None:
        """Drop every bound pass, after a change of engines or of parameters' memory."""
        self._passes.clear()
        self._workspace.derived.clear()
