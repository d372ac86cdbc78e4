"""Running a user's layer, whose in-place top is a new value to us, but may be its very bottom to its author."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..blob import Blob, Value, blob_of
from ..devices.formats import Array
from ..devices.tensor import Tensor
from ..errors import logger
from .node import Node


class _SpiedBlob(Blob):
    def __init__(self, value: Value) -> None:
        self._value, self.was_read = value, False

    def _view(self, tensor: Tensor, gpu: bool) -> Array:
        self.was_read |= tensor is self._value.data
        return super()._view(tensor, gpu)


def _pairs(node: Node) -> list[tuple[int, int]]:
    """The positions of each bottom and its in-place top. The bottom may be a Split's top, which has the same data."""
    tensors = [value.data for value in node.bottom]
    return [(tensors.index(old.data), at) for at, old in node.replaces.items()]


def _write(tensor: Tensor, values: Array) -> None:
    tensor.expose(gpu=False)[: tensor.count] = values


def _differs(tensor: Tensor, values: Array) -> bool:
    return not np.array_equal(tensor.peek(), values, equal_nan=True)


@contextmanager
def _either_written(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Each target starts as its source. If the layer then changes only the source, that was meant for the target."""
    before = [source.peek().copy() for source, _ in pairs]
    for (_, target), values in zip(pairs, before):
        _write(target, values)
    yield
    for (source, target), values in zip(pairs, before):
        if _differs(source, values):
            if not _differs(target, values):
                _write(target, source.peek())
            _write(source, values)


def forward(node: Node) -> None:
    """A Python layer gets one blob, as in Caffe. A registered type keeps two, so that backward can read its input."""
    (bottom, top), pairs = node.blobs(), _pairs(node)
    tensors = [(node.bottom[below].data, node.top[above].data) for below, above in pairs]
    if node.layer.type != "Python":
        with _either_written(tensors):
            node.layer.forward(bottom, top)
        return
    for (below, above), (old, new) in zip(pairs, tensors):
        _write(new, old.peek())
        bottom[below] = top[above]
    node.layer.forward(bottom, top)


def backward(node: Node) -> None:
    (bottom, top), pairs, wanted = node.blobs(), _pairs(node), list(node.propagate_down)
    if node.layer.type != "Python":
        with _either_written(
            [(node.top[above].diff, node.bottom[below].diff) for below, above in pairs if wanted[below]]
        ):
            node.layer.backward(top, wanted, bottom)
        return
    for below, above in pairs:
        both = copy.copy(node.top[above])
        if wanted[below]:
            both.diff = node.bottom[below].diff
            _write(both.diff, node.top[above].diff.peek())
        bottom[below], top[above] = _SpiedBlob(both), blob_of(both)
    node.layer.backward(top, wanted, bottom)
    for below, above in () if node.noticed else pairs:
        if getattr(bottom[below], "was_read", False):
            _notice(node, node.bottom[below], node.top[above])


def _notice(node: Node, old: Value, new: Value) -> None:
    if _differs(new.data, old.data.peek()):
        node.noticed = True
        logger.warning(
            "%s: runs in place, so the bottom's data that its backward pass reads is its output, as in Caffe. "
            "If it needs its input, give its top another name",
            node.place,
        )
