"""The FUSED engine: kernels that do several steps in one launch."""

from ... import ops
from .chain import ChainKernel
from .projected_loss import ProjectedLossKernel
from .softmax import SoftmaxKernel, SoftmaxLossKernel

KERNELS = {
    ops.Chain: ChainKernel,
    ops.ProjectedLoss: ProjectedLossKernel,
    ops.Softmax: SoftmaxKernel,
    ops.SoftmaxLoss: SoftmaxLossKernel,
}
