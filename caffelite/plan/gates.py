"""The end of a squeeze-and-excite block, which one kernel can replace where no backward pass follows."""

from collections.abc import Container
from dataclasses import replace

from .. import ops
from ..blob import Value
from .fusion import Fusion, Wiring, role_of
from .node import Node


class Gate(Fusion):
    """A Broadcast, and some of: the Sigmoid that makes its factor, a sum of two, and a ReLU."""

    often_unfused = True

    @property
    def owner(self) -> Node:
        return self.parts["broadcast"]

    @property
    def bottom(self) -> list[Value]:
        """In the places that the Broadcast's have, and then the addend."""
        sigmoid, add = self.parts.get("sigmoid"), self.parts.get("add")
        own = [sigmoid.bottom[0] if sigmoid and value is sigmoid.top[0] else value for value in self.owner.bottom]
        return own + [value for value in (add.bottom if add else ()) if value not in self.inner]

    def op(self) -> ops.Op:
        op, activation = self.owner.op(), self.parts["activation"].op() if "activation" in self.parts else None
        assert isinstance(op, ops.Broadcast) and isinstance(activation, ops.Pointwise | None)
        addend = len(self.owner.bottom) if "add" in self.parts else op.addend
        return replace(op, addend=addend, gated="sigmoid" in self.parts, activation=activation)


def gate(node: Node, wiring: Wiring, taken: Container[Node]) -> Fusion | None:
    op, parts = node.op(), {"broadcast": node}
    if not isinstance(op, ops.Broadcast):
        return None

    def joins(first: Node, last: Node) -> bool:
        free = not any(each in taken or each.runs_backward for each in (first, last))
        return free and wiring.planned_together(first, last) and not any(first.loss_weights) and unseen(first.top[0])

    def unseen(value: Value) -> bool:
        return value in wiring.dropped or value in wiring.renamed

    if op.factor and not op.factor.learnt:
        before = wiring.producer[node.bottom[op.factor.at]]
        if before.op() == ops.Pointwise("Sigmoid") and joins(before, node):
            parts = {"sigmoid": before, **parts}
    for role in ["add"] * (op.addend is None) + ["activation"]:
        after = wiring.consumer.get(node.top[0])
        if after and role_of(after) == role and not after.params and joins(node, after):
            parts[role] = node = after
    return Gate(parts) if len(parts) > 1 else None
