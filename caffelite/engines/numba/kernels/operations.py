"""The operators and built-in functions that kernels may use, with the results that Python and NumPy give."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types

from . import values
from .values import Mismatch, Typed, common, is_number, kind_of, lowered, raised

ON_VECTORS: dict[Any, Callable[..., Any]] = {}  # for each operator, a function such as `intrinsic` takes

_COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.eq: "==", operator.ne: "!="}
_COMPARISONS |= {operator.gt: ">", operator.ge: ">="}
_ON_FLOATS = {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv"}
_ON_BITS = {operator.and_: "and_", operator.or_: "or_", operator.xor: "xor"}
_ON_INTEGERS = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_SHIFTS = {operator.lshift: "shl", operator.rshift: "ashr"}
_MATHS = {getattr(module, name): name for module in (math, np) for name in ("exp", "log", "sqrt")}


class Range(NamedTuple):
    start: Any
    stop: Any
    step: Any = 1


def call_intrinsic(builder: Any, define: Callable[..., Any], *given: Any) -> Any:
    """`define` gives a signature and a generator of code, as Numba's intrinsics do. Their context is `values`."""
    kinds = [types.literal(each) if isinstance(each, int | str) else kind_of(each) for each in given]
    signature, generate = define(None, *kinds)
    arguments = [
        None if isinstance(each, str) else lowered(builder, each, kind)
        for each, kind in zip(given, signature.args, strict=True)
    ]
    return raised(builder, generate(values, builder, signature, arguments), signature.return_type)


def binary(builder: Any, function: Any, a: Any, b: Any) -> Any:
    if not (isinstance(a, Typed) or isinstance(b, Typed)):
        return function(a, b)
    if not (is_number(kind_of(a)) and is_number(kind_of(b))):
        return call_intrinsic(builder, ON_VECTORS[function], a, b)
    if function in (operator.floordiv, operator.mod):
        return _divmod(builder, a, b)[function is operator.mod]
    kind = common(kind_of(a), kind_of(b))
    if not isinstance(kind, types.Float) and not (kind == types.boolean and function in _ON_BITS):
        kind = types.float64 if function is operator.truediv else types.int64
    x, y, floats = lowered(builder, a, kind), lowered(builder, b, kind), isinstance(kind, types.Float)
    if function in _COMPARISONS:
        on_floats = builder.fcmp_unordered if function is operator.ne else builder.fcmp_ordered
        return Typed(types.boolean, (on_floats if floats else builder.icmp_signed)(_COMPARISONS[function], x, y))
    if not floats and function in _ON_INTEGERS:
        return Typed(kind, getattr(builder, _ON_INTEGERS[function])(x, y, flags=["nsw"]))
    return Typed(kind, getattr(builder, (_ON_FLOATS if floats else _ON_BITS | _SHIFTS)[function])(x, y))


def unary(builder: Any, function: Any, a: Any) -> Any:
    if not isinstance(a, Typed):
        return function(a)
    if function is operator.not_:
        return Typed(types.boolean, builder.not_(lowered(builder, a, types.boolean)))
    if function is operator.invert:
        return Typed(a.kind, builder.not_(a.llvm))
    return (
        Typed(a.kind, builder.fneg(a.llvm)) if isinstance(a.kind, types.Float) else binary(builder, operator.sub, 0, a)
    )


def select(builder: Any, condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Typed):
        return a if condition else b
    kind = common(kind_of(a), kind_of(b))
    return raised(builder, builder.select(condition.llvm, lowered(builder, a, kind), lowered(builder, b, kind)), kind)


def _divmod(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    if not (isinstance(a, Typed) or isinstance(b, Typed)):
        return divmod(a, b)
    if isinstance(common(kind_of(a), kind_of(b)), types.Float):
        raise Mismatch("only integers can be divided with a remainder")
    if isinstance(b, int) and b > 0 and b.bit_count() == 1:
        return binary(builder, operator.rshift, a, b.bit_length() - 1), binary(builder, operator.and_, a, b - 1)
    x, y = lowered(builder, a, types.int64), lowered(builder, b, types.int64)
    y = builder.select(builder.icmp_signed("==", y, y.type(0)), y.type(1), y)  # 0 would kill the process
    whole, rest = builder.sdiv(x, y), builder.srem(x, y)
    signs_differ = builder.icmp_signed("<", builder.xor(rest, y), y.type(0))
    down = builder.sext(builder.and_(signs_differ, builder.icmp_signed("!=", rest, y.type(0))), y.type)
    return Typed(types.int64, builder.add(whole, down)), Typed(types.int64, builder.add(rest, builder.and_(y, down)))


def _extreme(beats: Any, keeps_nan: bool, builder: Any, first: Any, *others: Any) -> Any:
    for other in others:
        wins = binary(builder, beats, other, first)
        if keeps_nan:
            wins = binary(builder, operator.or_, wins, binary(builder, operator.ne, other, other))
        first = select(builder, wins, other, first)
    return first


def _maths(name: str, builder: Any, x: Any) -> Typed:
    kind = types.float32 if kind_of(x) == types.float32 else types.float64
    value = lowered(builder, x, kind)
    return Typed(kind, builder.call(builder.module.declare_intrinsic(f"llvm.{name}", [value.type]), [value]))


def _converted(kind: Any, builder: Any, x: Any) -> Typed:
    return Typed(kind, lowered(builder, x, kind))


_BUILT_IN: dict[Any, Callable[..., Any]] = {
    abs: lambda builder, x: select(builder, binary(builder, operator.lt, x, 0), unary(builder, operator.neg, x), x),
    divmod: _divmod,
    enumerate: lambda _, members: tuple(enumerate(members)),
    len: lambda _, members: len(members),
    max: functools.partial(_extreme, operator.gt, False),
    min: functools.partial(_extreme, operator.lt, False),
    np.maximum: functools.partial(_extreme, operator.gt, True),
    np.minimum: functools.partial(_extreme, operator.lt, True),
    range: lambda _, *bounds: Range(*bounds) if bounds[1:] else Range(0, *bounds),
    type: lambda _, x: kind_of(x),
    **{function: functools.partial(_maths, name) for function, name in _MATHS.items()},
}


def call_built_in(builder: Any, function: Any, *given: Any) -> Any:
    if function in _BUILT_IN:
        return _BUILT_IN[function](builder, *given)
    if hasattr(function, "__wrapped__"):
        return call_intrinsic(builder, function.__wrapped__, *given)
    kind = function if isinstance(function, types.Type) else numba.from_dtype(np.dtype(function))
    return _converted(kind, builder, *given)


def place_of(builder: Any, array: Typed, at: Any) -> Any:
    if not isinstance(array.llvm.type, ir.PointerType) or isinstance(kind_of(at), types.Float):
        raise Mismatch(f"{array.kind} cannot be indexed by {kind_of(at)}")
    return builder.gep(array.llvm, [lowered(builder, at, types.int64)])


def item(builder: Any, container: Any, at: Any) -> Any:
    if not isinstance(container, tuple):
        return Typed(container.kind.dtype, builder.load(place_of(builder, container, at)))
    if not isinstance(at, Typed):
        return container[at]
    found = container[0]
    for number, member in enumerate(container[1:], 1):
        found = select(builder, binary(builder, operator.eq, at, number), member, found)
    return found
