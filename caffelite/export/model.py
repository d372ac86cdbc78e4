"""From a net to an ONNX model, one layer at a time."""

import functools
import itertools
from collections.abc import Container, Sequence

import numpy as np
import onnx
from onnx import helper

from .. import __version__
from ..blob import Value
from ..devices.formats import Array
from ..errors import ModelError, logger
from ..layers.base import ArrayLayer
from ..layers.data.base import DataSource
from ..layers.data.dummy import DummyDataLayer
from ..layers.forks.proposal import ProposalLayer
from ..net import Net, arrays, recipe
from ..net.subnet import Names, Subnet, needed_nodes
from ..plan.node import Node, blame
from ..process.files import LARGEST_MESSAGE
from . import detection, moves, norms, pointwise, pooling, products
from .batching import find_batching, with_dynamic_size
from .builder import FLOAT, IR_VERSION, OPSET, Builder, Converter, ExportStep, Term, Unexportable

CONVERTERS: dict[str, Converter] = {
    kind: converter
    for family in (detection, moves, norms, pointwise, pooling, products)
    for kind, converter in family.CONVERTERS.items()
}
_LAYERS_NAMED = 10
_ROOM_FOR_NODES = 1 << 24


def _converter(node: Node) -> Converter | None:
    """A user's class under the name of one of ours may compute something else."""
    if node.array_layer and type(node.array_layer).onnx is not ArrayLayer.onnx:
        return _own_form
    kind = "Proposal" if isinstance(node.layer, ProposalLayer) else node.layer.type
    return CONVERTERS.get(kind) if node.array_layer and type(node.layer).__module__.startswith("caffelite.") else None


def _own_form(step: ExportStep) -> Term | Sequence[Term]:
    assert step.node.array_layer
    if getattr(step.node.array_layer, "exports_one_size", False):
        step.fixed(2)
    with blame(step.node.place):
        tops = step.node.array_layer.onnx(*step.bottom)
    tops = tops if isinstance(tops, list | tuple) else [tops]
    if len(tops) != len(step.top_dims) or not all(isinstance(top, Term) for top in tops):
        raise Unexportable("its `onnx` method gave no expression for a top")
    return tops


def _why_not(node: Node) -> str:
    if not node.array_layer:
        return "it is Python code"
    if isinstance(node.layer, DataSource):
        return "it reads data; export a deploy net, which has an Input layer in its place"
    if node.traits.is_loss:
        instead = "; a Softmax layer gives its probabilities" * (len(node.top) > 1)
        return f"it is a loss, and export has no converters for those; name the outputs before it{instead}"
    return "export has no converter for this type, and its class no `onnx` method; name the outputs before it"


def _is_dummy(node: Node) -> bool:
    return isinstance(node.layer, DummyDataLayer)


def _random_tops(node: Node, read: Container[Value]) -> list[str]:
    """A refusal for each top of a DummyData that is needed and not constant."""
    fillers = itertools.cycle(node.param.dummy_data_param.data_filler)
    return [
        f"{node.place}: cannot be exported: its {filler.type} filler draws {name!r} at random in every pass; "
        "use a constant filler, or an Input layer"
        for name, value, filler in zip(node.top_names, node.top, fillers)
        if value in read and filler.type != "constant"
    ]


def _refuse(problems: Sequence[str]) -> None:
    if problems:
        more = [f"and {len(problems) - _LAYERS_NAMED} more"] * (len(problems) > _LAYERS_NAMED)
        raise ModelError("\n".join([*problems[:_LAYERS_NAMED], *more]))


