"""What the engines' ProjectedLoss kernels share: the gradients are found in the forward pass, and scaled later."""

from collections.abc import Iterator
from typing import NamedTuple

from .. import ops
from ..devices.formats import Array, Format
from .kernel import Operands, Setting, TunedKernel


class SavedGradient(NamedTuple):
    size: int
    format: Format
    values: Array
    diff: Array
    add: bool


class ProjectedKernel(TunedKernel):
    op: ops.ProjectedLoss

    def __init__(self, op: ops.ProjectedLoss, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False
        self._formats = self.plain, self.wide, self.wide  # of x, the weights and the bias

    def _wanted(self, io: Operands) -> list[bool]:
        return [self.setting.backward and wanted for wanted in (io.propagate_down[0], *io.learns, False)[:3]]

    def gradients_to_save(self, io: Operands) -> list[Array]:
        """For x, the weights and the bias; None for one that nobody needs."""
        wanted = zip(io.saved[1:], self._formats, self._wanted(io))
        return [io.write(value.data, format) if needed else None for value, format, needed in wanted]

    def saved_gradients(self, io: Operands) -> Iterator[SavedGradient]:
        for at, (value, format, needed) in enumerate(zip(io.saved[1:], self._formats, self._wanted(io))):
            if needed:
                diff = io.gradient(at - 1, format) if at else io.write(io.bottom[0].diff, format)
                count = (io.params[at - 1] if at else io.bottom[0]).count
                yield SavedGradient(count, format, io.read(value.data, format), diff, add=at > 0)
