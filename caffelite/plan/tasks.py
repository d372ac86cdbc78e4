"""The things that a pass does, before they are bound to engines and buffers."""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..blob import Value, blob_of
from ..devices import cuda
from ..devices.convert import converter
from ..devices.lost import again_if_lost
from ..engines.kernel import TunedKernel
from ..engines.operands import Operands, Part, Workspace
from ..errors import ModelError
from . import in_place
from .fusion import Fusion
from .memory import moment
from .node import Node, blame
from .parameters import Parameters
from .program import Step
from .select import Choice, Selector


@dataclass(frozen=True)
class Binding:
    gpu: bool
    workspace: Workspace
    selector: Selector
    choices: Mapping[Node, Choice]


class Task:
    node: Node | None = None
    backward = False

    def reshape(self) -> Hashable:
        """Bring shapes up to date. Return all that `bind` depends on, apart from the Binding."""
        return None

    def bind(self, binding: Binding) -> Step:
        raise NotImplementedError


def _operands(node: Node, workspace: Workspace) -> Operands:
    own = node.params, node.saved, node.propagate_down, node.learns, node.carried
    return Operands(workspace, node.place, node.bottom, node.top, *own, lane=node.lane)


def _fused_operands(fusion: Fusion, workspace: Workspace) -> Operands:
    parts = {role: Part(node.params, node.saved, node.learns, node.top[0]) for role, node in fusion.parts.items()}
    io = _operands(fusion.owner, workspace)
    io = replace(io, bottom=fusion.bottom, top=fusion.top, propagate_down=fusion.propagate_down, parts=parts)
    return fusion.operands(io)


def _check_backward_reads(node: Node, io: Operands) -> None:
    """Data that the traits disown may have been overwritten, though only in some nets."""
    allowed = {value.data for value in node.params}
    for side, values in ("bottom", node.bottom), ("top", node.top):
        if node.traits.backward_reads in (side, "both"):
            allowed.update(value.data for value in values)
    disowned = {value.data for value in node.bottom + node.top} - allowed
    if any(tensor in disowned for tensor, _ in io.reads):
        raise ModelError("its kernel reads data that the layer's traits say it does not; see backward_reads")


class LayerTask(Task):
    node: Node

    def __init__(self, node: Node, backward: bool, in_turn: bool = True) -> None:
        self.node = node
        self.backward = backward
        self.chosen: tuple[object, Choice] | None = None  # for a layer that is not planned, and what that depends on
        self._moment = moment(node, backward) if in_turn else None
        self._planned, self._is_fork = node.planned, node.traits.role == "fork"

    def reshape(self) -> Hashable:
        node = self.node
        if (shapes := node.shapes()) != node.reshaped_for or not (self.backward or self._planned):
            if self.backward:
                raise ModelError(f"{node.place}: its blobs were reshaped since its forward pass; run that again first")
            node.reshape()
            shapes = node.shapes()
        # Such a fork binds to nothing, and may be handing on labels whose shape changes with every batch.
        return None if self._is_fork and not node.runs_backward else shapes

    def bind(self, binding: Binding) -> Step:
        node, (_, kernel, _, fusion) = self.node, binding.choices[self.node]
        assert kernel
        replayable = kernel.replayable and kernel.gpu
        if fusion and node is not fusion.last:
            return Step(Operands(binding.workspace), [], replayable)
        io = _fused_operands(fusion, binding.workspace) if fusion else _operands(node, binding.workspace)
        io.moment, io.gpu, io.trimmed = self._moment, kernel.gpu, not isinstance(kernel, TunedKernel)
        with blame(io.place):
            if self.backward:
                launches = kernel.backward(io)
                if io.trimmed:
                    _check_backward_reads(node, io)
            else:
                launches = kernel.forward(io) if fusion or node.traits.role == "compute" else []
            if not (isinstance(launches, list | tuple) and all(map(callable, launches))):
                raise ModelError(f"{type(kernel).__name__} must return a list of launches, and do no work itself")
        if fusion and not self.backward:
            outer = {value.data for value in (*io.bottom, *io.top)}
            io.skipped += [value.data for value in fusion.inner if value.data not in outer]
        return Step(io, launches, replayable, fusion.owner if fusion else node)

    def run_unbound(self, on_gpu: bool, kernel: object = None) -> None:
        """A layer that is not planned may read, write and reshape anything, so it gets the blobs themselves."""
        node = self.node
        self.reshape()
        bottom, top = node.blobs()
        if node.array_layer:
            layer = node.array_layer
            layer.on_gpu, layer.learns, layer.offered_kernel = on_gpu, node.learns, kernel
        with blame(node.place):
            if node.replaces and not node.array_layer:
                (in_place.backward if self.backward else in_place.forward)(node)
            elif self.backward:
                node.layer.backward(top, list(node.propagate_down), bottom)
            else:
                node.layer.forward(bottom, top)
            if not self.backward:
                node.accept_shapes()


