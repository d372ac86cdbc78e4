"""The CUDNN engine: cuDNN 9 through ctypes."""

from ... import ops
from .conv import ConvKernel
from .softmax import SoftmaxKernel

KERNELS = {ops.Conv: ConvKernel, ops.Softmax: SoftmaxKernel}
