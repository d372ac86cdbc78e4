"""Convolution and Deconvolution on channels-last data, over any number of axes.

As in the plain maths, a convolution gathers images into maps, and its transpose spreads maps over images.
"""

import math

import numpy as np

from ... import ops
from ...devices.cores import thread_count
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands, Setting, Unsupported
from . import strips, winograd
from .bands import banded
from .base import floats, odd_lines, offsets, scratch, steps_of
from .channels import ChannelSums
from .kernels.arguments import Finish
from .kernels.conv_arguments import SHARED, WEIGHTED
from .linear import MOST_ROWS_UNPACKED, LinearKernel, packed_weights
from .moves import copy_rows
from .products import Left, Result, Right, in_pairs, multiply, pack, packed, packed_size, pairing_pays
from .transposing import transpose
from .windows import combine

_MOST_PLANES = 4  # an image with so few channels is read as it arrives, plane by plane
_COLUMN_BUDGET = 1 << 18  # values spread at a time for each thread, unless one image needs more
_ENOUGH_SUMS = 1 << 16  # in a weight gradient, to keep the threads busy
_LEAST_TO_PACK = 64  # weights in a filter, each of which reads all of the maps
_MOST_SPANS = 64
_SHORTEST_SPAN = 256


class ConvKernel(LinearKernel):
    op: ops.Conv

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        super().__init__(op, setting)
        window, self.channels_last = op.window, True
        self._padded = tuple(size + 2 * pad for size, pad in zip(window.input, window.pad))
        self._taps, self._pixels = math.prod(window.kernel), math.prod(window.output)
        if math.prod(self._padded) > 16 * (math.prod(window.input) + self._pixels) + (1 << 16):
            raise Unsupported("its padded copy would be far larger than the image")
        self._depth, self._width = op.channels // op.groups, op.filters // op.groups
        self._depthwise = 1 < op.groups == op.channels == op.filters
        self._strips = strips.fits(op)
        self._winograd = not (setting.backward or op.transposed) and winograd.pays(op)
        by_rows = setting.channels_last or op.transposed or self._depthwise or self._strips
        self._planar = op.channels <= _MOST_PLANES and not by_rows
        self._images = self.rows_of((op.batch, op.channels, *window.input))
        self._maps = self.rows_of((op.batch, op.filters, *window.output))
        self._bottom, self._top = (self._maps, self._images) if op.transposed else (self._images, self._maps)
        self._outputs = op.channels if op.transposed else op.filters
        skips_gaps = not op.transposed and (self._strips or not self._depthwise)
        self._written = self.inside(self._top, setting.top_portions[0]) if skips_gaps else self._top
        self._y_pixel = op.filters + self._written.gap
        self.note = "Winograd" if self._winograd else ""

    def _bottom_data(self, io: Operands, at: int) -> Array:
        return io.read(io.bottom[at].data, self.plain if self._planar else self._bottom)

    def forward(self, io: Operands) -> list[Launch]:
        op = self.op
        is_inner_product = math.prod(self._padded) == op.groups == len(io.top) == 1 and not op.transposed
        if is_inner_product and op.batch <= MOST_ROWS_UNPACKED:
            x, y = self._bottom_data(io, 0), io.write(io.top[0].data, self._top)
            return self._few_rows(io, x, y, op.batch, op.channels, op.filters)
        run, finish = self._spread if op.transposed else self._gather, self._finish(io, self._outputs, self._top)
        return [
            each
            for at, top in enumerate(io.top)
            for each in run(io, self._bottom_data(io, at), io.write(top.data, self._written), finish)
        ]

    def backward(self, io: Operands) -> list[Launch]:
        launches: list[Launch] = []
        for at, (bottom, wanted) in enumerate(zip(io.bottom, io.propagate_down)):
            dy, first = self._output_gradient(io, at, self._outputs, self._top)
            launches += first
            if (dw := io.gradient(0, self.plain)) is not None:
                x = self._bottom_data(io, at)
                launches += self._weight_gradient(io, *((dy, x) if self.op.transposed else (x, dy)), dw)
            if wanted:
                run = self._gather if self.op.transposed else self._spread
                launches += run(io, dy, io.write(bottom.diff, self._bottom), Finish())
        return launches

    def _unfolded(self, io: Operands, images: Array, launches: list[Launch]) -> Left:
        """Tables that show images as rows of (kernel, channels of a group), and the launch of any padded copy."""
        op, window, area = self.op, self.op.window, math.prod(self._padded)
        pixel, channel = (1, area) if self._planar else (op.channels, 1)
        if any(window.pad):
            sources = np.arange(op.batch * op.channels // pixel * math.prod(window.input[:-1]), dtype=np.int64)
            sources = sources.reshape(-1, *window.input[:-1]) * window.input[-1] * pixel
            sources = np.pad(sources, [(pad, pad) for pad in (0, *window.pad[:-1])], constant_values=-1).ravel()
            source, images = images, scratch(io, op.batch * op.channels * area)
            lengths = (pixel * size for size in (self._padded[-1], window.input[-1], window.pad[-1]))
            launches.append(copy_rows(source, sources, images, *lengths))
        steps = steps_of(self._padded, pixel)
        strides, gaps = ([a * b for a, b in zip(steps, by)] for by in (window.stride, window.dilation))
        rows = offsets((op.batch, op.channels * area), *zip(window.output, strides))
        return Left(images, rows, offsets(*zip(window.kernel, gaps), (self._depth, channel)), self._depth * channel)

    def _by_tap(self) -> Array:
        """Where a filter's weights are, in the order (kernel, channels)."""
        return offsets((self._taps, 1), (self._depth, self._taps))

    def _by_channel(self, io: Operands, x: Array, y: Array, finish: Finish, back: bool) -> list[Launch]:
        op = self.op

        def make(own: Operands) -> tuple[Array, list[Launch]]:
            target = floats(op.channels * self._taps)
            return target, [transpose(own.read(own.params[0].data, self.plain), target, 1, op.channels, self._taps)]

        weights = io.derived("by tap", make)
        return [combine(WEIGHTED, op.window, (op.batch, op.channels), x, y, back=back, extra=weights, finish=finish)]

    def _banded(self, launch: Launch) -> Launch:
        op = self.op
        return banded(launch, self.setting, (op.batch, op.channels, *op.window.input), op.filters, op.window)

    def _gather(self, io: Operands, images: Array, maps: Array, finish: Finish) -> list[Launch]:
        op, size = self.op, self._taps * self._depth
        if self._strips:
            left = op.window, (op.batch, op.channels), self._depth, images, strips.weights(io, op)
            return [self._banded(strips.slide(*left, maps, self._y_pixel, finish))]
        if self._depthwise:
            return self._by_channel(io, images, maps, finish, back=False)
        if self._winograd:
            return winograd.convolve(io, self.op, images, maps, self._y_pixel, finish)
        launches: list[Launch] = []
        a = self._unfolded(io, images, launches)
        tables = self._by_tap(), offsets((self._width, size))
        if paired := not (self._planar or self.setting.backward) and pairing_pays(self._depth, self._width):
            tables = in_pairs(*tables)
        b = packed_weights(io, "panels", *tables, op.groups, self._width * size)._replace(paired=paired)
        y = Result(maps, offsets((len(a.rows), self._y_pixel)), self._width)
        return [*launches, self._banded(multiply(a, b, y, finish, op.groups))]

    def _spread(self, io: Operands, maps: Array, images: Array, finish: Finish) -> list[Launch]:
        """A product gives what each output adds to each place in its window, and then each input sums its shares."""
        if self._depthwise:
            return self._by_channel(io, maps, images, finish, back=True)
        op, size = self.op, self._taps * self._depth
        b = packed_weights(
            io, "panels back", offsets((self._width, size)), self._by_tap(), op.groups, self._width * size
        )

        def product(first: int, count: int, target: Array, pitch: int, finish: Finish | None = None) -> Launch:
            rows, source = count * self._pixels, maps[first * self._pixels * op.filters :]
            a = Left(source, offsets((rows, op.filters)), offsets((self._width, 1)), self._width)
            return multiply(a, b, Result(target, offsets((rows, pitch)), size), finish, op.groups)

        if self._taps == math.prod(op.window.stride) == 1 and not any(op.window.pad):
            return [product(0, op.batch, images, op.channels, finish)]
        pitch = odd_lines(op.groups * size)
        each = self._pixels * pitch
        step, launches = min(max(_COLUMN_BUDGET * thread_count() // each, 1), op.batch), []
        columns = scratch(io, step * each)
        for first in range(0, op.batch, step):
            count, at = min(step, op.batch - first), first * op.channels * math.prod(op.window.input)
            rest = finish if finish.addend is None else finish._replace(addend=finish.addend[at:])
            planes = count, op.channels
            launches += [
                product(first, count, columns, pitch),
                combine(
                    SHARED, op.window, planes, columns, images[at:], back=True, finish=rest, folded=(op.groups, pitch)
                ),
            ]
        return launches

    def _weight_gradient(self, io: Operands, images: Array, maps: Array, dw: Array) -> list[Launch]:
        """Spans of the pixels are summed apart, so that even a few weights keep all threads busy."""
        op, size = self.op, self._taps * self._depth
        launches: list[Launch] = []
        images, pixels, taps, group = self._unfolded(io, images, launches)
        if self._depthwise:
            return [
                *launches,
                *ChannelSums(io, (len(pixels), op.channels), maps, images, (pixels, taps)).added_to(None, dw),
            ]
        count = size * op.filters
        terms = min(blocks_for(_ENOUGH_SUMS, count), _MOST_SPANS)
        span = max(blocks_for(len(pixels), terms), _SHORTEST_SPAN)
        partials = scratch(io, count * (terms := blocks_for(len(pixels), span)))
        a, b = Left(images, taps, pixels, group), Right(maps, self._width, op.filters, self._width)
        if size >= _LEAST_TO_PACK:
            panels = scratch(io, packed_size(len(pixels), self._width, op.groups))
            tables = offsets((len(pixels), op.filters)), offsets((self._width, 1))
            launches.append(pack(maps, *tables, panels, op.groups, self._width))
            b = packed(panels, len(pixels), self._width)
        y = Result(partials, self._by_tap() * self._width, size * self._width, count)
        return [
            *launches,
            multiply(a, b, y, groups=op.groups, span=span),
            transpose(partials, dw, op.groups, size, self._width, terms),
        ]
