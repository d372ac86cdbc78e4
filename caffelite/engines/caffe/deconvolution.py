"""Deconvolution with few channels in a group, as in FCN's and HED's upsampling, which leaves tensor cores idle."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value, power_of_two
from ..kernel import Operands, Setting
from .channels import WARP, Coefficients
from .depthwise import add_splits
from .head import Arrays, Candidate, Direction, HeadKernel, Method

_MOST_PAIRS = 1024  # of a group's inputs and outputs
_MOST_TAPS = 8
_ROWS = 8


def is_thin_deconvolution(op: ops.Conv) -> bool:
    window, pairs = op.window, op.channels * op.filters // op.groups**2
    if not op.transposed or window.dilation != (1, 1) or pairs > _MOST_PAIRS:
        return False
    margins = [(_ROWS + _MOST_TAPS) * step + 2 * pad for step, pad in zip(window.stride, window.pad)]
    image = max(op.channels, op.filters) * math.prod(size + margin for size, margin in zip(window.input, margins))
    largest = max(image, pairs * op.groups * math.prod(window.kernel), op.batch)
    return window.kernel[0] <= _MOST_TAPS * window.stride[0] and largest < 2**31


class DeconvolutionKernel(HeadKernel):
    op: ops.Conv

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        window, sides = op.window, (op.filters // op.groups, op.channels // op.groups)
        # How many of a group's inputs, and of its outputs, a thread takes.
        self._inputs, self._outputs = (max(each for each in range(1, 5) if side % each == 0) for side in sides)
        down, across = zip(window.output, window.input, window.kernel, window.pad, window.stride)
        self._geometry = by_value([*down, *across, op.batch, op.groups, *sides], np.int32)
        self._variant = setting.element, setting.channels_last, blocks_for(window.kernel[0], window.stride[0])
        super().__init__(op, setting, setting.channels_last)

    def _job(self, direction: Direction) -> str:
        return f"{super()._job(direction)} {self.channels_last}"

    def _forward(self, rows: int, io: Operands, arrays: Arrays) -> list[Launch]:
        op, given, stride = self.op, Coefficients(), self.op.window.stride[0]
        if not op.epilogue.add:
            given = Coefficients(bias=arrays.bias, slopes=arrays.slopes, activation=op.epilogue.activation)
        lines = blocks_for(op.window.input[0] + op.window.pad[0] % stride, rows * stride) * stride
        function = Function(__file__, "deconvolve", *self._variant, rows, self._outputs, given.rectifier)
        threads = op.batch * op.channels // self._outputs * lines * op.window.input[1]
        return [function.over(threads, self._geometry, lines, *given.arguments, *arrays[:3])]

    def _data(self, rows: int, team: int, io: Operands, arrays: Arrays) -> list[Launch]:
        height, width = self.op.window.output
        blocks = blocks_for(self.op.batch * self.op.filters // self._inputs * blocks_for(height, rows) * width * team)
        function = Function(__file__, "deconvolve_backward", *self._variant, rows, self._inputs)
        return [function.bind(blocks, THREADS, self._geometry, team, arrays.above, arrays.weights, arrays.below)]

    def _weights(self, io: Operands, arrays: Arrays) -> list[Launch]:
        window, wide = self.op.window, self.element.wide
        each = self._inputs * self._outputs * window.kernel[0]
        threads = self.weight_count // each * min(window.stride[0], window.kernel[0])
        splits = min(blocks_for(16 * THREADS * cuda.chip().multiprocessors, threads), self.op.batch * window.output[0])
        partials = io.scratch(splits * self.weight_count, wide.storage)
        function = Function(__file__, "deconvolve_weights", *self._variant, self._inputs, self._outputs)
        return [
            function.over(threads * splits, self._geometry, splits, arrays.below, arrays.above, partials),
            add_splits(wide, self.weight_count, splits, partials, arrays.weights),
        ]

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        methods: dict[object, Method] = {0: self._weights}
        if direction == "forward":
            methods = {rows: functools.partial(self._forward, rows) for rows in (_ROWS, 2)}
            if self.op.epilogue.add:
                methods = {rows: self.with_epilogue(method) for rows, method in methods.items()}
        elif direction == "data":
            teams = [1, min(power_of_two(self.op.window.kernel[1]), WARP)]
            teams = teams if self.channels_last and self.op.channels > 1 else teams[::-1]
            methods = {(rows, team): functools.partial(self._data, rows, team) for rows in (_ROWS, 2) for team in teams}
        for name, method in methods.items():
            yield Candidate(f"direct #{name}", functools.partial(lambda built: built, method))
