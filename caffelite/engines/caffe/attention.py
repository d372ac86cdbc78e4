"""Attention as CuPy's batched products around the staged softmax."""

from dataclasses import replace

from ...devices.formats import Array
from ...devices.launch import Launch
from ..attention import Matrices, StagedAttentionKernel
from ..kernel import Operands
from .softmax import StagedSoftmaxKernel


class AttentionKernel(StagedAttentionKernel):
    """CuPy's products allocate, so no CUDA graph can hold it. It computes in the wide type."""

    note = "CuPy's products around our softmax, outside CUDA graphs"

    def _product(self, io: Operands, a: Matrices, b: Matrices, out: Matrices) -> list[Launch]:
        def launch() -> None:
            out.view[...] = a.view @ b.view

        return [launch]

    def _staged(self) -> StagedSoftmaxKernel:
        return StagedSoftmaxKernel(self.softmax, replace(self.setting, element=self.element, channels_last=False))

    def _softmax(self, io: Operands, x: Array, y: Array) -> list[Launch]:
        return self._staged().forward_on(io, x, y)

    def _softmax_back(self, io: Operands, y: Array, dy: Array, dx: Array) -> list[Launch]:
        return self._staged().backward_on(io, y, dy, dx)
