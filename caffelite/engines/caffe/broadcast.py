"""Axpy, Bias, and every Scale but the one with a learnt factor for each channel."""

from ... import ops
from ...devices.formats import Array, Extent, Format
from ...devices.launch import Launch
from ..kernel import Operands, Setting, TunedKernel
from .channels import Coefficients
from .teams import Sets, Teams


class BroadcastKernel(TunedKernel):
    op: ops.Broadcast

    def __init__(self, op: ops.Broadcast, setting: Setting) -> None:
        super().__init__(op, setting)
        small = op.factor, op.bias
        # Bottoms that span every axis lie as x does, whichever way that is.
        self._alike = op.axes == len(op.shape) and not any(each and each.learnt for each in small)
        sets = Sets.of(op.shape, op.axis, op.axes, self.channels_last and not self._alike)
        self.channels_last &= sets is not None
        self._teams = Teams(sets or Sets(1, *Extent.around(op.shape, op.axis, op.axes)), self.element)
        self._format = self.plain.with_channels_last(op.shape) if self.channels_last else self.plain
        self._types = tuple(self._format_of(each).element for each in small)

    def _format_of(self, operand: ops.Operand | None) -> Format:
        return self.wide if operand is None or operand.learnt else self._format if self._alike else self.plain

    def _read(self, io: Operands, operand: ops.Operand | None) -> Array:
        if operand is None:
            return None
        return io.read((io.params if operand.learnt else io.bottom)[operand.at].data, self._format_of(operand))

    def _diff(self, io: Operands, at: int | None, format: Format) -> Array:
        return io.write(io.bottom[at].diff, format) if at is not None and io.propagate_down[at] else None

    def _gradient(self, io: Operands, operand: ops.Operand | None) -> tuple[Array, bool]:
        if operand is None:
            return None, False
        if operand.learnt:
            return io.gradient(operand.at, self.wide), True
        return self._diff(io, operand.at, self._format_of(operand)), False

    def forward(self, io: Operands) -> list[Launch]:
        op, after = self.op, Coefficients(activation=self.op.activation)
        x, addend = (None if at is None else io.read(io.bottom[at].data, self._format) for at in (op.x, op.addend))
        arrays = self._read(io, op.factor), self._read(io, op.bias), x, addend, io.write(io.top[0].data, self._format)
        variant = *self._types, addend is not None, op.gated, after.rectifier
        return self._teams.launches(io, __file__, "broadcast", variant, 0, after.arguments[1], *arrays)

    def backward(self, io: Operands) -> list[Launch]:
        op, dy = self.op, io.read(io.top[0].diff, self._format)
        of_factor, of_bias = self._gradient(io, op.factor), self._gradient(io, op.bias)
        x = None if of_factor[0] is None else io.read(io.bottom[op.x].data, self._format)
        diffs = [self._diff(io, at, self._format) for at in (op.x, op.addend)]
        sums, variant = 0 if x is None and of_bias[0] is None else 2, (*self._types, x is not None)
        arguments = self._read(io, op.factor), x, dy, *of_factor, *of_bias, *diffs
        return self._teams.launches(io, __file__, "broadcast_backward", variant, sums, *arguments)
