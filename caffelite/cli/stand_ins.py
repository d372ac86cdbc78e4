"""Input layers in the place of data layers, so that a training net can be looked at without its data."""

import argparse
from collections.abc import Sequence
from typing import Any

from ..plan.rewrite import select_layers
from ..proto.text import Prototxt

_WITH_LABEL_MAPS = "DenseImageData", "ImageSegData", "ImageLabelmapData"


def written_layers(prototxt: Prototxt, options: argparse.Namespace, phase: int) -> list[Any]:
    return [spec.param for spec in select_layers(prototxt, phase, options.level or 0, options.stage)]


def data_layers(layers: Sequence[Any]) -> list[Any]:
    """Whatever makes tops from nothing: Python layers and types that we lack too."""
    return [layer for layer in layers if layer.top and not layer.bottom and layer.type not in ("Input", "Parameter")]


def _label_shapes(layer: Any, data: Sequence[int]) -> list[Sequence[int]]:
    """What the tops after the first usually have."""
    batch = data[0]
    if layer.type == "AnnotatedData":
        return [(1, 1, 1, 8)]
    if layer.type in _WITH_LABEL_MAPS:
        return [(batch, 1, *data[2:]), (batch, 1, 1, 2)]
    return []


def stand_in(layers: Sequence[Any], shapes: Sequence[tuple[str, list[int]]]) -> list[tuple[str, list[int]]]:
    """Turn each data layer that has a top in `shapes` into an Input. Returns `shapes`, with names for all."""
    inputs, sources = [layer for layer in layers if layer.type == "Input" and layer.top], data_layers(layers)
    first = next((layer.top[0] for layer in inputs + sources), "")
    given = {name or first: shape for name, shape in shapes}
    replaced = [layer for layer in sources if given.keys() & set(layer.top)]
    for layer in replaced:
        data = next(given[name] for name in layer.top if name in given)
        usual = dict(zip(layer.top[1:], _label_shapes(layer, data)))
        layer.type = "Input"
        layer.ClearField("input_param")
        for name in layer.top:
            layer.input_param.shape.add(dim=given.get(name) or usual.get(name) or data[:1])
    for layer in layers if replaced else ():  # these name files of the data set too
        if layer.HasField("detection_output_param"):
            layer.detection_output_param.ClearField("save_output_param")
        if layer.HasField("detection_evaluate_param"):
            layer.detection_evaluate_param.ClearField("name_size_file")
    return list(given.items())
