"""The NUMBA engine: threaded, vectorised CPU kernels. Numba itself is imported when a kernel is first bound."""

from ... import ops
from .projected_loss import ProjectedLossKernel
from .softmax import SoftmaxKernel, SoftmaxLossKernel

KERNELS = {ops.ProjectedLoss: ProjectedLossKernel, ops.Softmax: SoftmaxKernel, ops.SoftmaxLoss: SoftmaxLossKernel}
