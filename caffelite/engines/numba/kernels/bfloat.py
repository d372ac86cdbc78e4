"""bfloat16 in vectors and in AMX's tiles. A float32 vector carries the bits of 32 such values."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .arguments import LANES
from .narrow_arguments import SIDE, STAND_IN
from .vectors import INT, LINE, Vector, call, instruction, pick, repeat

_VECTOR = Vector(types.float32)
_HALF, _BYTE = ir.IntType(16), ir.IntType(8)
_HALVES, _INTS = ir.VectorType(_HALF, SIDE), ir.VectorType(INT, LANES)
_TILES_SHAPES = bytearray([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)  # eight of 16 rows by 64 bytes


def _every(builder: Any, number: int, lanes: int = LANES) -> Any:
    return repeat(builder, INT(number), lanes)


def _rounded(builder: Any, way: Any, x: Any) -> Any:
    """From 32 float32 values, to the nearest and ties to even."""
    if way.literal_value != STAND_IN:
        halves = pick(builder, x, x, range(LANES, SIDE)), pick(builder, x, x, range(LANES))
        return instruction(builder, "x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, *halves)
    bits, sixteen = builder.bitcast(x, ir.VectorType(INT, SIDE)), _every(builder, 16, SIDE)
    odd = builder.and_(builder.lshr(bits, sixteen), _every(builder, 1, SIDE))
    upper = builder.lshr(builder.add(builder.add(bits, odd), _every(builder, 0x7FFF, SIDE)), sixteen)
    upper = builder.select(builder.fcmp_unordered("uno", x, x), _every(builder, 0x7FC0, SIDE), upper)
    return builder.trunc(upper, _HALVES)


def _address(builder: Any, array: Any, at: Any, lanes: int) -> Any:
    return builder.bitcast(builder.gep(array, [at]), ir.VectorType(array.type.pointee, lanes).as_pointer())


def _lanes_below(builder: Any, count: Any) -> Any:
    within = call(
        builder, "smin", count.type, call(builder, "smax", count.type, count, count.type(0)), count.type(SIDE)
    )
    bits = builder.sub(builder.shl(count.type(1), within), count.type(1))
    return builder.bitcast(builder.trunc(bits, INT), ir.VectorType(ir.IntType(1), SIDE))


@intrinsic
def as_halves(_: Any, array: Any) -> Any:
    return types.CPointer(types.uint16)(array), lambda _, builder, __, values: builder.bitcast(
        values[0], _HALF.as_pointer()
    )


@intrinsic
def fetch_narrow(_: Any, way: Any, array: Any, at: Any, bounds: Any) -> Any:
    """32 values of either type. With (first, end) as `bounds`, the others are not read and are 0."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        address = _address(builder, values[1], values[2], SIDE)
        if len(bounds):
            first, end = (_lanes_below(builder, each) for each in cgutils.unpack_tuple(builder, values[3]))
            mask, kind = builder.and_(builder.not_(first), end), address.type.pointee
            x = call(builder, "masked.load", kind, address, INT(2), mask, kind(None))
        else:
            x = builder.load(address, align=2)
        return builder.bitcast(x if x.type == _HALVES else _rounded(builder, way, x), _VECTOR.llvm)

    return _VECTOR(way, array, types.int64, bounds), generate


@intrinsic
def fetch_wide(_: Any, array: Any, at: Any) -> Any:
    """16 values of either type."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        x = builder.load(_address(builder, values[0], values[1], LANES), align=2)
        if array.dtype == types.float32:
            return x
        return builder.bitcast(builder.shl(builder.zext(x, _INTS), _every(builder, 16)), _VECTOR.llvm)

    return _VECTOR(array, types.int64), generate


@intrinsic
def put_narrow(_: Any, array: Any, at: Any, x: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        builder.store(builder.bitcast(values[2], _HALVES), _address(builder, values[0], values[1], SIDE), align=2)

    return types.none(array, types.int64, x), generate


@intrinsic
def put_wide(_: Any, way: Any, array: Any, at: Any, count: Any, first: Any, second: Any) -> Any:
    """The first `count` values of two vectors, as the array's type."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        address, x = _address(builder, values[1], values[2], SIDE), pick(builder, values[4], values[5], range(SIDE))
        x = x if array.dtype == types.float32 else _rounded(builder, way, x)
        call(builder, "masked.store", ir.VoidType(), x, address, INT(2), _lanes_below(builder, values[3]))

    return types.none(way, array, types.int64, types.int64, first, second), generate


