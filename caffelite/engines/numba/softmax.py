"""The softmax family on CPU threads."""

import functools
import math
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch
from ...errors import DataError
from ..kernel import AxisKernel, Operands
from .job import DENSE, DIVERGENCE, INPUT_GRADIENT, LABELS, LOSS, SOFTMAX, SOFTMAX_GRADIENT, TARGET_GRADIENT, Job
from .threads import run_all, split

_SHORTEST_ROW = 64  # a shorter one leaves vector lanes idle, so such rows go side by side instead
_TILE_VALUES = 1 << 15
_NARROWEST_TILE, _WIDEST_TILE = 16, 1024


class _Walk:
    """One job over one blob, split among threads."""

    def __init__(self, kernel: AxisKernel, job: Job, first: Array, labels: ops.Labels | None = None, **arrays: Array) -> None:
        from .reduction import CHUNK, PER_COLUMN, Arguments, Scratch, compiled

        outer, channels, inner = kernel.extent
        along_rows = inner == 1 and channels >= _SHORTEST_ROW
        self._function, self._real = compiled(job, along_rows), first.dtype.type
        weights = np.asarray(labels.class_weights or np.ones(channels), first.dtype) if labels else first
        ignored = math.nan if labels is None or labels.ignored is None else float(labels.ignored)
        second, output, label_values = (arrays.get(name, first) for name in ("second", "output", "label_values"))
        smoothing = labels.smoothing if labels else 0.0
        self._given = Arguments(first, second, output, label_values, weights, ignored, smoothing, channels, inner)
        self._ranges = split(outer * inner, kernel.extent.size)
        width = min(max(_TILE_VALUES // channels // 16 * 16, _NARROWEST_TILE), _WIDEST_TILE, outer * inner)
        tiles = (1, 1, CHUNK) if along_rows else (3, channels, width)
        self._new_scratch = lambda: Scratch(
            np.empty(tiles, first.dtype), np.empty((PER_COLUMN, width), first.dtype), np.empty((3, width)), np.zeros(4)
        )

    def __call__(self, factor: float = 0.0) -> list[Array]:
        """Returns each thread's report."""
        own = [self._new_scratch() for _ in self._ranges]
        call = functools.partial(self._function, self._given)
        run_all([functools.partial(call, scratch, *span, self._real(factor)) for scratch, span in zip(own, self._ranges)])
        return [scratch.report for scratch in own]


class _FamilyKernel(AxisKernel):
    gpu = False
    replayable = False

    def _softmax(self, x: Array, y: Array, log: bool) -> Any:
        return _Walk(self, Job(SOFTMAX, has_max=True, log=log), x, output=y)


class SoftmaxKernel(_FamilyKernel):
    """FAST is computed as ACCURATE."""

    op: ops.Softmax

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        return [self._softmax(x, y, self.op.algorithm == "LOG")]

    def backward(self, io: Operands) -> list[Any]:
        y, dy = io.read(io.top[0].data, self.format), io.read(io.top[0].diff, self.format)
        job = Job(SOFTMAX_GRADIENT, has_max=False, log=self.op.algorithm == "LOG", targets=DENSE)
        return [_Walk(self, job, y, second=dy, output=io.write(io.bottom[0].diff, self.format))]


class SoftmaxLossKernel(_FamilyKernel):
    op: ops.SoftmaxLoss

    def _walk(self, io: Operands, result: int, **arrays: Array) -> _Walk:
        x, targets = (io.read(value.data, self.format) for value in io.bottom)
        if isinstance(self.op.targets, ops.Labels):
            job = Job(result, self.op.from_logits, targets=LABELS)
            return _Walk(self, job, x, self.op.targets, label_values=targets, **arrays)
        job = Job(result, self.op.from_logits, targets=DENSE if self.op.targets == "dense" else DIVERGENCE)
        return _Walk(self, job, x, second=targets, **arrays)

    def forward(self, io: Operands) -> list[Launch]:
        walk, x = self._walk(io, LOSS), io.read(io.bottom[0].data, self.format)
        loss, divisor = io.write(io.top[0].data, self.format), io.write(io.saved[0].data, self.format)

        def add_up() -> None:
            reports = [report.tolist() for report in walk()]
            for _, _, bad, label in reports:
                if bad and isinstance(self.op.targets, ops.Labels):
                    raise DataError(self.op.targets.complaint(label))
            used = self.op.divisor or max(1, sum(report[1] for report in reports))
            with np.errstate(over="ignore"):
                loss[0], divisor[0] = sum(report[0] for report in reports) / used, used

        return [add_up, *(self._softmax(x, io.write(value.data, self.format), False) for value in io.top[1:])]

    def backward(self, io: Operands) -> list[Launch]:
        weight, divisor = io.read(io.top[0].diff, self.format), io.read(io.saved[0].data, self.format)
        walks = [
            self._walk(io, result, output=io.write(value.diff, self.format))
            for result, value, wanted in zip((INPUT_GRADIENT, TARGET_GRADIENT), io.bottom, io.propagate_down)
            if wanted
        ]

        def launch() -> None:
            for walk in walks:
                walk(float(weight[0]) / max(float(divisor[0]), 1))

        return [launch]
