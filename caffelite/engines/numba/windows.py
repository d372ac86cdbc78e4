"""Binding the kernel that combines windows of pixels, for pooling, resampling and convolutions."""

import functools
import math
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch
from ..kernel import Operands, Setting
from . import strips
from .bands import banded
from .base import HostKernel, steps_of
from .cuts import cut_rows
from .kernels.arguments import Finish
from .kernels.conv_arguments import LARGEST, LARGEST_AND_WINNER, SHARED, WON, Taps, Windows
from .threads import launch


def _by_result(owners: Array, count: int, sources: Array, numbers: Array, shares: Array) -> Taps:
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(count + 1)).astype(np.int64)
    return Taps(
        starts, sources[order].astype(np.int64), numbers[order].astype(np.int64), shares[order].astype("f"), count
    )


def _combined(way: int, batch: int, groups: int, depth: int, sides: tuple[Any, ...], finish: Finish) -> Launch:
    """`sides` are the fields of Windows from x to `across`."""
    down, across = sides[-2:]
    rows = batch * down.results
    *cut, units = cut_rows(rows, depth, len(across.sources) * len(down.sources) // down.results * groups // 4)
    return launch(Windows._make((way, *sides, groups, depth, 0, rows, *cut, finish)), units)


@functools.lru_cache(256)
def _taps(window: ops.Window, axes: range, back: bool, pixel: int, tap: int, number: int, averages: bool) -> Taps:
    """For some axes taken as one. Going `back`, each input draws on the outputs whose windows hold it.

    In the source a pixel takes `pixel` values, and each place in the kernel is `tap` further on.
    """
    results, sources = (window.input, window.output) if back else (window.output, window.input)
    owners, places, numbers, shares = *np.zeros((3, 1), np.int64), np.ones(1)
    for axis in axes:
        size, kernel, pad = window.input[axis], window.kernel[axis], window.pad[axis]
        starts = np.arange(window.output[axis]) * window.stride[axis] - pad
        reached = np.add.outer(starts, np.arange(kernel) * window.dilation[axis])
        outputs, taps = np.nonzero((reached >= 0) & (reached < size))
        mine, theirs = (reached[outputs, taps], outputs)[:: 1 if back else -1]
        owners = np.add.outer(owners * results[axis], mine).ravel()
        places = np.add.outer(places, theirs * steps_of(sources, pixel)[axis]).ravel()
        numbers = np.add.outer(numbers, taps * steps_of(window.kernel, 1)[axis]).ravel()
        shares = np.outer(shares, 1 / (size + pad - starts[outputs]).clip(1, kernel if averages else 1)).ravel()
    return _by_result(
        owners, math.prod(results[axis] for axis in axes), places + numbers * tap, numbers * number, shares
    )


def combine(
    way: int,
    window: ops.Window,
    planes: tuple[int, ...],
    x: Array,
    y: Array,
    *,
    back: bool = False,
    extra: Array = None,
    finish: Finish | None = None,
    averages: bool = False,
    folded: tuple[int, int] | None = None,
) -> Launch:
    """`folded` is (groups, the step between pixels) if each pixel of x is (groups, kernel, channels of a group)."""
    (batch, channels), (groups, pixel), last = planes, folded or (1, planes[1]), max(len(window.kernel) - 1, 0)
    depth, area = channels // groups, math.prod(window.kernel)
    tap, number = depth if folded else 0, 1 if way >= LARGEST else channels
    down, across = (
        _taps(window, axes, back, pixel, tap, number, averages)
        for axes in (range(last), range(last, len(window.kernel)))
    )
    image = pixel * math.prod(window.output if back else window.input)
    return _combined(way, batch, groups, depth, (x, image, depth * area, y, extra, down, across), finish or Finish())


class ResampleKernel(HostKernel):
    op: ops.Resample

    def __init__(self, op: ops.Resample, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = True

    def _resample(self, x: Array, y: Array, back: bool) -> Launch:
        (batch, channels, *plane), taps = self.op.shape, []
        sources, results = (self.op.size, plane) if back else (plane, self.op.size)
        for axis, step in enumerate(steps_of(tuple(sources), channels)):
            outputs, inputs, weights = self.op.terms(axis)
            mine, theirs = (inputs, outputs) if back else (outputs, inputs)
            taps.append(_by_result(mine, results[axis], theirs * step, theirs, weights))
        return _combined(SHARED, batch, 1, channels, (x, channels * math.prod(sources), 0, y, None, *taps), Finish())

    def forward(self, io: Operands) -> list[Launch]:
        bottom, top = io.bottom[0], io.top[0]
        x, y = io.read(bottom.data, self.activation(bottom)), io.write(top.data, self.activation(top))
        return [self._resample(x, y, back=False)]

    def backward(self, io: Operands) -> list[Launch]:
        bottom, top = io.bottom[0], io.top[0]
        dy, dx = io.read(top.diff, self.activation(top)), io.write(bottom.diff, self.activation(bottom))
        return [self._resample(dy, dx, back=True)]


class PoolKernel(HostKernel):
    op: ops.Pool

    def __init__(self, op: ops.Pool, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = True
        self._averages = op.method == "AVE"
        self._combine = functools.partial(combine, averages=self._averages)

    def forward(self, io: Operands) -> list[Launch]:
        (bottom,), (top,), op = io.bottom, io.top, self.op
        x, y = io.read(bottom.data, self.activation(bottom)), io.write(top.data, self.activation(top))
        if self._averages or not self.setting.backward:
            way = SHARED if self._averages else LARGEST
            pools = strips.pool(op, x, y) if strips.pools(op) else self._combine(way, op.window, op.planes, x, y)
            return [banded(pools, self.setting, (*op.planes, *op.window.input), window=op.window)]
        winners = io.write(io.saved[0].data, self.activation(top))
        return [self._combine(LARGEST_AND_WINNER, op.window, op.planes, x, y, extra=winners)]

    def backward(self, io: Operands) -> list[Launch]:
        (bottom,), (top,), op = io.bottom, io.top, self.op
        dy, dx = io.read(top.diff, self.activation(top)), io.write(bottom.diff, self.activation(bottom))
        winners = None if self._averages else io.read(io.saved[0].data, self.activation(top))
        return [
            self._combine(SHARED if self._averages else WON, op.window, op.planes, dy, dx, back=True, extra=winners)
        ]
