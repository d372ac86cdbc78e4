"""Runs of layers that one kernel can replace. The kernel runs in the last layer's place.

A run is fused only if nobody can see the values inside it: `keep` drops them, or an in-place layer takes their name.
"""

import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from .. import ops
from ..blob import Value
from ..engines.operands import Operands
from .node import Node

_ORDER = "head", "norm", "scale", "add", "activation", "fork"


@dataclass(frozen=True, eq=False)
class Fusion:
    parts: dict[str, Node]  # in the net's order
    often_unfused: ClassVar[bool] = False  # no CPU engine takes it, so the values inside it need memory like any others
    needs_own_forward: ClassVar[bool] = False  # its backward pass reads what only its own forward pass saves

    @property
    def first(self) -> Node:
        return next(iter(self.parts.values()))

    @property
    def last(self) -> Node:
        return next(reversed(self.parts.values()))

    @property
    def owner(self) -> Node:
        """The layer whose kernel it is."""
        return self.parts.get("loss", self.first)

    @property
    def inner(self) -> list[Value]:
        return [value for node in self.parts.values() if node is not self.last for value in node.top]

    @property
    def bottom(self) -> list[Value]:
        return [value for node in self.parts.values() for value in node.bottom if value not in self.inner]

    @property
    def top(self) -> list[Value]:
        return self.last.top

    @property
    def reread(self) -> list[Value]:
        """What its backward pass reads, whether or not the layers' own would."""
        return self.bottom[:1]

    @property
    def propagate_down(self) -> list[bool]:
        pairs = (pair for node in self.parts.values() for pair in zip(node.bottom, node.propagate_down))
        return [wanted for value, wanted in pairs if value not in self.inner]

    @property
    def refilled(self) -> list[Node]:
        """The layers whose tops it skips, though a backward pass that is not fused would need them."""
        return [self.first] if "norm" in self.parts or "softmax" in self.parts else []

    def operands(self, io: Operands) -> Operands:
        """From those with the owner's parameters and saved values."""
        return io

    def op(self) -> ops.Op | None:
        """None if the layers do not fit together at their current shapes."""
        raise NotImplementedError


class LossFusion(Fusion):
    """A log-softmax, and the NLLLoss or KLDivLoss that takes its output."""

    @property
    def bottom(self) -> list[Value]:
        return [self.first.bottom[0], *self.last.bottom[1:]]

    @property
    def propagate_down(self) -> list[bool]:
        reaches_logits = self.last.propagate_down[0] and self.first.runs_backward
        return [reaches_logits, *self.last.propagate_down[1:]]

    def op(self) -> ops.Op | None:
        softmax, loss = self.first.op(), self.last.op()
        assert isinstance(softmax, ops.Softmax) and isinstance(loss, ops.SoftmaxLoss)
        return replace(loss, from_logits=True) if softmax.axis == loss.axis else None


class ChainFusion(Fusion):
    """Some of: Convolution or InnerProduct, BatchNorm, Scale, a sum of two, a ReLU of some kind, and a Split."""

    def op(self) -> ops.Op | None:
        found, shape = {role: node.op() for role, node in self.parts.items()}, self.last.top[0].shape
        head, norm, activation = found.get("head"), found.get("norm"), found.get("activation")
        assert isinstance(norm, ops.Norm | None) and isinstance(activation, ops.Pointwise | ops.PReLU | None)
        if None in found.values():  # at these shapes, a layer has only its plain maths
            return None
        if len(shape) < 2 or any(op.axis != 1 for op in found.values() if isinstance(op, ops.AxisOp)):
            return None
        epilogue = ops.Epilogue(norm, "scale" in found, "add" in found, activation, "fork" in found)
        if not isinstance(head, ops.Conv | ops.Gemm):
            return ops.Chain(shape, 1, epilogue)
        spatial_axes = len(head.window.kernel) if isinstance(head, ops.Conv) else 0
        return replace(head, epilogue=epilogue) if len(shape) == 2 + spatial_axes else None


def role_of(node: Node) -> str | None:
    match node.op():
        case ops.Conv() | ops.Gemm() if len(node.bottom) == 1:
            return "head"
        case ops.Norm():
            return "norm"
        case ops.Scale():
            return "scale"
        case ops.Sum(coefficients=(1, 1)):
            return "add"
        case ops.Pointwise(function="ReLU" | "ReLU6"):
            return "activation"
        case ops.PReLU() if not node.runs_backward:
            return "activation"
        case ops.Fork(reshapes=False) if node.runs_backward and len(node.top) == 2 and not any(node.loss_weights):
            return "fork"
    return None


