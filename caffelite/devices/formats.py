"""Where and how one copy of a tensor is stored."""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .tensor import Tensor

Array = Any  # a NumPy or CuPy array
Shape = tuple[int, ...]
Transposer = Callable[[Array, Array, int, int, int], Callable[[], object]]  # of (source, target, outer, rows, columns)


class Extent(NamedTuple):
    """A shape seen around one axis."""

    outer: int
    channels: int
    inner: int

    @classmethod
    def around(cls, shape: Shape, axis: int, axes: int = 1) -> "Extent":
        return cls(math.prod(shape[:axis]), math.prod(shape[axis : axis + axes]), math.prod(shape[axis + axes :]))

    @property
    def size(self) -> int:
        return self.outer * self.channels * self.inner

    def as_rows(self) -> "Extent":
        """The extent of the same values once the channels are last."""
        return Extent(self.outer * self.inner, self.channels, 1)


class Element(NamedTuple):
    """A number type."""

    name: str
    storage: str  # the NumPy type of its buffers; NumPy has no bfloat16
    cuda: str
    size: int

    @property
    def per_pack(self) -> int:
        """How many fit the widest load that a GPU thread can make."""
        return 16 // self.size

    @property
    def wide(self) -> "Element":
        """The type of sums, statistics, labels and master weights."""
        return FLOAT64 if self is FLOAT64 else FLOAT32


FLOAT64 = Element("float64", "float64", "double", 8)
FLOAT32 = Element("float32", "float32", "float", 4)
FLOAT16 = Element("float16", "float16", "Half", 2)
BFLOAT16 = Element("bfloat16", "uint16", "BFloat16", 2)

BYTE = Element("byte", "int8", "signed char", 1)

PRECISIONS = {"fp32": FLOAT32, "fp64": FLOAT64, "tf32": FLOAT32, "bf16": BFLOAT16, "fp16": FLOAT16}


class Within(NamedTuple):
    """A place among the channels of a wider tensor's channels-last copy."""

    reference: "weakref.ref[Tensor]"  # weak, since kernels that wait for the garbage collector hold formats
    channels: int  # of the whole
    first: int

    @property
    def whole(self) -> "Tensor":
        tensor = self.reference()
        assert tensor, "its net holds it"
        return tensor


class Format(NamedTuple):
    gpu: bool
    element: Element
    channels_last: Extent | None = None  # if set, values lie in the order (outer, inner, channels)
    within: Within | None = None
    transposer: Transposer | None = None  # on the host, a faster way than NumPy's to and from this layout

    def inside(self, within: Within | None) -> "Format":
        return self._replace(within=within)

    @property
    def gap(self) -> int:
        """How many values of other tensors lie between one pixel's channels and the next's."""
        return self.within.channels - self.channels_last.channels if self.within and self.channels_last else 0

    def with_channels_last(self, shape: Shape, axis: int = 1, transposer: Transposer | None = None) -> "Format":
        """Where the two orders coincide the format stays plain, so that nothing is converted."""
        extent = Extent.around(shape, axis)
        if extent.channels > 1 and extent.inner > 1:
            return self._replace(channels_last=extent, transposer=transposer)
        return self._replace(channels_last=None, transposer=None)
