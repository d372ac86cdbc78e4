"""Ops that compute nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..devices.formats import Array, Shape
from .base import AxisOp, Op


@dataclass(frozen=True)
class Fork(Op):
    """The tops share the bottom's data, and backward sums their diffs."""

    reshapes: bool = False


class Cut(NamedTuple):
    """Places along one axis. A step of 0 repeats one."""

    size: int
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class Rearrange(Op):
    """The first bottom is seen in the shape `view`. Each axis is cut, and then they are put in the `order`."""

    shape: Shape
    result: Shape
    view: Shape
    cuts: tuple[Cut, ...]
    order: Shape

    @classmethod
    def sliced(cls, shape: Shape, slices: tuple[slice, ...]) -> "Rearrange":
        """For x[slices]."""
        spans = [range(size)[part] for size, part in zip(shape, slices + (slice(None),) * len(shape))]
        cuts = tuple(Cut(len(span), span.start, span.step) for span in spans)
        return cls(shape, tuple(map(len, spans)), shape, cuts, tuple(range(len(shape))))


@dataclass(frozen=True)
class Join(AxisOp):
    """`shape` is the whole, which is the top of a Concat and the bottom of a Slice."""

    sizes: tuple[int, ...]  # of the parts, along the axis
    slices: bool


@dataclass(frozen=True)
class Constant(Op):
    """The top follows from the present shapes alone."""

    values: Callable[[], Array]


@dataclass(frozen=True)
class ChannelsLast(Op):
    """The top is the bottom, of this shape, with axis 1 moved to the end."""

    shape: Shape


@dataclass(frozen=True)
class Shuffle(AxisOp):
    """The top takes one channel from each of the bottom's groups in turn."""

    groups: int
