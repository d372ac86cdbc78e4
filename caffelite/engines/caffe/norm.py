"""Batch normalisation. Statistics stay wide whatever the activations are stored in."""

from collections.abc import Sequence

from ... import ops
from ...blob import Value
from ...devices.formats import Array, Format
from ...devices.launch import Function, Launch
from ...devices.memory import allocate
from ..kernel import AxisKernel, Operands
from .channels import WARP, Channels, Coefficients


def statistics(
    io: Operands, op: ops.Norm, channels: Channels, x: Array, params: Sequence[Value], saved: Sequence[Value]
) -> tuple[list[Launch], Array, Array]:
    """The launches that save the mean and 1 / deviation, and those two."""
    wide, (outer, count, inner) = Format(True, channels.element.wide), channels.extent
    stored = [(io.update if op.batch_statistics else io.read)(value.data, wide) for value in params]
    inverse_deviation, mean = (io.write(value.data, wide) for value in saved)
    if not op.batch_statistics:
        function = Function(__file__, "stored_statistics", wide.element)
        return [function.over(count, op.epsilon, *stored, mean, inverse_deviation)], mean, inverse_deviation
    moments, splits, partials = channels.sums(io, "MOMENTS", x, x)
    batch = splits, partials, x, inner, float(outer * inner), op.decay, op.epsilon
    function = Function(__file__, "batch_statistics", channels.element)
    return [moments, function.over(count * WARP, *batch, *stored, mean, inverse_deviation)], mean, inverse_deviation


class NormKernel(AxisKernel):
    op: ops.Norm

    def forward(self, io: Operands) -> list[Launch]:
        channels = Channels(self.extent, self.element)
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        launches, mean, inverse_deviation = statistics(io, self.op, channels, x, io.params, io.saved)
        return [*launches, channels.affine(x, y, centre=mean, factor=inverse_deviation)]

    def backward(self, io: Operands) -> list[Launch]:
        (outer, count, inner), channels = self.extent, Channels(self.extent, self.element)
        dy, inverse_deviation = io.read(io.top[0].diff, self.format), io.read(io.saved[0].data, self.wide)
        dx = io.write(io.bottom[0].diff, self.format)
        if not self.op.batch_statistics:
            return [channels.affine(dy, dx, factor=inverse_deviation)]
        y, means = (
            io.read(io.top[0].data, self.format),
            [io.scratch(count, self.element.wide.storage) for _ in range(2)],
        )
        products, splits, partials = channels.sums(io, "PRODUCTS", dy, y)
        average = Function(__file__, "gradient_means", self.element.wide)
        return [
            products,
            average.over(count * WARP, splits, partials, float(outer * inner), None, None, None, *means),
            channels.map(
                __file__,
                "norm_backward",
                ("LINEAR",),
                *Coefficients(factor=inverse_deviation).arguments,
                *means,
                y,
                dy,
                0,
                dx,
            ),
        ]


class StoredNormKernel(AxisKernel):
    op: ops.StoredNorm

    def _coefficients(self, io: Operands) -> Coefficients:
        def invert(own: Operands) -> tuple[Array, list[Launch]]:
            count, function = self.extent.channels, Function(__file__, "inverse_deviations", self.element.wide)
            variances, factors = own.read(own.params[3].data, self.wide), allocate(count, self.wide)
            return factors, [function.over(count, self.op.epsilon, variances, factors)]

        scale, bias, mean = (io.read(value.data, self.wide) for value in io.params[:3])
        return Coefficients(mean, io.derived("inverse deviations", invert), scale, bias)

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        return [Channels(self.extent, self.element).epilogue(x, y, self._coefficients(io))]

    def backward(self, io: Operands) -> list[Launch]:
        channels, given, launches = Channels(self.extent, self.element), self._coefficients(io), []
        dy, gradients = io.read(io.top[0].diff, self.format), [io.gradient(at, self.wide) for at in range(2)]
        if any(io.learns):
            sums = channels.masked_sums(io, given, io.read(io.bottom[0].data, self.format), None, [dy], None, 0)
            arguments = sums.splits, sums.partials, 1.0, given.factor, *gradients, None, None
            finish = Function(__file__, "gradient_means", self.element.wide)
            launches = [sums.launch, finish.over(self.extent.channels * WARP, *arguments)]
        if io.propagate_down[0]:
            dx = io.write(io.bottom[0].diff, self.format)
            launches.append(channels.affine(dy, dx, factor=given.factor, scale=given.scale))
        return launches
