"""Each call of a Module runs on a net of its own, which keeps what that call's backward pass will read."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..blob import Value, value_of
from ..devices.formats import FLOAT64, Array
from ..devices.tensor import Arena, Tensor
from ..errors import ModelError
from ..layers.data.dummy import DummyDataLayer
from ..net import Net
from ..net.subnet import Subnet
from ..plan.node import Node
from ..process.randomness import mask_count
from ..process.recent import Recent
from ..proto import caffe_pb2
from ._memory import as_tensor, is_gpu
from ._weights import Weight

_KINDS_KEPT = 6


class Part(NamedTuple):
    """What a Module takes of its net."""

    net: Net
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    weights: list[Weight]


class Kind(NamedTuple):
    """All that a runner is built for. It follows the inputs' shapes."""

    phase: int
    device: Any
    input_gradients: tuple[bool, ...]
    weight_gradients: tuple[bool, ...]
    shared: tuple[bool, ...]  # whether it runs on the net's memory for each weight, or on a copy
    choices: tuple[tuple[str, bool, str], ...]  # each layer's engine, whether that is strict, and its precision


class Runner:
    def __init__(self, part: Part, kind: Kind) -> None:
        self.ticket, self._kind, self._gpu = 0, kind, is_gpu(kind.device)
        self._views: dict[Tensor, tuple[Array, Any]] = {}
        copy = _subnet(part, kind)
        self._net, graph = copy.net, copy.net.graph
        self._inputs = [value_of(copy.blob(value)) for value in part.inputs]
        self._outputs = [value_of(copy.end(value)) for value in part.outputs]
        self.differentiable = [graph.producer[value].runs_backward for value in self._outputs]
        self._weights: list[Value] = []
        self.statistics_updated: set[int] = set()
        for number, (weight, shared) in enumerate(zip(part.weights, kind.shared)):
            values = [copy.nodes[node].params[at] for node, at in weight.uses]
            self._weights.append(values[0])
            if not shared:
                Arena([own := Value(weight.tensor.element, weight.shape).data], own.element)
                for value in values:
                    value.data = own
            if weight.is_statistic and any(copy.nodes[node].traits.statistics == "updated" for node, _ in weight.uses):
                self.statistics_updated.add(number)
        self._masks: Value | None = None
        for (node, twin), (engine, strict, precision) in zip(copy.nodes.items(), kind.choices):
            twin.engine, twin.strict = engine, strict
            if precision != twin.precision:
                self._net.plan.set_precision([twin], precision)
            if twin.array_layer and mask_count() in twin.carried:
                self._masks = self._masks or Value(FLOAT64, (1,))
                twin.array_layer.carried_values = [self._masks]
            for value, top in zip(node.top, twin.top) if isinstance(node.layer, DummyDataLayer) else ():
                top.restore(*value.contents())  # users may have written it
        self._net.plan.own_gpu_mode = self._gpu

    def _view(self, tensor: Tensor, value: Value) -> Any:
        buffer, (old, view) = tensor.buffer(tensor.plain(self._gpu)), self._views.get(tensor, (None, None))
        if old is not buffer or view.shape != value.shape:
            self._views[tensor] = buffer, (view := as_tensor(buffer, value.shape, self._gpu))
        return view

    def _read(self, tensor: Tensor, value: Value) -> Any:
        tensor.notice_edits()
        tensor.read(tensor.plain(self._gpu))
        return self._view(tensor, value)

    def _overwrite(self, tensor: Tensor, value: Value) -> Any:
        tensor.written(tensor.plain(self._gpu))
        return self._view(tensor, value)

    def forward(self, inputs: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, ...]:
        for value, given in zip(self._inputs, inputs):
            value.reshape(tuple(given.shape))
            self._overwrite(value.data, value).copy_(given)
        for value, given, shared in zip(self._weights, weights, self._kind.shared):
            if not shared:
                self._overwrite(value.data, value).copy_(given)
        for value in {value for node in self._net.graph.nodes for value in node.carried}:
            # Masks follow PyTorch's seed, which its checkpointing relies on. Recurrent layers start from zeros.
            start = torch.randint(2**52, (), device="cpu").item() if value is self._masks else 0
            self._overwrite(value.data, value).fill_(start)
        self._net.forward_pass()
        for number in self.statistics_updated:
            if not self._kind.shared[number]:
                weights[number].copy_(self._read(self._weights[number].data, self._weights[number]))
            torch.autograd.graph.increment_version(weights[number])
        return tuple(self._read(value.data, value).clone() for value in self._outputs)

    def backward(self, gradients: Sequence[Any]) -> list[Any]:
        """Of the inputs, and then of the weights."""
        for value, given, differentiable in zip(self._outputs, gradients, self.differentiable):
            if differentiable:
                self._overwrite(value.diff, value).copy_(given)
        if any(self._kind.weight_gradients):
            self._net.clear_param_diffs()
        self._net.backward_pass()
        wanted = zip(self._inputs + self._weights, self._kind.input_gradients + self._kind.weight_gradients)
        return [self._read(value.diff, value).clone() if needed else None for value, needed in wanted]


def _subnet(part: Part, kind: Kind) -> Subnet:
    graph = part.net.graph
    numbers = {use: number for number, weight in enumerate(part.weights) for use in weight.uses}

    def rewrite(node: Node, layer: Any) -> None:
        """The call decides what is learnt, and the net's memory what is shared."""
        layer.ClearField("param")
        for number in (numbers[node, at] for at in range(len(node.params))):
            permissive = caffe_pb2.ParamSpec.PERMISSIVE
            layer.param.add(name=str(number), share_mode=permissive, lr_mult=float(kind.weight_gradients[number]))
        if graph.force_backward:
            layer.ClearField("propagate_down")

    sources = [value for value, needed in zip(part.inputs, kind.input_gradients) if needed]
    options = {"phase": kind.phase, "deterministic": part.net.plan.deterministic}
    return Subnet(
        part.net, part.nodes, part.outputs, graph.precision, rewrite=rewrite, sources=sources, options=options
    )


class Runners:
    """As many as there are calls that wait for their backward pass."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._idle = Recent[list[Runner]](_KINDS_KEPT)
        self._tickets = itertools.count(1)
        self._by_ticket = weakref.WeakValueDictionary[int, Runner]()

    def take(self, kind: Kind) -> tuple[Runner, Any]:
        """A runner, which is the caller's for as long as the tensor beside it lives.

        Autograd saves that tensor, and so frees the runner when it frees the rest of the graph.
        """
        idle = self._idle.get(kind, list)
        runner = idle.pop() if idle else Runner(self._part, kind)
        self._by_ticket.pop(runner.ticket, None)
        runner.ticket = next(self._tickets)
        self._by_ticket[runner.ticket] = runner
        ticket = np.array(runner.ticket)
        weakref.finalize(ticket, idle.append, runner).atexit = False
        return runner, torch.from_numpy(ticket)

    def find(self, ticket: Any) -> Runner:
        if (runner := self._by_ticket.get(int(ticket))) is None:
            raise ModelError(
                "what this backward pass would read is gone: a Module's saved tensors cannot be moved by hooks"
            )
        return runner
