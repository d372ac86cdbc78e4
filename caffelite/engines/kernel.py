"""What an engine implements."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..blob import Value
from ..devices import cuda
from ..devices.formats import BFLOAT16, Element, Extent, Format, Within
from ..devices.launch import Launch
from ..errors import ModelError
from ..ops import AxisOp, Op
from .operands import Operands as Operands


class Unsupported(Exception):
    """An engine cannot run an op. The message is the reason, which users see."""


def has_matrix_units(element: Element) -> bool:
    return element is not BFLOAT16 or cuda.chip().capability >= (8, 0)


def check_matrix_units(element: Element) -> None:
    if not has_matrix_units(element):
        raise Unsupported("this GPU has no bfloat16 matrix units")


class Portion(NamedTuple):
    """Where a part of a Concat or a Slice lies in the whole. A kernel that works there saves a copy."""

    data: Within
    diff: Within


@dataclass(frozen=True)
class Setting:
    """What a kernel is made for, beside its op."""

    element: Element  # what the GPU stores activations in
    tf32: bool  # matrix products may round float32 inputs
    channels_last: bool  # how the first bottom arrives
    backward: bool  # a backward pass may follow
    input_gradient: bool = True  # and it reaches a bottom
    deterministic: bool = False  # two runs must give the same bits, so nothing is chosen by timing
    bottom_portions: tuple[Portion | None, ...] = (None,)
    top_portions: tuple[Portion | None, ...] = (None,)
    hands_on: bool = False  # only the next step reads its top, and the memory of both steps is theirs throughout
    gpu: bool = True  # its engine's
    readers: tuple[Op | None, ...] = ()  # of its first top, past any Splits; listed only for bf16 on the CPU
    named: bool = False  # the layer asks for this engine, so its kernel must serve even where another is better

    @property
    def tensor_cores(self) -> bool:
        return self.tf32 or self.element.size < 4

    def convolves_channels_last(self, spatial_axes: int) -> bool:
        """Tensor cores want that. So do our own float32 convolutions, which have two axes."""
        return self.tensor_cores or (self.element.size == 4 and spatial_axes == 2)


class Kernel:
    """One way to run one op at one shape. The constructor raises Unsupported if it cannot.

    `forward` and `backward` do no work. They ask `io` for flat arrays in the format `self.plain`, which is Caffe's
    order in float32 (float64 in an fp64 net), and return launches: functions of no arguments that do the work on them.
    """

    replayable = False  # true if its launches neither allocate nor wait, so that a CUDA graph can hold them
    by_default = True  # otherwise it runs only where its engine is named
    cost: float | None = None  # the measured milliseconds of its passes, by which engines are compared
    note = ""  # for `net.explain()`

    def __init__(self, op: Any, setting: Setting) -> None:
        self.op, self.setting, self.gpu = op, setting, setting.gpu
        self.channels_last = False
        self.element = setting.element.wide
        self.plain = Format(self.gpu, self.element)

    def forward(self, io: Operands) -> list[Launch]:
        raise ModelError(f"{type(self).__name__} defines no forward pass")

    def backward(self, io: Operands) -> list[Launch]:
        raise NotImplementedError


class TunedKernel(Kernel):
    """One that takes padded buffers and, on the GPU, the narrow types and the layout in which its bottom arrives."""

    replayable = True

    def __init__(self, op: Any, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = setting.channels_last and self.gpu
        self.element = setting.element if self.gpu else setting.element.wide
        self.plain, self.wide = Format(self.gpu, self.element), self.plain

    def activation(self, value: Value) -> Format:
        return self.plain.with_channels_last(value.shape) if self.channels_last else self.plain

    def placed(self, value: Value, portion: Portion | None) -> tuple[Format, Format]:
        """The formats of its data and its diff."""
        format = self.activation(value)
        return (format.inside(portion.data), format.inside(portion.diff)) if portion else (format, format)


class AxisKernel(TunedKernel):
    """A kernel over (outer, channels, inner). To it, channels-last data is simply more rows."""

    def __init__(self, op: AxisOp, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = self.channels_last and op.axis == 1
        self.format = self.plain.with_channels_last(op.shape) if self.channels_last else self.plain
        self.extent: Extent = op.extent.as_rows() if self.channels_last else op.extent
