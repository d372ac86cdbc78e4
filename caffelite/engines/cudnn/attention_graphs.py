"""Attention's two passes as operation graphs.

cuDNN picks its fused engines by the pattern of a graph, so the operations, their order and their types are its choice.
"""

import ctypes
import functools
import itertools
import math
from enum import IntEnum
from typing import NamedTuple

from ... import ops
from ...devices.formats import Element, Shape
from ...devices.libraries import cudnn
from ..attention import head_layout
from .backend import Attribute, Descriptor, Kind, Type, strided_tensor
from .handle import DATA_TYPES
from .plans import OperationGraph

_FLOAT, _INT32, _BOOLEAN = DATA_TYPES["float32"], 4, 11
_SUM, _LARGEST = 0, 3
_TAKES_INFINITY = 91000  # before this version, a hidden score is the lowest finite one
_LOWEST = -3.4028234663852886e38


class _Mode(IntEnum):
    ADD = 0
    MULTIPLY = 1
    DIVIDE = 6
    SUBTRACT = 9
    EXP = 13
    LOG = 15
    IDENTITY = 21
    AT_LEAST = 303
    INDEX = 501
    SELECT = 601


class _Term(NamedTuple):
    descriptor: Descriptor
    shape: Shape
    strides: Shape


class AttentionGraph(NamedTuple):
    operations: OperationGraph
    scalars: dict[str, ctypes.c_float]  # by name, as the arrays are


