"""Which axes follow the batch size, the images' size or the data. They are found by reshaping a copy of the net."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..blob import Value
from ..devices.formats import Shape
from ..errors import ModelError
from ..net.subnet import Subnet
from .builder import Dims

_MORE_ROWS = 5040  # many numbers divide it, so reshapes that fitted still do
# Other sizes of an image, the smallest first. Many nets take only steps of their total stride, or only multiples.
# The last shows what follows the size even through a large stride, and is never run unless no other fits.
_RESIZES: tuple[Callable[[int, int], Shape], ...] = (
    lambda height, width: (height + 37, width + 22),
    lambda height, width: (height + 64, width + 128),
    lambda height, width: (2 * height, 3 * width),
    lambda height, width: (height + 1024, width + 2048),
)


class Batching(NamedTuple):
    other: dict[Value, Shape]  # for the inputs whose first axis is dynamic, a shape with another size there
    dims: dict[Value, Dims]
    batch_axes: set[tuple[Value, int]]  # those that are as long as the first input's first axis
    resized: dict[Value, Shape]  # for the inputs whose height and width are dynamic, a shape with others


def find_batching(make_copy: Callable[[], Subnet], inputs: Sequence[Value]) -> Batching:
    """As many inputs as the net allows get a dynamic first axis."""
    batched = [value for value in inputs if value.shape]
    alike = [value for value in batched if value.shape[0] == batched[0].shape[0]]
    for group in dict.fromkeys(map(tuple, (batched, alike, batched[:1]))):
        # A small size is quick to check. Twice the size suits a net that cuts its batch into equal parts.
        for resize in (lambda size: 3 if size == 2 else 2, lambda size: 2 * size):
            try:
                return _probe(make_copy(), {value: (resize(value.shape[0]), *value.shape[1:]) for value in group})
            except ModelError:
                continue
    return _probe(make_copy(), {})


def with_dynamic_size(batching: Batching, make_copy: Callable[[], Subnet], inputs: Sequence[Value]) -> Batching:
    """All images change size together, or else those of the first one's size."""
    images = [value for value in inputs if len(value.shape) == 4]
    images = [value for value in images if value.shape[2:] != (1, 1)] or images  # those are vectors, as in old nets
    if not images:
        raise ModelError("height and width cannot be dynamic: no input has the axes (num, channels, height, width)")
    alike = [value for value in images if value.shape[2:] == images[0].shape[2:]]
    probes, refusals = [], []
    for group in dict.fromkeys(map(tuple, (images, alike))):
        for resize in _RESIZES:
            shapes = {value: (*value.shape[:2], *resize(*value.shape[2:])) for value in group}
            try:
                probes.append(_probe(make_copy(), shapes))
            except ModelError as error:
                refusals.append(f"{error}. So height and width cannot be dynamic (tried: {shapes[images[0]]})")
        if probes:
            break
    else:  # the layer that refuses a round size too is the real obstacle
        raise ModelError(refusals[1])
    dims = {
        value: tuple(None if None in sizes else sizes[0] for sizes in zip(own, *(each.dims[value] for each in probes)))
        for value, own in batching.dims.items()
    }
    batch_axes = {
        (value, axis) for value, axis in batching.batch_axes if all(each.dims[value][axis] for each in probes)
    }
    return Batching(batching.other, dims, batch_axes, probes[0].other)


def _probe(copy: Subnet, other: Mapping[Value, Shape]) -> Batching:
    shapes = {value: other.get(value, value.shape) for value in copy.inputs}
    for value, shape in shapes.items():
        copy.blob(value).reshape(shape)
    counted: set[Value] = set()  # values with as many rows as the data gives
    for node in copy.net.graph.nodes:
        node.reshape()
        for top in node.top if not node.planned and node.array_layer else ():
            axis = node.traits.row_axis
            top.reshape((*top.shape[:axis], top.shape[axis] + _MORE_ROWS, *top.shape[axis + 1 :]))
        if not node.planned or counted.intersection(node.bottom):
            counted.update(node.top)
    follows_data = set()
    for node, twin in copy.nodes.items():
        shapes |= {value: top.shape for value, top in zip(node.top, twin.top)}
        follows_data |= {value for value, top in zip(node.top, twin.top) if top in counted}

    dims = {value: tuple(a if a == b else None for a, b in zip(value.shape, shape)) for value, shape in shapes.items()}
    batch = [(value.shape[0], shape[0]) for value, shape in other.items()]
    batch_axes = {
        (value, axis)
        for value, shape in shapes.items()
        for axis, sizes in enumerate(zip(value.shape, shape))
        if [sizes] == batch and value not in follows_data
    }
    return Batching(dict(other), dims, batch_axes, {})
