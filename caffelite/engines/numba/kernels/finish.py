"""The layers that a kernel does on the way out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..native import machine
from .arguments import LANES, Finish
from .compiler import inlined
from .memory import fetch, present, store_first
from .vectors import call, multiply_add, pick, repeat, where


@inlined
def finished(finish: Finish, x: Any, channel: int, at: int) -> Any:
    """NaN stays NaN."""
    if present(finish.factors):
        x = multiply_add(x, fetch(finish.factors, channel), fetch(finish.biases, channel))
    if present(finish.addend):
        x = x + fetch(finish.addend, at)
    if present(finish.slopes):
        x = where(x > 0, x, x * fetch(finish.slopes, channel))
    x = where(x < finish.lowest, finish.lowest, x)
    return where(x > finish.highest, finish.highest, x)


class Sums:
    """Emits code for rows of sums that stay in registers. Each of the `places` is where one row goes."""

    def __init__(self, builder: Any, register: Any, rows: int, width: int, finish: Any) -> None:
        self._builder, self._register = builder, register
        self._factors, self._biases, self.addend, self._slopes, *self._bounds = cgutils.unpack_tuple(builder, finish)
        self.columns = range(0, width * register.count, register.count)
        self.rows = [[cgutils.alloca_once_value(builder, register(None)) for _ in self.columns] for _ in range(rows)]

    def _address(self, array: Any, place: Any, column: int) -> Any:
        start = self._builder.gep(array, [place])
        return self._builder.bitcast(self._builder.gep(start, [place.type(column)]), self._register.as_pointer())

    def _load(self, array: Any, place: Any, column: int) -> Any:
        return self._builder.load(self._address(array, place, column), align=4)

    def _change(self, totals: Sequence[Any], function: Callable[..., Any], *operands: Any) -> None:
        for total in totals:
            self._builder.store(function(self._builder.load(total), *operands), total)

    def add_neighbours(self) -> None:
        """Each two lanes become one, so half of the registers are left."""
        builder, lanes = self._builder, self._register.count
        for totals in self.rows:
            values = [*map(builder.load, totals), self._register(None)]
            for total, a, b in zip(totals, values[::2], values[1::2]):
                builder.store(builder.fadd(*(pick(builder, a, b, range(at, 2 * lanes, 2)) for at in (0, 1))), total)
        self.columns = self.columns[: (len(self.columns) + 1) // 2]
        self.rows = [totals[: len(self.columns)] for totals in self.rows]

    def add(self, array: Any, places: Sequence[Any]) -> None:
        for place, totals in zip(places, self.rows):
            for column, total in zip(self.columns, totals):
                self._change([total], self._builder.fadd, self._load(array, place, column))

    def finish(self, channel: Any, places: Sequence[Any]) -> None:
        """As `finished` does."""
        builder, register, by_column = self._builder, self._register, list(zip(self.columns, zip(*self.rows)))

        def scaled(x: Any, factor: Any, bias: Any) -> Any:
            return call(builder, "fmuladd", register, x, factor, bias)

        def sloped(x: Any, slope: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", x, register(None)), x, builder.fmul(x, slope))

        def bounded(x: Any, beyond: str, bound: Any) -> Any:
            return builder.select(builder.fcmp_ordered(beyond, x, bound), bound, x)

        with builder.if_then(cgutils.is_not_null(builder, self._factors)):
            for at, totals in by_column:
                self._change(totals, scaled, *(self._load(each, channel, at) for each in (self._factors, self._biases)))
        with builder.if_then(cgutils.is_not_null(builder, self.addend)):
            self.add(self.addend, places)
        with builder.if_then(cgutils.is_not_null(builder, self._slopes), likely=False):
            for at, totals in by_column:
                self._change(totals, sloped, self._load(self._slopes, channel, at))
        for bound, beyond, never in zip(self._bounds, "<>", (-math.inf, math.inf)):
            with builder.if_then(builder.fcmp_ordered("!=", bound, bound.type(never))):
                vector = repeat(builder, builder.fptrunc(bound, register.element), register.count)
                self._change([total for totals in self.rows for total in totals], bounded, beyond, vector)

    def store(self, y: Any, places: Sequence[Any], count: Any) -> None:
        """At most `count` columns, which reach into the last vector. Where two places are one, the first row stays."""
        builder, index, register = self._builder, count.type, self._register
        rows, width = list(zip(places, self.rows))[::-1], len(self.columns) * register.count
        if machine().lanes == LANES:
            left = builder.sub(count, index(self.columns[-1]))
            for place, totals in rows:
                for column, total in zip(self.columns[:-1], totals):
                    builder.store(builder.load(total), self._address(y, place, column), align=4)
                store_first(builder, self._address(y, place, self.columns[-1]), left, builder.load(totals[-1]))
            return
        with builder.if_else(builder.icmp_signed(">=", count, index(width)), likely=True) as (whole, partial):
            with whole:
                for place, totals in rows:
                    for column, total in zip(self.columns, totals):
                        builder.store(builder.load(total), self._address(y, place, column), align=4)
            with partial:  # in a loop, since that takes much code
                spilled = cgutils.alloca_once(builder, register, len(rows) * len(self.columns))
                table = cgutils.alloca_once(builder, index, len(rows))
                for number, (place, totals) in enumerate(rows):
                    builder.store(place, builder.gep(table, [index(number)]))
                    for at, total in enumerate(totals, number * len(totals)):
                        builder.store(builder.load(total), builder.gep(spilled, [index(at)]))
                vector = ir.VectorType(register.element, width).as_pointer()
                with cgutils.for_range(builder, index(len(rows))) as loop:
                    values = builder.load(builder.gep(builder.bitcast(spilled, vector), [loop.index]), align=4)
                    target = builder.gep(y, [builder.load(builder.gep(table, [loop.index]))])
                    store_first(builder, builder.bitcast(target, vector), count, values)
