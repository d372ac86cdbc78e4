"""Depthwise convolution with one filter a channel, and both its gradients."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Element
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value
from ..kernel import Operands, Setting
from .channels import WARP, Coefficients
from .head import Arrays, Candidate, Direction, HeadKernel


def is_depthwise(op: ops.Conv) -> bool:
    window = op.window
    if not op.channels == op.filters == op.groups > 1 or op.transposed or window.kernel not in ((3, 3), (5, 5)):
        return False
    square = window.stride in ((1, 1), (2, 2)) and window.pad[0] == window.pad[1] < window.kernel[0]
    return square and window.dilation == (1, 1) and op.channels * math.prod(size + 32 for size in window.input) < 2**30


def add_splits(wide: Element, count: int, splits: int, partials: Array, totals: Array) -> Launch:
    threads = blocks_for(8 * count, WARP) * WARP
    return Function(__file__, "add_splits", wide).over(threads, count, splits, partials, totals)


class DepthwiseKernel(HeadKernel):
    op: ops.Conv
    takes_portions = False

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        window = op.window
        self._pack = math.gcd(op.channels, setting.element.wide.per_pack, 4 if window.kernel[0] == 3 else 2)
        self._variant = setting.element, self._pack, window.kernel[0], window.stride[0], window.pad[0]
        self.by_default = setting.convolves_channels_last(2)  # elsewhere its neighbours keep Caffe's layout
        super().__init__(op, setting, channels_last=True)

    def _geometry(self, source: tuple[int, ...], target: tuple[int, ...], rows: int) -> tuple[int, Any]:
        strips = self.op.batch * blocks_for(target[0], rows) * target[1]
        return strips, by_value([*source, *target, self.op.channels], np.int32)

    def _slide(self, rows: int, back: bool, io: Operands, arrays: Arrays) -> list[Launch]:
        sizes, (x, weights, y), given = (self.op.window.input, self.op.window.output), arrays[:3], Coefficients()
        if not (back or self.op.epilogue.add):
            given = Coefficients(bias=arrays.bias, slopes=arrays.slopes, activation=self.op.epilogue.activation)
        strips, geometry = self._geometry(*(sizes[::-1] if back else sizes), rows)
        function = Function(__file__, "depthwise", *self._variant, rows, back, given.rectifier)
        arguments = geometry, *given.arguments, *((y, weights, x) if back else (x, weights, y))
        across = self.op.channels // self._pack
        blocks = max(min(blocks_for(strips * across), 2 * cuda.chip().multiprocessors), blocks_for(across))
        size = self.op.batch * self.op.channels * math.prod(sizes[back])
        share = size * THREADS // (strips * across) // 8 * 8 if self.op.window.stride[0] == 1 else 0  # else no gain
        return [function.bind(blocks, THREADS, strips, *arguments, size, share)]

    def _weights(self, rows: int, io: Operands, arrays: Arrays) -> list[Launch]:
        strips, geometry = self._geometry(self.op.window.input, self.op.window.output, rows)
        across, wide = self.op.channels // self._pack, self.element.wide
        tiles = blocks_for(across, WARP)
        lanes = blocks_for(across, tiles)
        splits = min(max(4 * cuda.chip().multiprocessors // tiles, 1), blocks_for(strips, THREADS // lanes))
        partials = io.scratch(splits * self.weight_count, wide.storage)
        gather = Function(__file__, "depthwise_weights", *self._variant, rows)
        return [
            gather.bind(tiles * splits, THREADS, strips, geometry, lanes, splits, arrays.below, arrays.above, partials),
            add_splits(wide, self.weight_count, splits, partials, arrays.weights),
        ]

    def _method(self, direction: Direction, rows: int) -> Any:
        if direction == "weights":
            return functools.partial(self._weights, rows)
        slide = functools.partial(self._slide, rows, direction == "data")
        return self.with_epilogue(slide) if direction == "forward" and self.op.epilogue.add else slide

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        for rows in (4, 8) if direction == "data" and self.op.window.stride[0] == 2 else (4, 7, 2, 1):
            yield Candidate(f"depthwise #{rows}", functools.partial(self._method, direction, rows))
