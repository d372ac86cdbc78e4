"""Attention as cuBLAS's batched products around a softmax that also scales, masks and drops."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array, Element, Shape
from ...devices.launch import Function, Launch, by_value
from ...errors import OutOfGpuMemoryError
from ..attention import AttentionOperands, Heads
from ..kernel import Operands, Setting, TunedKernel
from .channels import WARP
from .dropout import COUNT, next_mask
from .gemm import Matrix, Products, check_product


def broadcast_strides(shape: Shape) -> list[int]:
    """Of all axes but the last."""
    return [math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for axis in range(len(shape) - 1)]


class AttentionKernel(TunedKernel):
    """A batch of products has one stride, so it goes piece by piece: by sample or by head, whichever are fewer."""

    op: ops.Attention
    note = "cuBLAS's products around our softmax"

    def __init__(self, op: ops.Attention, setting: Setting) -> None:
        super().__init__(op, setting)
        check_product(self.element, *op.scores, 3 * op.heads * op.depth)
        self.channels_last = False
        self._axis = 0 if op.batch <= op.heads else 1  # along which the pieces lie
        self._pieces, self._matrices = sorted((op.batch, op.heads))
        self._pitch = op.keys + -op.keys % self.element.per_pack  # tensor cores want aligned rows

    def _piece(self, heads: Heads, number: int) -> Matrix:
        (*_, steps, depth), strides = heads.shape, heads.strides
        first = heads.buffer[number * strides[self._axis] :]
        return Matrix(first, self.element, steps, depth, gap=strides[2] - depth, stride=strides[1 - self._axis])

    def _scores(self, io: Operands, *elements: Element) -> list[Matrix]:
        op, stride = self.op, self.op.queries * self._pitch
        try:
            arrays = [io.scratch(self._matrices * stride, element.storage) for element in elements]
        except MemoryError:
            size = self._matrices * stride * sum(element.size for element in elements)
            raise OutOfGpuMemoryError(op.too_long(size)) from None
        gap = self._pitch - op.keys
        return [Matrix(*each, op.queries, op.keys, gap=gap, stride=stride) for each in zip(arrays, elements)]

    def _rows(self, name: str, number: int, drawn: Array, *arguments: Any) -> Launch:
        op, dropout = self.op, self.op.dropout or ops.Dropout(0, 1.0)
        matrices = (number, op.heads) if self._axis else (number * op.heads, 1)
        piece = *op.scores[1:], self._pitch, *matrices, op.causal, *broadcast_strides(op.mask or op.scores)
        settings = by_value([*piece, dropout.threshold], np.int64), op.depth**-0.5, dropout.factor, drawn
        function = Function(__file__, name, self.element, bool(op.dropout))
        return function.over(self._matrices * op.queries * WARP, *settings, *arguments)

    def forward(self, io: Operands) -> list[Launch]:
        given, (scores, shares) = AttentionOperands(self, io), self._scores(io, self.element.wide, self.element)
        operands = *given.inputs(), given.like_top(io.write(io.top[0].data, self.plain))
        log_sums = io.write(io.saved[0].data, self.wide) if self.setting.backward else None
        count, drawn = next_mask(io) if self.op.dropout else (None, None)
        arrays = given.mask(), scores.array, shares.array, log_sums
        multiply, launches = Products(io, self.setting.tf32).multiply, [count] if count else []
        for number in range(self._pieces):
            q, k, v, y = (self._piece(heads, number) for heads in operands)
            launches += [
                multiply(q, k.T, scores, batch=self._matrices),
                self._rows("attention_shares", number, drawn, *arrays, self.op.BLIND),
                multiply(shares, v, y, batch=self._matrices),
            ]
        return launches

    def backward(self, io: Operands) -> list[Launch]:
        given, work = AttentionOperands(self, io), self._scores(io, *[self.element.wide, self.element] * 2)
        operands, gradients = (*given.inputs(), given.like_top(io.read(io.top[0].diff, self.plain))), given.gradients()
        drawn = io.read(io.saved[1].data, COUNT) if self.op.dropout else None
        (scores, shares, of_shares, of_scores), arrays = work, (given.mask(), *(matrix.array for matrix in work))
        multiply, launches = Products(io, self.setting.tf32).multiply, []
        for number in range(self._pieces):
            q, k, v, dy = (self._piece(heads, number) for heads in operands)
            launches += [
                multiply(q, k.T, scores, batch=self._matrices),
                multiply(dy, v.T, of_shares, batch=self._matrices),
                self._rows("attention_slopes", number, drawn, *arrays),
            ]
            for factors, target in zip([(of_scores, k), (of_scores.T, q), (shares.T, dy)], gradients):
                launches += [multiply(*factors, self._piece(target, number), batch=self._matrices)] if target else []
        return launches
