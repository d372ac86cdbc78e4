"""The CUDNN engine: cuDNN 9 through ctypes."""

from ... import ops
from .. import register_kernel
from .attention import AttentionKernel
from .conv import ConvKernel
from .legacy import ActivationKernel, LRNKernel, PoolKernel
from .softmax import SoftmaxKernel

register_kernel("CUDNN", ops.Attention)(AttentionKernel)
register_kernel("CUDNN", ops.Conv)(ConvKernel)
register_kernel("CUDNN", ops.LRN)(LRNKernel)
register_kernel("CUDNN", ops.Pointwise)(ActivationKernel)
register_kernel("CUDNN", ops.Pool)(PoolKernel)
register_kernel("CUDNN", ops.Softmax)(SoftmaxKernel)
