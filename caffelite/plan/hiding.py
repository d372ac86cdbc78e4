"""The default `keep`: an inference net runs as if it kept only the blobs that have been used so far.

Any other blob is still right when it is first used, because the last pass is then run again with every blob kept.
For that, an input or a weight that is about to change is copied first.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..blob import Blob, Value
from ..devices import cuda
from ..devices.formats import Array, Format, Shape
from ..devices.tensor import Tensor
from ..errors import CaffeliteError
from ..layers.base import ArrayLayer
from ..proto import caffe_pb2
from .graph import Graph
from .node import Node
from .tasks import LayerTask

if TYPE_CHECKING:
    from .plan import Plan

_CHANCES = 3  # each time that it hides blobs and shows them again, a net binds its pass twice more
_MOST_HELD = 1 << 20  # weights that users may hold views of, since those are copied for every pass
_BUILT_IN = ArrayLayer.__module__.rpartition(".")[0]


class _Copy(NamedTuple):
    """A tensor's values. There is no format if it was never written."""

    format: Format | None = None
    values: Array = None

    @classmethod
    def of(cls, tensor: Tensor, spare: "_Copy | None" = None) -> "_Copy":
        if tensor.arena and (held := tensor.held_on_host()) is not None:  # without counting it as edited
            return cls(tensor.plain(gpu=False), held.copy())
        tensor.notice_edits()
        if not tensor.current:
            return cls()
        exact = (each for each in (tensor.plain(gpu=True), tensor.plain(gpu=False)) if each in tensor.current)
        format = next(exact, tensor.current[0])
        if format.gpu:
            cuda.activate()
        values = tensor.buffer(format)[: tensor.count]
        if spare and spare.format == format and spare.values.size == values.size:  # fresh pages are slow
            spare.values[...] = values
            return spare
        return cls(format, values.copy())

    def put_in(self, tensor: Tensor) -> None:
        if self.format:
            tensor.resize(self.values.size)  # it may belong to several values, of which some are not yet reshaped
        tensor.notice_edits()
        format = self.format or tensor.plain(gpu=False)
        tensor.buffer(format)[: tensor.count] = 0 if self.format is None else self.values
        tensor.written(format)
        tensor.refresh_view()


class _Debt(NamedTuple):
    """A pass that did not keep all of its blobs, and what it read, where that may have changed since."""

    gpu: bool
    shapes: dict[Value, Shape]
    copies: dict[Tensor, _Copy]


def _repeats(node: Node) -> bool:
    """Whether running it again gives the same tops, and changes nothing else."""
    traits = node.traits
    return node.planned and bool(node.bottom) and not node.carried and traits.statistics != "updated"


def _is_held(tensor: Tensor) -> bool:
    return bool(tensor.lease and tensor.lease())


def can_hide(graph: Graph) -> bool:
    """Not if a pass overwrites what a second run would start from, or a user's layer may do anything at all."""
    for node in graph.nodes:
        if node.runs_backward or node.layer.phase != caffe_pb2.TEST:
            return False
        if not type(node.layer).__module__.startswith(_BUILT_IN):
            return False
    repeated, others = (
        {top.data for node in graph.nodes if node.traits.role != "fork" and _repeats(node) == flag for top in node.top}
        for flag in (True, False)
    )
    return repeated.isdisjoint(others)


