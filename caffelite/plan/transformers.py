"""The runs of layers in a transformer that one kernel can replace."""

from collections.abc import Container
from dataclasses import dataclass, replace

from .. import ops
from ..blob import Value
from ..engines.operands import Operands
from .fusion import Finder, Fusion, Wiring
from .node import Node

_FEWEST_CLASSES = 1024
_ALIGNED_CLASSES = 8  # a multiple of this gives tensor cores the rows that they want


class PackedAttention(Fusion):
    """A Slice into q, k and v, and the attention that takes them, which then works inside the whole."""

    @property
    def owner(self) -> Node:
        return self.last

    @property
    def refilled(self) -> list[Node]:
        return [self.first]

    def op(self) -> ops.Op | None:
        join, attention = self.first.op(), self.last.op()
        assert isinstance(join, ops.Join) and isinstance(attention, ops.Attention)
        return replace(attention, packed=True) if join.axis == 2 else None


def _links(first: Node, value: Value, last: Node, wiring: Wiring) -> bool:
    return value in wiring.dropped and wiring.run_alike(first, value, last) and not any(first.loss_weights)


def packed_attention(join: Node, wiring: Wiring, taken: Container[Node]) -> Fusion | None:
    if not isinstance(join.op(), ops.Join) or len(join.top) != 3:
        return None
    node = wiring.consumer.get(join.top[0])
    if node is None or not isinstance(node.op(), ops.Attention) or node.bottom[:3] != join.top:
        return None
    unseen = all(_links(join, value, node, wiring) for value in join.top)
    return PackedAttention({"slice": join, "head": node}) if unseen else None


def _scales_rows(node: Node, norm: Node) -> bool:
    scale, rows = node.op(), norm.op()
    assert isinstance(rows, ops.RowNorm)
    return isinstance(scale, ops.Scale) and not norm.params and scale.extent == (rows.rows, rows.width, 1)


class ResidualNorm(Fusion):
    """A LayerNorm or an RMSNorm, with any of: a sum and a Split before it, and a Scale after it.

    Splits with one top, as composites have, may lie anywhere among those.
    """

    @property
    def owner(self) -> Node:
        return self.parts["norm"]

    @property
    def inner(self) -> list[Value]:
        """The other values are written, or else die young."""
        return self.owner.top if "scale" in self.parts and self.owner.runs_backward else []

    @property
    def bottom(self) -> list[Value]:
        return self.first.bottom

    @property
    def propagate_down(self) -> list[bool]:
        return self.first.propagate_down

    @property
    def top(self) -> list[Value]:
        read_here = {value for node in self.parts.values() for value in node.bottom}
        forked = self.parts["fork"].top if "fork" in self.parts else []
        return [*self.last.top, *self.owner.bottom, *(value for value in forked if value not in read_here)]

    @property
    def reread(self) -> list[Value]:
        return self.owner.bottom if "scale" in self.parts else []

    @property
    def refilled(self) -> list[Node]:
        return [self.owner] if "scale" in self.parts else []

    def op(self) -> ops.Op | None:
        norm, parts = self.owner.op(), self.parts
        assert isinstance(norm, ops.RowNorm)
        if "scale" in parts and not _scales_rows(parts["scale"], self.owner):
            return None
        return replace(norm, add="add" in parts, fork="fork" in parts, scale="scale" in parts)


def _after(norm: Node, wiring: Wiring, taken: Container[Node]) -> dict[str, Node]:
    parts, last = dict[str, Node](), norm
    while (node := wiring.consumer.get(value := last.top[0])) and node not in taken:
        if last is norm and _scales_rows(node, norm):
            if not (wiring.is_hidden(value, norm) and wiring.run_alike(norm, value, node)) or any(norm.loss_weights):
                break
            parts["scale"] = last = node
        elif node.op() == ops.Fork() and len(node.top) == 1 and _links(last, value, node, wiring):
            parts[str(node.index)] = last = node
        else:
            break
    return parts


def _before(norm: Node, last: Node, wiring: Wiring, taken: Container[Node]) -> dict[str, Node]:
    parts, first = dict[str, Node](), norm
    while "add" not in parts and (node := wiring.producer[value := first.bottom[0]]) not in taken:
        readers = [wiring.consumer.get(other) for other in node.top if other is not value]
        if not _links(node, value, first, wiring):
            break
        if node.op() == ops.Sum((1, 1)):
            role = "add"
        elif node.op() != ops.Fork():
            break
        elif not readers:
            role = str(node.index)
        elif len(readers) == 1 and "fork" not in parts and readers[0] and readers[0].index > last.index:
            role = "fork"  # the kernel runs in the last layer's place, in time for that reader in both passes
        else:
            break
        parts, first = {role: node} | parts, node
    return parts


def residual_norm(norm: Node, wiring: Wiring, taken: Container[Node]) -> Fusion | None:
    if not isinstance(norm.op(), ops.RowNorm):
        return None
    parts = {"norm": norm} | _after(norm, wiring, taken)
    parts = _before(norm, list(parts.values())[-1], wiring, taken) | parts
    return ResidualNorm(parts) if len(parts) > 1 else None


@dataclass(frozen=True, eq=False)
class OddVocabulary(Fusion):
    """An InnerProduct and its SoftmaxWithLoss as an InnerProductSoftmaxLoss, which pads the rows of its logits."""

    gradients: tuple[Value, ...]  # that its forward pass saves
    needs_own_forward = True

    @property
    def refilled(self) -> list[Node]:
        return [self.first, self.last]

    def operands(self, io: Operands) -> Operands:
        head = self.first
        for value, like in zip(self.gradients, head.bottom + head.params):
            value.reshape((max(value.count, like.count),))  # passes that were bound for larger shapes still use it
        divisor, *others = io.saved
        io = replace(io, params=head.params, learns=head.learns, saved=[divisor, *self.gradients])
        io.skipped += [value.data for value in others]
        return io

    def op(self) -> ops.Op | None:
        gemm, loss = self.first.op(), self.last.op()
        assert isinstance(gemm, ops.Gemm) and isinstance(loss, ops.SoftmaxLoss) and isinstance(loss.targets, ops.Labels)
        # With fewer rows, saving the weights' gradient would cost more than the logits do.
        fits = loss.extent == (gemm.rows, gemm.outputs, 1) and gemm.rows >= gemm.inputs
        return ops.ProjectedLoss(gemm, loss.targets, loss.divisor) if fits else None


def odd_vocabulary(head: Node, wiring: Wiring, taken: Container[Node]) -> Fusion | None:
    gemm = head.op()
    if not isinstance(gemm, ops.Gemm) or gemm.outputs < _FEWEST_CLASSES or not gemm.outputs % _ALIGNED_CLASSES:
        return None
    node = wiring.consumer.get(logits := head.top[0])
    if node is None or node.bottom[0] is not logits or len(node.top) > 1 or not _links(head, logits, node, wiring):
        return None
    match node.op():
        case ops.SoftmaxLoss(targets=ops.Labels(), from_logits=True):
            return OddVocabulary({"head": head, "loss": node}, tuple(Value(logits.data.element) for _ in range(3)))
    return None


FINDERS: tuple[Finder, ...] = residual_norm, packed_attention, odd_vocabulary
