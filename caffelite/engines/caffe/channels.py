"""Maps and sums with parameters for each channel: Scale, PReLU, and what follows a convolution."""

import math
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Element, Extent
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value
from ..kernel import AxisKernel, Operands

WARP = 32
_MOST_LANES = 16  # packs of channels that one block sums


class Coefficients(NamedTuple):
    """As in channels.cuh, with the activation that follows them."""

    centre: Array = None
    factor: Array = None
    scale: Array = None
    bias: Array = None
    slopes: Array = None
    activation: ops.Pointwise | ops.PReLU | None = None

    @property
    def rectifier(self) -> str:
        return "LINEAR" if self.activation is None else getattr(self.activation, "function", "PReLU").upper()

    @property
    def arguments(self) -> tuple[Any, float]:
        addresses = [0 if array is None else cuda.address(array) for array in self[:5]]
        return by_value(addresses, np.int64), float(getattr(self.activation, "slope", 0))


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

    def map(self, module_file: str, name: str, variant: tuple[Any, ...], *arguments: Any) -> Launch:
        function, packs = (
            Function(module_file, name, self.element, self._pack, self._rows, *variant),
            self.extent.size // self._pack,
        )
        if not self._rows:
            return function.over(packs, *self.extent[1:], *arguments)
        # Few enough threads that each uses its coefficients several times, but at least a row of them.
        full = cuda.chip().multiprocessors
        blocks = min(max(blocks_for(packs, 4 * THREADS), 2 * full), 16 * full, blocks_for(packs))
        blocks = max(blocks, blocks_for(self.extent.channels // self._pack))
        return function.bind(blocks, THREADS, packs, *self.extent[1:], *arguments)

    def epilogue(self, x: Array, y: Array, given: Coefficients, addend: Array = None, gap: int = 0) -> Launch:
        return self.map(
            __file__, "apply_epilogue", (addend is not None, given.rectifier), *given.arguments, x, addend, y, gap
        )

    def affine(self, x: Array, y: Array, **coefficients: Array) -> Launch:
        return self.epilogue(x, y, Coefficients(**coefficients))

    def _summing(self, io: Operands, name: str, variant: tuple[Any, ...], *arguments: Any) -> PartialSums:
        outer, channels, inner = self.extent
        across = channels // self._pack if self._rows else channels
        tiles = blocks_for(across, _MOST_LANES) if self._rows else across
        lanes, steps = blocks_for(across, tiles), outer if self._rows else outer * inner // self._pack
        # Enough blocks to fill the GPU once, while each thread still has a few loads to overlap.
        splits = min(max(4 * cuda.chip().multiprocessors // tiles, 1), blocks_for(steps, 4 * (THREADS // lanes)))
        partials = io.scratch(channels * splits * 2, self.element.wide.storage)
        function = Function(__file__, name, self.element, self._pack, self._rows, *variant)
        shape = by_value([*self.extent, lanes, splits], np.int64)
        return PartialSums(function.bind(tiles * splits, THREADS, shape, *arguments, partials), splits, partials)

    def sums(self, io: Operands, kind: str, a: Array, b: Array) -> PartialSums:
        return self._summing(io, "channel_sums", (kind,), a, b)

    def masked_sums(
        self, io: Operands, given: Coefficients, x: Array, y: Array, diffs: list[Array], masked: Array, gap: int
    ) -> PartialSums:
        """See `mask_and_sum`. There are one or two diffs."""
        variant = given.rectifier, x is not None, y is not None, len(diffs) > 1
        return self._summing(io, "mask_and_sum", variant, *given.arguments, x, y, diffs[0], gap, diffs[-1], masked)

    def add_totals(self, sums: PartialSums, first: Array, second: Array = None) -> Launch:
        function = Function(__file__, "add_totals", self.element.wide)
        return function.over(self.extent.channels * WARP, sums.splits, sums.partials, first, second)

    def gradients(
        self, io: Operands, dy: Array, of_bias: Array, x: Array = None, of_factor: Array = None, kind: str = "PRODUCTS"
    ) -> list[Launch]:
        """Add sum(dy) and sum(dy * x) to those of the two gradients that are not None."""
        if of_bias is None and of_factor is None:
            return []
        sums = self.sums(io, kind, dy, dy if x is None else x)
        return [sums.launch, self.add_totals(sums, of_bias, of_factor)]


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
        return [Channels(self.extent, self.element).affine(x, y, slopes=slopes, activation=self.op)]

    def backward(self, io: Operands) -> list[Launch]:
        channels = Channels(self.extent, self.element)
        x, dy = io.read(io.bottom[0].data, self.format), io.read(io.top[0].diff, self.format)
        launches = channels.gradients(io, dy, None, x, io.gradient(0, self.wide), "NEGATIVE_PRODUCTS")
        if io.propagate_down[0]:
            slopes, dx = io.read(io.params[0].data, self.wide), io.write(io.bottom[0].diff, self.format)
            launches.append(channels.map(__file__, "prelu_backward", (), x, dy, slopes, dx))
        return launches
