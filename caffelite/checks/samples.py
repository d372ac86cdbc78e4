"""Made-up inputs that a net's layers accept, and how far two results for them are apart."""

import math
from collections.abc import Iterator

import numpy as np

from ..blob import Value
from ..devices.formats import Array, Shape
from ..plan.graph import Graph
from ..plan.node import Node


def noise(shape: Shape, seed: int = 0) -> Array:
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def relative_error(got: Array, want: Array) -> float:
    """Relative to the largest finite value wanted. Infinite if the shapes differ, or the values that are not finite."""
    finite = np.isfinite(want)
    if got.shape != want.shape or not np.array_equal(finite, np.isfinite(got)):
        return math.inf
    if not finite.all():
        got, want = got[finite], want[finite]
    with np.errstate(over="ignore"):
        return float(np.abs(got - want).max(initial=0)) / (float(np.abs(want).max(initial=0)) or 1)


def reads_indices(node: Node, position: int) -> bool:
    """Whether this bottom holds labels, boxes or the like, for which noise would not do."""
    return node.exact or position in node.traits.labels


def sample(graph: Graph, value: Value, shape: Shape) -> Array:
    """For a top of an Input layer: noise, or valid values if a layer reads it as indices or boxes."""
    random = np.random.default_rng(list(graph.name_of).index(value))
    for node, position in _readers(graph, value):
        if not reads_indices(node, position):
            continue
        array = np.zeros(shape, np.float32)
        if fill := getattr(node.array_layer, "make_up_indices", None):
            fill(position, array, next((top.shape[2:] for top in graph.name_of if len(top.shape) == 4), (1, 1)), random)
        return array
    return np.asarray(random.standard_normal(shape, np.float32))


def _readers(graph: Graph, value: Value) -> Iterator[tuple[Node, int]]:
    """Through Splits and reshapes."""
    same = {value}
    for node in graph.nodes:
        for position in (at for at, bottom in enumerate(node.bottom) if bottom in same):
            if node.traits.role == "fork":
                same.update(node.top)
            else:
                yield node, position