class Hiding:
    def __init__(self, plan: "Plan", allowed: bool) -> None:
        self._plan: Plan = weakref.proxy(plan)  # a net's memory must not wait for the garbage collector
        self._graph = graph = plan.graph
        self._chances = _CHANCES * allowed
        self._sources = [value for node in graph.nodes if not _repeats(node) for value in node.top]
        self._used = {*graph.inputs, *graph.outputs, *(graph.name_of[value] for value in self._sources)}
        self._hides = False
        self._reach = -1  # the last layer of any pass so far
        self._debt: _Debt | None = None
        self._weights: dict[Value, Shape] = {}
        self._held: list[Tensor] = []
        self._spares: dict[Tensor, _Copy] = {}
        self._weights_checked: object = None

    def may_hide(self, name: str) -> bool:
        return self._chances > 0 and name not in self._used

    def holds_values(self) -> None:
        """Every blob has been written, as if by a pass."""
        self._reach = len(self._graph.nodes) - 1

    def before_first_pass(self) -> None:
        """So that reports say what it will do."""
        if self._reach < 0 and self._chances:
            self._arrange()

    @contextlib.contextmanager
    def forward(self, first: int, last: int) -> Iterator[None]:
        if not self._overwrites_all(first, last):
            self.stop()
        if not self._chances:
            yield
            return
        self._debt = None
        if last > self._reach:
            self._reach = last
            if not self._used.issuperset(ends := self._names_at(last)):
                self._used.update(ends)
                self._show_all(counts=False)
        self._arrange()
        try:
            yield
        except MemoryError:  # the plan has given up its blobs
            raise
        except BaseException:
            self._owe()
            raise
        self._owe()

    def _owe(self) -> None:
        if self._graph.dropped:
            self._debt = _Debt(self._plan.gpu, {value: value.shape for value in self._sources}, {})
            for tensor in filter(_is_held, [*self._held, *(value.data for value in self._sources)]):
                self._before_change(tensor)

    @contextlib.contextmanager
    def superseded(self, first: int, last: int, wanted: Iterable[str]) -> Iterator[None]:
        """Around giving a pass its inputs. The old ones need no copy if it will overwrite every blob."""
        debt = self._debt
        if self._overwrites_all(first, last):
            self._debt = None
        try:
            yield
        except BaseException:
            self._debt = debt
            raise
        for name in wanted:
            self.use(name)

    def _overwrites_all(self, first: int, last: int) -> bool:
        return first == 0 and self._reach <= last and not self._plan.callbacks

    def use(self, name: str) -> None:
        if name not in self._used:
            with self._plan.turns.lock:
                if self._hides:
                    self.settle()
                self._used.add(name)

    def stop(self) -> None:
        """Keep every blob from now on."""
        self.settle()
        self._chances = 0

    def settle(self) -> None:
        """Give every blob its values. The next pass may hide them again."""
        if self._debt and self._debt.gpu:
            cuda.synchronize()  # an error of the first run is still the user's to see
        self._show_all(counts=self._debt is not None)
        if self._debt:
            debt, self._debt = self._debt, None
            try:
                self._repeat(debt)
            except BaseException:
                self._arrange_for(self._used)
                self._debt, self._chances = debt, self._chances + 1
                raise

    def _names_at(self, last: int) -> set[str]:
        """The blobs that a pass leaves for the layers after it."""
        graph = self._graph
        read = (value for node in graph.nodes[last + 1 :] for value in node.bottom)
        left = [*graph.nodes[last].top, *(value for value in read if graph.producer[value].index <= last)]
        return {graph.name_of[each] for value in left for each in (value, graph.origin(value))}

    def _arrange(self) -> None:
        if not self._hides:
            self._weights = {value: value.shape for node in self._graph.nodes for value in node.params}
        elif self._weights_checked is Tensor.parameter_epoch and not self._held:
            return
        self._weights_checked = Tensor.parameter_epoch
        self._held = [value.data for value in self._weights if _is_held(value.data)]
        if any(value.data.changes_in_passes for value in self._weights):
            self.stop()
        elif sum(tensor.count for tensor in self._held) > _MOST_HELD:
            self._show_all(counts=True)
        elif not self._hides:
            self._arrange_for(self._used)
            for value in *self._sources, *self._weights:
                value.data.watch(self._before_change)

    def _show_all(self, counts: bool) -> None:
        if self._hides:
            self._chances -= counts
            self._arrange_for(None)

    def _arrange_for(self, keep: Iterable[str] | None) -> None:
        self._hides = keep is not None
        self._plan.rearrange(None if keep is None else list(keep))

    def _before_change(self, tensor: Tensor) -> None:
        if (debt := self._debt) and tensor not in debt.copies:
            debt.copies[tensor] = _Copy.of(tensor, self._spares.get(tensor))
            if not tensor.arena:
                self._spares[tensor] = debt.copies[tensor]

    def _repeat(self, debt: _Debt) -> None:
        """What users can already see is put back afterwards, since they may have written to it."""
        plan, graph = self._plan, self._graph
        shapes = {value: value.shape for value in (*graph.name_of, *self._weights)}
        hidden = graph.dropped_without(list(self._used))
        seen = {value.data for value in graph.name_of if value not in hidden} - {each.data for each in self._sources}
        now = {tensor: _Copy.of(tensor) for tensor in (*seen, *debt.copies)}
        own_mode, plan.own_gpu_mode = plan.own_gpu_mode, debt.gpu
        try:
            _restore(debt.shapes | self._weights, debt.copies)
            nodes = filter(_repeats, graph.nodes[: self._reach + 1])
            _run_quietly(plan, [LayerTask(node, backward=False) for node in nodes])
        finally:
            plan.own_gpu_mode = own_mode
            _restore(shapes, now)


def _restore(shapes: dict[Value, Shape], copies: dict[Tensor, _Copy]) -> None:
    for value, shape in reversed(shapes.items()):
        value.reshape(shape)
    for tensor, copy in copies.items():
        copy.put_in(tensor)


def _run_quietly(plan: "Plan", tasks: list[LayerTask]) -> None:
    """If the pass failed, it has said so once, and leaves what it left then."""
    try:
        plan.run(("again", len(tasks)), lambda: tasks)
        if plan.gpu:
            cuda.synchronize()
    except CaffeliteError as error:
        if isinstance(error, MemoryError):
            raise


class InnerBlob(Blob):
    """Tells its plan when more than its shape is first used."""

    def __init__(self, plan: "Plan", name: str) -> None:
        self._plan, self._name, self._turns = plan, name, plan.turns

    @property
    def _value(self) -> Value:  # type: ignore[override]
        self._plan.hiding.use(self._name)
        return self._plan.graph.named[self._name]

    @property
    def shape(self) -> Shape:
        return self._plan.graph.named[self._name].shape

    @property
    def count(self) -> int:
        return self._plan.graph.named[self._name].count

    def __repr__(self) -> str:
        return f"Blob(shape={self.shape}, dtype={self._plan.graph.named[self._name].data.element.name})"
