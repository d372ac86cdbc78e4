"""Dropout that stores no mask: the backward pass draws it again."""

from ... import ops
from ...devices.formats import FLOAT64, Array, Extent, Format
from ...devices.launch import Function, Launch, blocks_for
from ..kernel import Operands, TunedKernel

COUNT = Format(True, FLOAT64)


def next_mask(io: Operands) -> tuple[Launch, Array]:
    """Counts a mask, and saves its number last among the saved values."""
    number = io.write(io.saved[-1].data, COUNT)
    return Function(__file__, "next_mask", FLOAT64).over(1, io.update(io.carried[0].data, COUNT), number), number


class DropoutKernel(TunedKernel):
    op: ops.Dropout

    def _masked(self, io: Operands, number: Array, source: Array, target: Array) -> Launch:
        _, channels, inner = self.activation(io.top[0]).channels_last or Extent(1, 1, 1)
        packs, function = (
            blocks_for(io.top[0].count, self.element.per_pack),
            Function(__file__, "dropout", self.element),
        )
        return function.over(packs, channels, inner, self.op.threshold, self.op.factor, number, source, target)

    def forward(self, io: Operands) -> list[Launch]:
        format, (count, number) = self.activation(io.top[0]), next_mask(io)
        return [count, self._masked(io, number, io.read(io.bottom[0].data, format), io.write(io.top[0].data, format))]

    def backward(self, io: Operands) -> list[Launch]:
        format, number = self.activation(io.top[0]), io.read(io.saved[0].data, COUNT)
        return [self._masked(io, number, io.read(io.top[0].diff, format), io.write(io.bottom[0].diff, format))]
