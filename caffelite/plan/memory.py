"""When each blob outside `keep` is in use, so that its memory can serve others the rest of the time.

Time counts layers: up through the forward pass, and on down through the backward pass.
"""

from collections import defaultdict

from ..devices.tensor import Tensor
from .graph import Graph
from .node import Node

_SLACK = 1  # a weight gradient may still be running beside the next layer; more would cost VGG a gigabyte
_END = 2**31


def moment(node: Node, backward: bool) -> int:
    return _END - node.index if backward else node.index


def lives(graph: Graph, backward_once: bool) -> dict[Tensor, tuple[int, int]]:
    """They hold fused or not.

    With `backward_once`, what a backward pass reads lives only from its writer to its last reader. Otherwise it always
    lives, so that passes over any of the layers may come in any order.
    """
    nodes, fusions, dropped = graph.nodes, graph.fusions, graph.dropped
    moments: dict[Tensor, list[int]] = defaultdict(list)
    private: set[Tensor] = set()
    for node in nodes:
        fusion, reads = fusions.get(node), node.traits.backward_reads
        first, last = (fusion.first, fusion.last) if fusion else (node, node)
        back = [moment(last, True), moment(first, True) + _SLACK * bool(node.params)]
        for side, values in ("bottom", node.bottom), ("top", node.top):
            for value in values:
                moments[value.data] += first.index, last.index
                if value not in dropped or not node.planned:
                    private |= {value.data, value.diff}
                if not node.runs_backward:
                    continue
                # A Refill may need any of those, and a fused kernel needs some.
                refills = fusion and side == "bottom" and (fusion.often_unfused or value in fusion.reread)
                if reads in (side, "both") or refills:
                    moments[value.data] += back if backward_once else [0, _END + _SLACK]
                moments[value.diff] += back
                if value not in graph.fed:  # its diff must stay zeros
                    private.add(value.diff)
    for run in graph.relays:
        for value in (value for step in run for node in step for value in node.bottom + node.top):
            moments[value.data] += run[0][0].index, run[-1][-1].index
    for part, joint in graph.joints.items():  # from the innermost
        for inside, whole in (part.data, joint.whole.data), (part.diff, joint.whole.diff):
            if inside in moments:
                moments[whole] += min(moments[inside]), max(moments[inside])
    # What lies inside a fusion is rarely written at all, and gets memory only then.
    inner = {value for fusion in fusions.values() if not fusion.often_unfused for value in fusion.inner}
    used = {tensor for node in nodes for value in node.top if value not in inner for tensor in (value.data, value.diff)}
    return {
        tensor: (min(times), max(times))
        for tensor, times in moments.items()
        if tensor in used and tensor not in private
    }
