"""InnerProductSoftmaxLoss on BLAS and the softmax core, with one chunk of logits in the workspace."""

import numpy as np

from ...devices.formats import Array, Extent
from ...devices.launch import Launch
from ..kernel import Operands
from ..projected import ProjectedKernel
from .kernels.job import INPUT_GRADIENT, LABELS, LOSS, Job
from .walk import Walk

MOST_LOGITS = 1 << 24
_SCALED_AT_ONCE = 1 << 15  # keeps the temporaries in the cache


class ProjectedLossKernel(ProjectedKernel):
    def _weights(self, array: Array) -> Array:
        """As (inputs, outputs)."""
        gemm = self.op.gemm
        flat = array[: gemm.inputs * gemm.outputs]
        return flat.reshape(gemm.inputs, gemm.outputs) if gemm.transposed else flat.reshape(gemm.outputs, gemm.inputs).T

    def forward(self, io: Operands) -> list[Launch]:
        op, rows, inputs, outputs = self.op, self.op.gemm.rows, self.op.gemm.inputs, self.op.gemm.outputs
        x, labels, weights, *bias = (
            io.read(value.data, self.plain)[: value.count] for value in (*io.bottom, *io.params)
        )
        loss, divisor = io.write(io.top[0].data, self.plain), io.write(io.saved[0].data, self.plain)
        dx, dw, db = self.gradients_to_save(io)
        x, weights, chunks = x.reshape(rows, inputs), self._weights(weights), op.chunks(MOST_LOGITS)
        buffer = io.scratch(len(chunks[0]) * outputs, self.element.storage, gpu=False)
        product = io.scratch(weights.size if len(chunks) > 1 and dw is not None else 0, self.element.storage, gpu=False)

        def walks(first: int, end: int) -> list[Walk]:
            """The loss's, then any gradient's."""
            given = Extent(end - first, outputs, 1), buffer, labels[first:]
            results = [(LOSS, None), (INPUT_GRADIENT, buffer)][: 1 + self.setting.backward]
            return [Walk(Job(result, True, targets=LABELS), *given, output, op.labels) for result, output in results]

        walks(chunks[0].start, chunks[0].stop)  # loads their kernels while another engine can still take over

        def run_chunk(first: int, end: int) -> tuple[float, int]:
            logits = np.matmul(x[first:end], weights, out=buffer[: (end - first) * outputs].reshape(-1, outputs))
            for values in bias:
                logits += values
            found, *_ = (walk.run() for walk in walks(first, end))
            if dx is not None:
                np.matmul(logits, weights.T, out=dx[first * inputs : end * inputs].reshape(-1, inputs))
            if dw is not None:
                np.matmul(x[first:end].T, logits, out=self._weights(product if first else dw))
                if first:
                    dw[: weights.size] += product[: weights.size]
            if db is not None:
                db[:outputs] = logits.sum(axis=0) + (db[:outputs] if first else 0)
            return found

        def launch() -> None:
            with np.errstate(all="ignore"):
                total, counted = map(sum, zip(*(run_chunk(chunk.start, chunk.stop) for chunk in chunks)))
                divisor[0] = used = op.divisor or max(counted, 1)
                loss[0] = total / used

        return [launch]

    def backward(self, io: Operands) -> list[Launch]:
        weight, divisor = io.read(io.top[0].diff, self.plain), io.read(io.saved[0].data, self.plain)

        gradients = list(self.saved_gradients(io))

        def launch() -> None:
            with np.errstate(all="ignore"):
                factor = weight[0] / max(divisor[0], 1)
                for count, _, values, diff, add in gradients:
                    for start in range(0, count, _SCALED_AT_ONCE):
                        part = slice(start, min(start + _SCALED_AT_ONCE, count))
                        diff[part] = factor * values[part] + (diff[part] if add else 0)

        return [launch]
