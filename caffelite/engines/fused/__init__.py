"""The FUSED engine: kernels that do several steps in one launch."""

from ... import ops
from .. import register_kernel
from ..caffe.functions import FunctionKernel
from .chain import ChainKernel
from .projected_loss import ProjectedLossKernel
from .softmax import SoftmaxKernel, SoftmaxLossKernel

register_kernel("FUSED", ops.Chain)(ChainKernel)
register_kernel("FUSED", ops.Composition)(FunctionKernel)
register_kernel("FUSED", ops.ProjectedLoss)(ProjectedLossKernel)
register_kernel("FUSED", ops.Softmax)(SoftmaxKernel)
register_kernel("FUSED", ops.SoftmaxLoss)(SoftmaxLossKernel)
