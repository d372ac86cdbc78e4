"""BatchNorm, Scale, a sum and a ReLU together: each pass reads the activations twice, and writes them once."""

from ... import ops
from ...devices.formats import Array, Format
from ...devices.launch import Function, Launch
from ..caffe import norm
from ..caffe.channels import WARP, Channels, Coefficients
from ..caffe.folding import fold_channels
from ..kernel import AxisKernel, Operands


class ChainKernel(AxisKernel):
    op: ops.Chain

    def _learnt(self, io: Operands) -> dict[str, Array]:
        roles = {"scale": ("scale", "bias"), "activation": ("slopes",)}
        pairs = (
            pair for role, names in roles.items() if role in io.parts for pair in zip(names, io.parts[role].params)
        )
        return {name: io.read(value.data, self.wide) for name, value in pairs}

    def _top_formats(self, io: Operands) -> tuple[Format, Format]:
        return self.placed(io.top[0], self.setting.top_portions[0] if self.channels_last else None)

    def forward(self, io: Operands) -> list[Launch]:
        epilogue, channels, launches = self.op.epilogue, Channels(self.extent, self.element), list[Launch]()
        x, addend = [*(io.read(value.data, self.format) for value in io.bottom), None][:2]
        given = Coefficients(activation=epilogue.activation, **self._learnt(io))
        if epilogue.norm and (epilogue.norm.batch_statistics or self.setting.backward):
            launches, mean, factor = norm.statistics(io, epilogue.norm, channels, x, *io.parts["norm"][:2])
            given = given._replace(centre=mean, factor=factor)
        elif epilogue.norm:
            folded = io.derived(
                self.plain, lambda own: fold_channels(own, epilogue, self.extent.channels, self.element)
            )
            given = given._replace(factor=folded.factors, scale=None, bias=folded.bias)
        format, _ = self._top_formats(io)
        return [*launches, channels.epilogue(x, io.write(io.top[0].data, format), given, addend, format.gap)]

    def backward(self, io: Operands) -> list[Launch]:
        epilogue, channels, (outer, count, inner) = self.op.epilogue, Channels(self.extent, self.element), self.extent
        given = Coefficients(activation=epilogue.activation, **self._learnt(io))
        if epilogue.norm:
            factor, mean = (io.read(value.data, self.wide) for value in io.parts["norm"].saved)
            given = given._replace(centre=mean, factor=factor)
        x = io.read(io.bottom[0].data, self.format) if epilogue.norm or epilogue.scale else None
        y = io.read(io.top[0].data, self.format) if epilogue.add and epilogue.activation else None
        _, of_diffs = self._top_formats(io)
        diffs = [io.read(value.diff, of_diffs) for value in io.top]
        targets = [io.write(v.diff, self.format) if wanted else None for v, wanted in zip(io.bottom, io.propagate_down)]
        # The gradient below the activation is the addend's. If it took several reads to find, keep it anyway.
        masked = (
            next((each for each in targets[::-1] if each is not None), None) if epilogue.add or epilogue.fork else None
        )
        sums = channels.masked_sums(io, given, x, y, diffs, masked, of_diffs.gap)

        from_batch = epilogue.norm is not None and epilogue.norm.batch_statistics
        means = [io.scratch(count, self.element.wide.storage) if from_batch else None for _ in range(2)]
        gradients = [io.gradient(at, self.wide, io.parts["scale"]) if epilogue.scale else None for at in range(2)]
        finish = Function(norm.__file__, "gradient_means", self.element.wide)
        launches = [sums.launch]
        if x is not None:
            arguments = sums.splits, sums.partials, float(outer * inner), given.factor, *gradients, *means
            launches.append(finish.over(count * WARP, *arguments))
        if targets[0] is not None:
            dy, rectifier = (diffs[0], given.rectifier) if masked is None else (masked, "LINEAR")
            arrays = *means, dy if x is None else x, dy, of_diffs.gap, targets[0]
            launches.append(channels.map(norm.__file__, "norm_backward", (rectifier,), *given.arguments, *arrays))
        return launches
