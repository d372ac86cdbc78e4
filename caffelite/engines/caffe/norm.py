"""Batch normalisation. Statistics stay wide whatever the activations are stored in."""

from ... import ops
from ...devices.launch import Function, Launch
from ..kernel import AxisKernel, Operands
from .channels import WARP, Channels


class NormKernel(AxisKernel):
    op: ops.Norm

    def forward(self, io: Operands) -> list[Launch]:
        op, (outer, count, inner), channels = self.op, self.extent, Channels(self.extent, self.element)
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        stored = [(io.update if op.batch_statistics else io.read)(value.data, self.wide) for value in io.params]
        inverse_deviation, mean = (io.write(value.data, self.wide) for value in io.saved)
        normalise = channels.affine(x, y, centre=mean, factor=inverse_deviation)
        if not op.batch_statistics:
            function = Function(__file__, "stored_statistics", self.element.wide)
            return [function.over(count, op.epsilon, *stored, mean, inverse_deviation), normalise]
        moments, splits, partials = channels.sums(io, "MOMENTS", x, x)
        batch = splits, partials, x, inner, float(outer * inner), op.decay, op.epsilon
        function = Function(__file__, "batch_statistics", self.element)
        return [moments, function.over(count * WARP, *batch, *stored, mean, inverse_deviation), normalise]

    def backward(self, io: Operands) -> list[Launch]:
        (outer, count, inner), channels = self.extent, Channels(self.extent, self.element)
        dy, inverse_deviation = io.read(io.top[0].diff, self.format), io.read(io.saved[0].data, self.wide)
        dx = io.write(io.bottom[0].diff, self.format)
        if not self.op.batch_statistics:
            return [channels.affine(dy, dx, factor=inverse_deviation)]
        y, means = io.read(io.top[0].data, self.format), io.scratch(2 * count, self.element.wide.storage)
        products, splits, partials = channels.sums(io, "PRODUCTS", dy, y)
        average = Function(__file__, "gradient_means", self.element.wide)
        return [
            products,
            average.over(count * WARP, splits, partials, float(outer * inner), means),
            channels.map(__file__, "norm_backward", y, dy, means, inverse_deviation, dx),
        ]
