"""Module, and the autograd function behind it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..devices import cuda
from ..devices.formats import FLOAT64
from ..devices.mode import check_gpu
from ..devices.turns import Turns
from ..errors import EngineError, ModelError, logger
from ..layers.data.dummy import DummyDataLayer
from ..net import TEST, TRAIN, Net, arrays, recipe
from ..net.subnet import needed_nodes
from ..plan.node import Node
from ._memory import is_gpu, on_stream
from ._runner import Kind, Part, Runners
from ._weights import find_weights


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, runners: Runners, turns: Turns, kind: Kind, *tensors: Any) -> tuple[Any, ...]:
        inputs, weights = tensors[: len(kind.input_gradients)], tensors[len(kind.input_gradients) :]
        with turns.lock, on_stream(kind.device):
            runner, ticket = runners.take(kind)
            outputs = runner.forward(inputs, weights)
        ctx.call = runners, turns, kind
        # Backward reads these in place. They are saved so that autograd refuses it after they were written.
        read = (each for at, each in enumerate(weights) if kind.shared[at] and at not in runner.statistics_updated)
        ctx.save_for_backward(ticket, *read)
        ctx.mark_non_differentiable(*(each for each, has in zip(outputs, runner.differentiable) if not has))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # constant gradients would silently drop a penalty on them
            raise ModelError("a Caffe net has no second derivatives, so its backward pass cannot take create_graph")
        (runners, turns, kind), ticket = ctx.call, ctx.saved_tensors[0]
        with turns.lock, on_stream(kind.device):
            return None, None, None, *runners.find(ticket).backward(gradients)


def _gives_data(node: Node) -> bool:
    return not (node.bottom or node.params or isinstance(node.layer, DummyDataLayer))


def _part(net: Net, outputs: Sequence[str]) -> Part:
    graph = net.graph
    wanted = [graph.origin(graph.named[name]) for name in outputs]
    nodes = [node for node in needed_nodes(graph, wanted) if not _gives_data(node)]
    read = {*wanted, *(graph.origin(value) for node in nodes for value in node.bottom)}
    inputs = [value for node in graph.nodes if _gives_data(node) for value in node.top if value in read]
    return Part(net, nodes, inputs, wanted, find_weights(graph, nodes))


class Module(torch.nn.Module):  # type: ignore[misc]
    """The layers of `net` that the `outputs` need, on the net's own weights. By default those are the net's outputs.

    A call takes a tensor for each name in `inputs`, in that order or by keyword, and returns one tensor, or a tuple
    for several outputs. It starts on the device of the current mode, and in training mode if the net's phase is TRAIN.
    """

    def __init__(self, net: Net, outputs: str | Sequence[str] | None = None) -> None:
        super().__init__()
        if not isinstance(net, Net):
            raise ModelError(f"a Module takes a caffelite.Net, not a {type(net).__name__}")
        graph = net.graph
        if outputs is None:
            outputs = [name for name in net.outputs if not _gives_data(graph.producer[graph.named[name]])]
        self.net, self.outputs = net, arrays.known(net.blobs, recipe.names(outputs))
        if not self.outputs or len(set(self.outputs)) < len(self.outputs):
            raise ModelError(f"outputs must name at least one blob, and none twice, not {self.outputs}")
        self.training = graph.phase == TRAIN
        self._dtype = torch.float64 if graph.parameters.data.element is FLOAT64 else torch.float32
        self._attach()
        self._pin(torch.device("cuda", cuda.device_index()) if net.plan.gpu else torch.device("cpu"))
        for weight in self._part.weights:
            if weight.is_statistic:
                self.register_buffer(weight.name, weight.view.data)
            else:
                self.register_parameter(weight.name, torch.nn.Parameter(weight.view, weight.learns))
        self.register_load_state_dict_post_hook(_after_loading)

    def _attach(self) -> None:
        self._part = _part(self.net, self.outputs)
        self._runners, self._warned = Runners(self._part), False
        self.inputs = [self.net.graph.name_of[value] for value in self._part.inputs]

    def _pin(self, device: Any) -> None:
        if is_gpu(device):
            if not torch.cuda.is_available():
                raise EngineError("this PyTorch cannot use the GPU: install a CUDA build, or call set_mode_cpu()")
            cuda.select_device(device.index)
            check_gpu()
            cuda.synchronize()  # the net's own passes may be on another stream
        with self.net.plan.turns.lock, on_stream(device):
            for weight in self._part.weights:
                weight.pin(device)
        self._device = device

    def _adopt(self) -> None:
        """Give the net the values of tensors that PyTorch has replaced, and give those the net's memory."""
        with torch.no_grad():
            for weight in self._part.weights:
                held = self._parameters.get(weight.name, self._buffers.get(weight.name))
                if held is None or weight.is_shared_by(held):
                    continue
                weight.view.copy_(held)
                if weight.is_statistic:
                    setattr(self, weight.name, weight.view.data)
                else:
                    held.data = weight.view

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """Behind `to`, `cuda`, `double` and their kin, also when they are called on a parent."""
        moved = fn(torch.zeros(1, dtype=self._dtype, device=self._device))
        if moved.dtype != self._dtype:
            raise ModelError(
                f"a Module's weights are its net's, in {self._dtype}, and cannot become {moved.dtype}; "
                'build the net with precision="fp64", "fp32", "bf16" or "fp16" instead'
            )
        if not is_gpu(moved.device) and (moved.device.type != "cpu" or moved.is_shared()):
            place = "shared memory" if moved.device.type == "cpu" else moved.device
            raise ModelError(f"a Module's weights are its net's, on the CPU or a CUDA GPU, and cannot move to {place}")
        if moved.device != self._device:
            self._pin(moved.device)
            self._runners = Runners(self._part)
        super()._apply(fn, recurse)
        self._adopt()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_part", "_runners")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()
        self._pin(next((each.device for each in (*self.parameters(), *self.buffers())), self._device))
        self._adopt()

    def extra_repr(self) -> str:
        return f"{self.net.graph.name!r}, inputs={self.inputs}, outputs={self.outputs}"

    def forward(self, /, *tensors: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():  # there is nothing in here for it to trace
            return torch.compiler.disable(self._call)(tensors, named)
        return self._call(tensors, named)

    def _call(self, tensors: Sequence[Any], named: dict[str, Any]) -> Any:
        if len(tensors) > len(self.inputs) or set(named) != set(self.inputs[len(tensors) :]):
            raise ModelError(f"it takes the inputs {self.inputs}, not {len(tensors)} tensors and {sorted(named)}")
        inputs = [*tensors, *(named[name] for name in self.inputs[len(tensors) :])]
        weights = [getattr(self, weight.name) for weight in self._part.weights]
        for name, given in zip(self.inputs, inputs):
            self._check_tensor(f"input {name!r}", given)
        tracks = torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, *weights))
        # A call in training mode may update the statistics before this one's backward pass.
        copied = [tracks and not self.training and weight.is_statistic for weight in self._part.weights]
        kind = Kind(
            TRAIN if self.training else TEST,
            self._device,
            tuple(tracks and each.requires_grad for each in inputs),
            tuple(tracks and each.requires_grad for each in weights),
            tuple(shares and not copies for shares, copies in zip(self._sharing(weights), copied)),
            tuple((node.engine, node.strict, node.precision) for node in self._part.nodes),
        )
        outputs = _Call.apply(self._runners, self.net.plan.turns, kind, *inputs, *weights)
        return outputs[0] if len(outputs) == 1 else outputs

    def _check_tensor(self, name: str, given: Any) -> None:
        if not isinstance(given, torch.Tensor):
            raise ModelError(f"{name} is a {type(given).__name__}, not a torch.Tensor")
        if given.device != self._device:
            raise ModelError(f"{name} is on {given.device}, but the Module is on {self._device}")
        if torch.promote_types(given.dtype, self._dtype) != self._dtype:
            raise ModelError(f"{name} is {given.dtype}, which the net's {self._dtype} cannot hold")

    def _sharing(self, weights: Sequence[Any]) -> tuple[bool, ...]:
        """`functional_call` and parametrisations put other tensors in the weights' places."""
        shared = tuple(weight.is_shared_by(held) for weight, held in zip(self._part.weights, weights))
        for weight, held, shares in zip(self._part.weights, weights, shared):
            weight.check(self._device)
            if weight.is_statistic and held.requires_grad:
                raise ModelError(f"{weight.name} is a statistic, and has no gradient")
            if shares:
                continue
            self._check_tensor(weight.name, held)
            if held.shape != weight.shape:
                raise ModelError(f"{weight.name} has shape {tuple(held.shape)}, but the net needs {weight.shape}")
            if isinstance(held, torch.nn.Parameter) and not self._warned:
                self._warned = True
                logger.warning(
                    "%s is no longer in the net's memory: the Module uses it, but the net keeps its old values "
                    "until module.to(device) is called",
                    weight.name,
                )
        return shared


def _after_loading(module: Module, _: object) -> None:
    """With `assign=True`, the tensors are new ones."""
    module._adopt()  # noqa: SLF001
