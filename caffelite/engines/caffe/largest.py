"""ArgMax, from either layout. Its top is wide, since it holds indices."""

from ... import ops
from ...devices.launch import THREADS, Function, Launch, blocks_for
from ..kernel import AxisKernel, Operands, Setting, Unsupported
from .teams import team_size

_MOST_RESULTS = 256  # it looks through all the values for each
_PLENTY = 1 << 14  # searches side by side, which keep the GPU busy with a thread each


class LargestKernel(AxisKernel):
    op: ops.Largest

    def __init__(self, op: ops.Largest, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.count > _MOST_RESULTS or op.extent.channels >= 2**31:
            raise Unsupported(f"it needs top_k up to {_MOST_RESULTS}, and under 2 ** 31 candidates")
        self.channels_last = False

    def forward(self, io: Operands) -> list[Launch]:
        op, (outer, channels, inner) = self.op, self.op.extent
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.wide)
        results = y if op.positions else None, y[op.positions * op.count * inner :] if op.values else None
        team = team_size(outer * inner, channels) if self.extent.inner == 1 or outer * inner < _PLENTY else 1
        sizes = outer * inner, channels, inner, op.count, (op.positions + op.values) * op.count, team
        function = Function(__file__, "largest", self.element, self.extent.inner == 1)
        return [function.bind(blocks_for(outer * inner * team), THREADS, *sizes, x, *results)]
