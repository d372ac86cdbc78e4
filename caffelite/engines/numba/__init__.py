"""The NUMBA engine: threaded, vectorised CPU kernels. Numba itself is imported when a kernel is first bound."""

from ... import ops
from .softmax import SoftmaxKernel, SoftmaxLossKernel

KERNELS = {ops.Softmax: SoftmaxKernel, ops.SoftmaxLoss: SoftmaxLossKernel}
