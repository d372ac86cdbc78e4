"""Functions of each value, and the normalisations."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..devices.formats import Shape
from .base import AxisOp, Op


@dataclass(frozen=True)
class Norm(AxisOp):
    """Batch normalisation. Saves 1 / deviation, and the mean."""

    batch_statistics: bool
    decay: float
    epsilon: float


@dataclass(frozen=True)
class Scale(AxisOp):
    """A learnt factor, and optionally a bias, for each channel."""


@dataclass(frozen=True)
class StoredNorm(AxisOp):
    """Batch normalisation whose parameters are a factor, a bias, and the mean and variance that it uses."""

    epsilon: float


@dataclass(frozen=True)
class PReLU(AxisOp):
    """A learnt negative slope for each channel."""


@dataclass(frozen=True)
class Pointwise(Op):
    """A function whose gradient follows from its output."""

    function: Literal["ReLU", "ReLU6", "TanH", "Sigmoid"]
    slope: float = 0.0


@dataclass(frozen=True)
class Function(Op):
    """A function of one value, whose gradient follows from its input. Its name is its layer's, with these constants:

    Affine, Square, Power: a * x + b, to the power 1, 2 or c. Exp: exp(a * x + b). Log: c * log(a * x + b).
    Clip: from a to b. The ReLUs, ELU, Swish and Threshold have their one setting in a. TanhGELU approximates GELU.
    """

    name: str
    a: float = 0.0
    b: float = 0.0
    c: float = 0.0


@dataclass(frozen=True)
class Composition(Op):
    """One function after another. If it is `gated`, the input multiplies the result."""

    functions: tuple[Function, ...]
    gated: bool = False


@dataclass(frozen=True)
class Epilogue:
    """Layers that a kernel does on the way, in this order. Their channel axis is 1.

    Their parameters and saved values are in the operands' `parts`, under these names. If a backward pass may follow,
    the activation is no PReLU, and after a Conv or Gemm it is all there is.
    """

    norm: Norm | None = None  # uses the batch's statistics only in a Chain
    scale: bool = False
    add: bool = False  # the second bottom
    activation: Pointwise | PReLU | None = None  # ReLU, ReLU6 or PReLU
    fork: bool = False  # there are two tops, which share their data; backward sums their diffs


@dataclass(frozen=True)
class Chain(AxisOp):
    """An Epilogue by itself. Its backward pass may read the first bottom, and the top if there is an activation."""

    epilogue: Epilogue


@dataclass(frozen=True)
class Maximum(Op):
    """Of two bottoms, element by element. A tie goes to the second."""


@dataclass(frozen=True)
class Sum(Op):
    coefficients: tuple[float, ...]


@dataclass(frozen=True)
class Product(Op):
    """Of two bottoms, element by element."""


class Operand(NamedTuple):
    learnt: bool  # it is among the parameters, or else among the bottoms
    at: int


@dataclass(frozen=True)
class Broadcast(Op):
    """y = activation(x * factor + bias + addend), where x and the addend are bottoms of this shape.

    The factor and the bias span `axes` of its axes, from `axis` on. If it is `gated` the factor passes through a
    sigmoid first. With that or an activation, no backward pass follows.
    """

    shape: Shape
    axis: int
    axes: int
    factor: Operand | None = None
    bias: Operand | None = None
    x: int = 0
    addend: int | None = None
    gated: bool = False
    activation: Pointwise | None = None  # ReLU or ReLU6


@dataclass(frozen=True)
class Standardise(Op):
    """y = scale * u / (sqrt(sum(u ** 2) + epsilon) + margin) over each set of values. Any parameter is the scale.

    If it is `centred`, u is x less its mean, and the sum is a mean too. Otherwise u is x.
    """

    shape: Shape
    over: Literal["item", "plane", "pixel"]
    centred: bool
    divides: bool = True
    epsilon: float = 0.0
    margin: float = 0.0


@dataclass(frozen=True)
class LRN(AxisOp):
    """y = x * (k + alpha / size * sum(x ** 2 over `size` channels)) ** -beta."""

    size: int
    alpha: float
    beta: float
    k: float


@dataclass(frozen=True)
class PlaneLRN(Op):
    """y = x * (1 + weight * sum(x ** 2 over a square of side `size`)) ** -beta."""

    shape: Shape
    size: int
    weight: float
    beta: float


@dataclass(frozen=True)
class Dropout(Op):
    """Carries the process's count of masks, and saves it to draw the same mask again. See `randomness.mask_bits`."""

    threshold: int  # a value stays if its 16 random bits reach this
    factor: float  # on the values that stay
