"""Runs of layers that one kernel can replace: a log-softmax with the NLLLoss or KLDivLoss that takes its output."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from .. import ops
from ..blob import Value
from .node import Node


@dataclass(frozen=True)
class Fusion:
    """The kernel runs in the loss's place, on the log-softmax's bottom. The value between them is never written."""

    first: Node
    last: Node

    def op(self) -> ops.Op | None:
        """None if the two layers' axes differ at their current shapes."""
        softmax, loss = self.first.op(), self.last.op()
        assert isinstance(softmax, ops.Softmax) and isinstance(loss, ops.SoftmaxLoss)
        return replace(loss, from_logits=True) if softmax.axis == loss.axis else None

    @property
    def bottom(self) -> list[Value]:
        return [self.first.bottom[0], *self.last.bottom[1:]]

    @property
    def propagate_down(self) -> list[bool]:
        reaches_logits = self.last.propagate_down[0] and self.first.runs_backward
        return [reaches_logits, *self.last.propagate_down[1:]]


def find_fusions(
    nodes: Sequence[Node], producer: Mapping[Value, Node], dropped: Collection[Value]
) -> dict[Node, Fusion]:
    """By either of their nodes."""
    fusions = {}
    for last in nodes:
        loss = last.op()
        if not isinstance(loss, ops.SoftmaxLoss) or loss.from_logits or last.bottom[0] not in dropped:
            continue
        first = producer[last.bottom[0]]
        softmax = first.op()
        planned_together = all(node.planned for node in nodes[first.index : last.index])
        if isinstance(softmax, ops.Softmax) and softmax.algorithm == "LOG" and planned_together:
            fusions[first] = fusions[last] = Fusion(first, last)
    return fusions