@intrinsic
def put_woven(_: Any, array: Any, at: Any, count: Any, channels: Any, planes: Any) -> Any:
    """Value i of each of the first of four narrow vectors, and then value i + 1, up to `count`."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        a, b, c, d = (builder.bitcast(each, _HALVES) for each in cgutils.unpack_tuple(builder, values[4]))
        pairs, many = [pick(builder, *pair, range(2 * SIDE)) for pair in ((a, b), (c, d))], channels.literal_value
        for first in range(0, many * SIDE, SIDE):
            x = pick(builder, pairs[0], pairs[1], [j % many * SIDE + j // many for j in range(first, first + SIDE)])
            address = _address(builder, values[0], builder.add(values[1], values[1].type(first)), SIDE)
            left = builder.sub(builder.mul(values[2], values[3]), values[2].type(first))
            call(builder, "masked.store", ir.VoidType(), x, address, INT(2), _lanes_below(builder, left))

    return types.none(array, types.int64, types.int64, channels, planes), generate


@intrinsic
def prefetch_lines(_: Any, array: Any, at: Any, count: Any) -> Any:
    """A constant number of them, into the L1 cache."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        first = builder.bitcast(builder.gep(values[0], [values[1]]), _BYTE.as_pointer())
        for line in range(count.literal_value):
            call(builder, "prefetch", ir.VoidType(), builder.gep(first, [INT(LINE * line)]), INT(0), INT(3), INT(1))

    return types.none(array, types.int64, count), generate


@intrinsic
def add_pairs(_: Any, way: Any, total: Any, a: Any, at: Any, b: Any) -> Any:
    """To each lane, the dot product of its pair in b with the pair at a[at]."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        pair = builder.load(builder.bitcast(builder.gep(values[2], [values[3]]), INT.as_pointer()))
        sums, sides = values[1], (repeat(builder, pair, LANES), builder.bitcast(values[4], _INTS))
        if way.literal_value != STAND_IN:
            return instruction(builder, "x86.avx512bf16.dpbf16ps.512", _VECTOR.llvm, sums, *sides)
        for widen, by in (builder.and_, -1 << 16), (builder.shl, 16):
            factors = (builder.bitcast(widen(side, _every(builder, by)), _VECTOR.llvm) for side in sides)
            sums = call(builder, "fmuladd", _VECTOR.llvm, *factors, sums)
        return sums

    return total(way, total, a, types.int64, b), generate


@intrinsic
def shape_tiles(_: Any) -> Any:
    def generate(_: Any, builder: Any, *__: Any) -> None:
        shapes = ir.ArrayType(_BYTE, len(_TILES_SHAPES))(_TILES_SHAPES)
        place = cgutils.global_constant(builder, "tiles_shapes", shapes)
        instruction(builder, "x86.ldtilecfg", ir.VoidType(), builder.bitcast(place, _BYTE.as_pointer()))

    return types.none(), generate


@intrinsic
def on_tiles(_: Any, name: Any, numbers: Any, rows: Any) -> Any:
    """One of AMX's instructions. `numbers` is a string of digits. `rows` is empty or (an array, a step in bytes)."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        given = [_BYTE(int(digit)) for digit in numbers.literal_value]
        if len(rows):
            array, step = cgutils.unpack_tuple(builder, values[2])
            given += [builder.bitcast(array, _BYTE.as_pointer()), step]
        instruction(builder, f"x86.{name.literal_value}", ir.VoidType(), *given)

    return types.none(name, numbers, rows), generate
