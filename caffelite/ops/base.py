"""What every op derives from."""

from dataclasses import dataclass

from ..devices.formats import Extent, Shape


@dataclass(frozen=True)
class Op:
    pass


@dataclass(frozen=True)
class AxisOp(Op):
    """An op that sees its first bottom as (outer, channels, inner)."""

    shape: Shape
    axis: int

    @property
    def extent(self) -> Extent:
        return Extent.around(self.shape, self.axis)
