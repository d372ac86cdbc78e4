"""Moving vectors to and from flat arrays, which are pointers. Nothing here checks bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..native import machine
from .arguments import LANES
from .vectors import INT, LINE, Vector, as_vector, call, pick, repeat

ACROSS = 4  # neighbours in a row that `load_across` and `store_across` move at once


def _address(builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    return builder.bitcast(builder.gep(array, [at]), Vector(array_type.dtype).llvm.as_pointer())


@intrinsic
def skip(_: Any, array: Any, count: Any) -> Any:
    """The array from `count` on."""
    return array(array, types.int64), lambda _, builder, __, values: builder.gep(values[0], values[1:])


@intrinsic
def present(_: Any, array: Any) -> Any:
    return types.boolean(array), lambda _, builder, __, values: cgutils.is_not_null(builder, values[0])


@intrinsic
def position(_: Any, array: Any) -> Any:
    """Its address, in elements."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        address = builder.ptrtoint(values[0], ir.IntType(64))
        return builder.udiv(address, address.type(array.dtype.bitwidth // 8))

    return types.int64(array), generate


@intrinsic
def entry(_: Any, table: Any, at: Any) -> Any:
    """From a table that no kernel writes, so that the load may be moved out of a loop."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        value = builder.load(builder.gep(values[0], values[1:]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    return table.dtype(table, types.int64), generate


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any) -> Any:
    """A constant number of float32 values, as junk."""

    def generate(_: Any, builder: Any, *__: Any) -> Any:
        array = cgutils.alloca_once(builder, ir.ArrayType(ir.FloatType(), count.literal_value))
        array.align = LINE
        return builder.bitcast(array, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(count), generate


@intrinsic
def fetch(_: Any, array: Any, at: Any) -> Any:
    """A whole vector, whose lanes past the end of a row or of the array are junk."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.load(_address(builder, array, *values), align=array.dtype.bitwidth // 8)

    return Vector(array.dtype)(array, types.int64), generate


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.VectorType(INT, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, repeat(builder, builder.trunc(count, INT), lanes))


@intrinsic
def load(_: Any, array: Any, at: Any, count: Any, padding: Any) -> Any:
    """Lanes from `count` on are not read, and hold `padding`."""
    vector, size = Vector(array.dtype), array.dtype.bitwidth // 8

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address, wanted = _address(builder, array, *values[:2]), values[2]
        with builder.if_else(builder.icmp_signed(">=", wanted, wanted.type(vector.lanes)), likely=True) as branches:
            with branches[0]:
                whole = builder.load(address, align=size), builder.block
            with branches[1]:
                mask = _first_lanes(builder, wanted, vector.lanes)
                rest = mask, as_vector(context, builder, values[3], padding, vector)
                part = call(builder, "masked.load", vector.llvm, address, INT(size), *rest), builder.block
        result = builder.phi(vector.llvm)
        result.add_incoming(*whole)
        result.add_incoming(*part)
        return result

    return vector(array, types.int64, types.int64, padding), generate


def _store_in_pieces(builder: Any, address: Any, count: Any, rest: Any, size: int) -> None:
    """A half, a quarter and so on, by the bits of the count."""
    first = builder.bitcast(address, rest.type.element.as_pointer())
    while half := rest.type.count // 2:
        lower, upper = (pick(builder, rest, rest, range(start, start + half)) for start in (0, half))
        takes = builder.icmp_signed("!=", builder.and_(count, count.type(half)), count.type(0))
        with builder.if_then(takes):
            place = builder.gep(first, [builder.and_(count, count.type(-2 * half))])
            builder.store(lower, builder.bitcast(place, lower.type.as_pointer()), align=size)
        rest = builder.select(takes, upper, lower)


def store_first(builder: Any, address: Any, count: Any, vector: Any, size: int = 4) -> None:
    """Without AVX-512, where a masked store is slow, the count must be less than all of the lanes."""
    if machine().lanes < LANES:
        _store_in_pieces(builder, address, count, vector, size)
    else:
        mask = _first_lanes(builder, count, vector.type.count)
        call(builder, "masked.store", ir.VoidType(), vector, address, INT(size), mask)


@intrinsic
def store(_: Any, array: Any, at: Any, count: Any, x: Any) -> Any:
    """Only the first `count` lanes are written, and that must be at least one."""
    size = array.dtype.bitwidth // 8

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        address, (wanted, vector) = _address(builder, array, *values[:2]), values[2:]
        with builder.if_else(builder.icmp_signed(">=", wanted, wanted.type(x.lanes)), likely=True) as branches:
            with branches[0]:
                builder.store(vector, address, align=size)
            with branches[1]:
                store_first(builder, address, wanted, vector, size)

    return types.none(array, types.int64, types.int64, x), generate


@intrinsic
def stream(_: Any, array: Any, at: Any, x: Any) -> Any:
    """Write a whole, aligned line past the caches, so that it is not read first. Call `fence` after the last."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        written = builder.store(values[2], _address(builder, array, *values[:2]), align=LINE)
        written.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))

    return types.none(array, types.int64, x), generate


@intrinsic
def fence(_: Any) -> Any:
    def generate(_: Any, builder: Any, *__: Any) -> None:
        builder.fence("seq_cst")

    return types.none(), generate


def ask_for(builder: Any, array: Any, at: Any) -> None:
    address = builder.bitcast(builder.gep(array, [at]), cgutils.voidptr_t)
    call(builder, "prefetch", ir.VoidType(), address, INT(0), INT(2), INT(1))  # to read, into L2, data


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Harmless at any index."""
    return types.none(array, types.int64), lambda _, builder, __, values: ask_for(builder, *values)


def _row_pieces(builder: Any, array: Any, values: Any) -> list[Any]:
    """Pointers to ACROSS values at `at`, `at + stride` and so on, one for each lane."""
    vector, (data, at, stride) = Vector(array.dtype), values[:3]
    places = (builder.add(at, builder.mul(stride, stride.type(lane))) for lane in range(vector.lanes))
    piece = ir.VectorType(vector.llvm.element, ACROSS).as_pointer()
    return [builder.bitcast(_address(builder, array, data, place), piece) for place in places]


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose each 4 x 4 square of four vectors, by the shuffles that every processor does in one step."""

    def mix(a: Any, b: Any, pattern: tuple[int, ...]) -> Any:
        count = a.type.count
        return pick(builder, a, b, [start + at % 4 + at // 4 * count for start in range(0, count, 4) for at in pattern])

    ab, cd = ([mix(a, b, (0, 4, 1, 5)), mix(a, b, (2, 6, 3, 7))] for a, b in (vectors[:2], vectors[2:]))
    return [mix(upper, lower, pattern) for upper, lower in zip(ab, cd) for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


@intrinsic
def load_across(_: Any, array: Any, at: Any, stride: Any) -> Any:
    """ACROSS vectors: lane j of vector k is `array[at + j * stride + k]`."""
    result = types.UniTuple(Vector(array.dtype), ACROSS)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pieces = [builder.load(piece, align=array.dtype.bitwidth // 8) for piece in _row_pieces(builder, array, values)]
        while len(pieces) > ACROSS:  # join each piece to the one that is four rows on
            pairs = [
                (pieces[first + k], pieces[first + ACROSS + k])
                for first in range(0, len(pieces), 2 * ACROSS)
                for k in range(ACROSS)
            ]
            pieces = [pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        return context.make_tuple(builder, result, _transposed(builder, pieces))

    return result(array, types.int64, types.int64), generate


@intrinsic
def store_across(_: Any, array: Any, at: Any, stride: Any, vectors: Any) -> Any:
    """The reverse of `load_across`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        rows = _transposed(builder, [builder.extract_value(values[3], k) for k in range(ACROSS)])
        for lane, piece in enumerate(_row_pieces(builder, array, values)):
            square, row = divmod(lane, ACROSS)
            part = pick(builder, rows[row], rows[row], range(square * ACROSS, (square + 1) * ACROSS))
            builder.store(part, piece, align=array.dtype.bitwidth // 8)

    return types.none(array, types.int64, types.int64, vectors), generate
