"""The things that a pass does, before they are bound to engines and buffers."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

from ..blob import Value
from ..devices import cuda
from ..devices.convert import converter
from ..engines.kernel import Operands, Workspace
from ..errors import ModelError
from .node import Node, blame
from .parameters import Parameters
from .program import Step
from .select import Choice


@dataclass(frozen=True)
class Binding:
    gpu: bool
    workspace: Workspace
    choices: Mapping[Node, Choice]


class Task:
    node: Node | None = None

    def reshape(self) -> Hashable:
        """Bring shapes up to date. Return all that `bind` depends on, apart from the Binding."""
        return None

    def bind(self, binding: Binding) -> Step:
        raise NotImplementedError


class LayerTask(Task):
    node: Node

    def __init__(self, node: Node, backward: bool) -> None:
        self.node = node
        self._backward = backward

    def reshape(self) -> Hashable:
        if not self._backward:
            self.node.reshape()
        elif not self.node.is_reshaped():
            raise ModelError(f"{self.node.place}: its blobs were reshaped since its forward pass; run that again first")
        return self.node.shapes()

    def bind(self, binding: Binding) -> Step:
        node, (_, kernel, _, fusion) = self.node, binding.choices[self.node]
        assert kernel and node.builtin
        wiring = fusion or node
        operands = wiring.bottom, node.top, node.params, node.builtin._saved, wiring.propagate_down, node.learns
        io = Operands(binding.workspace, node.place, *operands, node.carried)
        if fusion and node is not fusion.last:
            return Step(io, [], kernel.replayable)
        with blame(node.place):
            if self._backward:
                launches = kernel.backward(io)
            else:
                launches = kernel.forward(io) if node.traits.role == "compute" else []
        return Step(io, launches, kernel.replayable, node)

    def run_unbound(self, on_gpu: bool) -> None:
        """A layer that is not planned may read, write and reshape anything, so it gets the blobs themselves."""
        node = self.node
        self.reshape()
        bottom, top = node.blobs()
        if node.builtin:
            node.builtin._on_gpu, node.builtin._learns = on_gpu, node.learns
        with blame(node.place):
            if self._backward:
                node.layer.backward(top, list(node.propagate_down), bottom)
            else:
                node.layer.forward(bottom, top)
                node.accept_shapes()


class Refill(LayerTask):
    """The forward pass may have been fused although the backward pass is not: write the value that it skipped."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, backward=False)

    def reshape(self) -> Hashable:
        return LayerTask(self.node, backward=True).reshape()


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
        io, arena = Operands(binding.workspace, "clearing gradients"), self._parameters.diff
        diffs = [parameter.value.diff for parameter in self._parameters.distinct]
        buffers = [io.write(diff, diff.plain(binding.gpu)) for diff in diffs]
        if not binding.gpu:
            return Step(io, [functools.partial(buffer.fill, 0) for buffer in buffers], False)
        if arena.size and all(diff.arena is arena for diff in diffs):  # unless a user's layer has grown one
            buffers = [arena.buffer(gpu=True)]
        return Step(io, [functools.partial(cuda.clear, buffer) for buffer in buffers], True)
