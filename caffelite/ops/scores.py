"""The softmax family, the other losses, and what ranks scores."""

from dataclasses import dataclass
from typing import Literal

from ..devices.formats import Shape
from .base import AxisOp, Op


@dataclass(frozen=True)
class Softmax(AxisOp):
    algorithm: Literal["FAST", "ACCURATE", "LOG"]


@dataclass(frozen=True)
class Labels:
    """Targets given as one class index for each distribution."""

    classes: int
    ignored: int | None = None
    smoothing: float = 0.0  # this share of each target is spread evenly over the classes
    class_weights: tuple[float, ...] = ()  # factors on the targets, after smoothing
    noun: str = "label"
    settings: str = ""  # the block of the layer's settings that takes an ignore_label, if any does

    def complaint(self, label: float) -> str:
        text = f"{self.noun} {label:.9g} is not a whole number from 0 to {self.classes - 1}"
        if self.ignored is not None:
            return f"{text} or the ignore_label {self.ignored}"
        if self.settings and float(label).is_integer():
            return f"{text}; if it marks what should not count, add {self.settings} {{ ignore_label: {label:.0f} }}"
        return text


@dataclass(frozen=True)
class SoftmaxLoss(AxisOp):
    """-sum(t * log p) / divisor, for targets t in the second bottom. Saves the divisor, and statistics.

    Those are optional: a pair for each distribution, after a first pair that starts with 0 if the engine left none.
    The "divergence" adds t * log t, and counts only t > 0. A second top takes the probabilities.
    """

    targets: Labels | Literal["dense", "divergence"]
    divisor: float | None  # None: the number of labels that are not ignored, or 1
    from_logits: bool = True  # log p is log_softmax(x); otherwise it is x itself


@dataclass(frozen=True)
class Accuracy(AxisOp):
    labels: Labels
    top_k: int


@dataclass(frozen=True)
class PointwiseLoss(Op):
    """The sum of a term for each x in the first bottom and its target t in the second, over a divisor.

    SQUARE, ABSOLUTE and SMOOTH are of x - t. SMOOTH may have weights on that, and on the term, as two more bottoms.
    For the hinges and LOG, the second bottom has one of the `labels` for each item.
    """

    term: Literal["SQUARE", "ABSOLUTE", "SMOOTH", "LOGISTIC", "HINGE", "SQUARED_HINGE", "LOG"]
    shape: Shape  # that all the bottoms share, or else flat
    divisor: float | None  # None: the number of targets that are not ignored, or 1
    constant: float = 0.0  # SMOOTH's steepness, or the least x that LOG counts
    ignored: int | None = None
    labels: Labels | None = None
    balanced: int = 0  # of LOGISTIC: in each of so many items, a target of 0 or 1 has the other's share as its weight

    @staticmethod
    def unbalanced(target: float) -> str:
        return (
            f"class_balanced needs targets of 0 and 1, not {target:g}; "
            "pass edge maps of 0 to 255 through a Threshold layer with `threshold: 127.5`"
        )


@dataclass(frozen=True)
class Largest(AxisOp):
    """For each outer and inner index: the positions of the `count` largest values, those values, or one then the other.

    NaN is the largest value, and a tie goes to the last.
    """

    count: int
    positions: bool
    values: bool


@dataclass(frozen=True)
class Total(Op):
    """The factor times the sum of a term of each value, over every axis from `axis` on."""

    shape: Shape
    axis: int
    term: Literal["VALUE", "ABSOLUTE", "SQUARE"]
    factor: float
