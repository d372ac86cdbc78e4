"""The FUSED engine: kernels that do several steps in one launch."""

from ... import ops
from .softmax import SoftmaxKernel, SoftmaxLossKernel

KERNELS = {ops.Softmax: SoftmaxKernel, ops.SoftmaxLoss: SoftmaxLossKernel}
