"""Each layer's shapes, work and memory at given input shapes. They are found by building a copy of the net."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..blob import Value
from ..devices.formats import FLOAT32, Array, Shape
from ..plan.node import Node
from ..reports.summary import flops
from ._layers import Model

Shapes = tuple[Array, ...]


class Facts(NamedTuple):
    bottoms: Sequence[Shape]
    tops: Sequence[Shape]
    flops: int = 0
    weight_bytes: int = 0

    @property
    def top_bytes(self) -> int:
        return FLOAT32.size * sum(map(math.prod, self.tops))

    def shapes(self) -> tuple[Shapes, Shapes]:
        bottoms, tops = (tuple(np.array(shape, np.int32) for shape in side) for side in (self.bottoms, self.tops))
        return bottoms, tops


def detection_rows(node: Node) -> int:
    """The fewest rows of OpenCV's table for a DetectionOutput, and 0 for other layers."""
    if not node.array_layer or node.layer.type != "DetectionOutput":
        return 0
    return max(node.bottom[0].shape[0] * node.param.detection_output_param.keep_top_k, 1)


def survey(model: Model, inputs: Mapping[str, Shape]) -> list[Facts]:
    """By layer id."""
    nodes = [node for node in model.nodes() if node.traits.role != "input"]
    facts = [Facts(list(inputs.values()), list(inputs.values()))]
    if not nodes:
        return facts
    copy = model.subnet(nodes, (), inputs)
    copied = copy.net.graph

    def shape(value: Value) -> Shape:
        rows = detection_rows(copied.producer[copied.origin(value)])
        return (1, 1, rows, value.shape[-1]) if rows else value.shape

    for index, top in model.parts:
        node = copy.nodes[model.nodes()[index]]
        part = slice(None) if top is None else slice(top, top + 1)
        bottoms, tops = ([shape(value) for value in side[part]] for side in (node.bottom, node.top or node.bottom))
        weights = sum(value.count for value in node.params) or sum(array.size for array in model.weights(index))
        facts.append(Facts(bottoms, tops, flops(node) // (1 if top is None else len(node.top)), FLOAT32.size * weights))
    return facts
