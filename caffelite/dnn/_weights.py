"""A layer's weights as OpenCV's plain arrays, before and after there is a net to hold them."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..plan.node import Node
from ..plan.rewrite import LayerSpec
from ..proto.blobs import read_blob
from ..proto.weights import StoredLayer
from . import _custom

_SIZED_BY = {"Convolution": "convolution_param", "InnerProduct": "inner_product_param"}


def in_memory(stored: Sequence[StoredLayer]) -> list[StoredLayer]:
    """An HDF5 file is read on demand, and may be gone by then."""
    return [
        layer._replace(blobs=[b and replace(b, read=functools.partial(np.asarray, b.read())) for b in layer.blobs])
        for layer in stored
    ]


def as_stored(specs: Sequence[LayerSpec], index: int, stored: Sequence[StoredLayer]) -> list[Array]:
    """From the weight file, or else from the prototxt. Layers that share a name pair up in order if they can."""
    param = specs[index].param
    found = [layer.blobs for layer in stored if layer.name == param.name]
    namesakes = [at for at, spec in enumerate(specs) if spec.param.name == param.name]
    if found:
        blobs = found[namesakes.index(index) if len(found) == len(namesakes) else -1]
    else:
        blobs = [read_blob(blob.SerializeToString(), specs[index].place) for blob in param.blobs]
    return [blob.read().reshape(blob.shape) for blob in blobs if blob]


def check_outputs(specs: Sequence[LayerSpec], stored: Sequence[StoredLayer], source: str) -> None:
    """Refuse another net's weights, as far as that shows without the inputs' shapes."""
    sized = [spec for spec in specs if spec.param.type in _SIZED_BY.keys() - _custom.registered().keys()]
    if sized and {layer.name for layer in stored}.isdisjoint(spec.param.name for spec in specs):
        raise ModelError(f"{source}: has no weights for this net's layers, such as {sized[0].param.name!r}")
    shapes: dict[str, list[Shape]] = {}
    for layer in stored:
        shapes.setdefault(layer.name, []).extend(blob.shape for blob in layer.blobs if blob)
    for param, place, *_ in sized:
        outputs, found = getattr(param, _SIZED_BY[param.type]).num_output, shapes.get(param.name)
        if found and not any(outputs in shape for shape in found):
            raise ModelError(f"{place}: its num_output is {outputs}, but {source} holds {found}")


def fit(node: Node, arrays: Sequence[Array]) -> bool:
    """Axes of size 1 do not count, and a bias may be left out."""
    wanted = [value.shape for value in node.params]
    lacks_bias = len(wanted) == 2 and len(arrays) == 1 and len(wanted[1]) == 1
    return _squeezed([array.shape for array in arrays]) == _squeezed(wanted[: 1 if lacks_bias else None])


def assign(node: Node, arrays: Sequence[Array]) -> None:
    """As in OpenCV, a bias that is left out is zero."""
    blobs = node.layer.blobs
    if not fit(node, arrays):
        raise ModelError(f"its parameters have shapes {[b.shape for b in blobs]}, not {[a.shape for a in arrays]}")
    for at, blob in enumerate(blobs):
        blob.data[...] = arrays[at].reshape(blob.shape) if at < len(arrays) else 0


def _squeezed(shapes: Sequence[Shape]) -> list[list[int]]:
    return [[size for size in shape if size != 1] for shape in shapes]
