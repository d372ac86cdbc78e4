"""Short runs of inference steps on images, in which only the next step reads each top.

An engine may take a band of the picture through a whole run, so none of the run's blobs shares memory with another.
A run has at most one sliding window besides a first layer's, and ends with the first product after any other step.
"""

from collections.abc import Iterator, Mapping, Sequence

from .. import ops
from .fusion import ChainFusion, Fusion, Wiring
from .node import Node

_LONGEST = 4
_MOST_PLANES = 4  # in a net's own input


def _steps(wiring: Wiring, fusions: Mapping[Node, Fusion]) -> Iterator[Sequence[Node]]:
    """The layers of each, in the order in which they run."""
    for node in wiring.nodes:
        if (fusion := fusions.get(node)) is None:
            yield [node]
        elif node is fusion.last:
            yield list(fusion.parts.values())


def _kind(step: Sequence[Node], fusions: Mapping[Node, Fusion]) -> str:
    if len(step[0].bottom) != 1 or len(step[-1].top) != 1 or any(node.runs_backward for node in step):
        return ""
    match op := step[0].op():
        case ops.Conv(transposed=False) if op.channels <= _MOST_PLANES:
            return "stem"
        case ops.Conv(transposed=False) if set(op.window.kernel) == {1}:
            return "product"
        case ops.Conv(transposed=False) if op.groups > 2:
            return "window"
        case ops.Pool():
            return "window"
        case ops.LRN() | ops.Shuffle():
            return "map"
    return "map" if isinstance(fusions.get(step[0]), ChainFusion) and isinstance(op, ops.Norm | ops.Scale) else ""


def _may_follow(kinds: Sequence[str], kind: str) -> bool:
    if kind in ("", "stem") or "" in kinds or len(kinds) == _LONGEST or kind == "window" in kinds:
        return False
    if kinds[-1] == "product":
        return kind != "product" and set(kinds) <= {"stem", "product"}
    return True


def find_relays(wiring: Wiring, fusions: Mapping[Node, Fusion]) -> list[list[Sequence[Node]]]:
    runs: list[list[Sequence[Node]]] = []
    for step in _steps(wiring, fusions):
        run = runs[-1] if runs else None
        if (
            run
            and _may_follow([_kind(each, fusions) for each in run], _kind(step, fusions))
            and (value := run[-1][-1].top[0]) is step[0].bottom[0]
            and value in wiring.dropped
            and wiring.planned_together(run[0][0], step[-1])
        ):
            run.append(step)
        else:
            runs.append([step])
    return [run for run in runs if len(run) > 1]