class Export:
    """The part of a net that its outputs need. `names` holds the ONNX name of each value."""

    def __init__(self, net: Net, outputs: Sequence[str] | None, dynamic_size: bool = False) -> None:
        if not isinstance(net, Net):
            raise ModelError(f"exporting takes a caffelite.Net, not a {type(net).__name__}")
        self.net, self.graph = net, net.graph
        net.plan.reshape(unplanned_too=False)
        self.outputs = self._outputs(outputs)
        needed = needed_nodes(self.graph, self.outputs)
        self.nodes, dummies = [node for node in needed if not _is_dummy(node)], list(filter(_is_dummy, needed))
        if not self.nodes:
            raise ModelError("there is nothing to export: no layer lies between the inputs and the outputs")
        read = {*self.outputs, *(self.graph.origin(value) for node in self.nodes for value in node.bottom)}
        problems = [problem for node in dummies for problem in _random_tops(node, read)]
        problems += [f"{n.place}: cannot be exported: {_why_not(n)}" for n in self.nodes if not _converter(n)]
        _refuse(problems)
        # A constant DummyData is filled once, so its tops may hold what the user has written there since.
        self._constants = {
            value: value.data.peek().reshape(value.shape) for node in dummies for value in node.top if value in read
        }
        self.inputs = [value for value in self.copy().inputs if value not in self._constants]
        self.batching = find_batching(self.copy, self.inputs)
        if dynamic_size:
            self.batching = with_dynamic_size(self.batching, self.copy, self.inputs)
        if self.inputs and not self.batching.other:
            logger.warning("The net's layers allow only one batch size, so the ONNX model's is fixed too")
        self._builder = Builder(Names(self.graph.named))
        self.names = {value: self.graph.name_of[value] for value in self.inputs}

    def copy(self) -> Subnet:
        copy = Subnet(self.net, self.nodes, self.outputs)
        for value, array in self._constants.items():
            copy.set_input(value, array)
        return copy

    def _outputs(self, names: Sequence[str] | None) -> list[Value]:
        graph = self.graph
        if names is not None:
            values = [graph.named[name] for name in arrays.known(self.net.blobs, recipe.names(names))]
        else:  # an input that nothing reads is not worth an output, and some nets end in a Silence
            values = [graph.named[name] for name in graph.outputs]
            values = [value for value in values if graph.producer[value].traits.role != "input"]
            values = values or [value for node in graph.nodes if not node.top for value in node.bottom]
        return list(dict.fromkeys(graph.origin(value) for value in values))

    def serialise(self) -> bytes:
        problems = []
        for value, array in self._constants.items():
            self._add_constant(value, array)
        for node in self.nodes:
            self._name_tops(node)
            try:
                self._convert(node)
            except Unexportable as reason:
                problems.append(f"{node.place}: cannot be exported: {reason}")
        _refuse(problems)
        builder = self._builder
        if (size := sum(array.nbytes for array in builder.constants.values())) > LARGEST_MESSAGE - _ROOM_FOR_NODES:
            raise ModelError(f"the weights take {size} bytes, and an ONNX file holds at most {LARGEST_MESSAGE}")
        inputs, outputs = ([self._described(value) for value in side] for side in (self.inputs, self.outputs))
        model = helper.make_model(
            helper.make_graph(builder.nodes, self.net.graph.name or "net", inputs, outputs),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="caffelite",
            producer_version=__version__,
        )
        builder.add_constants(model.graph)
        return model.SerializeToString()

    def _name_tops(self, node: Node) -> None:
        """A blob's name goes to its last value, as in the net, unless an input has it."""
        for value in node.top:
            name = self.graph.name_of[value]
            is_last = name and self.graph.named[name] is value and name not in map(self.names.get, self.inputs)
            self.names[value] = name if is_last else self._builder.names.fresh(f"{name}@{node.name}")

    def _add_constant(self, value: Value, array: Array) -> None:
        builder, node = self._builder, self.graph.producer[value]
        if value not in self.names:
            self._name_tops(node)
        builder.scope = node.name
        uniform = array.size and (array == array.flat[0]).all()
        made = builder.full(np.array(array.shape, np.int64), array.flat[0]) if uniform else builder.constant(array)
        builder.nodes.append(helper.make_node("Identity", [made.name], [self.names[value]], self.names[value]))

    def _convert(self, node: Node) -> None:
        builder, dims, converter = self._builder, self.batching.dims, _converter(node)
        assert converter
        builder.scope, start = node.name, len(builder.nodes)
        bottom = [self.graph.origin(value) for value in node.bottom]
        step = ExportStep(
            builder,
            node,
            [Term(builder, self.names[value]) for value in bottom],
            [dims[value] for value in bottom],
            [dims[value] for value in node.top],
            functools.partial(self._evaluate, node),
        )
        results = converter(step)
        for value, result in zip(node.top, [results] if isinstance(results, Term) else results, strict=True):
            if not any(result.name in made.output for made in builder.nodes[start:]):
                result = result.op("Identity")
            for made in builder.nodes[start:]:
                for names in (made.input, made.output):
                    names[:] = [self.names[value] if name == result.name else name for name in names]

    def _evaluate(self, node: Node) -> Array:
        alone = Subnet(self.net, [node], node.top)
        alone.net.forward()
        return alone.blob(node.top[0]).data.copy()

    def _described(self, value: Value) -> onnx.ValueInfoProto:
        """Each input has a symbol of its own, because a runtime may trust equal symbols to be equal sizes."""
        name, batching = self.names[value], self.batching
        symbols = (
            {0: "batch" if value is next(iter(batching.other)) else f"{name}_batch"} if value in batching.other else {}
        )
        symbols |= {axis: "batch" for axis in range(len(value.shape)) if (value, axis) in batching.batch_axes}
        if value in batching.resized:
            prefix = "" if value is next(iter(batching.resized)) else f"{name}_"
            symbols |= {2: f"{prefix}height", 3: f"{prefix}width"}
        dims = [symbols.get(axis, size) for axis, size in enumerate(batching.dims[value])]
        return helper.make_tensor_value_info(name, FLOAT, dims)
