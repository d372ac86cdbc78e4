"""Drawing a NetParameter as a graph of layers and blobs, with pydot and Graphviz."""

import copy
from collections.abc import Sequence
from typing import Any

import pydot

from .errors import ModelError
from .process.files import FilePath
from .proto import caffe_pb2
from .proto.schema import enum_name
from .proto.text import Prototxt
from .proto.upgrade import upgrade
from .reports.graphviz import CONVOLUTIONS, direction, quoted, render, save, window_of

__all__ = ["draw_net", "draw_net_to_file", "get_pydot_graph"]

_COLOURS = dict.fromkeys(CONVOLUTIONS, "#FF5050") | {"Pooling": "#FF9900", "InnerProduct": "#CC33FF"}
_LAYER_COLOUR, _IN_PLACE_COLOUR, _BLOB_COLOUR = "#6495ED", "#90EE90", "#E0E0E0"


def get_pydot_graph(
    caffe_net: Any, rankdir: str = "LR", label_edges: bool = True, phase: int | None = None, display_lrm: bool = False
) -> pydot.Dot:
    """The graph of a NetParameter: of one phase, or of all its layers. `display_lrm` adds each layer's `lr_mult`s."""
    layers = _layers(caffe_net, phase)
    graph = pydot.Dot(quoted(caffe_net.name or "Net"), graph_type="digraph", rankdir=direction(rankdir))

    # Nodes have numbers for names, so that the prototxt's words are only ever labels.
    def add_node(name: str, lines: Sequence[str], shape: str, colour: str) -> None:
        label = quoted(*lines) if rankdir.upper() in ("LR", "RL") else quoted(" ".join(lines))
        graph.add_node(pydot.Node(name, label=label, shape=shape, style="filled", fillcolor=colour))

    blob_names = dict.fromkeys(name for layer in layers for name in (*layer.bottom, *layer.top))
    blob_nodes = {name: f"blob{number}" for number, name in enumerate(blob_names)}
    for name, node in blob_nodes.items():
        add_node(node, [name], "octagon", _BLOB_COLOUR)
    for number, layer in enumerate(layers):
        node, lines = f"layer{number}", _description(layer)
        if display_lrm and layer.param:
            lines.append("lr mult: " + " ".join(f"{param.lr_mult:g}" for param in layer.param))
        in_place = len(layer.top) == 1 and layer.top == layer.bottom
        add_node(node, lines, "box", _IN_PLACE_COLOUR if in_place else _COLOURS.get(layer.type, _LAYER_COLOUR))
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blob_nodes[name], node))
        for name in layer.top:
            graph.add_edge(pydot.Edge(node, blob_nodes[name], label=quoted(_output_size(layer) if label_edges else "")))
    return graph


def draw_net(
    caffe_net: Any, rankdir: str = "LR", ext: str = "png", phase: int | None = None, display_lrm: bool = False
) -> bytes:
    """The drawing in one of Graphviz's formats, or with "raw" its DOT source, which needs no Graphviz."""
    return render(get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm), ext)


def draw_net_to_file(
    caffe_net: Any, filename: FilePath, rankdir: str = "LR", phase: int | None = None, display_lrm: bool = False
) -> None:
    """Save the drawing in the format that the file's extension names."""
    save(get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm), filename)


def _layers(net: Any, phase: int | None) -> list[Any]:
    if getattr(net, "DESCRIPTOR", None) is None or net.DESCRIPTOR.name != "NetParameter":
        raise ModelError(f"drawing takes a caffe_pb2.NetParameter, not a {type(net).__name__}")
    if phase not in (None, caffe_pb2.TRAIN, caffe_pb2.TEST):
        raise ModelError(f"phase is {phase!r}; it must be caffelite.TRAIN, caffelite.TEST or None")
    if net.layers:
        net = copy.deepcopy(net)
        upgrade(Prototxt(net, f"net {net.name!r}", [0] * (len(net.layers) + len(net.layer))))
    return [layer for layer in net.layer if phase is None or _may_run_in(phase, layer)]


def _may_run_in(phase: int, layer: Any) -> bool:
    """At some level and stage."""
    if layer.include and layer.exclude:
        raise ModelError(f"layer {layer.name!r} ({layer.type}): give include rules or exclude rules, not both")
    if layer.include:
        return any(rule.phase == phase or not rule.HasField("phase") for rule in layer.include)
    return not any(rule == type(rule)(phase=phase) for rule in layer.exclude)


def _description(layer: Any) -> list[str]:
    if layer.type in CONVOLUTIONS:
        return [layer.name, f"({layer.type})", *_window_lines(layer.convolution_param)]
    if layer.type == "Pooling":
        pooling = layer.pooling_param
        window = ["global"] if pooling.global_pooling else _window_lines(pooling)
        return [layer.name, f"({enum_name(pooling, 'pool')} Pooling)", *window]
    return [layer.name, f"({layer.type})"]


def _window_lines(settings: Any) -> list[str]:
    return [f"{field.replace('_', ' ')}: {' x '.join(map(str, sizes))}" for field, sizes in window_of(settings).items()]


def _output_size(layer: Any) -> str:
    if layer.type in CONVOLUTIONS:
        return str(layer.convolution_param.num_output)
    if layer.type == "InnerProduct":
        return str(layer.inner_product_param.num_output)
    return f"Batch {layer.data_param.batch_size}" if layer.type == "Data" else ""
