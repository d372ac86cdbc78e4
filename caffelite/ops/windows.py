"""Convolutions, matrix products, and what else works on a picture's neighbourhoods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from ..devices.formats import Array, Shape
from .base import Op
from .scores import Labels
from .values import Epilogue

_NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes."""

    input: Shape
    output: Shape
    kernel: Shape
    pad: Shape
    stride: Shape
    dilation: Shape


@dataclass(frozen=True)
class Conv(Op):
    """`transposed` is a deconvolution: the bottom is this convolution's output, and the top its input."""

    batch: int
    channels: int
    filters: int
    groups: int
    window: Window
    transposed: bool = False
    biased: bool = False
    epilogue: Epilogue = _NO_EPILOGUE


@dataclass(frozen=True)
class Gemm(Op):
    rows: int
    inputs: int
    outputs: int
    transposed: bool  # the weights are (inputs, outputs), not (outputs, inputs)
    biased: bool = False
    epilogue: Epilogue = _NO_EPILOGUE


@dataclass(frozen=True)
class ProjectedLoss(Op):
    """A Gemm and then a SoftmaxLoss on labels, a chunk of rows at a time, so that the logits never exist whole.

    Saves the divisor, and the gradients of the undivided loss for x, the weights and the bias: finding those in
    the backward pass would take a fourth matrix product.
    """

    gemm: Gemm
    labels: Labels
    divisor: float | None

    def chunks(self, most_logits: int) -> list[range]:
        """Chunks are about equal, tall enough for an efficient product, and start at multiples of 8 to stay aligned."""
        count = -(-self.gemm.rows // max(most_logits // self.gemm.outputs // 8 * 8, 64))
        step = max(-(-self.gemm.rows // max(8 * count, 1)) * 8, 64)
        return [range(first, min(first + step, self.gemm.rows)) for first in range(0, self.gemm.rows, step)]


@dataclass(frozen=True)
class Pool(Op):
    """MAX saves each winner's position within its window."""

    method: Literal["MAX", "AVE"]
    planes: Shape  # num and channels
    window: Window


@dataclass(frozen=True)
class MaskedPool(Pool):
    """MAX, with a second top for each winner's position in its plane."""


@dataclass(frozen=True)
class Unpool(Op):
    """Each value goes to the place in its plane that the second bottom names. Of two for one place, the last stays."""

    shape: Shape
    size: Shape  # of the top's planes
    settings: str  # those that set the size

    def complaint(self, place: float) -> str:
        return (
            f"the mask holds {place:.9g}, which is no place in a plane of {self.size[0]} x {self.size[1]}; "
            f"the top must have the size of the Pooling layer's bottom (see {self.settings})"
        )


@dataclass(frozen=True)
class Resample(Op):
    """Each plane is multiplied by a banded matrix down, and by another across."""

    shape: Shape
    size: Shape  # of the top's planes
    terms: Callable[[int], tuple[Array, Array, Array]]  # on axis 0 or 1 of a plane: outputs, their inputs, and weights


@dataclass(frozen=True)
class RegionPool(Op):
    """Pooling over a grid of bins in each ROI of the second bottom. The methods are those of the three layers."""

    method: Literal["MAX", "POSITION_SENSITIVE", "ALIGN"]
    shape: Shape
    result: Shape
    scale: float
    samples: int = 0  # of ALIGN, along a bin's side; 0 is one for each cell

    FARTHEST: ClassVar[int] = 2**31  # the forks keep corners in ints

    def complaint(self, at: int, roi: Array) -> str:
        return (
            f"ROI {at} is ({', '.join(f'{value:g}' for value in roi.tolist())}); it needs the index of one of "
            f"the {self.shape[0]} images, then four finite corners below {self.FARTHEST}"
        )
