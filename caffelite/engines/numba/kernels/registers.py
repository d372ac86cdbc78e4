"""The inner loop of every matrix product: one tile, with all its sums in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..native import machine
from .compiler import SETTLE
from .vectors import INT, call, repeat

ROWS, COLUMNS = machine().tile
UNROLLED = 4
_LANES = machine().lanes  # in wider vectors LLVM would order the halves so that the registers run out
_REGISTER = ir.VectorType(ir.FloatType(), _LANES)


def _settled(builder: Any, value: Any) -> Any:
    """The value itself, but ready before any later load. Otherwise LLVM loads far ahead, and runs out of registers."""
    if SETTLE not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(value.type, [value.type]), SETTLE)
        function.linkage = "linkonce_odr"
        ir.IRBuilder(function.append_basic_block()).ret(function.args[0])
    return builder.call(builder.module.globals[SETTLE], [value])


def _define(function: Any, columns: int) -> None:
    tile, a, rows, row_count, depths, depth, b, step, upcoming, pace = function.args
    builder, index = ir.IRBuilder(function.append_basic_block()), depth.type

    def registers(pointer: Any, count: int) -> list[Any]:
        return [
            builder.bitcast(builder.gep(pointer, [index(at)]), _REGISTER.as_pointer()) for at in range(0, count, _LANES)
        ]

    numbers = [builder.select(builder.icmp_signed("<", index(m), row_count), index(m), index(0)) for m in range(ROWS)]
    starts = [builder.gep(a, [builder.load(builder.gep(rows, [number]))]) for number in numbers]
    sums = [[cgutils.alloca_once_value(builder, _REGISTER(None)) for _ in range(COLUMNS // _LANES)] for _ in starts]
    upcoming = builder.bitcast(upcoming, ir.IntType(8).as_pointer())

    def add_products(k: Any) -> None:
        offset, line = builder.load(builder.gep(depths, [k])), builder.gep(b, [builder.mul(k, step)])
        factors = [builder.load(address, align=4) for address in registers(line, columns)]
        for start, totals in zip(starts, sums):
            x = repeat(builder, builder.load(builder.gep(start, [offset])), _LANES)
            for factor, total in zip(factors, totals):
                builder.store(
                    _settled(builder, call(builder, "fmuladd", _REGISTER, x, factor, builder.load(total))), total
                )

    rounds = builder.udiv(depth, index(UNROLLED))
    with cgutils.for_range(builder, rounds) as loop:
        wanted = builder.gep(upcoming, [builder.mul(loop.index, pace)])
        call(builder, "prefetch", ir.VoidType(), wanted, INT(0), INT(2), INT(1))
        for k in range(UNROLLED):
            add_products(builder.add(builder.mul(loop.index, index(UNROLLED)), index(k)))
    with cgutils.for_range(builder, depth, builder.mul(rounds, index(UNROLLED))) as loop:
        add_products(loop.index)
    for address, total in zip(registers(tile, ROWS * COLUMNS), (total for totals in sums for total in totals)):
        builder.store(builder.load(total), address)
    builder.ret_void()


@intrinsic
def multiply_tile(_: Any, tile: Any, columns: Any, left: Any, right: Any, ahead: Any) -> Any:
    """Fill the tile, or its left half if that covers the `columns`. Rows past the last repeat the first.

    `left` is (a, its rows, how many of them there are, its depths, how many), and `right` is (b, its step).
    `ahead` is (what to prefetch, how many bytes further after each UNROLLED steps).
    """

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        given = [values[0], *(each for value in values[2:] for each in cgutils.unpack_tuple(builder, value))]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        with builder.if_else(builder.icmp_signed(">", values[1], values[1].type(COLUMNS // 2))) as branches:
            for branch, width in zip(branches, (COLUMNS, COLUMNS // 2)):
                function = ir.Function(builder.module, kind, f"tile_{width}")
                function.linkage = "internal"
                function.attributes.add("noinline")  # so that the loops around it do not compete for registers
                _define(function, width)
                with branch:
                    builder.call(function, given)

    return types.none(tile, types.int64, left, right, ahead), generate
