"""Scalar maths that LLVM can vectorise on any processor, which calls to the C library would prevent.

These are written as LLVM instructions so that each keeps its operand's type and its order of operations.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_LN2_HIGH = 355 / 512  # so short that its product with any exponent is exact
_LN2_LOW = -2.1219444005469058277e-4


class _Emitter:
    """Shorthand for building instructions on one floating-point type."""

    def __init__(self, builder: Any, bits: int) -> None:
        self.builder = builder
        self.float = ir.FloatType() if bits == 32 else ir.DoubleType()
        self.int = ir.IntType(bits)
        self.limits = np.finfo(f"float{bits}")

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        function = self.builder.module.declare_intrinsic(
            "llvm.fmuladd", [self.float], ir.FunctionType(self.float, [self.float] * 3)
        )
        return self.builder.call(function, [self.float(v) if isinstance(v, float) else v for v in (a, b, c)])

    def polynomial(self, x: Any, coefficients: list[float]) -> Any:
        total = self.float(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.multiply_add(total, x, coefficient)
        return total

    def where(self, x: Any, comparison: str, bound: float, then: Any, otherwise: Any) -> Any:
        holds = self.builder.fcmp_ordered(comparison, x, self.float(bound))
        return self.builder.select(holds, *(self.float(v) if isinstance(v, float) else v for v in (then, otherwise)))

    def flip_if_negative(self, bits: Any) -> Any:
        """Turns a float's bits into an integer of the same order, and back."""
        sign = self.builder.ashr(bits, self.int(self.int.width - 1))
        return self.builder.xor(bits, self.builder.lshr(sign, self.int(1)))


def _signature(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> tuple[Any, Any]:
    return result(*arguments), lambda _, builder, __, values: emit(_Emitter(builder, result.bitwidth), *values)


def _exp(e: _Emitter, x: Any) -> Any:
    """2**n * exp(r), with |r| <= ln(2) / 2. Results too small to be normal numbers are 0."""
    b, mantissa = e.builder, e.limits.nmant
    rounder = 1.5 * 2.0**mantissa  # adding this leaves the nearest whole number in the low bits
    shifted = e.multiply_add(x, 1 / math.log(2), rounder)
    n = b.fsub(shifted, e.float(rounder))
    r = e.multiply_add(n, -_LN2_LOW, e.multiply_add(n, -_LN2_HIGH, x))
    series = e.polynomial(r, [1 / math.factorial(k) for k in range(8 if mantissa < 32 else 14)])
    power = b.shl(b.add(b.bitcast(shifted, e.int), e.int(e.limits.maxexp - 1)), e.int(mantissa))
    result = e.where(x, ">", (e.limits.maxexp - 0.5) * math.log(2), math.inf, b.fmul(series, b.bitcast(power, e.float)))
    return e.where(x, "<", (e.limits.minexp + 0.5) * math.log(2), 0.0, result)


def _log(e: _Emitter, x: Any) -> Any:
    """n * ln(2) + 2 * atanh((m - 1) / (m + 1)), with m within a factor of sqrt(2) of 1. For x >= 0 and NaN."""
    b, mantissa, tiny = e.builder, e.limits.nmant, float(e.limits.smallest_normal)
    bits = b.bitcast(e.where(x, "<", tiny, b.fmul(x, e.float(2.0**mantissa)), x), e.int)
    n = b.ashr(b.sub(bits, b.bitcast(e.float(math.sqrt(0.5)), e.int)), e.int(mantissa))
    m = b.bitcast(b.sub(bits, b.shl(n, e.int(mantissa))), e.float)
    s = b.fdiv(b.fsub(m, e.float(1)), b.fadd(m, e.float(1)))
    series = e.polynomial(b.fmul(s, s), [2 / (2 * k + 1) for k in range(5 if mantissa < 32 else 11)])
    exponent = b.fsub(b.sitofp(n, e.float), e.where(x, "<", tiny, float(mantissa), 0.0))
    result = e.multiply_add(exponent, math.log(2), b.fmul(s, series))
    return e.where(x, "==", 0.0, -math.inf, e.where(x, "<", math.inf, result, x))


@intrinsic
def exp(_: Any, x: Any) -> Any:
    return _signature(x, (x,), _exp)


@intrinsic
def log(_: Any, x: Any) -> Any:
    return _signature(x, (x,), _log)


@intrinsic
def add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    """Lets a sum be vectorised without the rest of `fastmath`, which assumes that there is no NaN or infinity."""
    return _signature(total, (total, total), lambda e, a, b: e.builder.fadd(a, b, flags=("reassoc", "nsz")))


@intrinsic
def order_key(_: Any, x: Any) -> Any:
    """An integer that sorts as x does. A maximum over integers vectorises; one over floats does not."""
    key = types.Integer.from_bitwidth(x.bitwidth)
    return _signature(key, (x,), lambda e, value: e.flip_if_negative(e.builder.bitcast(value, e.int)))


@intrinsic
def from_order_key(_: Any, key: Any) -> Any:
    number = types.float32 if key.bitwidth == 32 else types.float64
    return _signature(number, (key,), lambda e, value: e.builder.bitcast(e.flip_if_negative(value), e.float))
