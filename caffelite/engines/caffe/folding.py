"""Folding an inference BatchNorm and Scale into the layer before them."""

from typing import NamedTuple

from ... import ops
from ...devices.formats import Array, Element, Format
from ...devices.launch import Function, Launch
from ...devices.memory import allocate
from ..kernel import Operands


class Folded(NamedTuple):
    factors: Array
    bias: Array
    narrow_bias: Array


def fold_channels(io: Operands, epilogue: ops.Epilogue, count: int, element: Element) -> tuple[Folded, list[Launch]]:
    wide = Format(True, element.wide)

    def params(role: str, first: int, size: int) -> list[Array]:
        values = io.parts[role].params[first:] if role in io.parts else []
        return [*(io.read(value.data, wide) for value in values), *[None] * size][:size]

    folded = Folded(allocate(count, wide), allocate(count, wide), allocate(count, Format(True, element)))
    given = *params("head", 1, 1), *params("norm", 0, 3), *params("scale", 0, 2)
    epsilon = epilogue.norm.epsilon if epilogue.norm else 0.0
    return folded, [Function(__file__, "fold_channels", element).over(count, epsilon, *given, *folded)]


def fold_weights(io: Operands, op: ops.Conv | ops.Gemm, factors: Array, format: Format) -> tuple[Array, Launch]:
    weights = io.params[0]
    count, (rows, columns) = weights.count, weights.shape[:2]
    if op.transposed:
        layout = count // (rows * columns), columns, count // getattr(op, "groups", 1)
    else:
        layout = count // rows, rows, count
    _, channels, inner = format.channels_last or (1, 1, 1)
    source, folded = io.follow(weights.data), allocate(count, format)
    function = Function(__file__, "fold_weights", format.element)
    return folded, lambda: function.over(count, *layout, channels, inner, source(), factors, folded)()
