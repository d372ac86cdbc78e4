"""Binding the kernel for depthwise convolutions, groups of a few channels, and small pooling windows."""

import functools
import math

import numpy as np

from ... import ops
from ...devices.formats import Array, Shape
from ...devices.launch import Launch
from ..kernel import Operands
from .base import floats, whole_vectors
from .cuts import cut_rows
from .epilogue import table
from .kernels.arguments import LANES, Finish
from .kernels.conv_arguments import Strips
from .threads import launch

_DEPTHS = 1, 2, 4, 8
_WIDEST_KERNEL, _LONGEST_STRIDE = 7, 2  # each pair of these is compiled
_WIDEST_POOL = 3


def slides(window: ops.Window) -> bool:
    return window.dilation == (1, 1) and 1 < window.kernel[1] <= _WIDEST_KERNEL and window.stride[1] <= _LONGEST_STRIDE


def fits(op: ops.Conv) -> bool:
    narrow = op.groups > 1 and op.channels == op.filters and op.channels // op.groups in _DEPTHS
    return narrow and not op.transposed and slides(op.window)


def weights(io: Operands, op: ops.Conv) -> Array:
    depth, (height, width) = op.channels // op.groups, op.window.kernel

    def make(own: Operands) -> tuple[Array, list[Launch]]:
        source = own.read(own.params[0].data, own.params[0].data.plain(False))
        vector, i, r, j, lane = np.ix_(*map(range, (whole_vectors(op.filters) // LANES, height, depth, width, LANES)))
        number = np.minimum(vector * LANES + lane, op.filters - 1)
        places = (((number * depth + (lane ^ r) % depth) * height + i) * width + j).ravel()
        target = floats(len(places))
        return target, [functools.partial(np.take, source, places, out=target)]

    return io.derived(("strips", op.groups, height, width), make)


def slide(
    window: ops.Window, planes: Shape, depth: int, x: Array, factors: Array, y: Array, y_pixel: int, finish: Finish
) -> Launch:
    rows, channels = planes[0] * window.output[0], planes[1]
    *cut, units = cut_rows(rows, channels, window.output[1] * max(depth, 1) * window.kernel[0] * window.stride[1] // 2)
    shape, sides = (*window.kernel, *window.stride, depth, *window.pad), (x, *window.input, channels, factors, y)
    fields = *shape, *sides, *window.output, y_pixel, channels, 0, rows, *cut, finish, cut[1] >= channels
    return launch(Strips._make(fields), units)


def pools(op: ops.Pool) -> bool:
    """An average must have one divisor, so no window may reach past the padding."""
    window = op.window
    axes = zip(window.input, window.output, window.kernel, window.pad, window.stride)
    whole = all((results - 1) * stride + kernel <= size + 2 * pad for size, results, kernel, pad, stride in axes)
    return slides(window) and window.kernel[1] <= _WIDEST_POOL and (op.method == "MAX" or whole)


def pool(op: ops.Pool, x: Array, y: Array) -> Launch:
    area, channels, averages = math.prod(op.window.kernel), op.planes[1], op.method == "AVE"
    shares = table(whole_vectors(channels) * area, 1 / area) if averages else None
    return slide(op.window, op.planes, int(averages), x, shares, y, channels, Finish())
