"""Rewriting a convolution over a few channels as one over many, with a smaller kernel and no stride."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array, Element, Shape
from ...devices.launch import Function, Launch, blocks_for, by_value
from ..kernel import Operands

_MOST_CHANNELS = 4
_DEEPEST = 64


def block_shapes(op: ops.Conv) -> list[Shape]:
    """Along each axis a block spans one stride, or the whole kernel."""
    window = op.window
    if op.channels > _MOST_CHANNELS or op.groups > 1 or op.transposed or window.dilation != (1, 1):
        return []
    if op.channels * math.prod(window.input) >= 2**30 or max(window.pad + window.stride) >= 2**14:
        return []
    strides = tuple(map(min, window.stride, window.kernel))
    shapes = dict.fromkeys([strides, (strides[0], window.kernel[1]), window.kernel])
    return [shape for shape in shapes if op.channels * math.prod(shape) <= _DEEPEST]


class Packing:
    def __init__(self, op: ops.Conv, block: Shape, element: Element) -> None:
        self._op, self._block, self._element, window = op, block, element, op.window
        depth = blocks_for(op.channels * math.prod(block), 8) * 8
        kernel = tuple(map(blocks_for, window.kernel, block))
        sizes = tuple(output + size - 1 for output, size in zip(window.output, kernel))
        self.packed = replace(
            op, channels=depth, window=ops.Window(sizes, window.output, kernel, (0, 0), (1, 1), (1, 1))
        )
        self.weight_count = op.filters * math.prod(kernel) * depth
        self._of_images = self._geometry(window.input, sizes, window.stride, window.pad)
        self._of_weights = self._geometry(window.kernel, kernel, block, (0, 0))
        self._variant = op.channels, *block, depth

    @staticmethod
    def _geometry(*fields: Shape) -> Any:
        return by_value([number for axis in zip(*fields) for number in axis], np.int32)

    def images(self, io: Operands, wide: Array) -> tuple[Array, Launch]:
        """From Caffe's layout."""
        pixels = self._op.batch * math.prod(self.packed.window.input)
        packed = io.scratch(pixels * self.packed.channels, self._element.storage)
        function = Function(__file__, "pack_blocks", self._element.wide, self._element, *self._variant, False)
        return packed, function.over(pixels, self._of_images, wide, packed)

    def weights(self, io: Operands, channels_last: Array) -> tuple[Array, Launch]:
        packed = io.scratch(self.weight_count, self._element.storage)
        function = Function(__file__, "pack_blocks", self._element, self._element, *self._variant, True)
        return packed, function.over(self.weight_count // self.packed.channels, self._of_weights, channels_last, packed)

    def add_gradient(self, packed: Array, gradient: Array) -> Launch:
        count = self._op.filters * self._op.channels * math.prod(self._op.window.kernel)
        return Function(__file__, "add_unpacked", self._element, *self._variant).over(
            count, self._of_weights, packed, gradient
        )
