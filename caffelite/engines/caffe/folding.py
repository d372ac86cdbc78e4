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


def fold_weights(io: Operands, op: ops.Conv | ops.Gemm, factors: Array, element: Element) -> tuple[Array, Launch]:
    """Into scratch memory, wide and in Caffe's layout."""
    weights = io.params[0]
    rows, columns = weights.shape[:2]
    if op.transposed:
        layout = weights.count // (rows * columns), columns, weights.count // getattr(op, "groups", 1)
    else:
        layout = weights.count // rows, rows, weights.count
    source, folded = io.read(weights.data, Format(True, element.wide)), io.scratch(weights.count, element.wide.storage)
    return folded, Function(__file__, "fold_weights", element.wide).over(
        weights.count, *layout, source, factors, folded
    )
