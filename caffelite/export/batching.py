"""Which axes follow the batch size or the data. They are found by reshaping a copy of the net."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..blob import Value
from ..devices.formats import Shape
from ..errors import ModelError
from ..net.subnet import Subnet
from .builder import Dims

_MORE_ROWS = 5040  # many numbers divide it, so reshapes that fitted still do


class Batching(NamedTuple):
    other: dict[Value, Shape]  # for the inputs whose first axis is dynamic, a shape with another size there
    dims: dict[Value, Dims]
    batch_axes: set[tuple[Value, int]]  # those that are as long as the first input's first axis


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
    return Batching(dict(other), dims, batch_axes)
