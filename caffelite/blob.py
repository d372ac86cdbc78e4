"""Blob: an N-D array of `data` with a `diff` of the same shape, on the host or the GPU."""

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self, SupportsIndex

import numpy as np

from .devices.formats import FLOAT32, FLOAT64, Array, Element, Shape
from .devices.tensor import Tensor
from .devices.turns import Turns
from .errors import ModelError

MOST_AXES = 32
MOST_ELEMENTS = 2**40
_AT_ONCE = contextlib.nullcontext()


def shape_fault(shape: Shape) -> str:
    """Why no blob can have this shape; empty if one can."""
    if len(shape) <= MOST_AXES and min(shape, default=0) >= 0 and math.prod(filter(None, shape)) <= MOST_ELEMENTS:
        return ""
    found = f"shape {shape}" if len(shape) <= 2 * MOST_AXES else f"{len(shape)} axes"
    return (
        f"a blob cannot have {found}: the limits are {MOST_AXES} axes, no negative size, and {MOST_ELEMENTS} elements"
    )


class Value:
    """What the plan and the engines see of a blob. A blob that is computed in place has several."""

    def __init__(self, element: Element, shape: Shape = (0,)) -> None:
        self.data = Tensor(element)
        self.diff = Tensor(element)
        self.shape: Shape = (0,)
        self.count = 0
        self.reshape(shape)

    def reshape(self, shape: Shape) -> None:
        if shape == self.shape and self.count == self.data.count == self.diff.count:
            return
        if fault := shape_fault(shape):
            raise ModelError(fault)
        self.shape, self.count = shape, math.prod(shape)
        self.data.resize(self.count)
        self.diff.resize(self.count)

    def contents(self, values: bool = True) -> tuple[Shape, Array, Array]:
        """Its shape, and copies of its data and its diff, each None if it was never written."""
        data, diff = (each.peek().copy() if values and each.current else None for each in (self.data, self.diff))
        return self.shape, data, diff

    def restore(self, shape: Shape, data: Array, diff: Array) -> None:
        self.reshape(shape)
        for tensor, array in (self.data, data), (self.diff, diff):
            if array is not None:
                tensor.expose(gpu=False)[: self.count] = array


class Blob:
    """Values and their gradients.

    `data` and `diff` are writable, C-contiguous NumPy views; `gpu_data` and `gpu_diff` are the same in CuPy.
    Each access brings that side up to date, and copies only if the other side changed.
    """

    _turns: Turns | None = None  # its net's: taking a view in the middle of another thread's pass would spoil that

    def __init__(self, shape: Sequence[SupportsIndex] = (0,), dtype: Any = np.float32) -> None:
        element = {"float32": FLOAT32, "float64": FLOAT64}.get(np.dtype(dtype).name)
        if element is None:
            raise ModelError(f"a blob holds float32 or float64, not {np.dtype(dtype).name}")
        self._value = Value(element)
        self.reshape(*shape)

    def _view(self, tensor: Tensor, gpu: bool) -> Array:
        with self._turns.lock if self._turns else _AT_ONCE:
            return tensor.expose(gpu)[: self.count].reshape(self.shape)

    @property
    def data(self) -> Array:
        return self._view(self._value.data, gpu=False)

    @property
    def diff(self) -> Array:
        return self._view(self._value.diff, gpu=False)

    @property
    def gpu_data(self) -> Array:
        return self._view(self._value.data, gpu=True)

    @property
    def gpu_diff(self) -> Array:
        return self._view(self._value.diff, gpu=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """`np.asarray(blob)` is its `data`."""
        return np.array(self.data, dtype, copy=copy)

    def reshape(self, *dims: Any) -> None:
        """Take sizes, or one sequence of them. The values stay unless the blob outgrows its largest size so far."""
        if len(dims) == 1 and np.ndim(dims[0]) == 1:
            dims = tuple(dims[0])
        with self._turns.lock if self._turns else _AT_ONCE:
            self._value.reshape(tuple(operator.index(size) for size in dims))

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def count(self) -> int:
        return self._value.count

    def _legacy_size(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise ModelError(f"num, channels, height and width need at most 4 axes; this blob's shape is {self.shape}")
        return (*self.shape, 1, 1, 1, 1)[axis]

    @property
    def num(self) -> int:
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        return self._legacy_size(3)

    def __repr__(self) -> str:
        return f"Blob(shape={self.shape}, dtype={self._value.data.element.name})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Blob, ((0,), self._value.data.element.name), self._value.contents()

    def __setstate__(self, contents: tuple[Shape, Array, Array]) -> None:
        self._value.restore(*contents)

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def blob_of(value: Value, turns: Turns | None = None) -> Blob:
    blob = Blob.__new__(Blob)
    vars(blob).update(_value=value, _turns=turns)
    return blob


def value_of(blob: Blob) -> Value:
    return blob._value  # noqa: SLF001


def _watched(name: str) -> Any:
    def method(self: "BlobVec", *arguments: Any) -> Any:
        changed = list(self)
        result = getattr(changed, name)(*arguments)
        if strangers := [type(each).__name__ for each in changed if not isinstance(each, Blob)]:
            raise TypeError(f"a parameter is a Blob, not a {strangers[0]}; to set its values, write blob.data[...] =")
        if self.watcher:
            self.watcher(changed)
        list.__setitem__(self, slice(None), changed)
        return self if result is changed else result

    return method


class BlobVec(list[Blob]):
    """A layer's parameters. A blob that is put here is the layer's from then on, shared with whoever else has it."""

    watcher: Callable[[list[Blob]], None] | None = None  # hears of a change first, and may refuse it

    def __init__(self, element: Element = FLOAT32) -> None:
        super().__init__()
        self.element = element

    def add_blob(self, *dims: Any) -> None:
        blob = Blob(dtype=self.element.name)
        blob.reshape(*dims)
        self.append(blob)

    __setitem__, __delitem__, __iadd__ = map(_watched, ("__setitem__", "__delitem__", "__iadd__"))
    append, extend, insert = map(_watched, ("append", "extend", "insert"))
    pop, remove, clear, reverse = map(_watched, ("pop", "remove", "clear", "reverse"))

    def __reduce__(self) -> tuple[Any, ...]:
        return BlobVec, (), self.element.name, iter(self)

    def __setstate__(self, dtype: str) -> None:
        self.element = FLOAT64 if dtype == FLOAT64.name else FLOAT32
