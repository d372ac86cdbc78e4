"""Layers with a parameter for each channel, and LRN. They all work on rows of channels."""

import math

import numpy as np

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands, Setting, Unsupported
from .bands import banded
from .base import HostKernel, offsets, scratch
from .calls import per_unit
from .epilogue import affine, fill, finish_for, gate, period_of, stored_statistics, table
from .kernels.arguments import JOIN_GRADIENT, LANES, NORMALISE, SPLIT_GRADIENT, Finish, Neighbours, Sums
from .threads import launch
from .transposing import transpose

_ROWS_PER_SUM = 128  # in float32; these sums are then added up in float64


class ChannelSums:
    """For each channel of `b`'s rows, the sum of b, and for each tap that of b * a. `a` is read through the tables."""

    def __init__(
        self,
        io: Operands,
        shape: tuple[int, int],
        b: Array,
        a: Array = None,
        tables: tuple[Array, Array] | None = None,
        centres: Array = None,
        highest: float = math.inf,
    ) -> None:
        rows, channels = shape
        a_rows, a_taps = tables or (offsets((rows, channels)), offsets())
        units, taps = blocks_for(rows, _ROWS_PER_SUM), len(a_taps)
        self._sizes = (units, 1, channels), (units, taps, channels)
        self._partials = [scratch(io, math.prod(size))[: math.prod(size)] for size in self._sizes]
        a, (plain, products) = b if a is None else a, self._partials
        given = Sums(a, a_rows, a_taps, b, centres, highest, plain, products, rows, taps, channels, _ROWS_PER_SUM)
        self._launch = launch(given, units)

    def __call__(self) -> list[Array]:
        self._launch()
        return [each.reshape(units, -1).sum(0, dtype=float) for each, (units, *_) in zip(self._partials, self._sizes)]

    def added_to(self, plain: Array = None, products: Array = None) -> list[Launch]:
        """The second is (channels, taps)."""
        return [self._launch] + [
            transpose(partials, total, 1, taps, channels, units)
            for partials, total, (units, taps, channels) in zip(self._partials, (plain, products), self._sizes)
            if total is not None
        ]


