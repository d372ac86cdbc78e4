"""What an expression in a kernel stands for while it is translated, and how one type becomes another.

It is a Python constant, a `Typed` value that is known only when the kernel runs, or a tuple of either.
"""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager


@dataclass(frozen=True, eq=False)
class Typed:
    kind: Any  # one of Numba's types
    llvm: Any


class Mismatch(TypeError):
    """Types that do not go together."""


def get_value_type(kind: Any) -> Any:
    return default_manager.lookup(kind).get_value_type()


def get_constant(kind: Any, value: Any) -> Any:
    return get_value_type(kind)(float(value) if isinstance(kind, types.Float) else int(value))


def make_tuple(builder: Any, kind: Any, members: Any) -> Any:
    whole = get_value_type(kind)(ir.Undefined)
    for at, member in enumerate(members):
        whole = builder.insert_value(whole, member, at)
    return whole


def like(model: tuple[Any, ...], members: Any) -> tuple[Any, ...]:
    """A tuple of the same class."""
    return tuple.__new__(type(model), members)


def kind_of(value: Any) -> Any:
    if isinstance(value, Typed):
        return value.kind
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([kind_of(member) for member in value], type(value))
    if isinstance(value, np.generic):
        return numba.from_dtype(value.dtype)
    if isinstance(value, int | float):
        return types.boolean if isinstance(value, bool) else types.int64 if isinstance(value, int) else types.float64
    raise Mismatch(f"{value!r} must be a constant")


def common(a: Any, b: Any) -> Any:
    """As in Numba, float32 with an integer or with Python's float gives float64."""
    if a == b:
        return a
    if isinstance(a, types.BaseTuple) and isinstance(b, types.BaseTuple) and len(a) == len(b):
        return types.BaseTuple.from_types(list(map(common, a, b)), getattr(a, "instance_class", None))
    if not (is_number(a) and is_number(b)):
        raise Mismatch(f"{a} does not go with {b}")
    if types.boolean in (a, b):
        return b if a == types.boolean else a
    return types.float64 if isinstance(a, types.Float) or isinstance(b, types.Float) else types.int64


def is_number(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Float | types.Boolean)


def cast(builder: Any, value: Any, old: Any, new: Any) -> Any:
    old, new = types.unliteral(old), types.unliteral(new)
    if old == new:
        return value
    if not (is_number(old) and is_number(new)):
        raise Mismatch(f"{old} cannot become {new}")
    wanted, from_float, signed = get_value_type(new), isinstance(old, types.Float), getattr(old, "signed", False)
    if new == types.boolean:
        return (builder.fcmp_unordered if from_float else builder.icmp_signed)("!=", value, value.type(0))
    if isinstance(new, types.Float) and not from_float:
        return (builder.sitofp if signed else builder.uitofp)(value, wanted)
    if isinstance(new, types.Float):
        return (builder.fpext if new.bitwidth > old.bitwidth else builder.fptrunc)(value, wanted)
    if from_float:
        return (builder.fptosi if new.signed else builder.fptoui)(value, wanted)
    resize = builder.trunc if wanted.width < value.type.width else builder.sext if signed else builder.zext
    return resize(value, wanted)


def lowered(builder: Any, value: Any, kind: Any) -> Any:
    """As one of LLVM's values, of that type."""
    if isinstance(value, tuple):
        return make_tuple(builder, kind, [lowered(builder, *pair) for pair in zip(value, kind, strict=True)])
    own = kind_of(value)
    return cast(builder, value.llvm if isinstance(value, Typed) else get_constant(own, value), own, kind)


def raised(builder: Any, value: Any, kind: Any) -> Any:
    """The reverse of `lowered`."""
    if not isinstance(kind, types.BaseTuple):
        return None if kind == types.none else Typed(types.unliteral(kind), value)
    members = [raised(builder, builder.extract_value(value, at), each) for at, each in enumerate(kind)]
    return tuple.__new__(getattr(kind, "instance_class", tuple), members)
