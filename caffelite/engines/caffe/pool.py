"""Pooling with Caffe's output sizes and divisors, in either layout."""

import math

import numpy as np

from ... import ops
from ...devices.formats import BYTE, Array, Format
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value, power_of_two
from ..kernel import Operands, Setting, TunedKernel, Unsupported
from .teams import team_size

_SMALLEST_SHARED = 32  # values in a window that a team of threads averages
_UNROLLED: dict[object, tuple[int, int]] = {
    ((size, size), (step, step)): (size, step) for size, step in ((2, 2), (3, 1), (3, 2))
}


class PoolKernel(TunedKernel):
    op: ops.Pool

    def __init__(self, op: ops.Pool, setting: Setting) -> None:
        super().__init__(op, setting)
        self._axes = list(zip(op.window.input, op.window.output, op.window.kernel, op.window.pad, op.window.stride))
        reach = (
            op.window.kernel[0]
            * (op.window.input[1] + op.window.kernel[1])
            * (op.planes[1] if self.channels_last else 1)
        )
        if max(*map(max, self._axes), reach) >= 2**29:
            raise Unsupported("a plane is too large for its 32-bit coordinates")
        self._depth = op.planes[1] if self.channels_last else 1
        self._geometry = by_value([*self._axes[0], *self._axes[1], self._depth], np.int32)
        self._has_winners = op.method == "MAX" and (setting.backward or isinstance(op, ops.MaskedPool))
        self._winner = BYTE if math.prod(op.window.kernel) <= 128 else self.element.wide

    def _launch(self, name: str, count: int, *arrays: Array) -> list[Launch]:
        pack = math.gcd(self.element.per_pack, self._winner.per_pack, self._depth)
        method = "MAX_WITH_WINNERS" if self._has_winners else "MAX" if self.op.method == "MAX" else "AVERAGE"
        constants = _UNROLLED.get((self.op.window.kernel, self.op.window.stride), (0, 0))
        function = Function(__file__, name, self.element, pack, *constants, method, self._winner)
        return [function.over(count // pack, self._geometry, *arrays)]

    def _average_in_teams(self, count: int, x: Array, y: Array) -> list[Launch]:
        pack, taps = math.gcd(self.element.per_pack, self._depth), math.prod(self.op.window.kernel)
        size = team_size(count // pack, taps, pack * self.element.size) if self._depth > 1 else team_size(count, taps)
        at_once = min(power_of_two(blocks_for(taps, size)), 8)
        function, lanes = Function(__file__, "average_in_teams", self.element, pack, at_once), THREADS // size
        return [function.bind(blocks_for(count // pack, lanes), THREADS, count // pack, self._geometry, lanes, x, y)]

    def _winners(self, io: Operands) -> Format:
        return self.activation(io.top[0])._replace(element=self._winner)

    def forward(self, io: Operands) -> list[Launch]:
        x = io.read(io.bottom[0].data, self.activation(io.bottom[0]))
        y = io.write(io.top[0].data, self.activation(io.top[0]))
        if self.op.method == "AVE" and math.prod(self.op.window.kernel) >= _SMALLEST_SHARED:
            return self._average_in_teams(io.top[0].count, x, y)
        winners = io.write(io.saved[0].data, self._winners(io)) if self._has_winners else None
        launches, wide = self._launch("pool", io.top[0].count, x, y, winners), self.element.wide
        for mask in io.top[1:]:
            places = io.write(mask.data, self.activation(mask)._replace(element=wide))
            function = Function(__file__, "plane_positions", wide, self._winner)
            launches.append(function.over(mask.count, self._geometry, winners, places))
        return launches

    def backward(self, io: Operands) -> list[Launch]:
        dy = io.read(io.top[0].diff, self.activation(io.top[0]))
        winners = io.read(io.saved[0].data, self._winners(io)) if self._has_winners else None
        dx = io.write(io.bottom[0].diff, self.activation(io.bottom[0]))
        return self._launch("pool_backward", io.bottom[0].count, dy, winners, dx)
