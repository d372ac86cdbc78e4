"""What follows from the graph alone: who needs gradients, which values are labels, and what may be overwritten."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from ..blob import Value
from ..engines.kernel import Operands
from ..errors import ModelError
from .fusion import Fusion
from .node import Node


class Ends(NamedTuple):
    """Names of blobs, for a caller that starts the backward pass with gradients of its own."""

    sources: Set[str]  # these need a gradient, as if they were learnt
    targets: Set[str]  # and these are given one, as if they were losses


def find_gradients(nodes: Sequence[Node], force_backward: bool, ends: Ends | None = None) -> None:
    """Caffe's rule: a layer runs backward if it lies between something learnt and a loss."""
    named = {name: value for node in nodes for name, value in zip(node.top_names, node.top)}
    after_learning, under_loss = ({named[name] for name in names} for names in ends or ((), ()))
    for node in nodes:
        varies = [value in after_learning for value in node.bottom]
        node.propagate_down = list(node.param.propagate_down) or varies
        node.runs_backward = any(varies) or any(node.learns)
        if node.runs_backward:
            after_learning.update(node.top)
        if any(node.param.propagate_down[at] for at in node.traits.labels if at < len(node.param.propagate_down)):
            raise ModelError(f"{node.place}: propagate_down is true for its labels, which have no gradient")

    cut_off: set[Value] = set()
    for node in reversed(nodes):
        feeds_loss = any(weight or value in under_loss for value, weight in zip(node.top, node.loss_weights))
        if feeds_loss:
            under_loss.update(node.bottom)
        if not feeds_loss or (node.runs_backward and cut_off.issuperset(node.top)):
            node.runs_backward, node.propagate_down = False, [False] * len(node.bottom)
        cut_off.update(value for value, wanted in zip(node.bottom, node.propagate_down) if not wanted)

    for node in nodes:
        traits = node.traits
        if force_backward:
            node.runs_backward, node.propagate_down = True, [True] * len(node.bottom)
            node.learns = [not traits.is_statistic(at) for at in range(len(node.params))]
        gets_none = traits.labels + traits.shape_only
        node.propagate_down = [wanted and at not in gets_none for at, wanted in enumerate(node.propagate_down)]
        node.runs_backward &= traits.tops_with_gradient > 0 and (any(node.propagate_down) or any(node.learns))


def find_labels(nodes: Sequence[Node]) -> None:
    """Mark every layer that labels pass through: bfloat16 would change 494 of the labels from 0 to 999."""
    labels: set[Value] = set()
    for node in reversed(nodes):
        # What a layer without a gradient picks or counts is exact, whatever it picks from.
        node.exact = not labels.isdisjoint(node.top[: node.traits.tops_with_gradient])
        read = ((at, value) for at, value in enumerate(node.bottom) if at not in node.traits.shape_only)
        labels.update(value for at, value in read if node.exact or at in node.traits.labels)


def find_lanes(nodes: Sequence[Node]) -> None:
    """Each branch after a Split takes the next lane, and a layer that joins branches takes the lowest of theirs."""
    lanes: dict[Value, int] = {}
    for node in nodes:
        node.lane = min((lanes[value] for value in node.bottom), default=0)
        branches = node.traits.role == "fork"
        lanes |= {value: (node.lane + at * branches) % Operands.LANES for at, value in enumerate(node.top)}


def share_memory(
    nodes: Sequence[Node], producer: Mapping[Value, Node], fusions: Mapping[Node, Fusion], dropped: Set[Value]
) -> None:
    """Let a Split's tops be its bottom, and an in-place layer overwrite whatever no backward pass will read.

    Between two blobs that nobody sees, any layer that could run in place does so with its diffs.
    """

    def backward_reads(node: Node, side: str) -> bool:
        fusion = fusions.get(node)
        if fusion and fusion.first is node and side == "bottom" and fusion.last.runs_backward:
            return True
        return node.runs_backward and node.traits.backward_reads in (side, "both")

    for node in nodes:
        if node.traits.role == "fork":
            for value in node.top:
                value.data = node.bottom[0].data
        elif node.traits.overwrites:
            old, new, writer = node.bottom[0], node.top[0], producer[node.bottom[0]]
            needed = backward_reads(node, "bottom") or backward_reads(writer, "top") or writer.traits.role == "fork"
            if (in_place := node.replaces.get(0) is old) and not needed:
                new.data = old.data
            unseen = in_place or {old, new} <= dropped
            # A loss weight is kept in the diff. And a layer that passes nothing down must leave zeros below it.
            if unseen and not node.loss_weights[0] and node.runs_backward and node.propagate_down[0]:
                new.diff = old.diff