class _RowsKernel(HostKernel):
    def __init__(self, op: ops.AxisOp, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = op.axis == 1
        self._format, self._count = self.rows_of(op.shape, op.axis), op.extent.size
        self._rows, self._channels = self._shape = op.extent.as_rows()[:2]
        self._period = period_of(self._channels)

    def _data(self, io: Operands) -> tuple[Array, Array]:
        return io.read(io.bottom[0].data, self._format), io.write(io.top[0].data, self._format)

    def _banded(self, launch: Launch) -> Launch:
        return banded(launch, self.setting, self.op.shape) if self.op.axis == 1 else launch


class ChainKernel(_RowsKernel):
    op: ops.Chain

    def __init__(self, op: ops.Chain, setting: Setting) -> None:
        super().__init__(op, setting)
        if setting.backward or (op.epilogue.norm and op.epilogue.norm.batch_statistics):
            raise Unsupported("it fuses these layers only for inference")

    def forward(self, io: Operands) -> list[Launch]:
        epilogue = self.op.epilogue
        addend = io.read(io.bottom[1].data, self._format) if epilogue.add else None
        source = self._format
        if not io.bottom[0].data.has_buffer(source) and (epilogue.norm or epilogue.scale):
            source = self.inside(source, self.setting.bottom_portions[0])
        x, y = io.read(io.bottom[0].data, source), io.write(io.top[0].data, self._format)
        finish = finish_for(io, epilogue, self._channels if source.within else self._period)._replace(addend=addend)
        return [self._banded(affine(self._count, x, y, finish, gap=source.gap))]


class ScaleKernel(_RowsKernel):
    def _finish(self, io: Operands) -> Finish:
        return finish_for(io, ops.Epilogue(scale=True), self._period, scale=io.params)

    def forward(self, io: Operands) -> list[Launch]:
        return [affine(self._count, *self._data(io), self._finish(io))]

    def backward(self, io: Operands) -> list[Launch]:
        x, dy, launches = io.read(io.bottom[0].data, self._format), io.read(io.top[0].diff, self._format), []
        if any(io.learns):
            gradients = io.gradient(1, self.plain), io.gradient(0, self.plain)
            launches += ChannelSums(io, self._shape, dy, x).added_to(*gradients)
        if io.propagate_down[0]:
            finish = self._finish(io)._replace(biases=table(self._period))
            launches.append(affine(self._count, dy, io.write(io.bottom[0].diff, self._format), finish))
        return launches


class PReLUKernel(_RowsKernel):
    def _finish(self, io: Operands) -> Finish:
        return finish_for(io, ops.Epilogue(activation=self.op), self._period, activation=io.params)

    def forward(self, io: Operands) -> list[Launch]:
        return [affine(self._count, *self._data(io), self._finish(io))]

    def backward(self, io: Operands) -> list[Launch]:
        x, dy, launches = io.read(io.bottom[0].data, self._format), io.read(io.top[0].diff, self._format), []
        if io.learns[0]:
            launches += ChannelSums(io, self._shape, dy, x, highest=0.0).added_to(None, io.gradient(0, self.plain))
        if io.propagate_down[0]:
            launches.append(
                gate(self._count, x, dy, io.write(io.bottom[0].diff, self._format), self._finish(io).slopes)
            )
        return launches


class NormKernel(_RowsKernel):
    op: ops.Norm

    def forward(self, io: Operands) -> list[Launch]:
        op, rows, (x, y) = self.op, self._rows, self._data(io)
        access = io.update if op.batch_statistics else io.read
        stored = [access(value.data, self.plain)[: value.count] for value in io.params]
        saved = [io.write(value.data, self.plain)[: value.count] for value in io.saved if self.setting.backward]
        centres, factors, zeros = (table(self._period) for _ in range(3))
        sums = [ChannelSums(io, self._shape, x, centres=each) for each in (None, centres) if op.batch_statistics]

        def from_batch() -> tuple[Array, Array]:
            fill(centres, mean := sums[0]()[0] / rows)
            left_over, squares = (total / rows for total in sums[1]())  # the first mean is off by its rounding
            mean, variance = centres[: len(mean)] + left_over, np.maximum(squares - left_over**2, 0)
            for total, term in zip(stored, (mean, variance * (rows / max(rows - 1, 1)), 1)):
                total[...] = op.decay * total + term
            return 1 / np.sqrt(variance + op.epsilon), mean

        @np.errstate(all="ignore")
        def prepare() -> None:
            found = from_batch() if op.batch_statistics else stored_statistics(op, *stored)
            for target, values in *zip((factors, centres), found), *zip(saved, found):
                fill(target, values)

        return [prepare, affine(self._count, x, y, Finish(factors, zeros), centres)]

    def backward(self, io: Operands) -> list[Launch]:
        if not io.propagate_down[0]:
            return []
        dy, dx = io.read(io.top[0].diff, self._format), io.write(io.bottom[0].diff, self._format)
        inverse_deviation = io.read(io.saved[0].data, self.plain)[: self._channels]
        centres, factors, weights, zeros = (table(self._period) for _ in range(4))
        y = io.read(io.top[0].data, self._format) if self.op.batch_statistics else None
        sums = None if y is None else ChannelSums(io, self._shape, dy, y)

        @np.errstate(all="ignore")
        def prepare() -> None:
            fill(factors, inverse_deviation)
            if sums:
                plain, products = sums()
                fill(centres, plain / self._rows)
                fill(weights, -products / self._rows * inverse_deviation)

        return [prepare, affine(self._count, dy, dx, Finish(factors, zeros), centres, y, weights)]


class LRNKernel(_RowsKernel):
    op: ops.LRN

    def __init__(self, op: ops.LRN, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.size // 2 > LANES or not (op.k > 0 and op.alpha >= 0):
            raise Unsupported(f"it needs a local_size of at most {2 * LANES + 1}, k above 0 and no negative alpha")

    def _step(self, step: int, x: Array, y: Array, dy: Array = None, ratios: Array = None) -> Launch:
        op, each = self.op, per_unit(4 * self._channels)
        settings = op.size // 2, op.alpha / op.size, float(op.beta), float(op.k)
        return launch(Neighbours(step, x, y, dy, ratios, *settings, *self._shape, each), blocks_for(self._rows, each))

    def forward(self, io: Operands) -> list[Launch]:
        return [self._banded(self._step(NORMALISE, *self._data(io)))]

    def backward(self, io: Operands) -> list[Launch]:
        x, dy = io.read(io.bottom[0].data, self._format), io.read(io.top[0].diff, self._format)
        dx, ratios = io.write(io.bottom[0].diff, self._format), scratch(io, self._count)
        return [self._step(step, x, dx, dy, ratios) for step in (SPLIT_GRADIENT, JOIN_GRADIENT)]
