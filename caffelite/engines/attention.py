"""Where an attention kernel finds each head's values, whether q, k and v have a blob each or share one."""

from typing import NamedTuple

from .. import ops
from ..devices.formats import Array, Shape
from .kernel import Operands, TunedKernel


class Heads(NamedTuple):
    buffer: Array  # flat, from the first value on
    shape: Shape  # (batch, heads, steps, depth)
    strides: Shape  # in values


def head_layout(op: ops.Attention, steps: int, packed: bool) -> tuple[Shape, Shape]:
    """The shape and the strides."""
    row = op.heads * op.depth * (3 if packed else 1)
    return (op.batch, op.heads, steps, op.depth), (steps * row, op.depth, row, 1)


class AttentionOperands:
    def __init__(self, kernel: TunedKernel, io: Operands) -> None:
        self._op: ops.Attention = kernel.op
        self._io, self._plain, self._wide = io, kernel.plain, kernel.wide

    def _role(self, at: int, buffer: Array) -> Heads:
        op = self._op
        first = at * op.heads * op.depth * op.packed
        return Heads(buffer[first:], *head_layout(op, op.keys if at else op.queries, op.packed))

    def _bottoms(self) -> list[int]:
        return [0, 0, 0] if self._op.packed else [0, 1, 2]

    def inputs(self) -> list[Heads]:
        """q, k and v."""
        io = self._io
        return [self._role(at, io.read(io.bottom[own].data, self._plain)) for at, own in enumerate(self._bottoms())]

    def gradients(self) -> list[Heads | None]:
        """Theirs, or None where nobody needs one."""
        io = self._io
        return [
            self._role(at, io.write(io.bottom[own].diff, self._plain)) if io.propagate_down[own] else None
            for at, own in enumerate(self._bottoms())
        ]

    def like_top(self, buffer: Array) -> Heads:
        return Heads(buffer, *head_layout(self._op, self._op.queries, packed=False))

    def mask(self) -> Array:
        """Flat and wide, or None."""
        return self._io.read(self._io.bottom[-1].data, self._wide) if self._op.mask else None
