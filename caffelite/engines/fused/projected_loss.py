"""InnerProductSoftmaxLoss on cuBLAS and the softmax core, with one chunk of logits in the workspace."""

import functools

from ... import ops
from ...devices import cuda
from ...devices.formats import Extent
from ...devices.launch import Function, Launch, blocks_for
from ..caffe.channels import Channels
from ..caffe.gemm import Matrix, Products, check_product, weight_matrix
from ..kernel import Operands, Setting, Unsupported
from ..projected import ProjectedKernel
from .reduction import MOST_CHANNELS, LossTotal, bind_job
from .softmax import label_fields, loss_job

MOST_LOGITS = 1 << 28  # 1 GiB in float32


class ProjectedLossKernel(ProjectedKernel):
    def __init__(self, op: ops.ProjectedLoss, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.gemm.outputs > MOST_CHANNELS:
            raise Unsupported(f"it has more than {MOST_CHANNELS} classes")
        check_product(self.element, op.gemm.rows, op.gemm.inputs, op.gemm.outputs)

    def forward(self, io: Operands) -> list[Launch]:
        op, element, inputs, outputs = self.op, self.element, self.op.gemm.inputs, self.op.gemm.outputs
        all_x, fields = io.read(io.bottom[0].data, self.plain), label_fields(io, op.labels, self.wide)
        weights = weight_matrix(op.gemm, io.read(io.params[0].data, self.plain), element)
        biases = [io.read(value.data, self.wide) for value in io.params[1:]]
        dx, dw, db = self.gradients_to_save(io)
        chunks = op.chunks(MOST_LOGITS)
        buffer, products = io.scratch(len(chunks[0]) * outputs, element.storage), Products(io, self.setting.tf32)
        total = LossTotal(io, loss_job(element, op.labels, True, "LOSS"), len(chunks))

        launches: list[Launch] = [] if db is None else [functools.partial(cuda.clear, db)]
        for chunk in chunks:
            extent, logits = Extent(len(chunk), outputs, 1), Matrix(buffer, element, len(chunk), outputs)
            x, classes = Matrix(all_x[chunk.start * inputs :], element, len(chunk), inputs), Channels(extent, element)
            given = fields | {"first": buffer, "labels": fields["labels"][chunk.start :]}
            launches.append(products.multiply(x, weights, logits))
            launches += [classes.affine(buffer, buffer, bias=bias) for bias in biases]
            launches.append(total.add(extent, **given))
            if self.setting.backward:  # from here on the buffer holds the logits' gradient
                job = loss_job(element, op.labels, True, "INPUT_GRADIENT")
                launches += [bind_job(io, job, extent, output=buffer, **given), *classes.gradients(io, buffer, db)]
            if dx is not None:
                launches.append(products.multiply(logits, weights.T, x._replace(array=dx[chunk.start * inputs :])))
            if dw is not None:
                launches.append(
                    products.multiply(x.T, logits, weight_matrix(op.gemm, dw, element.wide), add=chunk.start > 0)
                )
        loss, divisor = io.write(io.top[0].data, self.wide), io.write(io.saved[0].data, self.wide)
        return [*launches, total.finish(op.divisor, loss, divisor)]

    def backward(self, io: Operands) -> list[Launch]:
        scalars = io.read(io.top[0].diff, self.wide), io.read(io.saved[0].data, self.wide)
        return [
            Function(__file__, "scale_saved", format.element, add).over(
                blocks_for(count, format.element.per_pack), *scalars, values, diff
            )
            for count, format, values, diff, add in self.saved_gradients(io)
        ]
