"""The FUSED engine: kernels that do several steps in one launch."""

from ... import ops
from ..caffe.functions import FunctionKernel
from .chain import ChainKernel
from .projected_loss import ProjectedLossKernel
from .softmax import SoftmaxKernel, SoftmaxLossKernel

KERNELS = {
    ops.Chain: ChainKernel,
    ops.Composition: FunctionKernel,
    ops.ProjectedLoss: ProjectedLossKernel,
    ops.Softmax: SoftmaxKernel,
    ops.SoftmaxLoss: SoftmaxLossKernel,
}
