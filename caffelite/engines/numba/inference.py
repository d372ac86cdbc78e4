"""Layers that stand between convolutions in deployed nets. On NUMPY each would cost two changes of layout too."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands, Setting, Unsupported
from .base import HostKernel, floats, offsets, scratch, steps_of
from .calls import Call
from .cuts import rows_per_unit
from .epilogue import finish_for, squash, table
from .kernels.arguments import LANES, Affine, UnitRows
from .moves import copy_rows
from .sweep import sweep
from .threads import launch, launch_of


class InferenceKernel(HostKernel):
    def __init__(self, op: Any, setting: Setting) -> None:
        super().__init__(op, setting)
        if setting.backward:
            raise Unsupported("its kernel for this layer is for inference")


class BroadcastKernel(InferenceKernel):
    op: ops.Broadcast

    def __init__(self, op: ops.Broadcast, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.axis + op.axes != 2 or not op.axes or op.shape[1] < LANES // 2:
            raise Unsupported(f"it needs a value for each of at least {LANES // 2} channels")
        self.channels_last = True

    def forward(self, io: Operands) -> list[Launch]:
        op, (top,), launches = self.op, io.top, []
        (images, channels), count, format = op.shape[:2], math.prod(op.shape[op.axis : 2]), self.rows_of(op.shape)

        def operand(source: ops.Operand | None, otherwise: float) -> Array:
            if source is None:
                return table(count, otherwise)
            value = (io.params if source.learnt else io.bottom)[source.at]
            return io.read(value.data, self.plain)

        factors, biases = operand(op.factor, 1), operand(op.bias, 0)
        if op.gated:
            launches.append(squash(ops.Pointwise("Sigmoid"), count, factors, None, factors := scratch(io, count)))
        addend = None if op.addend is None else io.read(io.bottom[op.addend].data, format)
        finish = finish_for(io, ops.Epilogue(activation=op.activation), channels)
        finish = finish._replace(factors=factors, biases=biases, addend=addend)
        x, y, pixels = io.read(io.bottom[op.x].data, format), io.write(top.data, format), math.prod(op.shape[2:])
        each = rows_per_unit(images * pixels, channels)
        image, first = (np.ravel(part) for part in np.meshgrid(range(images), range(0, pixels, each), indexing="ij"))
        starts, sizes = (image * pixels + first) * channels, np.minimum(each, pixels - first) * channels
        varying = dict.fromkeys(("x", "y", "addend"), starts) | {"size": sizes}
        varying |= dict.fromkeys(("factors", "biases"), image * channels * (op.axis == 0))
        stage = Call(Affine(x, 0, y, None, None, None, finish, channels, 0, each * channels), 1)
        return [*launches, launch_of(sweep([(stage, varying)]))]


class StandardiseKernel(InferenceKernel):
    op: ops.Standardise

    def __init__(self, op: ops.Standardise, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.over != "pixel" or op.centred or op.margin or not op.divides:
            raise Unsupported("it only normalises each pixel's channels")
        self.channels_last = True

    def forward(self, io: Operands) -> list[Launch]:
        (bottom,), (top,), channels, format = io.bottom, io.top, self.op.shape[1], self.rows_of(self.op.shape)
        scales = finish_for(io, ops.Epilogue(scale=True), channels, scale=io.params).factors
        x, y, rows = io.read(bottom.data, format), io.write(top.data, format), top.count // channels
        each = rows_per_unit(rows, 2 * channels)
        return [launch(UnitRows(x, scales, y, float(self.op.epsilon), channels, rows, each), blocks_for(rows, each))]


class RearrangeKernel(InferenceKernel):
    """Crops, and any other order that leaves runs of values together."""

    op: ops.Rearrange

    def __init__(self, op: ops.Rearrange, setting: Setting) -> None:
        super().__init__(op, setting)
        axes, order = tuple(range(len(op.view))), op.order
        self.channels_last &= len(axes) > 2 and (op.view, order) == (op.shape, axes)
        self.channels_last &= op.result == tuple(cut.size for cut in op.cuts)
        stored = (0, *axes[2:], 1) if self.channels_last else axes
        steps = dict(zip(stored, steps_of(tuple(op.view[axis] for axis in stored), 1)))
        self._first, self._run = sum(cut.start * steps[axis] for axis, cut in enumerate(op.cuts)), 1
        self._axes = [(op.cuts[order[at]].size, op.cuts[order[at]].step * steps[order[at]]) for at in stored]
        while self._axes and (self._axes[-1][0] == 1 or self._axes[-1][1] == self._run):
            self._run *= self._axes.pop()[0]
        if self._run < LANES // 2:
            raise Unsupported(f"it needs runs of at least {LANES // 2} values that stay together")

    def forward(self, io: Operands) -> list[Launch]:
        bottom, (top,) = io.bottom[0], io.top
        x, y = io.read(bottom.data, self.activation(bottom)), io.write(top.data, self.activation(top))
        return [copy_rows(x, offsets(*self._axes) + self._first, y, self._run, self._run)]


class ConstantKernel(InferenceKernel):
    op: ops.Constant

    def __init__(self, op: ops.Constant, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False

    def forward(self, io: Operands) -> list[Launch]:
        (top,), values = io.top, floats(io.top[0].count)
        values[: top.count] = self.op.values().ravel()
        return [copy_rows(values, offsets(), io.write(top.data, self.plain), 0, top.count)]