@dataclass(frozen=True)
class Wiring:
    """What the search needs to know of a graph."""

    nodes: Sequence[Node]
    producer: Mapping[Value, Node]
    consumer: Mapping[Value, Node]
    name_of: Mapping[Value, str]
    dropped: Container[Value]
    renamed: Container[Value]  # a later value has its name

    @functools.cached_property
    def _stages(self) -> list[int]:
        return list(itertools.accumulate(node.cuts_pass for node in self.nodes))

    def planned_together(self, first: Node, last: Node) -> bool:
        return not first.cuts_pass and self._stages[first.index] == self._stages[last.index]

    def run_alike(self, first: Node, value: Value, last: Node) -> bool:
        """Whether its writer and its reader share a stage, and either pass its diff back or have no backward pass."""
        passes_diff = last.runs_backward and last.propagate_down[last.bottom.index(value)]
        return self.planned_together(first, last) and first.runs_backward == last.runs_backward == passes_diff

    def is_hidden(self, value: Value, first: Node) -> bool:
        """Whether a kernel that starts at `first` may write neither its data nor its diff.

        Users see each name's last data, and the diff of its first value that gets one.
        """
        shows_bottom = first.propagate_down[0] and self.name_of[value] == self.name_of[first.bottom[0]]
        return value in self.dropped or (value in self.renamed and (shows_bottom or not first.runs_backward))


Finder = Callable[[Node, Wiring, Container[Node]], Fusion | None]  # a fusion that starts there, without those layers


def _may_follow(parts: dict[str, Node], role: str | None, node: Node, wiring: Wiring) -> bool:
    (first_role, first), (last_role, last) = next(iter(parts.items())), next(reversed(parts.items()))
    value, op = last.top[0], node.op()
    if role is None or _ORDER.index(role) <= _ORDER.index(last_role) or not wiring.planned_together(last, node):
        return False
    if not (value in wiring.dropped or value in wiring.renamed) or any(last.loss_weights):
        return False
    if role == "add" and any(wiring.producer[other].index > last.index for other in node.bottom):
        return False  # the branch that ends later takes the sum
    if not (first.runs_backward or node.runs_backward):
        return not (isinstance(op, ops.Norm) and op.batch_statistics)  # those cannot be folded
    if not (first.runs_backward and node.runs_backward and node.propagate_down[node.bottom.index(value)]):
        return False
    if first_role == "head":  # its kernel writes the gradient between the two
        return role == "activation"
    return wiring.is_hidden(value, first)


def chain(first: Node, wiring: Wiring, taken: Container[Node]) -> Fusion | None:
    role = role_of(first)
    if role in (None, "activation", "fork"):
        return None
    parts, last = {str(role): first}, first
    while (node := wiring.consumer.get(last.top[0])) and node not in taken:
        if not _may_follow(parts, role := role_of(node), node, wiring):
            break
        parts[str(role)] = last = node
    return ChainFusion(parts) if len(parts) > 1 else None


def loss(first: Node, wiring: Wiring, taken: Container[Node]) -> Fusion | None:
    softmax = first.op()
    if not isinstance(softmax, ops.Softmax) or softmax.algorithm != "LOG" or first.top[0] not in wiring.dropped:
        return None
    last = wiring.consumer.get(first.top[0])
    if last is None or last in taken or last.bottom[0] is not first.top[0] or not wiring.planned_together(first, last):
        return None
    op = last.op()
    return (
        LossFusion({"softmax": first, "loss": last}) if isinstance(op, ops.SoftmaxLoss) and not op.from_logits else None
    )


def find_fusions(wiring: Wiring, *finders: Finder) -> dict[Node, Fusion]:
    """By each of their nodes. Each finder has the layers that those before it left."""
    fusions: dict[Node, Fusion] = {}
    for find, node in itertools.product(finders, wiring.nodes):
        if node not in fusions and (fusion := find(node, wiring, fusions)):
            fusions |= dict.fromkeys(fusion.parts.values(), fusion)
    return fusions
