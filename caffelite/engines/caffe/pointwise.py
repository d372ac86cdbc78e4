"""Activations, sums and products. They do not care about layout, so they keep the one in which their input arrives."""

from collections.abc import Sequence

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Function, Launch, blocks_for
from ...devices.tensor import Tensor
from ..kernel import Operands, Setting, TunedKernel
from .functions import compose


class _FlatKernel(TunedKernel):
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

    def forward(self, io: Operands) -> list[Launch]:
        format, op = self.activation(io.bottom[0]), ops.Composition((ops.Function(self.op.function, self.op.slope),))
        x, y = io.read(io.bottom[0].data, format), io.write(io.top[0].data, format)
        return [compose(op, self.element, io.top[0].count, x, None, y)]

    def backward(self, io: Operands) -> list[Launch]:
        format, function = (
            self.activation(io.bottom[0]),
            Function(__file__, "activate_backward", self.element, self.op.function),
        )
        y, dy = io.read(io.top[0].data, format), io.read(io.top[0].diff, format)
        return [function.over(self._packs(io), self.op.slope, y, dy, io.write(io.bottom[0].diff, format))]


class ProductKernel(_FlatKernel):
    def _multiply(self, io: Operands, a: Tensor, b: Tensor, result: Tensor) -> Launch:
        format = self.activation(io.top[0])
        arrays = io.read(a, format), io.read(b, format), io.write(result, format)
        return Function(__file__, "multiply", self.element).over(self._packs(io), *arrays)

    def forward(self, io: Operands) -> list[Launch]:
        return [self._multiply(io, io.bottom[0].data, io.bottom[1].data, io.top[0].data)]

    def backward(self, io: Operands) -> list[Launch]:
        sides = zip(io.bottom, io.bottom[::-1], io.propagate_down)
        return [self._multiply(io, io.top[0].diff, other.data, value.diff) for value, other, wanted in sides if wanted]


class MaximumKernel(_FlatKernel):
    def _launch(self, io: Operands, dy: Array, *results: Array) -> list[Launch]:
        inputs = [io.read(value.data, self.activation(value)) for value in io.bottom]
        return [
            Function(__file__, "maximum", self.element, dy is not None).over(self._packs(io), *inputs, dy, *results)
        ]

    def forward(self, io: Operands) -> list[Launch]:
        return self._launch(io, None, io.write(io.top[0].data, self.activation(io.top[0])), None)

    def backward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.top[0])
        diffs = [
            io.write(value.diff, format) if wanted else None for value, wanted in zip(io.bottom, io.propagate_down)
        ]
        return self._launch(io, io.read(io.top[0].diff, format), *diffs)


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
