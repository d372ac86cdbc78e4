"""The inner loops of every matrix product: a column of tiles, each with all its sums in registers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..native import machine
from .arguments import LANES
from .compiler import SETTLE
from .finish import Sums
from .geometry import Tile, tiles
from .memory import ask_for
from .vectors import call, repeat, smaller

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


def _opaque(builder: Any, value: Any) -> Any:
    """The value itself, which LLVM can no longer split into more counters than there are registers."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


class _Column:
    """Emits the function for one shape of tile. Rows past the last repeat it."""

    def __init__(self, function: Any, tile: Tile, is_packed: bool, paired: bool) -> None:
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        left, right, result, coming, self._finish = function.args
        self._a, a_rows, rows, self._depths, self._depth = cgutils.unpack_tuple(builder, left)
        self._b, self._step, self._panel = cgutils.unpack_tuple(builder, right)
        self._y, y_rows, self._columns, self._channel, *self._flags = cgutils.unpack_tuple(builder, result)
        weights, self._weights_pace, values, self._values_pace, self._is_far = cgutils.unpack_tuple(builder, coming)
        self._weights, self._values = (cgutils.alloca_once_value(builder, each) for each in (weights, values))
        self._tile, self._is_packed, self._paired, self._index = tile, is_packed, paired, (index := self._depth.type)
        self._width = tile.columns // 2 if paired else tile.columns
        whole = builder.sub(rows, builder.urem(rows, index(tile.rows)))
        last_a, last_y = (cgutils.alloca_once(builder, index, tile.rows) for _ in range(2))
        with cgutils.for_range(builder, _opaque(builder, index(tile.rows))) as loop:
            row = smaller(builder, builder.add(whole, loop.index), builder.sub(rows, index(1)))
            for table, last in (a_rows, last_a), (y_rows, last_y):
                builder.store(builder.load(builder.gep(table, [row])), builder.gep(last, [loop.index]))

        def part(table: Any, last: Any, first: Any) -> Any:
            return builder.select(builder.icmp_signed("<", first, whole), builder.gep(table, [first]), last)

        with cgutils.for_range_slice(builder, index(0), rows, index(tile.rows)) as (first, _):
            following = builder.add(first, index(tile.rows))
            wraps = builder.icmp_signed(">=", following, rows)  # to the top of the next column
            ahead = part(y_rows, last_y, builder.select(wraps, index(0), following))
            further = builder.select(wraps, index(self._width), index(0))
            self._emit_tile(part(a_rows, last_a, first), part(y_rows, last_y, first), ahead, further)
        builder.ret_void()

    def _entries(self, table: Any) -> list[Any]:
        return [self._builder.load(self._builder.gep(table, [self._index(m)])) for m in range(self._tile.rows)]

    def _advance(self, variable: Any, size: Any) -> None:
        """By a number of bytes, which x86 can add straight from the stack."""
        builder, pointer = self._builder, self._builder.load(variable)
        moved = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [size])
        builder.store(_opaque(builder, builder.bitcast(moved, pointer.type)), variable)

    @contextlib.contextmanager
    def _until(self, depths: Any, end: Any, unrolled: int) -> Iterator[None]:
        builder = self._builder
        body, done = map(builder.append_basic_block, "ab")
        builder.cbranch(builder.icmp_unsigned("<", builder.load(depths), end), body, done)
        builder.position_at_end(body)
        yield
        self._advance(depths, self._index(8 * unrolled))
        again = builder.cbranch(builder.icmp_unsigned("<", builder.load(depths), end), body, done)
        again.set_weights([99, 1] if unrolled > 1 else [1, 1])
        builder.position_at_end(done)

    def _add_products(self, sums: Sums, starts: list[Any], lines: list[Any], depths: Any, count: int) -> None:
        """For so many values of k. Each of the `lines` serves two panels, which spares x86's registers."""
        builder, index = self._builder, self._index
        kind, share = (ir.DoubleType(), 2) if self._paired else (ir.FloatType(), 1)
        for k in range(count):
            factors = []
            for at in sums.columns:
                line, panel = divmod(at // LANES, 2)
                place = builder.add(
                    builder.mul(self._panel, index(panel)), index(at % LANES + k * LANES * self._is_packed)
                )
                address = builder.bitcast(builder.gep(builder.load(lines[line]), [place]), _REGISTER.as_pointer())
                factors.append(builder.load(address, align=4))
            for line in lines if k == count - 1 or not self._is_packed else ():
                self._advance(line, index(4 * LANES * count) if self._is_packed else self._step)
            offset = builder.load(builder.gep(builder.load(depths), [index(k)]))
            for start, totals in zip(starts, sums.rows):
                x = builder.load(builder.bitcast(builder.gep(start, [offset]), kind.as_pointer()), align=4)
                x = builder.bitcast(repeat(builder, x, _LANES // share), _REGISTER)
                for factor, total in zip(factors, totals):
                    added = call(builder, "fmuladd", _REGISTER, x, factor, builder.load(total))
                    builder.store(_settled(builder, added), total)

    def _ask_for_operands(self) -> None:
        builder, index = self._builder, self._index
        weights, values = builder.load(self._weights), builder.load(self._values)
        for panel in range(-(-self._tile.columns // LANES)):
            weights = _opaque(builder, builder.gep(weights, [self._panel])) if panel > 1 else weights
            ask_for(builder, weights, self._panel if panel else index(0))
        for line in range((3 if self._paired else 2) if _LANES == LANES else 1):
            ask_for(builder, values, index(line * LANES))
        self._advance(self._weights, self._weights_pace)
        self._advance(self._values, self._values_pace)

    def _emit_tile(self, a_rows: Any, y_rows: Any, next_rows: Any, further: Any) -> None:
        """The next tile's results go to `next_rows`, so many columns `further`."""
        builder, index, (height, width) = self._builder, self._index, self._tile
        starts = [_opaque(builder, builder.gep(self._a, [place])) for place in self._entries(a_rows)]
        sums = Sums(builder, _REGISTER, height, width // _LANES, self._finish)
        lines = [builder.gep(self._b, [builder.mul(self._panel, index(at // LANES))]) for at in range(0, width, 32)]
        depths, *lines = (cgutils.alloca_once_value(builder, each) for each in (self._depths, *lines))
        # Memory is asked for a little at a time, so the loop over k has a part for each row of results that are far.
        rounds = builder.udiv(self._depth, index(UNROLLED))
        parts = builder.select(self._is_far, index(height), index(1))
        each = builder.mul(builder.udiv(rounds, index(height)), index(UNROLLED))
        start = builder.sub(builder.mul(rounds, index(UNROLLED)), builder.mul(parts, each))
        end = cgutils.alloca_once_value(builder, builder.gep(self._depths, [start]))
        wanted = builder.gep(builder.select(cgutils.is_null(builder, sums.addend), self._y, sums.addend), [further])
        with cgutils.for_range(builder, _opaque(builder, parts)) as loop:
            row = builder.gep(wanted, [builder.load(builder.gep(next_rows, [loop.index]))])
            for at in range(0, self._width, LANES):
                ask_for(builder, row, index(at))
            self._advance(end, builder.mul(each, index(8)))
            with self._until(depths, builder.load(end), UNROLLED):
                self._ask_for_operands()
                self._add_products(sums, starts, lines, depths, UNROLLED)
        with self._until(depths, builder.gep(self._depths, [self._depth]), 1):
            self._add_products(sums, starts, lines, depths, 1)
        if self._paired:
            sums.add_neighbours()
        places, (adds, is_last) = self._entries(y_rows), self._flags
        with builder.if_then(adds):
            sums.add(self._y, places)
        with builder.if_then(is_last):
            sums.finish(self._channel, places)
        sums.store(self._y, places, self._columns)


@intrinsic(prefer_literal=True)
def multiply_column(_: Any, is_packed: Any, paired: Any, shape: Any, *given: Any) -> Any:
    """By the tile whose number is `shape`. Steps and paces are in bytes. The rest are tuples:

    (a, its rows, how many, its depths, how many)
    (b, its step, the elements between its panels)
    (y, its rows, the columns, their first channel, whether to add to y, whether to finish)
    (panels to prefetch, how much further after each UNROLLED steps, other values, their pace, whether y is far)
    and the Finish.
    """

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in values[3:]])
        for number, tile in enumerate(tiles()):
            function = ir.Function(builder.module, kind, "tiles_{}_{}".format(*tile))
            function.linkage = "internal"
            function.attributes.add("noinline")  # so that the loops around it do not compete for registers
            _Column(function, tile, is_packed.literal_value, paired.literal_value)
            with builder.if_then(builder.icmp_signed("==", values[2], values[2].type(number))):
                builder.call(function, values[3:])

    return types.none(is_packed, paired, types.int64, *given), generate
