"""Maps and sums with one parameter for each channel: Scale, PReLU, and every layer's bias."""

import math
from typing import NamedTuple

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Element, Extent
from ...devices.launch import THREADS, Function, Launch, blocks_for, power_of_two
from ..kernel import AxisKernel, Operands

WARP = 32


class PartialSums(NamedTuple):
    launch: Launch
    splits: int
    partials: Array  # (channels, splits, 2)


class Channels:
    """Launches over the arrays of one extent."""

    def __init__(self, extent: Extent, element: Element) -> None:
        self.extent, self.element = extent, element
        self._rows = extent.inner == 1
        self._pack = math.gcd(element.per_pack, extent.channels if self._rows else extent.inner)

    def map(self, module_file: str, name: str, *arguments: Array) -> Launch:
        function = Function(module_file, name, self.element, self._pack, self._rows)
        return function.over(self.extent.size // self._pack, *self.extent[1:], *arguments)

    def affine(self, x: Array, y: Array, *, centre: Array = None, factor: Array = None, bias: Array = None) -> Launch:
        return self.map(__file__, "channel_affine", x, centre, factor, bias, y)

    def sums(self, io: Operands, kind: str, a: Array, b: Array) -> PartialSums:
        outer, channels, inner = self.extent
        across = channels // self._pack if self._rows else channels
        lanes = min(power_of_two(across), WARP) if self._rows else 1
        tiles, steps = blocks_for(across, lanes), outer if self._rows else outer * inner // self._pack
        # Enough blocks to fill the GPU, while each thread still has a few loads to overlap.
        splits = min(blocks_for(4 * cuda.chip().multiprocessors, tiles), blocks_for(steps, 4 * THREADS // lanes))
        partials = io.scratch(channels * splits * 2, self.element.wide.storage)
        function = Function(__file__, "channel_sums", self.element, self._pack, self._rows, kind)
        launch = function.bind(tiles * splits, THREADS, *self.extent, lanes, splits, a, b, partials)
        return PartialSums(launch, splits, partials)

    def gradients(
        self, io: Operands, dy: Array, of_bias: Array, x: Array = None, of_factor: Array = None, kind: str = "PRODUCTS"
    ) -> list[Launch]:
        """Add sum(dy) and sum(dy * x) to those of the two gradients that are not None."""
        if of_bias is None and of_factor is None:
            return []
        launch, splits, partials = self.sums(io, kind, dy, dy if x is None else x)
        add = Function(__file__, "add_totals", self.element.wide)
        return [launch, add.over(self.extent.channels * WARP, splits, partials, of_bias, of_factor)]


class ScaleKernel(AxisKernel):
    op: ops.Scale

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        params = {name: io.read(value.data, self.wide) for name, value in zip(("factor", "bias"), io.params)}
        return [Channels(self.extent, self.element).affine(x, y, **params)]

    def backward(self, io: Operands) -> list[Launch]:
        channels = Channels(self.extent, self.element)
        x, dy = io.read(io.bottom[0].data, self.format), io.read(io.top[0].diff, self.format)
        launches = channels.gradients(io, dy, io.gradient(1, self.wide), x, io.gradient(0, self.wide))
        if io.propagate_down[0]:
            factor = io.read(io.params[0].data, self.wide)
            launches.append(channels.affine(dy, io.write(io.bottom[0].diff, self.format), factor=factor))
        return launches


class PReLUKernel(AxisKernel):
    op: ops.PReLU

    def forward(self, io: Operands) -> list[Launch]:
        x, slopes = io.read(io.bottom[0].data, self.format), io.read(io.params[0].data, self.wide)
        y = io.write(io.top[0].data, self.format)
        return [Channels(self.extent, self.element).map(__file__, "prelu", x, x, slopes, y)]

    def backward(self, io: Operands) -> list[Launch]:
        channels = Channels(self.extent, self.element)
        x, dy = io.read(io.bottom[0].data, self.format), io.read(io.top[0].diff, self.format)
        launches = channels.gradients(io, dy, None, x, io.gradient(0, self.wide), "NEGATIVE_PRODUCTS")
        if io.propagate_down[0]:
            slopes = io.read(io.params[0].data, self.wide)
            launches.append(channels.map(__file__, "prelu", x, dy, slopes, io.write(io.bottom[0].diff, self.format)))
        return launches
