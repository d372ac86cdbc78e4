"""Depthwise convolution, groups so narrow that several fit a vector, and pooling. Neighbours share their loads."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .arguments import LANES
from .compiler import inlined
from .conv_arguments import Strips
from .finish import Sums
from .geometry import strip
from .memory import ask_for
from .vectors import INT, call, pick, smaller

_STRIP = strip()
_BITS = 32  # more than the columns that a strip reads
_LOWEST = float(np.finfo(np.float32).min)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


def _emit(builder: Any, given: Strips, shape: list[int], place: list[Any]) -> None:
    """`given` holds LLVM's values. Padding is skipped, by branches that go the same way for every vector of a strip."""
    (taps, stride, depth), (x_start, first_tap, end_tap, inside, y_start, count, first, end) = shape, place
    index, span = inside.type, (_STRIP - 1) * stride + taps
    inside = builder.asm(ir.FunctionType(index, [index]), "", "=r,0", [inside], side_effect=False)
    last = builder.mul(builder.sub(count, index(1)), given.y_pixel)
    steps = [smaller(builder, builder.mul(index(at), given.y_pixel), last) for at in range(_STRIP)]
    pitch = builder.mul(given.width, given.x_pixel)

    def load(pointer: Any) -> Any:
        return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    def columns(pixel: Any) -> Iterator[tuple[Any, list[tuple[int, Any]]]]:
        """Each vector of a row, with its place in each window that holds it and that window's total."""
        for j in range(span):
            with builder.if_then(cgutils.is_true(builder, builder.and_(inside, index(1 << j))), likely=True):
                uses = [(j - at * stride, total) for at, (total,) in enumerate(sums.rows)]
                yield load(pixel), [use for use in uses if 0 <= use[0] < taps]
            pixel = builder.gep(pixel, [given.x_pixel])
            pixel = builder.asm(ir.FunctionType(pixel.type, [pixel.type]), "", "=r,0", [pixel], side_effect=True)

    with cgutils.for_range_slice(builder, first, end, index(LANES)) as (channel, _):
        sums = Sums(builder, _VECTOR, _STRIP, 1, given.finish)
        for (total,) in () if depth else sums.rows:
            builder.store(_VECTOR([_LOWEST] * LANES), total)
        with cgutils.for_range(builder, end_tap, first_tap) as loop:
            number = builder.add(builder.mul(channel, given.kernel_height), builder.mul(loop.index, index(LANES)))
            weights = builder.gep(given.weights, [builder.mul(number, index(depth * taps))])
            row = builder.gep(given.x, [builder.add(builder.add(x_start, channel), builder.mul(loop.index, pitch))])
            for r in range(depth):
                factors = [load(builder.gep(weights, [INT((r * taps + tap) * LANES)])) for tap in range(taps)]
                for x, uses in columns(row):
                    x = pick(builder, x, x, [lane ^ r for lane in range(LANES)])
                    for tap, total in uses:
                        builder.store(call(builder, "fmuladd", _VECTOR, x, factors[tap], builder.load(total)), total)
            for x, uses in () if depth else columns(row):
                is_nan = builder.fcmp_unordered("uno", x, x)
                for _, total in uses:
                    larger = builder.select(builder.fcmp_ordered(">", x, old := builder.load(total)), x, old)
                    builder.store(builder.select(is_nan, x, larger), total)
        with builder.if_then(given.is_far):
            # As many lines as this step uses up, but end to end: of the rows that the next results read, and of those.
            lines = builder.mul(builder.sub(channel, first), index(_STRIP))
            below = builder.add(builder.add(x_start, first), builder.mul(lines, index(stride)))
            with cgutils.for_range(builder, given.stride_down) as loop:
                start = builder.add(below, builder.mul(builder.add(given.kernel_height, loop.index), pitch))
                for at in range(_STRIP * stride):
                    ask_for(builder, builder.gep(given.x, [start]), index(at * LANES))
            start = builder.add(builder.add(y_start, lines), builder.mul(given.y_width, given.y_pixel))
            for at in range(_STRIP):
                ask_for(builder, builder.gep(given.y, [start]), index(at * LANES))
        places = [builder.add(builder.add(y_start, channel), step) for step in steps]
        sums.finish(channel, places)
        sums.store(given.y, places, builder.sub(end, channel))


@intrinsic(prefer_literal=True)
def _strip(_: Any, given: Any, place: Any, *shape: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        fields, numbers = (cgutils.unpack_tuple(builder, value) for value in values[:2])
        _emit(builder, Strips(*fields), [each.literal_value for each in shape], numbers)

    return types.none(given, place, *shape), generate


@inlined
def slide(given: Strips, unit: int) -> None:
    unit, first = divmod(unit, (given.channels - 1) // given.unit_channels + 1)
    first, first_row = first * given.unit_channels, given.first_row + unit * given.unit_rows
    end = min(first + given.unit_channels, given.channels)
    for row in range(first_row, min(first_row + given.unit_rows, given.end_row)):
        image, i = divmod(row, given.y_height)
        top = i * given.stride_down - given.top
        taps = max(-top, 0), min(given.kernel_height, given.height - top)
        for j in range(0, given.y_width, _STRIP):
            left = j * given.stride_across - given.left
            # A bit for each of the strip's columns that lies in the image.
            inside = (1 << min(max(given.width - left, 0), _BITS)) - 1 & -1 << min(max(-left, 0), _BITS)
            x_start = ((image * given.height + top) * given.width + left) * given.x_pixel
            place = x_start, *taps, inside, (row * given.y_width + j) * given.y_pixel, given.y_width - j, first, end
            _strip(given, place, given.kernel_width, given.stride_across, given.depth)
