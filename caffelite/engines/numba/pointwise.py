"""Activations and sums. They do not care about layout, so they keep the one in which their input arrives."""

from collections.abc import Sequence

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch
from ..kernel import Operands, Setting
from .base import HostKernel
from .epilogue import affine, finish_for, relu_gradient, squash, table
from .kernels.arguments import LANES, Finish


def _weighted_sum(count: int, weights: Sequence[float], terms: Sequence[Array], total: Array) -> list[Launch]:
    """Two terms a launch, with the total so far as one of them."""
    so_far, finish = terms[0], Finish() if weights[0] == 1 else Finish(table(LANES, weights[0]), table(LANES))
    launches = []
    for weight, term in list(zip(weights, terms))[1:] or [(0, None)]:
        launches.append(affine(count, so_far, total, finish, others=term, weights=table(LANES, weight)))
        so_far, finish = total, Finish()
    return launches


class PointwiseKernel(HostKernel):
    op: ops.Pointwise

    def __init__(self, op: ops.Pointwise, setting: Setting) -> None:
        super().__init__(op, setting)
        self._squashes = op.function in ("TanH", "Sigmoid")

    def forward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.bottom[0])
        x, y = io.read(io.bottom[0].data, format), io.write(io.top[0].data, format)
        if self._squashes:
            return [squash(self.op, io.top[0].count, x, None, y)]
        return [affine(io.top[0].count, x, y, finish_for(io, ops.Epilogue(activation=self.op), LANES))]

    def backward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.bottom[0])
        y, dy = io.read(io.top[0].data, format), io.read(io.top[0].diff, format)
        gradient = squash if self._squashes else relu_gradient
        return [gradient(self.op, io.top[0].count, y, dy, io.write(io.bottom[0].diff, format))]


class SumKernel(HostKernel):
    op: ops.Sum

    def forward(self, io: Operands) -> list[Launch]:
        (top,), weights = io.top, self.op.coefficients
        if weights == (1,) and io.bottom[0].data is top.data:
            return []
        terms = [io.read(value.data, self.activation(top)) for value in io.bottom]
        return _weighted_sum(top.count, weights, terms, io.write(top.data, self.activation(top)))

    def backward(self, io: Operands) -> list[Launch]:
        dy = io.read(io.top[0].diff, format := self.activation(io.top[0]))
        return [
            _weighted_sum(value.count, [weight], [dy], io.write(value.diff, format))[0]
            for value, weight, wanted in zip(io.bottom, self.op.coefficients, io.propagate_down)
            if wanted
        ]


class ForkKernel(HostKernel):
    def __init__(self, op: ops.Fork, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last &= not op.reshapes

    def backward(self, io: Operands) -> list[Launch]:
        (bottom,), format = io.bottom, self.activation(io.bottom[0])
        terms = [io.read(value.diff, format) for value in io.top]
        return _weighted_sum(bottom.count, [1] * len(terms), terms, io.write(bottom.diff, format))
