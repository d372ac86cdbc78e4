"""Some of a net's layers as a net of their own, which can be run and reshaped without disturbing the first."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..blob import Blob, Value, blob_of
from ..devices.formats import Shape
from ..errors import ModelError
from ..plan.analysis import Ends
from ..plan.graph import Graph
from ..plan.node import Node
from ..proto import caffe_pb2
from ..proto.text import Prototxt
from . import Net, build_net
from .recipe import Options


def needed_nodes(graph: Graph, wanted: Iterable[Value]) -> list[Node]:
    """The layers that these values depend on, apart from Input layers and automatic Splits."""
    values, nodes = {graph.origin(value) for value in wanted}, []
    for node in reversed(graph.written_nodes()):
        if node.traits.role != "input" and not values.isdisjoint(node.top):
            nodes.append(node)
            values.update(graph.origin(value) for value in node.bottom)
    return nodes[::-1]


class Names:
    """Hands out names, none of them twice."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(reserved, 0)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 0
        return name


@dataclass(frozen=True)
class Rewritten(Prototxt):
    """Made from another net. Messages name its layers as the user wrote them there."""

    places: Sequence[str]

    def place(self, index: int) -> str:
        return self.places[index]


class Subnet:
    """`nodes` of `source`, on its parameters. What they read from outside becomes an input, which no pass overwrites.

    The `wanted` values can be read after a pass, even if a later layer works in place. `rewrite` may edit the copy of
    each node's LayerParameter. Inputs start at `shapes`, or else at the source's. The methods take the source's values.

    With `sources`, a backward pass runs from the diffs of the wanted values' `end`s, and from no loss, to those inputs
    and to what is learnt. `options` replace fields of the copy's Options.
    """

    def __init__(
        self,
        source: Net,
        nodes: Sequence[Node],
        wanted: Collection[Value],
        precision: str = "fp32",
        backward: bool = False,
        rewrite: Callable[[Node, Any], None] | None = None,
        shapes: Mapping[Value, Shape] | None = None,
        sources: Collection[Value] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._graph = graph = source.graph
        kept = dict.fromkeys(graph.origin(value) for value in wanted)
        made = {value for node in nodes for value in node.top}
        read = dict.fromkeys([*(graph.origin(value) for node in nodes for value in node.bottom), *kept])
        self.inputs = [value for value in graph.name_of if value in read and value not in made]
        names, guarded = Names(), {*kept, *self.inputs}
        self._names = {value: names.fresh(graph.name_of[value]) for value in self.inputs}

        param = caffe_pb2.NetParameter(name=source.graph.name, force_backward=backward)
        for value in self.inputs:
            name, shape = self._names[value], (shapes or {}).get(value, value.shape)
            param.layer.add(name=name, type="Input", top=[name]).input_param.shape.add(dim=shape)
        for node in nodes:
            for at, value in enumerate(node.top):
                old = node.replaces.get(at)
                in_place = old in node.bottom and guarded.isdisjoint((old, value))
                self._names[value] = self._names[old] if old and in_place else names.fresh(graph.name_of[value])
            layer = param.layer.add()
            _copy_settings(node.param, layer)
            layer.bottom[:] = [self._names[graph.origin(value)] for value in node.bottom]
            layer.top[:] = [self._names[value] for value in node.top]
            if sources is not None:
                layer.loss_weight[:] = [0] * len(node.top)
            if rewrite:
                rewrite(node, layer)

        places = [node.place for node in (*(graph.producer[value] for value in self.inputs), *nodes)]
        self._ends = {value: self._names[value] for value in kept}
        ends = None
        if sources is not None:
            # A layer that reads a value would overwrite its diff, so what comes from outside needs a branch of its own.
            for value in (value for value in kept if _is_read(graph, value, nodes) or value in self.inputs):
                name = self._ends[value] = names.fresh(graph.name_of[value])
                param.layer.add(name=name, type="Split", bottom=[self._names[value]], top=[name])
                places.append(graph.producer[value].place)
            ends = Ends({self._names[value] for value in sources}, set(self._ends.values()))
        prototxt = Rewritten(param, source.graph.name or "the net", [0] * len(places), places)
        keep = [self._names[value] for value in kept]
        chosen = Options(source.graph.phase, precision=precision, keep=keep, ends=ends)
        self.net = build_net(prototxt, chosen._replace(**options or {}))
        self.nodes = dict(zip(nodes, self.net.graph.written_nodes()[len(self.inputs) :]))
        for node, copy in self.nodes.items():
            if ends and not copy.array_layer and any(value.data.lease and value.data.lease() for value in copy.params):
                raise ModelError(f"{node.place}: keeps a view of a parameter; it must read self.blobs in each pass")
            _take_parameters(node, copy)
        self.net.plan.forget()

    def blob(self, value: Value) -> Blob:
        return self.net.blobs[self._names[self._graph.origin(value)]]

    def end(self, value: Value) -> Blob:
        return self.net.blobs[self._ends[self._graph.origin(value)]]

    def set_input(self, value: Value, array: Any) -> None:
        blob = self.blob(value)
        blob.reshape(array.shape)
        blob.data[...] = array


def _is_read(graph: Graph, value: Value, nodes: Sequence[Node]) -> bool:
    return any(graph.origin(bottom) is value for node in nodes for bottom in node.bottom)


def drop_weight_fillers(layer: Any) -> None:
    """Drawing weights that are about to be replaced would take longer than all the rest of building a net."""
    for field in ("convolution_param", "inner_product_param", "embed_param", "recurrent_param"):
        if layer.HasField(field):
            getattr(layer, field).ClearField("weight_filler")


def _copy_settings(source: Any, layer: Any) -> None:
    layer.CopyFrom(source)
    for field in ("include", "exclude", "loss_weight"):
        layer.ClearField(field)
    if layer.type == "Crop":  # the source has given any warning about a missing crop_param
        layer.crop_param.SetInParent()
    drop_weight_fillers(layer)


def _take_parameters(node: Node, copy: Node) -> None:
    held, needed = ([value.shape for value in side.params] for side in (node, copy))
    if copy.array_layer and held != needed:
        bottoms = ", ".join(str(value.shape) for value in copy.bottom)
        raise ModelError(f"{node.place}: its weights of shapes {held} do not fit a bottom of shape {bottoms}")
    for theirs, ours in zip(node.params, copy.params):
        if ours.data.element is theirs.data.element:
            ours.data = theirs.data
        else:
            blob_of(ours).data[...] = theirs.data.peek().reshape(ours.shape)
