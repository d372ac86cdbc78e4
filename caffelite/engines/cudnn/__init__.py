"""The CUDNN engine: cuDNN 9 through ctypes."""

from ... import ops
from ...devices import libraries
from ..kernel import Setting, Unsupported, check_matrix_units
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


def check(setting: Setting) -> None:
    if reason := libraries.why_no_cudnn():
        raise Unsupported(reason)
    check_matrix_units(setting.element)
