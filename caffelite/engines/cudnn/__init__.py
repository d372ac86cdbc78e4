"""The CUDNN engine: cuDNN 9 through ctypes."""

from ... import ops
from .conv import ConvKernel
from .legacy import ActivationKernel, LRNKernel, PoolKernel
from .softmax import SoftmaxKernel

KERNELS = {
    ops.Conv: ConvKernel,
    ops.LRN: LRNKernel,
    ops.Pointwise: ActivationKernel,
    ops.Pool: PoolKernel,
    ops.Softmax: SoftmaxKernel,
}
