"""MVN and Normalize, in either layout."""

import numpy as np

from ... import ops
from ...devices.formats import Array, Extent
from ...devices.launch import Launch, by_value
from ..kernel import Operands, Setting, TunedKernel
from .channels import Channels
from .teams import Sets, Teams


class StandardiseKernel(TunedKernel):
    op: ops.Standardise

    def __init__(self, op: ops.Standardise, setting: Setting) -> None:
        super().__init__(op, setting)
        images, channels, pixels = extent = Extent.around(op.shape, 1)
        self._format = self.plain.with_channels_last(op.shape) if self.channels_last else self.plain
        rows = self._format.channels_last is not None
        self._extent = extent.as_rows() if rows else extent
        self._sets = {
            "item": Sets(1, 1, images, channels * pixels),
            "plane": Sets(images, pixels, channels, 1) if rows else Sets(1, 1, images * channels, pixels),
            "pixel": Sets(1, 1, images * pixels, channels) if rows else Sets(images, channels, pixels, 1),
        }[op.over]

    def _by_scale(self, io: Operands) -> Extent:
        return self._extent if io.params and io.params[0].count > 1 else Extent(1, 1, self._extent.size)

    def _launches(self, io: Operands, dy: Array, result: Array, of_scales: Array = None) -> list[Launch]:
        op, (_, channels, spread), back = self.op, self._by_scale(io), dy is not None
        scales = io.read(io.params[0].data, self.wide) if io.params else None
        scaling = "UNSCALED" if scales is None else "ALONG" if spread == 1 else "ACROSS"
        teams = Teams(self._sets, self.element, channels if spread == 1 else spread)
        constants = by_value([self._sets.repeats * self._sets.inner, op.epsilon, op.margin], np.float64)
        arguments = constants, scales, spread, channels, io.read(io.bottom[0].data, self._format), dy, result, of_scales
        variant, sums = (op.centred, op.divides, scaling, back), (1 + op.centred) * (1 + back)
        return teams.launches(io, __file__, "standardise", variant, sums, *arguments)

    def forward(self, io: Operands) -> list[Launch]:
        return self._launches(io, None, io.write(io.top[0].data, self._format))

    def backward(self, io: Operands) -> list[Launch]:
        dy, gradient = io.read(io.top[0].diff, self._format), io.gradient(0, self.wide)
        dx = io.write(io.bottom[0].diff, self._format) if io.propagate_down[0] else None
        terms = None if gradient is None else io.scratch(self._extent.size, self.element.storage)
        launches = self._launches(io, dy, dx, terms)
        return launches + Channels(self._by_scale(io), self.element).gradients(io, terms, gradient)