def _compact(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _swapped(sizes: Shape) -> Shape:
    return *sizes[:2], sizes[3], sizes[2]


def bias_pitch(op: ops.Attention) -> int:
    """The mask comes as a bias to add to the scores, whose rows are aligned."""
    return op.keys + -op.keys % 8


class _Builder:
    """A tensor with a name of one letter is in memory. The others never leave the chip."""

    def __init__(self, op: ops.Attention, element: Element) -> None:
        self.op, self.narrow = op, DATA_TYPES[element.name]
        self._operations: list[Descriptor] = []
        self._scalars: dict[str, ctypes.c_float] = {}
        self._numbers = itertools.count(256)

    def tensor(self, shape: Shape, strides: Shape = (), type: int = _FLOAT, name: str = "") -> _Term:
        number, strides = ord(name) if name else next(self._numbers), strides or _compact(shape)
        return _Term(strided_tensor(number, type, shape, strides, not name, name in self._scalars), shape, strides)

    def scalar(self, name: str, value: float) -> _Term:
        self._scalars[name] = ctypes.c_float(value)
        return self.tensor((1, 1, 1, 1), name=name)

    def heads(self, name: str, transposed: bool = False) -> _Term:
        """One of q, k, v and y, or in capitals its gradient."""
        op, role = self.op, name.lower()
        layout = head_layout(op, op.keys if role in "kv" else op.queries, op.packed and role != "y")
        shape, strides = map(_swapped, layout) if transposed else layout
        return self.tensor(shape, strides, self.narrow, name)

    def per_query(self, name: str = "") -> _Term:
        return self.tensor((*self.op.scores[:3], 1), name=name)

    def _add(self, kind: Kind, first_attribute: int, *items: Descriptor) -> None:
        self._operations.append(
            Descriptor(kind, {at: (Type.DESCRIPTOR, x) for at, x in enumerate(items, first_attribute)})
        )

    def pointwise(self, mode: _Mode, *inputs: _Term, out: _Term | None = None, axis: int | None = None) -> _Term:
        out = out or self.tensor(*inputs[0][1:])
        settings = {
            Attribute.POINTWISE_MODE: (Type.POINTWISE_MODE, int(mode)),
            Attribute.POINTWISE_PRECISION: (Type.DATA_TYPE, _BOOLEAN if mode is _Mode.AT_LEAST else _FLOAT),
        } | ({} if axis is None else {Attribute.POINTWISE_AXIS: (Type.INT64, axis)})
        ports = Attribute.OPERATION_X, Attribute.OPERATION_OTHER, Attribute.OPERATION_CONDITION
        items = {Attribute.OPERATION_FUNCTION: Descriptor(Kind.POINTWISE, dict(settings.items()))}
        items |= {port: term.descriptor for port, term in [*zip(ports, inputs), (Attribute.OPERATION_Y, out)]}
        self._operations.append(
            Descriptor(Kind.POINTWISE_OPERATION, {at: (Type.DESCRIPTOR, x) for at, x in items.items()})
        )
        return out

    def product(self, a: _Term, b: _Term, out: _Term | None = None) -> _Term:
        out = out or self.tensor(self.op.scores)
        settings = Descriptor(Kind.MATMUL, {Attribute.MATMUL_PRECISION: (Type.DATA_TYPE, _FLOAT)})
        self._add(Kind.MATMUL_OPERATION, Attribute.MATMUL_A, a.descriptor, b.descriptor, out.descriptor, settings)
        return out

    def reduced(self, operator: int, x: _Term) -> _Term:
        """Over the last axis."""
        settings = {
            int(Attribute.REDUCTION_OPERATOR): (Type.REDUCTION_OPERATOR, operator),
            int(Attribute.REDUCTION_PRECISION): (Type.DATA_TYPE, _FLOAT),
        }
        out, reduction = self.per_query(), Descriptor(Kind.REDUCTION, settings)
        self._add(Kind.REDUCTION_OPERATION, Attribute.REDUCTION_X, x.descriptor, out.descriptor, reduction)
        return out

    def transposed(self, x: _Term, type: int) -> _Term:
        out = self.tensor(_swapped(x.shape), _swapped(x.strides), type)
        self._add(Kind.RESHAPE_OPERATION, Attribute.RESHAPE_X, x.descriptor, out.descriptor)
        return out

    def scores(self, q: _Term, k: _Term, scale: _Term) -> _Term:
        scores = self.pointwise(_Mode.MULTIPLY, self.product(q, k), scale)
        if not (mask := self.op.mask):
            return scores
        # Given a bias with one row for all queries, the backward pass returns wrong gradients. A stride of 0 works.
        *outer, row, _ = _compact((*mask[:3], bias_pitch(self.op)))
        shape, strides = (*mask[:2], *scores.shape[2:]), (*outer, row * (mask[2] == self.op.queries), 1)
        return self.pointwise(_Mode.ADD, scores, self.tensor(shape, strides, self.narrow, "b"))

    def causal(self, scores: _Term) -> _Term:
        if not self.op.causal:
            return scores
        places = [
            self.pointwise(_Mode.INDEX, scores, out=self.tensor(scores.shape, type=_INT32), axis=at) for at in (2, 3)
        ]
        seen = self.pointwise(_Mode.AT_LEAST, *places, out=self.tensor(scores.shape, type=_BOOLEAN))
        hidden = -math.inf if cudnn().dll.cudnnGetVersion() >= _TAKES_INFINITY else _LOWEST
        return self.pointwise(_Mode.SELECT, scores, self.scalar("h", hidden), seen)

    def graph(self) -> AttentionGraph:
        return AttentionGraph(OperationGraph(self._operations, set(), may_compile=True), self._scalars)


@functools.lru_cache(maxsize=256)
def forward_graph(op: ops.Attention, element: Element, saves: bool) -> AttentionGraph:
    """From q, k, v and any bias b to y, and if it `saves` to the logarithms l."""
    g = _Builder(op, element)
    scores = g.causal(g.scores(g.heads("q"), g.heads("k", transposed=True), g.scalar("s", op.depth**-0.5)))
    largest = g.reduced(_LARGEST, scores)
    powers = g.pointwise(_Mode.EXP, g.pointwise(_Mode.SUBTRACT, scores, largest))
    total = g.reduced(_SUM, powers)
    g.pointwise(_Mode.ADD, largest, g.pointwise(_Mode.LOG, total), out=g.per_query("l" * saves))
    shares = g.pointwise(_Mode.DIVIDE, powers, total, out=g.tensor(op.scores, type=g.narrow))
    g.product(shares, g.heads("v"), g.heads("y"))
    return g.graph()


@functools.lru_cache(maxsize=256)
def backward_graph(op: ops.Attention, element: Element) -> AttentionGraph:
    """From all those and Y to Q, K and V. It works in float32 in m, shaped as l, and in a, shaped as q."""
    g = _Builder(op, element)
    q, k, y, dy = g.heads("q"), g.heads("k", transposed=True), g.heads("y"), g.heads("Y")
    scale = g.scalar("s", op.depth**-0.5)
    mean = g.reduced(_SUM, g.pointwise(_Mode.MULTIPLY, dy, y))
    mean = g.pointwise(_Mode.MULTIPLY, mean, g.scalar("1", 1), out=g.per_query("m"))
    shares = g.pointwise(_Mode.EXP, g.causal(g.pointwise(_Mode.SUBTRACT, g.scores(q, k, scale), g.per_query("l"))))
    g.product(g.transposed(shares, g.narrow), dy, g.heads("V"))
    slopes = g.pointwise(_Mode.SUBTRACT, g.product(dy, g.heads("v", transposed=True)), mean)
    slopes = g.pointwise(_Mode.MULTIPLY, g.pointwise(_Mode.MULTIPLY, slopes, shares), scale)
    g.product(g.transposed(slopes, g.narrow), q, g.heads("K"))
    dq = g.product(slopes, g.transposed(k, _FLOAT), g.tensor(q.shape, name="a"))
    g.pointwise(_Mode.IDENTITY, dq, out=g.heads("Q"))
    return g.graph()
