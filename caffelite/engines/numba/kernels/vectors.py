"""A vector type for Numba: one cache line of floats, with arithmetic and comparisons.

LLVM maps it to whatever registers the processor has, so no instruction here belongs to one architecture.
Left to itself, LLVM vectorises neither a maximum, nor `exp`, nor a loop that runs in place.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from .operations import ON_VECTORS

LINE = 64  # bytes
INT = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, is_mask: bool = False) -> None:
        self.dtype, self.lanes = dtype, 8 * LINE // dtype.bitwidth
        element = ir.IntType(1) if is_mask else ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.llvm = ir.VectorType(element, self.lanes)
        super().__init__(f"{'Mask' if is_mask else 'Vector'}({dtype})")


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic. LLVM works out the suffix of an overloaded name from the types."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.{name}.{''.join(filter(str.isalnum, str(kind)))}"
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def instruction(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of a processor's own intrinsics, whose names take no suffix."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def pick(builder: Any, a: Any, b: Any, numbers: Sequence[int]) -> Any:
    """The lanes with these numbers; b's are numbered after a's."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(numbers))(list(numbers)))


def repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(INT, lanes)(None))


def smaller(builder: Any, a: Any, b: Any) -> Any:
    """Of two integers."""
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return repeat(builder, context.cast(builder, value, given, vector.dtype), vector.lanes)


def _lanewise(emit: Callable[..., Any]) -> Any:
    """Code for `emit(builder, *vectors)`. A number among the arguments stands for a vector full of it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = Vector(signature.return_type.dtype)
        return emit(builder, *(as_vector(context, builder, *pair, vector) for pair in zip(values, signature.args)))

    return generate


def _define(function: Any, emit: Callable[..., Any], gives_mask: bool = False) -> None:
    def define(_: Any, a: Any, b: Any) -> Any:
        return Vector((a if isinstance(a, Vector) else b).dtype, gives_mask)(a, b), _lanewise(emit)

    ON_VECTORS[function] = define


_define(operator.add, lambda builder, a, b: builder.fadd(a, b))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), gives_mask=True)
_define(operator.le, lambda builder, a, b: builder.fcmp_ordered("<=", a, b), gives_mask=True)
_define(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), gives_mask=True)
_define(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), gives_mask=True)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


@intrinsic
def maximum(_: Any, so_far: Any, x: Any) -> Any:
    """Passes over a NaN in x, which shows in the sums instead."""
    return so_far(so_far, x), _lanewise(_larger)


@intrinsic
def multiply_add(_: Any, x: Any, factor: Any, addend: Any) -> Any:
    return x(x, factor, addend), _lanewise(lambda builder, *values: call(builder, "fmuladd", x.llvm, *values))


@intrinsic
def square_root(_: Any, x: Any) -> Any:
    return x(x), _lanewise(lambda builder, value: call(builder, "sqrt", x.llvm, value))


@intrinsic
def is_nan(_: Any, x: Any) -> Any:
    return Vector(x.dtype, is_mask=True)(x), _lanewise(lambda builder, a: builder.fcmp_unordered("uno", a, a))


@intrinsic
def where(_: Any, mask: Any, then: Any, otherwise: Any) -> Any:
    return Vector(mask.dtype)(mask, then, otherwise), _lanewise(lambda builder, *values: builder.select(*values))


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """`like` is an array or a vector of the wanted type."""
    vector = Vector(like.dtype)
    return vector(like, value), lambda context, builder, _, values: as_vector(
        context, builder, values[1], value, vector
    )


@intrinsic
def lowest_finite(_: Any, like: Any) -> Any:
    vector = Vector(like.dtype)
    return vector(like), lambda *_: vector.llvm([float(np.finfo(str(like.dtype)).min)] * vector.lanes)


@intrinsic
def as_element(_: Any, like: Any, value: Any) -> Any:
    return like.dtype(like, value), lambda context, builder, _, values: context.cast(
        builder, values[1], value, like.dtype
    )


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    return types.int64(array), lambda *_: ir.IntType(64)(Vector(array.dtype).lanes)


@intrinsic
def lane_numbers(_: Any, like: Any) -> Any:
    vector = Vector(like.dtype)
    return vector(like), lambda *_: vector.llvm([float(lane) for lane in range(vector.lanes)])


def _across(combine: Callable[..., Any]) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        (x,) = values
        while (half := x.type.count // 2) >= 1:
            x = combine(builder, *(pick(builder, x, x, range(start, start + half)) for start in (0, half)))
        return builder.extract_element(x, INT(0))

    return generate


@intrinsic
def sum_of_lanes(_: Any, x: Any) -> Any:
    return x.dtype(x), _across(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def max_of_lanes(_: Any, x: Any) -> Any:
    return x.dtype(x), _across(_larger)
