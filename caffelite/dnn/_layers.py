"""A prototxt's layers under OpenCV's names and numbers, with the one copy of their weights."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..blob import Value
from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..layers.base import peek
from ..net import TEST, Net
from ..plan import transfer
from ..plan.node import Node, blame
from ..plan.rewrite import select_layers
from ..proto import caffe_pb2
from ..proto.text import Prototxt
from ..proto.upgrade import upgrade
from ..proto.weights import StoredLayer
from ..subnet import drop_weight_fillers
from . import _custom
from ._arrays import as_matrix, numbers


class Layer:
    """Has a `name`, a `type` and `blobs`, the weights: reading gives copies, and assigning a list sets them."""

    def __init__(self, model: "Model", name: str, type: str, index: int | None = None, top: int | None = None) -> None:
        self.name, self.type = name, type
        self._model, self._index, self._top = model, index, top

    @property
    def _node(self) -> Node:
        assert self._index is not None
        return self._model.nodes()[self._index]

    @property
    def _outputs(self) -> list[Value]:
        """To OpenCV a Silence hands its bottoms on."""
        if self._index is None:
            return [value for node in self._model.nodes() if node.traits.role == "input" for value in node.top]
        return (self._node.top or self._node.bottom) if self._top is None else [self._node.top[self._top]]

    @property
    def blobs(self) -> tuple[Array, ...]:
        return () if self._index is None else self._model.weights(self._node)

    @blobs.setter
    def blobs(self, arrays: Sequence[Any]) -> None:
        if self._index is None:
            raise ModelError("the input layer has no weights")
        with blame(self._node.place):
            self._model.set_weights(self._node, [numbers(array, "a blob") for array in arrays])

    def __repr__(self) -> str:
        return f"<dnn.Layer {self.name!r} ({self.type})>"


class Model:
    """`net` has every layer and holds the weights, but never runs. It waits until all inputs have a shape."""

    def __init__(self, prototxt: Prototxt, stored: Sequence[StoredLayer] | None, weights_name: str) -> None:
        self._stored, self._weights_name, self._prototxt = stored, weights_name, prototxt
        self.source = prototxt.source
        _upgrade(prototxt)
        self._specs = select_layers(prototxt, TEST, 0, ())
        self._inputs = [spec.param for spec in self._specs if spec.param.type == "Input"]
        self.input_names: list[str] = [name for layer in self._inputs for name in layer.top]
        self.layers = [Layer(self, "_input", "")]
        self.ids = {"_input": 0}
        self._name_layers()
        self.unconnected = self._find_unconnected()
        self.net: Net | None = None
        self.revision = 0  # of the weights of users' layers, which are handed over once
        self.lacking: set[Node] = set()
        self._nodes: list[Node] = []
        self._written: dict[Node, Any] = {}  # each node's LayerParameter, as the prototxt has it
        self._foreign: dict[Node, list[Array]] = {}  # the weights of types that only a user's class knows
        self.build({})

    def _name_layers(self) -> None:
        """OpenCV numbers repeated names, and makes a layer of each top of a Convolution, under the top's name."""
        seen, own_names = Counter[str](), {}
        for index, spec in enumerate(self._specs):
            param = spec.param
            if param.type == "Python" and param.type not in _custom.registered():
                raise ModelError(f"{spec.place}: caffelite.dnn runs no code that a model names; use caffelite.Net")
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
        for number, layer in enumerate(self.layers[1:], 1):
            param = self._specs[layer._index or 0].param
            part = slice(None) if layer._top is None else slice(layer._top, layer._top + 1)
            consumed.update(producers.get(name) for name in param.bottom[part])
            producers |= dict.fromkeys(param.top[part], number)
        return [number for number in range(1, len(self.layers)) if number not in consumed]

    def build(self, shapes: Mapping[str, Shape]) -> None:
        """`shapes` are for the inputs to which the prototxt gives none."""
        shapeless = [layer for layer in self._inputs if not layer.input_param.shape]
        if self.net or not all(name in shapes for layer in shapeless for name in layer.top):
            return
        prototxt = Prototxt(Prototxt.of(self._prototxt.net, "").net, self.source, self._prototxt.layer_lines)
        stored, classes, foreign = {layer.name: layer for layer in self._stored or ()}, _custom.registered(), {}
        net = Net.__new__(Net)
        with _custom.building():
            for index, param in enumerate(spec.param for spec in select_layers(prototxt, TEST, 0, ())):
                drop_weight_fillers(param)
                if param.type == "Input" and not param.input_param.shape:
                    for name in param.top:
                        param.input_param.shape.add(dim=shapes[name])
                elif param.type in classes:
                    blobs = stored[param.name].blobs if param.name in stored else ()
                    foreign[index] = [as_matrix(blob.read().reshape(blob.shape)) for blob in blobs if blob]
                    _custom.hand_over(param, classes[param.type], foreign[index])
            net._build(prototxt, TEST, precision="fp32", keep=())
        nodes = net._plan.graph.written_nodes()
        loaded = self._load(net, {nodes[index].name for index in foreign})
        self.lacking = {node for node in nodes if node.params and node.name not in loaded and not node.param.blobs}
        self._foreign = {nodes[index]: arrays for index, arrays in foreign.items()}
        self._written = {node: spec.param for node, spec in zip(nodes, self._specs)}
        self.net, self._nodes, self._stored = net, nodes, None

    def _load(self, net: Net, foreign: set[str]) -> set[str]:
        if self._stored is None:
            return set()
        ours = [layer for layer in self._stored if layer.name not in foreign]
        return set(transfer.load(net._plan.graph, ours, self._weights_name).loaded)

    def nodes(self) -> list[Node]:
        if not self.net:
            raise ModelError(f"{self.source}: gives no shapes for the inputs {self.input_names}; call setInput first")
        return self._nodes

    def rewrite(self, node: Node, param: Any) -> None:
        """Put a user's class in a layer's place, if one is registered now."""
        kind = self._written[node]
        if layer_class := _custom.registered().get(kind.type):
            param.python_param.CopyFrom(kind.python_param)
            _custom.hand_over(param, layer_class, self.weights(node))
        elif node in self._foreign:
            raise ModelError(f"{node.place}: the class for type {kind.type!r} was unregistered; read the net again")

    def weights(self, node: Node) -> tuple[Array, ...]:
        arrays = self._foreign.get(node) or [peek(blob) for blob in node.layer.blobs if node not in self.lacking]
        if node.layer.type == "InnerProduct":  # its bias is a row
            arrays = [array.reshape(-1, array.shape[-1]) for array in arrays]
        return tuple(map(as_matrix, arrays))

    def set_weights(self, node: Node, arrays: Sequence[Array]) -> None:
        """Axes of size 1 do not count. As in OpenCV, a bias that is left out is zero."""
        self.revision += node in self._foreign or node.layer.type in _custom.registered()
        if node in self._foreign:
            self._foreign[node] = [as_matrix(array) for array in arrays]
            return
        blobs = node.layer.blobs
        lacks_bias = len(blobs) == 2 and len(arrays) == 1 and len(blobs[1].shape) == 1
        given, wanted = [array.shape for array in arrays], [blob.shape for blob in blobs]
        if _squeezed(given) != _squeezed(wanted[: 1 if lacks_bias else None]):
            raise ModelError(f"its parameters have shapes {wanted}, not {given}")
        for at, blob in enumerate(blobs):
            blob.data[...] = arrays[at].reshape(blob.shape) if at < len(arrays) else 0
        self.lacking.discard(node)


def _squeezed(shapes: Sequence[Shape]) -> list[list[int]]:
    return [[size for size in shape if size != 1] for shape in shapes]


def _upgrade(prototxt: Prototxt) -> None:
    """OpenCV also takes `input` with no shape."""
    net = prototxt.net
    names = [] if net.input_dim or net.input_shape else list(net.input)
    del net.input[: len(names)]
    upgrade(prototxt)
    if names:
        net.layer.insert(0, caffe_pb2.LayerParameter(name="input", type="Input", top=names))
        prototxt.layer_lines.insert(0, 0)
