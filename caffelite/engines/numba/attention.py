"""Attention on the engine's products and softmax: a product for each sample, whose groups are the heads."""

import math
from typing import NamedTuple

import numpy as np

from ... import ops
from ...devices.formats import FLOAT64, Array, Extent, Format
from ...devices.launch import Launch
from ...errors import OutOfMemoryError
from ...process.randomness import mask_bits
from ..attention import AttentionOperands, Heads
from ..kernel import Operands, Setting
from .base import HostKernel, offsets, scratch
from .kernels.job import DENSE, SOFTMAX, SOFTMAX_GRADIENT, Job
from .products import Left, Result, multiply, pack, packed, packed_size
from .walk import Walk

_COUNT = Format(False, FLOAT64)


class Matrices(NamedTuple):
    buffer: Array  # flat, and whole
    view: Array  # of its start, as (batch, heads, rows, columns)

    @property
    def transposed(self) -> "Matrices":
        return Matrices(self.buffer, self.view.swapaxes(2, 3))


def _steps(matrices: Matrices) -> list[int]:
    return [stride // matrices.view.itemsize for stride in matrices.view.strides]


class AttentionKernel(HostKernel):
    op: ops.Attention

    def __init__(self, op: ops.Attention, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False
        self._rows = Extent(op.batch * op.heads * op.queries, op.keys, 1)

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

    def _by_head(self, heads: Heads) -> Matrices:
        strides = [step * heads.buffer.itemsize for step in heads.strides]
        return Matrices(heads.buffer, np.lib.stride_tricks.as_strided(heads.buffer, heads.shape, strides))

    def _scores(self, io: Operands) -> Matrices:
        try:
            buffer = io.scratch(self._rows.size, "float32")
        except MemoryError:
            raise OutOfMemoryError(self.op.too_long(self._rows.size * self.element.size)) from None
        return Matrices(buffer, buffer[: self._rows.size].reshape(self.op.scores))

    def _probabilities(self, io: Operands, given: AttentionOperands, work: Matrices, out: Matrices) -> list[Launch]:
        """The scores are left in `work`."""
        op, (q, k, _), flat = self.op, map(self._by_head, given.inputs()), given.mask()
        mask = flat[: math.prod(op.mask)].reshape(op.mask) if op.mask else None

        def hide(values: Array, fill: float) -> None:
            if op.causal:
                np.copyto(values, fill, where=np.arange(op.keys) > np.arange(op.queries)[:, None])
            if mask is not None:
                np.copyto(values, fill, where=mask == 0)

        return [
            *self._product(io, q, k.transposed, work),
            lambda: np.multiply(work.view, op.depth**-0.5, out=work.view),
            lambda: hide(work.view, -math.inf),
            Walk(Job(SOFTMAX, has_max=True, log=False), self._rows, work.buffer, output=out.buffer).launch,
            *[lambda: hide(out.view, 0.0)] * (mask is not None),  # a row with nothing to see is NaN until now
        ]

    def _drop(self, number: Array, x: Matrices, y: Matrices) -> Launch:
        dropout = self.op.dropout
        assert dropout

        def launch() -> None:
            stays = mask_bits(np, number[:1], x.view.size).reshape(self.op.scores) >= dropout.threshold
            np.multiply(x.view, stays, out=y.view)
            y.view[...] *= dropout.factor

        return launch

    def forward(self, io: Operands) -> list[Launch]:
        op, given, work, shares = self.op, AttentionOperands(self, io), self._scores(io), self._scores(io)
        launches = self._probabilities(io, given, work, shares)
        if self.setting.backward:
            log_sums = io.write(io.saved[0].data, self.wide)[: self._rows.outer].reshape(op.scores[:3])
            save = np.errstate(all="ignore")(lambda: np.copyto(log_sums, op.log_sums(np, work.view, shares.view)))
            launches.append(save)
        if op.dropout:
            number = io.update(io.carried[0].data, _COUNT)[:1]
            launches += [lambda: np.add(number, 1, out=number), self._drop(number, shares, shares)]
            if self.setting.backward:
                saved = io.write(io.saved[1].data, _COUNT)[:1]
                launches.append(lambda: np.copyto(saved, number))
        v, y = map(self._by_head, (given.inputs()[2], given.like_top(io.write(io.top[0].data, self.plain))))
        return launches + self._product(io, shares, v, y)

    def backward(self, io: Operands) -> list[Launch]:
        given, work, shares, of_scores = AttentionOperands(self, io), *(self._scores(io) for _ in range(3))
        q, k, v, dy = map(self._by_head, (*given.inputs(), given.like_top(io.read(io.top[0].diff, self.plain))))
        (dq, dk, dv), number = given.gradients(), io.read(io.saved[1].data, _COUNT) if self.op.dropout else None
        softmax_back = Job(SOFTMAX_GRADIENT, has_max=False, log=False, targets=DENSE)

        def gradient(a: Matrices, b: Matrices, target: Heads | None) -> list[Launch]:
            return self._product(io, a, b, self._by_head(target)) if target else []

        return [
            *self._probabilities(io, given, work, shares),
            *([] if number is None else [self._drop(number, shares, work)]),
            *gradient((shares if number is None else work).transposed, dy, dv),
            *self._product(io, dy, v.transposed, work),
            *([] if number is None else [self._drop(number, work, work)]),
            Walk(softmax_back, self._rows, shares.buffer, work.buffer, of_scores.buffer).launch,
            lambda: np.multiply(of_scores.view, self.op.depth**-0.5, out=of_scores.view),
            *gradient(of_scores, k, dq),
            *gradient(of_scores.transposed, q, dk),
        ]
