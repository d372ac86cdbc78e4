"""`exp` and `log` of vectors, to a few units in the last place. The C library has them only for scalars."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from .compiler import inlined
from .vectors import Vector, call, where

_LN2_HIGH = 355 / 512  # so short that its product with any exponent is exact
_LN2_LOW = -2.1219444005469058277e-4


class _Emitter:
    """Shorthand for building instructions on one type of vector."""

    def __init__(self, builder: Any, vector: Vector) -> None:
        self.builder = builder
        self.floats = vector.llvm
        self.ints = ir.VectorType(ir.IntType(vector.dtype.bitwidth), vector.lanes)
        self.limits = np.finfo(str(vector.dtype))

    def constant(self, value: Any) -> Any:
        """Anything but a Python number is passed through."""
        kind = self.floats if isinstance(value, float) else self.ints if isinstance(value, int) else None
        return kind([kind.element(value)] * kind.count) if kind else value

    def multiply_add(self, *operands: Any) -> Any:
        return call(self.builder, "fmuladd", self.floats, *map(self.constant, operands))

    def polynomial(self, x: Any, coefficients: list[float]) -> Any:
        total = self.constant(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.multiply_add(total, x, coefficient)
        return total

    def where(self, x: Any, comparison: str, bound: float, then: Any, otherwise: Any) -> Any:
        holds = self.builder.fcmp_ordered(comparison, x, self.constant(bound))
        return self.builder.select(holds, self.constant(then), self.constant(otherwise))


def _exp(e: _Emitter, x: Any) -> Any:
    """2**n * exp(r), with |r| <= ln(2) / 2. Results too small to be normal numbers are 0."""
    b, mantissa, bias = e.builder, int(e.limits.nmant), int(e.limits.maxexp) - 1
    # At these bounds the exponent's bits are all zeros or all ones: the power is 0 or infinity.
    low, high = -bias * math.log(2), (bias + 1) * math.log(2)
    x = e.where(x, "<", low, low, x)
    x = e.where(x, ">", high, high, x)
    rounder = 1.5 * 2.0**mantissa + bias  # adding this leaves the biased exponent in the low bits
    shifted = e.multiply_add(x, 1 / math.log(2), rounder)
    n = b.fsub(shifted, e.constant(rounder))
    r = e.multiply_add(n, -_LN2_LOW, e.multiply_add(n, -_LN2_HIGH, x))
    power = b.bitcast(b.shl(b.bitcast(shifted, e.ints), e.constant(mantissa)), e.floats)
    return b.fmul(e.polynomial(r, _exp_series(5 if mantissa < 32 else 12)), power)


def _exp_series(degree: int) -> list[float]:
    """Taylor's series with its higher terms folded into the lower ones, but exactly 1 at 0."""
    radius = math.log(2) / 2
    after_one = np.polynomial.Polynomial([radius**k / math.factorial(k + 1) for k in range(20)])
    shortened = after_one.convert(kind=np.polynomial.Chebyshev).truncate(degree).convert(kind=np.polynomial.Polynomial)
    return [1.0, *(float(coefficient) / radius**k for k, coefficient in enumerate(shortened.coef))]


def _log(e: _Emitter, x: Any) -> Any:
    """n * ln(2) + 2 * atanh((m - 1) / (m + 1)), with m within a factor of sqrt(2) of 1. For x >= 0 and NaN."""
    b, mantissa, tiny = e.builder, int(e.limits.nmant), float(e.limits.smallest_normal)
    bits = b.bitcast(e.where(x, "<", tiny, b.fmul(x, e.constant(2.0**mantissa)), x), e.ints)
    n = b.ashr(b.sub(bits, b.bitcast(e.constant(math.sqrt(0.5)), e.ints)), e.constant(mantissa))
    m = b.bitcast(b.sub(bits, b.shl(n, e.constant(mantissa))), e.floats)
    s = b.fdiv(b.fsub(m, e.constant(1.0)), b.fadd(m, e.constant(1.0)))
    series = e.polynomial(b.fmul(s, s), [2 / (2 * k + 1) for k in range(5 if mantissa < 32 else 11)])
    exponent = b.fsub(b.sitofp(n, e.floats), e.where(x, "<", tiny, float(mantissa), 0.0))
    result = e.multiply_add(exponent, math.log(2), b.fmul(s, series))
    return e.where(x, "==", 0.0, -math.inf, e.where(x, "<", math.inf, result, x))


@intrinsic
def exp(_: Any, x: Any) -> Any:
    return x(x), lambda _, builder, __, values: _exp(_Emitter(builder, x), *values)


@intrinsic
def log(_: Any, x: Any) -> Any:
    return x(x), lambda _, builder, __, values: _log(_Emitter(builder, x), *values)


@inlined
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(0 - x))


@inlined
def tanh(x: Any) -> Any:
    s = x * x  # near 0 the exponential would cancel, so Taylor's series takes over
    series = 1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return where(s < 1 / 16, x * series, 1 - 2 / (exp(2 * x) + 1))
