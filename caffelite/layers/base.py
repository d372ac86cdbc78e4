"""What the built-in layers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..blob import Blob, Value
from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..layer import Blobs, Layer
from ..ops import Op
from ..proto import caffe_pb2
from ..proto.blobs import StoredBlob
from ..proto.schema import enum_name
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
    # A layer that is not planned gets the blobs themselves, as a user's layer does, and `forward` may reshape its tops.
    # "host" runs in NumPy in any mode; "either" looks at `_on_gpu`. Both cut the pass in two.
    placement: Literal["planned", "host", "either"] = "planned"

    def is_statistic(self, parameter: int) -> bool:
        return self.statistics != "none" and parameter not in self.learnt


class BuiltinLayer(Layer):
    """A layer whose `forward` and `backward` are written against `self._xp`, which is NumPy or CuPy.

    During those calls the blobs' `data` and `diff` are arrays of that module, and so are those of `self._params`
    (the parameters), `self._state` (the saved values; empty if no backward pass will follow) and, in `forward`,
    `self._memory` (the carried values, which last from one forward pass to the next).
    """

    _traits: Traits
    _settings_field = ""  # the LayerParameter field that holds this type's settings
    _xp: Any = np
    _on_gpu = False  # for the placement "either"
    _fills = True  # whether the fillers run
    _kernel: Any = None  # for a layer that is not planned: what its engine offers for its op, if anything
    _params: Blobs = ()
    _state: Blobs = ()
    _memory: Blobs = ()
    _learns: Sequence[bool] = ()  # which parameters need a gradient
    _saved: Sequence[Value] = ()
    _carried: Sequence[Value] = ()

    def _op(self) -> Op | None:
        """How engines may run this layer at its current shapes, or None if only the plain maths can."""
        return None

    @property
    def _settings(self) -> Any:
        return getattr(self.layer_param, self._settings_field)

    def _nested_engine(self) -> str:
        """BVLC's spelling, as in `softmax_param { engine: CUDNN }`."""
        if self._settings_field and "engine" in self._settings.DESCRIPTOR.fields_by_name:
            return enum_name(self._settings, "engine")
        return "DEFAULT"

    def _add_param(self, shape: Shape, filler: Any = None, default: float = 0.0) -> None:
        self.blobs.add_blob(shape)
        filler = caffe_pb2.FillerParameter(value=default) if filler is None else filler
        check_filler(filler, shape)
        np.empty(shape, self.blobs._element.storage)  # fails now, under this layer's name, if it could never be held
        if self._fills and (filler.type != "constant" or filler.value):  # untouched zeros take no memory
            fill(self.blobs[-1].data, filler)

    def _adopt(self, stored: Sequence[StoredBlob | None]) -> Sequence[StoredBlob | None]:
        """A weight file's blobs as this layer's parameters, for a layer that forks store in other ways."""
        return stored

    def _save_for_backward(self, *shapes: Shape) -> None:
        self._saved = self._saved or [Value(self.blobs._element) for _ in shapes]
        for value, shape in zip(self._saved, shapes):
            value.reshape(shape)


def peek(blob: Blob) -> Array:
    """For layers that are not planned: a blob's data on the host, to read only. The GPU's copy stays up to date."""
    return blob._value.data.peek().reshape(blob.shape)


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
