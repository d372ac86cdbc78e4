"""ArrayLayer, which the built-in layers and users' are made from, and what the built-in ones share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..blob import Blob, BlobVec, Value, value_of
from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..layer import Blobs, Layer
from ..ops import Op
from ..proto import caffe_pb2
from .fillers import check_filler, fill

ANY = 2**31


@dataclass(frozen=True)
class Traits:
    """What the plan must know about a layer. The defaults are safe for any layer."""

    bottoms: tuple[int, int] = (0, ANY)  # the fewest and the most
    tops: tuple[int, int] = (0, ANY)
    backward_reads: Literal["bottom", "top", "both", "neither"] = "both"  # whose data
    overwrites: bool = False  # the first top's data and diff may be the memory of the first bottom's
    labels: tuple[int, ...] = ()  # bottoms that hold indices: they get no gradient and are never narrowed
    shape_only: tuple[int, ...] = ()  # bottoms whose values are never read, and which get no gradient
    tops_with_gradient: int = ANY  # backward ignores the diffs of later tops
    is_loss: bool = False  # the first top is added if missing, and has loss weight 1 by default
    statistics: Literal["none", "read", "updated"] = "none"  # the parameters are running sums, not learnt
    learnt: tuple[int, ...] = ()  # the parameters that are learnt all the same, beside statistics
    role: Literal["compute", "input", "fork"] = "compute"  # an input's tops are the user's; a fork's are its bottom
    moves: bool = False  # it only copies or picks values, and counts no FLOPs
    row_axis: int = 0  # in the tops of a layer that is not planned, the axis whose size follows from the data
    # A layer that is not planned gets the blobs themselves, as a user's layer does, and `forward` may reshape its tops.
    # "host" runs in NumPy in any mode; "either" looks at `on_gpu`. Both cut the pass in two.
    placement: Literal["planned", "host", "either"] = "planned"

    def __post_init__(self) -> None:
        if self.backward_reads not in ("bottom", "top", "both", "neither"):
            raise ValueError(f"backward_reads is {self.backward_reads!r}; it must be bottom, top, both or neither")
        for name, counts in ("bottoms", self.bottoms), ("tops", self.tops):
            if np.shape(counts) != (2,):
                raise ValueError(f"{name} is {counts!r}; it must be a pair, the fewest and the most")

    def is_statistic(self, parameter: int) -> bool:
        return self.statistics != "none" and parameter not in self.learnt


class ArrayLayer(Layer):
    """A layer whose `forward` and `backward` are written against `self.xp`, so that it runs on the CPU and the GPU.

    During those calls `self.xp` is NumPy or CuPy, and so are the `data` and `diff` of the bottoms, the tops,
    `self.blobs` and `self.saved`. Shapes may depend on the bottoms' shapes, but not on their values.
    """

    traits = Traits()
    xp: Any = np
    learns: Sequence[bool] = ()  # which parameters need a gradient
    saved: Blobs = ()  # from `save_for_backward`; empty in a forward pass that no backward pass will follow

    # Internal, between the package and the built-in layers. Some of those also have `adopt`, for weights as forks store
    # them, and `make_up_indices`, which fills a labels bottom with valid values for a check.
    # A bottom's shape changes with every batch. The layer gets a stage of its own, so that no other is bound again,
    # and its plain maths is for NumPy alone.
    runs_apart: bool
    has_prelude: bool  # it is not planned, but a GPU's kernel can fill its saved values in the stage before it
    exports_one_size: bool  # its `onnx` holds the picture's height and width
    settings_field: str  # the block of the schema that `settings` is
    fills: bool  # whether the fillers run
    on_gpu: bool  # for the placement "either"
    offered_kernel: Any  # for a layer that is not planned: what its engine offers for its op, if anything
    carried: Blobs  # in `forward`: what lasts from one pass to the next
    saved_values: Sequence[Value]
    carried_values: Sequence[Value]
    bound_blobs: BlobVec | None

    @property
    def blobs(self) -> BlobVec:
        bound = vars(self).get("bound_blobs")
        return super().blobs if bound is None else bound

    @blobs.setter
    def blobs(self, blobs: Blobs) -> None:
        self.blobs[:] = blobs

    def add_param(self, shape: Shape, filler: Any = None, default: float = 0.0) -> None:
        """In `setup`: add a parameter, filled by a FillerParameter or else with `default`."""
        self.blobs.add_blob(shape)
        filler = caffe_pb2.FillerParameter(value=default) if filler is None else filler
        check_filler(filler, shape)
        np.empty(shape, self.blobs.element.storage)  # fails now, under this layer's name, if it could never be held
        if self.fills and (filler.type != "constant" or filler.value):  # untouched zeros take no memory
            fill(self.blobs[-1].data, filler)

    def save_for_backward(self, *shapes: Shape) -> None:
        """In `reshape`: ask for blobs that `forward` writes and `backward` reads, as `self.saved` or `io.saved`."""
        self.saved_values = self.saved_values or [Value(self.blobs.element) for _ in shapes]
        for value, shape in zip(self.saved_values, shapes):
            value.reshape(tuple(shape))

    def op(self) -> Op | None:
        """How engines may run this layer at its current shapes, or None if only the plain maths can."""
        return None

    def flops(self, bottom: Blobs, top: Blobs) -> int | None:
        """Of a forward pass, where a multiply-add is two. None counts one for each value of the largest blob."""
        return None

    def onnx(self, *bottom: Any) -> Any:
        """The top or tops, as expressions in the bottoms' ONNX tensors. None if it cannot be exported."""
        return None


def peek(blob: Blob) -> Array:
    """For layers that are not planned: a blob's data on the host, to read only. The GPU's copy stays up to date."""
    return value_of(blob).data.peek().reshape(blob.shape)


def canonical_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ModelError(f"axis {axis} is out of range for a bottom of shape {shape}")
    return axis % len(shape)


def class_axis(settings: Any, shape: Shape) -> int:
    """The `axis` setting, which for a vector defaults to 0."""
    return canonical_axis(0 if len(shape) == 1 and not settings.HasField("axis") else settings.axis, shape)


def positive(name: str, value: int) -> int:
    if value <= 0:
        raise ModelError(f"{name} must be set and above 0, not {value}")
    return value


def image_shape(blob: Blob) -> Shape:
    if len(blob.shape) != 4 or not all(blob.shape[2:]):
        raise ModelError(f"needs a bottom of shape (num, channels, height, width), not {blob.shape}")
    return blob.shape


def sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def same_shapes(bottom: Blobs) -> Shape:
    if any(blob.shape != bottom[0].shape for blob in bottom):
        raise ModelError(f"all bottoms must have one shape, not {', '.join(str(blob.shape) for blob in bottom)}")
    return bottom[0].shape
