"""Attention as an engine's products around its softmax. The masks between them are NumPy's or CuPy's work."""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..devices import cuda
from ..devices.formats import FLOAT64, Array, Format
from ..devices.launch import Launch
from ..process.randomness import mask_bits
from .kernel import Kernel, Operands, Setting


class Matrices(NamedTuple):
    buffer: Array  # flat, and whole
    view: Array  # of its start, as (batch, heads, rows, columns)

    @property
    def transposed(self) -> "Matrices":
        return Matrices(self.buffer, self.view.swapaxes(2, 3))


class StagedAttentionKernel(Kernel):
    op: ops.Attention

    def __init__(self, op: ops.Attention, setting: Setting) -> None:
        super().__init__(op, setting)
        self.softmax = ops.Softmax((op.batch * op.heads * op.queries, op.keys), 1, "ACCURATE")
        self.xp: Any = cuda.cupy() if self.gpu else np

    def _product(self, io: Operands, a: Matrices, b: Matrices, out: Matrices) -> list[Launch]:
        raise NotImplementedError

    def _softmax(self, io: Operands, x: Array, y: Array) -> list[Launch]:
        raise NotImplementedError

    def _softmax_back(self, io: Operands, y: Array, dy: Array, dx: Array) -> list[Launch]:
        raise NotImplementedError

    def _fill(self, values: Array, fill: float, where: Array) -> None:
        values[...] = self.xp.where(where, fill, values)

    def _by_head(self, buffer: Array, count: int) -> Matrices:
        return Matrices(buffer, self.op.by_head(buffer[:count]))

    def _inputs(self, io: Operands) -> list[Matrices]:
        return [self._by_head(io.read(value.data, self.plain), value.count) for value in io.bottom[:3]]

    def _scores(self, io: Operands) -> Matrices:
        buffer = io.scratch(count := math.prod(self.op.scores), np.dtype(self.element.storage).name)
        return Matrices(buffer, buffer[:count].reshape(self.op.scores))

    def _probabilities(self, io: Operands, q: Matrices, k: Matrices, work: Matrices, out: Matrices) -> list[Launch]:
        op, xp = self.op, self.xp
        mask = io.read(io.bottom[3].data, self.plain)[: io.bottom[3].count].reshape(op.mask) if op.mask else None

        def hide(values: Array, fill: float) -> None:
            if op.causal:
                self._fill(values, fill, xp.arange(op.keys) > xp.arange(op.queries)[:, None])
            if mask is not None:
                self._fill(values, fill, mask == 0)

        return [
            *self._product(io, q, k.transposed, work),
            lambda: xp.multiply(work.view, op.depth**-0.5, out=work.view),
            lambda: hide(work.view, -math.inf),
            *self._softmax(io, work.buffer, out.buffer),
            *[lambda: hide(out.view, 0.0)] * (mask is not None),  # a row with nothing to see is NaN until now
        ]

    def _drop(self, number: Array, x: Matrices, y: Matrices) -> Launch:
        xp, dropout = self.xp, self.op.dropout
        assert dropout

        def launch() -> None:
            stays = mask_bits(xp, number[:1], x.view.size).reshape(self.op.scores) >= dropout.threshold
            xp.multiply(x.view, stays, out=y.view)
            y.view[...] *= dropout.factor

        return launch

    def forward(self, io: Operands) -> list[Launch]:
        (q, k, v), work, shares = self._inputs(io), self._scores(io), self._scores(io)
        launches = self._probabilities(io, q, k, work, shares)
        if self.op.dropout:
            counts = Format(self.gpu, FLOAT64)
            number = io.update(io.carried[0].data, counts)[:1]
            launches += [lambda: self.xp.add(number, 1, out=number), self._drop(number, shares, shares)]
            if self.setting.backward:
                saved = io.write(io.saved[0].data, counts)[:1]
                launches.append(lambda: self.xp.copyto(saved, number))
        y = self._by_head(io.write(io.top[0].data, self.plain), io.top[0].count)
        return launches + self._product(io, shares, v, y)

    def backward(self, io: Operands) -> list[Launch]:
        (q, k, v), work, shares, of_scores = self._inputs(io), self._scores(io), self._scores(io), self._scores(io)
        dy = self._by_head(io.read(io.top[0].diff, self.plain), io.top[0].count)
        number = io.read(io.saved[0].data, Format(self.gpu, FLOAT64)) if self.op.dropout else None

        def gradient(at: int, a: Matrices, b: Matrices) -> list[Launch]:
            if not io.propagate_down[at]:
                return []
            return self._product(io, a, b, self._by_head(io.write(io.bottom[at].diff, self.plain), io.bottom[at].count))

        return [
            *self._probabilities(io, q, k, work, shares),
            *([] if number is None else [self._drop(number, shares, work)]),
            *gradient(2, (shares if number is None else work).transposed, dy),
            *self._product(io, dy, v.transposed, work),
            *([] if number is None else [self._drop(number, work, work)]),
            *self._softmax_back(io, shares.buffer, work.buffer, of_scores.buffer),
            lambda: self.xp.multiply(of_scores.view, self.op.depth**-0.5, out=of_scores.view),
            *gradient(0, of_scores, k),
            *gradient(1, of_scores.transposed, q),
        ]
