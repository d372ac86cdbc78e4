"""LayerNorm and RMSNorm, with the residual sum before them and the gain after. Each pass reads its inputs once."""

import math

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Extent
from ...devices.launch import THREADS, Function, Launch, blocks_for, power_of_two
from ..kernel import Operands, Setting, TunedKernel, Unsupported
from .channels import WARP, Channels, PartialSums

_HELD = 32  # values of a row that a thread takes, while more threads are to be had
_WIDEST = 128 * THREADS


class RowNormKernel(TunedKernel):
    op: ops.RowNorm

    def __init__(self, op: ops.RowNorm, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.width > _WIDEST:
            raise Unsupported(f"it normalises more than {_WIDEST} values together")
        self.channels_last = False
        pack = math.gcd(self.element.per_pack, op.width)
        packs = op.width // pack
        lanes = min(power_of_two(max(min(packs, WARP), blocks_for(op.width, _HELD))), THREADS)
        self._variant = self.element, pack, lanes, blocks_for(packs, lanes), op.centres
        self._blocks = blocks_for(op.rows, THREADS // lanes)

    def _gain_and_bias(self, io: Operands) -> list[Array]:
        params = io.parts["scale"].params if self.op.scale else io.params
        return [*(io.read(value.data, self.wide) for value in params), None, None][:2]

    def forward(self, io: Operands) -> list[Launch]:
        op, (x, addend) = self.op, [*(io.read(value.data, self.plain) for value in io.bottom), None][:2]
        total = io.write(io.top[1].data, self.plain) if op.add else None
        factors = io.write(io.saved[0].data, self.wide) if op.centres and self.setting.backward else None
        arrays = x, addend, total, *self._gain_and_bias(io), io.write(io.top[0].data, self.plain), factors
        function = Function(__file__, "normalise_rows", *self._variant, op.add)
        return [function.bind(self._blocks, THREADS, op.rows, op.width, float(op.epsilon), *arrays)]

    def backward(self, io: Operands) -> list[Launch]:
        op, saved = self.op, self.op.backward_reads_top
        x = io.read((io.top[0] if saved else io.top[1] if op.add else io.bottom[0]).data, self.plain)
        factors = io.read(io.saved[0].data, self.wide) if saved else None
        diffs = io.read(io.top[0].diff, self.plain), io.read(io.top[2].diff, self.plain) if op.fork else None
        targets = [io.write(value.diff, self.plain) for value, wanted in zip(io.bottom, io.propagate_down) if wanted]
        of_gain, of_bias = (io.gradient(at, self.wide, io.parts.get("scale")) for at in range(2))
        learns = of_gain is not None or of_bias is not None
        blocks = min(self._blocks, 2 * cuda.chip().multiprocessors) if learns else self._blocks
        partials = io.scratch(op.width * blocks * 2, self.element.wide.storage) if learns else None
        arrays = x, factors, self._gain_and_bias(io)[0], *diffs, *[*targets, None, None][:2], partials
        function = Function(__file__, "normalise_rows_back", *self._variant, saved, op.fork, learns)
        launch = function.bind(blocks, THREADS, op.rows, op.width, float(op.epsilon), *arrays)
        if not learns:
            return [launch]
        columns = Channels(Extent(op.rows, op.width, 1), self.element)
        return [launch, columns.add_totals(PartialSums(launch, blocks, partials), of_bias, of_gain)]
