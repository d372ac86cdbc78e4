"""The drawing for the command and for notebooks: layers are boxes, and blobs the edges between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pydot

from ..devices.formats import Shape
from ..errors import CaffeliteError
from ..plan.plan import Plan
from ..proto.schema import enum_name
from .graphviz import CONVOLUTIONS, direction, quoted, render, window_of
from .summary import shape_text

_MOST_IN_A_NOTEBOOK = 2000  # layers; beyond them Graphviz takes too long for a cell's result
_COLOURS = {"NUMPY": "#E8E8E8", "NUMBA": "#CFE3F7", "CAFFE": "#FDE2B8", "CUDNN": "#CDEBC5", "FUSED": "#E6D3F2"}
_FONT = {"fontname": "Helvetica", "fontsize": "11"}


class Item(NamedTuple):
    """A layer. One that has not been built has no shapes and no engine."""

    param: Any
    bottoms: Sequence[str]
    shapes: Sequence[Shape] = ()
    engine: str = ""


def items_of(plan: Plan) -> list[Item]:
    graph, choices = plan.graph, plan.choices()
    return [
        Item(
            node.param,
            [graph.name_of[graph.origin(value)] for value in node.bottom],
            [value.shape for value in node.top],
            "" if node.traits.role == "input" else choices[node].engine,
        )
        for node in graph.written_nodes()
    ]


def _kind(param: Any) -> str:
    """Such as "Convolution 3x3 /2"."""
    if param.type == "Pooling":
        kind, settings = f"{enum_name(param.pooling_param, 'pool')} Pooling", param.pooling_param
        if settings.global_pooling:
            return f"global {kind}"
    elif param.type in CONVOLUTIONS:
        kind, settings = param.type, param.convolution_param
    else:
        return param.type
    kernel, stride = (window_of(settings)[field] for field in ("kernel_size", "stride"))
    steps = f" /{shape_text(tuple(stride))}" if set(stride) != {1} else ""
    return f"{kind} {shape_text(tuple(kernel) * (2 if len(kernel) == 1 else 1))}{steps}"


def _marked(text: str, item: Item) -> str:
    return f"{text} [{item.engine}]" if item.engine else text


def _add_net(graph: pydot.Graph, items: Sequence[Item], prefix: str) -> None:
    """A layer that works in place joins the box before it, unless another layer has read that box's top."""
    boxes: dict[str, tuple[list[str], str]] = {}
    unread: dict[str, None] = {}
    made: dict[str, tuple[str, list[str]]] = {}  # for each blob, its box and its edges' label
    for number, item in enumerate(items):
        name, tops, box = item.param.name, list(item.param.top), f"{prefix}{number}"
        if len(tops) == 1 and tops == list(item.bottoms) and tops[0] in unread and len(made[tops[0]][1]) < 2:
            boxes[made[tops[0]][0]][0].append(_marked(f"+ {name}: {_kind(item.param)}", item))
            continue
        boxes[box] = [name, _marked(_kind(item.param), item)], _COLOURS.get(item.engine, "white")
        for bottom in filter(made.__contains__, item.bottoms):
            unread.pop(bottom, None)
            graph.add_edge(pydot.Edge(made[bottom][0], box, label=quoted(*(f" {line}" for line in made[bottom][1]))))
        for at, top in enumerate(tops):
            # Where a layer has several tops, the edge says which it is.
            made[top] = box, [top] * (len(tops) > 1) + [shape_text(shape) for shape in item.shapes[at : at + 1]]
            unread[top] = None
    for box, (lines, colour) in boxes.items():
        graph.add_node(pydot.Node(box, label=quoted(*lines), fillcolor=colour))
    for number, top in enumerate(unread):
        end, (box, label) = f"{prefix}output{number}", made[top]
        graph.add_node(pydot.Node(end, label=quoted(top), shape="ellipse", fillcolor="white"))
        graph.add_edge(pydot.Edge(box, end, label=quoted(*(f" {line}" for line in label if line != top))))


def diagram(name: str, nets: dict[str, Sequence[Item]], rankdir: str = "TB") -> pydot.Dot:
    """Several nets are drawn side by side, under their keys."""
    spacing = {"nodesep": "0.25", "ranksep": "0.25", "labelloc": "t", "fontname": "Helvetica"}
    graph = pydot.Dot(quoted(name or "Net"), rankdir=direction(rankdir), label=quoted(name), **spacing)
    graph.set_node_defaults(shape="box", style='"filled,rounded"', color='"#666666"', **_FONT)
    graph.set_edge_defaults(color='"#666666"', arrowsize="0.7", **_FONT)
    for number, (title, items) in enumerate(nets.items()):
        part = pydot.Subgraph(f"cluster_{number}", label=quoted(title)) if len(nets) > 1 else graph
        _add_net(part, items, f"net{number}_")
        if isinstance(part, pydot.Subgraph):
            graph.add_subgraph(part)
    return graph


def notebook_svg(plan: Plan) -> str | None:
    """None makes a notebook show the repr, as it should without Graphviz."""
    if len(plan.graph.nodes) > _MOST_IN_A_NOTEBOOK:
        return None
    try:
        return render(diagram(plan.graph.name, {"": items_of(plan)}), "svg").decode()
    except CaffeliteError:
        return None
