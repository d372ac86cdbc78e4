"""Attention on the engine's products and softmax: a product for each sample, whose groups are the heads."""

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch
from ..attention import Matrices, StagedAttentionKernel
from ..kernel import Operands, Setting
from .base import HostKernel, offsets, scratch
from .kernels.job import DENSE, SOFTMAX, SOFTMAX_GRADIENT, Job
from .products import Left, Result, multiply, pack, packed, packed_size
from .walk import Walk


def _steps(matrices: Matrices) -> list[int]:
    return [stride // matrices.view.itemsize for stride in matrices.view.strides]


class AttentionKernel(StagedAttentionKernel, HostKernel):
    def __init__(self, op: ops.Attention, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False

    def _fill(self, values: Array, fill: float, where: Array) -> None:
        self.xp.copyto(values, fill, where=where)

    def _product(self, io: Operands, a: Matrices, b: Matrices, out: Matrices) -> list[Launch]:
        (batch, heads, rows, depth), columns = a.view.shape, b.view.shape[3]
        of_a, of_b, of_out = _steps(a), _steps(b), _steps(out)
        panels, launches = scratch(io, packed_size(depth, columns, heads)), []
        for sample in range(batch):
            left = Left(a.buffer[sample * of_a[0] :], offsets((rows, of_a[2])), offsets((depth, of_a[3])), of_a[1])
            right = b.buffer[sample * of_b[0] :], offsets((depth, of_b[2])), offsets((columns, of_b[3]))
            result = Result(out.buffer[sample * of_out[0] :], offsets((rows, of_out[2])), of_out[1])
            launches.append(pack(*right, panels, heads, of_b[1]))
            launches.append(multiply(left, packed(panels, depth, columns), result, groups=heads))
        return launches

    def _softmax(self, io: Operands, x: Array, y: Array) -> list[Launch]:
        return [Walk(Job(SOFTMAX, has_max=True, log=False), self.softmax.extent, x, output=y).run]

    def _softmax_back(self, io: Operands, y: Array, dy: Array, dx: Array) -> list[Launch]:
        return [
            Walk(Job(SOFTMAX_GRADIENT, has_max=False, log=False, targets=DENSE), self.softmax.extent, y, dy, dx).run
        ]
