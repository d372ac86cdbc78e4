"""InnerProductSoftmaxLoss on cuBLAS, with one chunk of logits in the workspace."""

import functools
import math
import statistics
from dataclasses import replace

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Element, Extent
from ...devices.launch import THREADS, Function, Launch, blocks_for, by_value, power_of_two
from ..caffe.channels import WARP, Channels
from ..caffe.gemm import Matrix, Products, check_product, weight_matrix
from ..kernel import Operands, Setting, Unsupported
from ..projected import ProjectedKernel
from .reduction import MOST_CHANNELS

MOST_LOGITS = 3 << 26  # 768 MiB in float32
_LINE = 128  # bytes: tensor cores read rows that start on a cache line best, and unaligned ones slowly
_MOST_LANES = 1024
_FEWEST_SPLIT = 1024  # classes


class ProjectedLossKernel(ProjectedKernel):
    def __init__(self, op: ops.ProjectedLoss, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.gemm.outputs > MOST_CHANNELS:
            raise Unsupported(f"it has more than {MOST_CHANNELS} classes")
        check_product(self.element, op.gemm.rows, op.gemm.inputs, op.gemm.outputs)
        self._pitch = op.gemm.outputs + -op.gemm.outputs % (_LINE // self.element.size)

    def _spans(self) -> list[range]:
        """Of the classes. A product of any odd size is many times slower, so the last few get their own."""
        classes = self.op.gemm.outputs
        splits = classes >= _FEWEST_SPLIT and self.setting.tensor_cores and not self.op.gemm.transposed
        even = classes - classes % self.element.per_pack * splits
        return [span for span in (range(even), range(even, classes)) if span]

    def _weights(self, array: Array, element: Element, span: range) -> Matrix:
        gemm = replace(self.op.gemm, outputs=len(span))
        return weight_matrix(gemm, array[span.start * gemm.inputs :], element)

    def _score(self, io: Operands, chunk: range, logits: Array, losses: Array, fault: int) -> Launch:
        labels, packs = self.op.labels, self._pitch // self.element.per_pack
        lanes = min(max(power_of_two(packs // 8), WARP), _MOST_LANES)
        ignored = math.nan if labels.ignored is None else labels.ignored
        targets = by_value([ignored, labels.smoothing, statistics.fmean(labels.class_weights or [1])], np.float64)
        inputs = (
            io.read(io.bottom[1].data, self.wide)[chunk.start :],
            io.constant(labels.class_weights, self.wide),
            io.read(io.params[1].data, self.wide) if self.op.gemm.biased else None,
        )
        variant = self.element, lanes, self.op.gemm.biased, bool(labels.smoothing), self.setting.backward
        threads, sizes = THREADS if lanes == WARP else lanes, (len(chunk), labels.classes, self._pitch)
        arguments = *sizes, targets, *inputs, logits, losses[2 * chunk.start :], fault
        return Function(__file__, "score_rows", *variant).bind(
            blocks_for(len(chunk) * lanes, threads), threads, *arguments
        )

    def forward(self, io: Operands) -> list[Launch]:
        op, element, inputs, outputs = self.op, self.element, self.op.gemm.inputs, self.op.gemm.outputs
        all_x, fault = io.read(io.bottom[0].data, self.plain), io.fault(op.labels.complaint)
        weights, spans = io.read(io.params[0].data, self.plain), self._spans()
        dx, dw, db = self.gradients_to_save(io)
        chunks = op.chunks(MOST_LOGITS * outputs // self._pitch)
        buffer, products = io.scratch(len(chunks[0]) * self._pitch, element.storage), Products(io, self.setting.tf32)
        losses = io.scratch(2 * op.gemm.rows, "float64")

        launches: list[Launch] = [] if db is None else [functools.partial(cuda.clear, db)]
        for chunk in chunks:
            x = Matrix(all_x[chunk.start * inputs :], element, len(chunk), inputs)
            parts = {s: Matrix(buffer[s.start :], element, len(chunk), len(s), gap=self._pitch - len(s)) for s in spans}
            launches += [products.multiply(x, self._weights(weights, element, s), parts[s]) for s in spans]
            launches.append(self._score(io, chunk, buffer, losses, fault))
            if db is not None:  # from here on the buffer holds the logits' gradient
                sums = Channels(Extent(len(chunk), self._pitch, 1), element).sums(io, "PRODUCTS", buffer, buffer)
                launches += [sums.launch, Channels(Extent(len(chunk), outputs, 1), element).add_totals(sums, db)]
            for span, dy in parts.items():
                if dx is not None:
                    w, target = self._weights(weights, element, span), x._replace(array=dx[chunk.start * inputs :])
                    launches.append(products.multiply(dy, w.T, target, add=span.start > 0))
                if dw is not None:
                    target = self._weights(dw, element.wide, span)
                    launches.append(products.multiply(x.T, dy, target, add=chunk.start > 0))
        results = io.write(io.top[0].data, self.wide), io.write(io.saved[0].data, self.wide)
        finish = Function(__file__, "total_loss", element.wide)
        return [*launches, finish.bind(1, 1024, losses, op.gemm.rows, float(op.divisor or 0), *results)]

    def backward(self, io: Operands) -> list[Launch]:
        scalars = io.read(io.top[0].diff, self.wide), io.read(io.saved[0].data, self.wide)
        return [
            Function(__file__, "scale_saved", format.element, add).over(
                blocks_for(count, format.element.per_pack), *scalars, values, diff
            )
            for count, format, values, diff, add in self.saved_gradients(io)
        ]
