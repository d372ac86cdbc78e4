"""Activations and sums. They do not care about layout, so they keep the one in which their input arrives."""

from collections.abc import Sequence

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Function, Launch, blocks_for
from ..kernel import Kernel, Operands, Setting


class _FlatKernel(Kernel):
    def _packs(self, io: Operands) -> int:
        return blocks_for(io.bottom[0].count, self.element.per_pack)

    def _weighted_sum(
        self, io: Operands, weights: Sequence[float], terms: Sequence[Array], total: Array
    ) -> list[Launch]:
        """Two terms a launch, with the total so far as one of them."""
        function = Function(__file__, "weighted_sum", self.element, len(terms) > 1)
        so_far, launches = (weights[0], terms[0]), []
        for term in list(zip(weights, terms))[1:] or [so_far]:
            launches.append(function.over(self._packs(io), *so_far, *term, total))
            so_far = 1.0, total
        return launches


class PointwiseKernel(_FlatKernel):
    op: ops.Pointwise

    def _launch(self, io: Operands, name: str, *arrays: Array) -> list[Launch]:
        return [Function(__file__, name, self.element, self.op.function).over(self._packs(io), self.op.slope, *arrays)]

    def forward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.bottom[0])
        return self._launch(io, "activate", io.read(io.bottom[0].data, format), io.write(io.top[0].data, format))

    def backward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.bottom[0])
        y, dy = io.read(io.top[0].data, format), io.read(io.top[0].diff, format)
        return self._launch(io, "activate_backward", y, dy, io.write(io.bottom[0].diff, format))


class SumKernel(_FlatKernel):
    op: ops.Sum

    def forward(self, io: Operands) -> list[Launch]:
        if self.op.coefficients == (1,) and io.bottom[0].data is io.top[0].data:
            return []
        format = self.activation(io.bottom[0])
        terms = [io.read(value.data, format) for value in io.bottom]
        return self._weighted_sum(io, self.op.coefficients, terms, io.write(io.top[0].data, format))

    def backward(self, io: Operands) -> list[Launch]:
        format, launches = self.activation(io.bottom[0]), []
        dy = io.read(io.top[0].diff, format)
        for value, weight, wanted in zip(io.bottom, self.op.coefficients, io.propagate_down):
            if wanted:
                launches += self._weighted_sum(io, [weight], [dy], io.write(value.diff, format))
        return launches


class ForkKernel(_FlatKernel):
    def __init__(self, op: ops.Fork, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last &= not op.reshapes

    def backward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.bottom[0])
        terms = [io.read(value.diff, format) for value in io.top]
        return self._weighted_sum(io, [1.0] * len(terms), terms, io.write(io.bottom[0].diff, format))
