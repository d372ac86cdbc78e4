"""Embed and PositionalEncoder."""

import math

from ... import ops
from ...devices.formats import Extent
from ...devices.launch import Function, Launch
from ..kernel import Operands, Setting, TunedKernel
from .channels import Channels
from .functions import compose


class EmbedKernel(TunedKernel):
    op: ops.Embed

    def __init__(self, op: ops.Embed, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False

    def forward(self, io: Operands) -> list[Launch]:
        op, pack = self.op, math.gcd(self.element.per_pack, self.op.width)
        inputs = [*(io.read(value.data, self.wide) for value in (*io.bottom, *io.params)), None][:3]
        outputs = io.write(io.top[0].data, self.plain), io.fault(op.indices.complaint)
        function = Function(__file__, "embed", self.element, pack)
        return [function.over(io.top[0].count // pack, op.indices.classes, op.width, *inputs, *outputs)]

    def backward(self, io: Operands) -> list[Launch]:
        op, dy, columns = self.op, io.read(io.top[0].diff, self.plain), Extent(io.bottom[0].count, self.op.width, 1)
        launches = Channels(columns, self.element).gradients(io, dy, io.gradient(1, self.wide))
        if (diff := io.gradient(0, self.wide)) is not None:
            function, indices = Function(__file__, "embed_back", self.element), io.read(io.bottom[0].data, self.wide)
            launches.append(function.over(columns.size, op.indices.classes, op.width, indices, dy, diff))
        return launches


class PositionsKernel(TunedKernel):
    op: ops.Positions

    def __init__(self, op: ops.Positions, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False

    def forward(self, io: Operands) -> list[Launch]:
        batch, steps, embed = self.op.shape
        x, y = io.read(io.bottom[0].data, self.plain), io.write(io.top[0].data, self.plain)
        return [Function(__file__, "add_waves", self.element).over(steps * embed, batch, embed, x, y)]

    def backward(self, io: Operands) -> list[Launch]:
        scale = ops.Composition((ops.Function("Affine", math.sqrt(self.op.shape[2])),))
        dy, dx = io.read(io.top[0].diff, self.plain), io.write(io.bottom[0].diff, self.plain)
        return [compose(scale, self.element, io.top[0].count, dy, None, dx)]
