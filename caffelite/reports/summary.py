"""A net's shapes, parameters, FLOPs, memory and engines, as a table or in one line."""

import math
from collections.abc import Iterable, Sequence

from .. import ops
from ..devices import cuda
from ..devices.formats import PRECISIONS, Shape
from ..plan.node import Node
from ..plan.plan import Plan
from ..proto import caffe_pb2
from .tables import named_rows, printable

_BLOBS_NAMED = 4


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def heading(plan: Plan) -> str:
    device = f"GPU ({cuda.chip().name})" if plan.gpu else "CPU"
    name, phase = printable(plan.graph.name or "net"), caffe_pb2.Phase.Name(plan.graph.phase)
    return f"{name}: {phase}, {device}, {plan.graph.precision}"


def _short(count: float, units: Sequence[str] = ("", "k", "M", "G", "T", "P")) -> str:
    """Three digits at most."""
    for unit in units:
        if count < 999.5 or unit == units[-1]:
            break
        count /= 1000
    return f"{count:.{int(count < 9.95 and unit != units[0])}f}{unit}" if count else "-"


def _bytes(count: int) -> str:
    return _short(count, ("B", "kB", "MB", "GB", "TB"))


def flops(node: Node) -> int:
    """Of a forward pass. A multiply-add is two; other layers count one for each value of their largest blob."""
    if node.array_layer and (own := node.array_layer.flops(*node.blobs())) is not None:
        return int(own)
    op = node.op()
    gemm = op.gemm if isinstance(op, ops.ProjectedLoss) else op
    if isinstance(gemm, ops.Gemm):
        return 2 * gemm.rows * gemm.inputs * gemm.outputs
    if isinstance(op, ops.Conv):
        return 2 * len(node.top) * op.batch * math.prod(op.window.output) * node.params[0].count
    if isinstance(op, ops.Pool):
        return node.top[0].count * math.prod(op.window.kernel)
    if not (node.array_layer and node.bottom) or node.traits.moves or op == ops.Sum((1.0,)):
        return 0
    return max(value.count for value in node.bottom + node.top)


def _top_bytes(plan: Plan, node: Node) -> int:
    element = PRECISIONS[node.precision]
    size = (element if plan.gpu and node.planned and not node.exact else element.wide).size
    new = (value for at, value in enumerate(node.top) if at not in node.replaces and node.traits.role != "fork")
    return size * sum(value.count for value in new)


def _parameter_count(plan: Plan) -> int:
    return sum(parameter.value.count for parameter in plan.graph.parameters.distinct)


def summary(plan: Plan) -> str:
    graph, choices = plan.graph, plan.choices()
    nodes = graph.written_nodes()
    names, rows = [("layer", "type")], [("output", "params", "FLOPs", "memory", "engine")]
    for node in nodes:
        owned = sum(value.count for value, own in zip(node.params, graph.parameters.owned(node)) if own)
        first, *others = [shape_text(value.shape) for value in node.top] or ["-"]
        engine = "-" if node.traits.role == "input" else choices[node].engine + "!" * bool(choices[node].fallback)
        names += [(node.name, node.layer.type), *((f"  {name}", "") for name in node.top_names[1:])]
        rows.append((first, _short(owned), _short(flops(node)), _bytes(_top_bytes(plan, node)), engine))
        rows += [(shape, "", "", "", "") for shape in others]
    parameters, blobs = _parameter_count(plan), sum(_top_bytes(plan, node) for node in nodes)
    work = sum(map(flops, nodes))
    names.append(("total", ""))
    rows.append(("", _short(parameters), _short(work), _bytes(blobs), ""))

    widths = [max(map(len, column)) for column in zip(*rows)]
    rests = [" " + " ".join([a.ljust(widths[0]), *map(str.rjust, row[:3], widths[1:]), row[3]]) for a, *row in rows]
    header, *lines, total = named_rows(names, rests)
    rule, weights = "-" * len(header), _bytes(parameters * graph.parameters.data.element.size)
    notes = [f"{len(nodes)} layers, {parameters:,} parameters" + f" ({weights})" * bool(parameters)]
    if any(choice.fallback for choice in choices.values()):
        notes.append("! in place of the engine that was asked for; net.explain() says why")
    return "\n".join([heading(plan), header, rule, *lines, rule, total, *notes])


def one_line(plan: Plan, kind: str) -> str:
    def listed(names: Iterable[str]) -> str:
        items = [f"{printable(name)} {shape_text(plan.graph.named[name].shape)}" for name in names]
        return ", ".join(items[:_BLOBS_NAMED] + ["..."] * (len(items) > _BLOBS_NAMED)) or "nothing"

    nodes = plan.graph.written_nodes()
    sources = (name for node in nodes if not node.bottom and not node.params for name in node.top_names)
    return (
        f"<{kind} {plan.graph.name!r}, {caffe_pb2.Phase.Name(plan.graph.phase)}, {plan.graph.precision}: "
        f"{len(nodes)} layers, {_parameter_count(plan):,} parameters; "
        f"{listed(sources)} -> {listed(plan.graph.outputs)}>"
    )
