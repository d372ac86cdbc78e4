"""What the engine's kernels share."""

import math
import weakref
from typing import Any

import numpy as np

from ...blob import Value
from ...devices.formats import FLOAT32, Array, Format, Shape
from ...devices.launch import blocks_for
from ...devices.memory import Tables, allocate
from ..kernel import Operands, Portion, Setting, TunedKernel, Unsupported
from .kernels.arguments import LANES
from .transposing import transpose

Axis = tuple[int, int]  # a size, and the step from one index to the next

_tables: "weakref.WeakValueDictionary[tuple[Axis, ...], Array]" = weakref.WeakValueDictionary()


class HostKernel(TunedKernel):
    """A float32 kernel that follows the layout in which its first bottom arrives, unless it says otherwise."""

    def __init__(self, op: Any, setting: Setting) -> None:
        super().__init__(op, setting)
        if self.element is not FLOAT32:
            raise Unsupported("its kernel for this layer is for float32")
        self.channels_last = setting.channels_last

    def rows_of(self, shape: Shape, axis: int = 1) -> Format:
        return self.plain.with_channels_last(shape, axis, transpose)

    def activation(self, value: Value) -> Format:
        return self.rows_of(value.shape) if self.channels_last else self.plain

    def inside(self, format: Format, portion: Portion | None) -> Format:
        """Only inference puts the parts of a Concat inside the whole."""
        return format.inside(portion.data) if portion and format.channels_last and not self.setting.backward else format


def floats(count: int) -> Array:
    return allocate(count, Format(False, FLOAT32))


def scratch(io: Operands, count: int) -> Array:
    return io.scratch(count, "float32", gpu=False)


def whole_vectors(count: int) -> int:
    return blocks_for(count, LANES) * LANES


def odd_lines(count: int) -> int:
    """A step that keeps rows aligned, and spreads them over the sets of the cache."""
    return whole_vectors(count) | LANES


def offsets(*axes: Axis) -> Array:
    """Of each index into these axes, the last fastest. Layers with equal tables share one."""
    if (table := _tables.get(axes)) is None:
        table = np.zeros(1, np.int64)
        for size, step in axes:
            table = np.add.outer(table, np.arange(size, dtype=np.int64) * step).ravel()
        _tables[axes] = table
        Tables.bytes_made += table.nbytes
    return table


def steps_of(sizes: Shape, last: int) -> list[int]:
    return [last * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
