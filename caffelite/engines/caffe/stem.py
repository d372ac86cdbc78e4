"""A 16-bit net's first convolution in one launch, from its float32 input in Caffe's layout. Forward only."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value
from ..kernel import Operands, Setting
from .direct import MOST_PLAIN_CHANNELS, has_mma, last_arguments
from .head import Arrays, Candidate, Direction, HeadKernel

_MOST_FILTERS = 96  # whose sums fit the registers
_FEWEST_PIXELS = 32 * THREADS
_TILE_WIDTHS = 16, 32
_STATIC_BYTES = 1024


def _depth(op: ops.Conv) -> int:
    return op.channels + op.channels * op.window.stride[1] % 2


def _shared_bytes(op: ops.Conv, tile_width: int) -> int:
    """As stem.cu lays out the weights and the patch."""
    (height, width), (down, across), depth = op.window.kernel, op.window.stride, _depth(op)
    weights = blocks_for(height * blocks_for(width * depth, 2), 8) * blocks_for(op.filters, 32) * 256
    rows, columns = (THREADS // tile_width - 1) * down + height, (tile_width - 1) * across + width
    return 4 * (weights + rows * blocks_for(columns * depth, 2))


def _tile_widths(op: ops.Conv) -> list[int]:
    return [width for width in _TILE_WIDTHS if _shared_bytes(op, width) + _STATIC_BYTES <= cuda.chip().shared_memory]


def suits_stem(op: ops.Conv, setting: Setting) -> bool:
    if not has_mma(setting) or setting.channels_last or op.window.dilation != (1, 1):
        return False
    if op.transposed or op.groups > 1 or op.epilogue.add or op.channels > MOST_PLAIN_CHANNELS:
        return False
    pixels, plane = op.batch * math.prod(op.window.output), math.prod(op.window.input)
    fits = op.filters <= _MOST_FILTERS and op.filters % 8 == 0 and max(op.channels * plane, pixels) < 2**30
    return fits and pixels >= _FEWEST_PIXELS and bool(_tile_widths(op))


class StemKernel(HeadKernel):
    op: ops.Conv
    reads_plain_input = True

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        super().__init__(op, setting, channels_last=True)

    def _tiles(self, width: int) -> int:
        return self.op.batch * math.prod(map(blocks_for, self.op.window.output, (THREADS // width, width)))

    def _run(self, width: int, io: Operands, arrays: Arrays) -> list[Launch]:
        op, window, products = self.op, self.op.window, 4 * blocks_for(self.op.filters, 32)
        variant = op.channels, _depth(op), *window.kernel, *window.stride, width, products
        function, shared, tiles = (
            Function(__file__, "stem", self.element, *variant),
            _shared_bytes(op, width),
            self._tiles(width),
        )
        function.allow_shared_memory(shared)
        geometry = by_value(
            [*window.input, *window.output, *window.pad, op.filters, op.filters + self.gap_above], np.int32
        )
        blocks = min(tiles, (2 if products > 4 else 3) * cuda.chip().multiprocessors)
        return [function.bind(blocks, THREADS, tiles, geometry, *last_arguments(op.epilogue, arrays), shared=shared)]

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        for width in sorted(_tile_widths(self.op), key=self._tiles):
            yield Candidate(f"stem #{width}", functools.partial(functools.partial, self._run, width))