class Prelude(Task):
    """The part of an unplanned layer's work whose shapes are known ahead. It joins the CUDA graph before the layer."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def reshape(self) -> Hashable:
        self._node.reshape()
        return tuple(value.shape for value in self._node.bottom)

    def bind(self, binding: Binding) -> Step:
        node, io = self._node, _operands(self._node, binding.workspace)
        kernel = binding.selector.choose([node], binding.gpu)[node].kernel
        with blame(node.place):
            return Step(io, kernel.forward(io) if kernel and kernel.gpu else [], True, node)


def with_preludes(tasks: Sequence[Task]) -> Iterator[Task]:
    for task in tasks:
        if task.node and task.node.has_prelude and not task.backward:
            yield Prelude(task.node)
        yield task


class Refill(Task):
    """Before a backward pass that is not fused: if the forward pass was, write the tops that it skipped.

    In the opposite case, some fusions need their forward pass too.
    """

    def __init__(self, nodes: Sequence[Node], next_to_run: Node) -> None:
        self._nodes, self._next = nodes, next_to_run

    def reshape(self) -> Hashable:
        return tuple(LayerTask(node, backward=True).reshape() for node in self._nodes)

    def bind(self, binding: Binding) -> Step:
        io = Operands(binding.workspace, self._nodes[0].place)
        if fusion := binding.choices[self._next].fusion:

            def redo() -> None:
                if fusion.inner[0].data.current:  # which a fused pass would have skipped
                    LayerTask(fusion.last, backward=False, in_turn=False).bind(binding).run_parts()

            return Step(io, [redo] * fusion.needs_own_forward, False)

        def alone(node: Node) -> Step:
            own = replace(binding, choices=binding.selector.choose([node], binding.gpu))
            return LayerTask(node, backward=False, in_turn=False).bind(own)

        def refill() -> None:
            for node in [node for node in self._nodes if not all(v.data.current for v in (node.top[0], *node.saved))]:
                statistics = [value.data.peek().copy() for value in node.params]  # the first pass has updated them
                again_if_lost(functools.partial(alone, node)).run_parts()
                for value, values in zip(node.params, statistics):
                    blob_of(value).data.flat = values

        return Step(io, [refill], False)


class HandOver(Task):
    """Where a pass starts or ends among the values of one name, copy between that value and the one users see."""

    def __init__(self, name: str, source: Value, target: Value, field: Literal["data", "diff"]) -> None:
        self._place, self._source, self._target, self._field = f"blob {name!r}", source, target, field

    def reshape(self) -> Hashable:
        if self._field == "data":
            self._target.reshape(self._source.shape)
        elif self._target.shape != self._source.shape:
            raise ModelError(f"{self._place} was reshaped since its forward pass; run that again first")
        return self._source.shape

    def bind(self, binding: Binding) -> Step:
        source, target = getattr(self._source, self._field), getattr(self._target, self._field)
        io, count, format = Operands(binding.workspace, self._place), self._source.count, source.plain(binding.gpu)
        if source is target or not count:
            return Step(io, [], binding.gpu)
        old, new = io.read(source, format), io.write(target, format)
        if binding.gpu:
            return Step(io, [converter(count, old, format, new, format)], True)
        return Step(io, [functools.partial(new.__setitem__, slice(count), old[:count])], False)


class ClearGradients(Task):
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def bind(self, binding: Binding) -> Step:
        io, arena = Operands(binding.workspace, "clearing gradients", lane=Operands.LANES), self._parameters.diff
        diffs = [parameter.value.diff for parameter in self._parameters.distinct]
        buffers = [io.write(diff, diff.plain(binding.gpu)) for diff in diffs]
        if not binding.gpu:
            return Step(io, [functools.partial(buffer.fill, 0) for buffer in buffers], False)
        if arena.size and all(diff.arena is arena for diff in diffs):  # unless a user's layer has grown one
            buffers = [arena.buffer(gpu=True)]
        return Step(io, [functools.partial(cuda.clear, buffer) for buffer in buffers], True)
