"""Small 16-bit convolutions and products in one launch, with any groups, channel counts and epilogue. Forward only."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value
from ..kernel import Operands, Setting, Unsupported
from .channels import Coefficients
from .head import Arrays, Candidate, Direction, HeadKernel, Method, as_convolution

_WARPS, _STEP, _FILTERS = 8, 32, 32  # as in direct.cu
# Multiplications, with those that fill up tiles. Up to the first it beats the libraries; beyond the second it loses.
_SURE_WORK, _MOST_WORK = 1 << 26, 1 << 31
MOST_PLAIN_CHANNELS = 4
_TRIED = 4


class _Split(NamedTuple):
    tiles: int  # of 16 pixels, for each warp
    warps: int  # that share a sum
    blocks: int  # likewise


def has_mma(setting: Setting) -> bool:
    """Whether direct.cuh can serve. It has no gradients."""
    return not setting.backward and setting.element.size == 2 and cuda.chip().capability >= (8, 0)


def last_arguments(epilogue: ops.Epilogue, arrays: Arrays) -> tuple[Any, ...]:
    """The input, and the Arguments of direct.cuh."""
    given = Coefficients(activation=epilogue.activation)
    slopes = arrays.slopes if given.rectifier == "PRELU" else None
    others = arrays.weights, arrays.addend, arrays.bias, slopes, arrays.above
    addresses = np.array([0 if array is None else cuda.address(array) for array in others], np.uint64)
    limits = given.arguments[1] if epilogue.activation else 1, 6 if given.rectifier == "RELU6" else math.inf
    return arrays.below, by_value(
        [*addresses.view(np.uint32), *np.array(limits, np.float32).view(np.uint32)], np.uint32
    )


def _padded_work(conv: ops.Conv) -> int:
    length, pixels = (
        conv.channels // conv.groups * math.prod(conv.window.kernel),
        conv.batch * math.prod(conv.window.output),
    )
    return max(pixels, 16) * max(length, _STEP) * max(conv.filters, conv.groups * _FILTERS)


def suits_direct(op: ops.Conv | ops.Gemm, setting: Setting) -> bool:
    conv = as_convolution(op)
    window, depth = conv.window, conv.channels // conv.groups
    if not has_mma(setting) or op.transposed or len(window.kernel) > 2 or _padded_work(conv) > _MOST_WORK:
        return False
    # Offsets have 32 bits, and the kernel's division by multiplying is exact only so far.
    wholes = [each.data.channels for each in (*setting.bottom_portions, *setting.top_portions) if each]
    reach = conv.batch * math.prod(size + 2 * pad for size, pad in zip(window.input, window.pad))
    length = depth * math.prod(window.kernel)
    return max(reach * max(conv.channels, conv.filters, *wholes), length * max(depth, *window.kernel, _FILTERS)) < 2**30


def direct_wins(op: ops.Conv | ops.Gemm, setting: Setting) -> bool:
    """Then the libraries need not be timed. Odd channel counts take more loads."""
    conv = as_convolution(op)
    loads = 8 // math.gcd(conv.channels // conv.groups, 8)
    return suits_direct(op, setting) and _padded_work(conv) * loads <= _SURE_WORK


class DirectKernel(HeadKernel):
    def __init__(self, op: ops.Conv | ops.Gemm, setting: Setting) -> None:
        conv = as_convolution(op)
        self._depth, self._filters = conv.channels // conv.groups, conv.filters // conv.groups
        self._pixels = conv.batch * math.prod(conv.window.output)
        self._steps = blocks_for(self._depth * math.prod(conv.window.kernel), _STEP)
        self.reads_plain_input = conv.channels <= MOST_PLAIN_CHANNELS and not setting.channels_last
        self._pack = 1 if self.reads_plain_input else math.gcd(self._depth, 8)
        super().__init__(op, setting, channels_last=bool(conv.window.kernel))

    def _blocks(self, split: _Split) -> int:
        tiles = blocks_for(self._pixels, 16 * split.tiles) * blocks_for(self._filters, _FILTERS) * self.conv.groups
        return blocks_for(tiles * split.warps, _WARPS) * split.blocks

    def _guess(self, split: _Split) -> float:
        """Roughly the microseconds that it takes."""
        steps = blocks_for(self._steps, split.warps * split.blocks)
        trips = blocks_for(steps, 1 if self._pack < 4 else 4 - split.tiles)
        crowd = blocks_for(self._blocks(split), cuda.chip().multiprocessors)
        loads = crowd * steps * (1 + split.tiles / 2) * (0.15 + 0.1 * (8 // self._pack - 1))
        return loads + blocks_for(crowd, 2) * (0.4 * trips + 0.2 * (split.warps > 1) + 0.5 * (split.blocks > 1))

    def _geometry(self, warps: int) -> Any:
        conv, window = self.conv, self.conv.window
        fields = zip(astuple(window), (1, 1, 1, 0, 1, 1))
        inputs, outputs, kernel, pad, stride, dilation = ((fill, fill, *sizes)[-2:] for sizes, fill in fields)
        plane, row = math.prod(inputs), conv.channels + self.gap_below
        strides = plane * row, *((1, plane) if self.reads_plain_input else (row, 1)), conv.filters + self.gap_above
        axes = itertools.chain(*zip(inputs, outputs, kernel, pad, stride, dilation))
        sizes = self._pixels, self._depth, self._filters, conv.groups
        reciprocals = blocks_for(2**31, self._depth), blocks_for(2**31, kernel[1])
        return by_value([*axes, *sizes, *strides, warps, *reciprocals], np.uint32)

    def _method(self, split: _Split) -> Method:
        variant = self.element, self.element.wide if self.reads_plain_input else self.element, self._pack, split.tiles
        if split.blocks == 1:
            function = Function(__file__, "direct", *variant)
        elif not (function := Function(__file__, "cluster_direct", *variant, split.blocks)).fits_cluster(THREADS):
            raise Unsupported("this GPU has no room for the cluster")

        def run(io: Operands, arrays: Arrays) -> list[Launch]:
            arguments = self._geometry(split.warps), *last_arguments(self.op.epilogue, arrays)
            return [function.bind(self._blocks(split), THREADS, *arguments)]

        return run

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        shares = [(warps, 1) for warps in (1, 2, 4, 8)]
        if cuda.chip().capability >= (9, 0) and self._pack >= 4:
            shares += [(_WARPS, blocks) for blocks in (2, 4)]
        splits = [_Split(tiles, *each) for tiles in (1, 2) for each in shares if math.prod(each) < 2 * self._steps]
        for split in sorted(splits, key=self._guess)[:_TRIED]:
            yield Candidate("direct #{}.{}.{}".format(*split), functools.partial(self._method, split))
