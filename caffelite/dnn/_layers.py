"""A prototxt's layers under OpenCV's names and numbers, with the one copy of their weights."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..blob import Value
from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..layers.base import peek
from ..net import TEST, Net, build_net
from ..net.recipe import Options
from ..net.subnet import Subnet
from ..plan import transfer
from ..plan.composites import is_composite
from ..plan.node import Node, blame
from ..plan.rewrite import insert_splits, select_layers
from ..proto.text import Prototxt
from ..proto.weights import StoredLayer
from . import _custom, _dialect, _weights
from ._arrays import as_matrix, numbers


class Layer:
    """Has a `name`, a `type` and `blobs`, the weights: reading gives copies, and assigning a list sets them."""

    def __init__(self, model: "Model", name: str, type: str, index: int | None = None, top: int | None = None) -> None:
        self.name, self.type = name, type
        self._model, self._index = model, index
        if index is not None:
            model.parts.append((index, top))

    @property
    def blobs(self) -> tuple[Array, ...]:
        return () if self._index is None else self._model.weights(self._index)

    @blobs.setter
    def blobs(self, arrays: Sequence[Any]) -> None:
        if self._index is None:
            raise ModelError("the input layer has no weights")
        self._model.set_weights(self._index, arrays)

    def __repr__(self) -> str:
        return f"<dnn.Layer {self.name!r} ({self.type})>"


class Model:
    """`net` has every layer and holds the weights, but never runs.

    It is built for the declared input shapes if the layers and weights fit those, and otherwise waits for real ones.
    """

    def __init__(self, prototxt: Prototxt, stored: Sequence[StoredLayer] | None, weights_name: str) -> None:
        self._stored, self._weights_name, self._prototxt = stored, weights_name, prototxt
        self.source = prototxt.source
        _dialect.upgrade_loosely(prototxt)
        self._specs = select_layers(prototxt, TEST, 0, ())
        self.input_names: list[str] = [name for s in self._specs if s.param.type == "Input" for name in s.param.top]
        self.declared = _dialect.declared_shapes(self._specs)
        self.given: dict[str, Shape] = {}  # by setInput or setInputShape
        self.layers = [Layer(self, "_input", "")]
        self.ids = {"_input": 0}
        # From id 1 on: each layer's index in `nodes`, and which of that node's tops it stands for, if not all.
        self.parts: list[tuple[int, int | None]] = []
        self._name_layers()
        self.unconnected = self._find_unconnected()
        self.net: Net | None = None
        self.revision = 0  # of `net`, and of the weights of users' layers, which are handed over once
        self.lacking: set[Node] = set()
        self._indices: dict[Node, int] = {}  # in the prototxt's order
        self._nodes: list[Node] = []
        self._built_for: Mapping[str, Shape] = {}
        self._held: dict[int, list[Array]] = {}  # weights outside `net`: of users' classes, or set before it is built
        self._foreign: set[int] = set()  # the layers that `net` runs through a user's class
        if self.declared.keys() >= set(self.input_names):
            with contextlib.suppress(Exception):  # a user's class may raise anything; a true fault will show again
                self._build(self.declared)
            if not self.net:
                self._check_without_shapes()
        if self._stored and not self.net:
            self._stored = _weights.in_memory(self._stored)

    def _name_layers(self) -> None:
        """OpenCV numbers repeated names, and makes a layer of each top of a Convolution, under the top's name."""
        seen, own_names = Counter[str](), {}
        for index, spec in enumerate(self._specs):
            param = spec.param
            if param.type == "Python" and param.type not in _custom.registered():
                raise ModelError(f"{spec.place}: caffelite.dnn runs no code that a model names; use caffelite.Net")
            if is_composite(spec) and param.type not in _custom.registered():
                raise ModelError(f"{spec.place}: caffelite.dnn takes no layer that is made of parts; use caffelite.Net")
            if param.type == "Input":
                continue
            name = f"{param.name}_{seen[param.name]}" if seen[param.name] else param.name
            seen[param.name] += 1
            own_names[name] = len(self.layers)
            if param.type == "Convolution":
                self.layers += [Layer(self, top, param.type, index, at) for at, top in enumerate(param.top)]
            else:
                self.layers.append(Layer(self, name, param.type, index))
        self.ids = own_names | {layer.name: number for number, layer in reversed(list(enumerate(self.layers)))}

    def _find_unconnected(self) -> list[int]:
        producers: dict[str, int] = {}
        consumed: set[int | None] = set()
        for number, (index, top) in enumerate(self.parts, 1):
            param, part = self._specs[index].param, slice(None) if top is None else slice(top, top + 1)
            consumed.update(producers.get(name) for name in param.bottom[part])
            producers |= dict.fromkeys(param.top[part], number)
        return [number for number in range(1, len(self.layers)) if number not in consumed]

    def outputs(self, number: int) -> list[Value]:
        """Of the layer with this id. To OpenCV a Silence hands its bottoms on."""
        if not number:
            return [value for node in self.nodes() if node.traits.role == "input" for value in node.top]
        index, top = self.parts[number - 1]
        node = self.nodes()[index]
        return (node.top or node.bottom) if top is None else [node.top[top]]

    def _check_without_shapes(self) -> None:
        """Refuse at once what no input could mend."""
        if not self.input_names:
            self._build({})
        insert_splits(select_layers(_dialect.rewritten(self._prototxt, self._specs, {}), TEST, 0, ()))
        if self._stored is not None:
            _weights.check_outputs(self._specs, self._stored, self._weights_name)

    def _build(self, shapes: Mapping[str, Shape]) -> None:
        prototxt, classes = _dialect.rewritten(self._prototxt, self._specs, shapes), _custom.registered()
        foreign = {
            index: self._unbuilt_weights(index) for index, s in enumerate(self._specs) if s.param.type in classes
        }
        with _custom.building():
            for index, arrays in foreign.items():
                param = prototxt.net.layer[index]
                _custom.hand_over(param, classes[param.type], [as_matrix(array) for array in arrays])
            net = build_net(prototxt, Options(TEST, precision="fp32", keep=()))
        nodes = net.graph.written_nodes()
        loaded = self._load(net, {nodes[index].name for index in foreign})
        assigned = {nodes[index]: arrays for index, arrays in self._held.items() if index not in foreign}
        for node, arrays in assigned.items():
            with blame(node.place):
                _weights.assign(node, arrays)
        empty = {node for node in nodes if node.params and node.name not in loaded and not node.param.blobs}
        self.lacking, self._held, self._foreign = empty - assigned.keys(), foreign, set(foreign)
        self._indices = {node: index for index, node in enumerate(nodes)}
        self.net, self._nodes, self._built_for, self._stored = net, nodes, shapes, None

    def _load(self, net: Net, foreign: set[str]) -> set[str]:
        if self._stored is None:
            return set()
        ours = [layer for layer in self._stored if layer.name not in foreign]
        return set(transfer.load(net.graph, ours, self._weights_name).loaded)

    def _unbuild(self) -> None:
        for index, node in enumerate(self._nodes):
            if node.params and node not in self.lacking:
                self._held[index] = [peek(blob) for blob in node.layer.blobs]
        self.net = None
        self.revision += 1

    def nodes(self, asked: Mapping[str, Shape] | None = None) -> list[Node]:
        """If the net is still to be built, that is for the shapes `asked` about, or else for those given so far."""
        if not self.net:
            real = self.given | dict(asked or {})
            unset = sorted((name for name in self.input_names if name not in real), key=self.declared.__contains__)
            if unset and unset[0] not in self.declared:
                raise ModelError(not_set(unset[0]))
            try:
                self._build(self.declared | real)
            except ModelError as error:
                if unset:
                    error.args = (f"{not_set(unset[0])}. With its declared shape {self.declared[unset[0]]}: {error}",)
                raise
        return self._nodes

    def subnet(
        self, nodes: Sequence[Node], wanted: Sequence[Value], shapes: Mapping[str, Shape], precision: str = "fp32"
    ) -> Subnet:
        """Built for real input shapes, since a blob keeps room for the largest that it has had."""
        assert self.net
        inputs = dict(zip(self.input_names, self.outputs(0)))
        by_value = {inputs[name]: shape for name, shape in shapes.items()}
        with _custom.building():
            return Subnet(self.net, nodes, wanted, precision, rewrite=self._rewrite, shapes=by_value)

    def _rewrite(self, node: Node, param: Any) -> None:
        """Put a user's class in a layer's place, if one is registered now."""
        written = self._specs[index := self._indices[node]].param
        if layer_class := _custom.registered().get(written.type):
            param.python_param.CopyFrom(written.python_param)
            _custom.hand_over(param, layer_class, self.weights(index))
        elif index in self._foreign:
            raise ModelError(f"{node.place}: the class for type {written.type!r} was unregistered; read the net again")

    def _unbuilt_weights(self, index: int) -> list[Array]:
        return self._held[index] if index in self._held else _weights.as_stored(self._specs, index, self._stored or ())

    def weights(self, index: int) -> tuple[Array, ...]:
        if not self.net or index in self._foreign:
            arrays = self._unbuilt_weights(index)
        else:
            node = self._nodes[index]
            arrays = [peek(blob) for blob in node.layer.blobs if node not in self.lacking]
        if self._specs[index].param.type == "InnerProduct" and index not in self._foreign:  # its bias is a row
            arrays = [array.reshape(-1, array.shape[-1]) for array in arrays]
        return tuple(map(as_matrix, arrays))

    def set_weights(self, index: int, given: Sequence[Any]) -> None:
        with blame(self._specs[index].place):
            arrays = [as_matrix(numbers(array, "a blob")) for array in given]
            self.revision += index in self._foreign or self._specs[index].param.type in _custom.registered()
            if self.net and index not in self._foreign:
                node = self._nodes[index]
                # Without weights, a layer has only the input's shape to go by, and that may not be the real one.
                if _weights.fit(node, arrays) or node not in self.lacking or self._built_for == self.given:
                    _weights.assign(node, arrays)
                    self.lacking.discard(node)
                    return
                self._unbuild()
            self._held[index] = arrays


def not_set(name: str) -> str:
    return f"input {name!r} is not set; call setInput(blob, {name!r}) first"
