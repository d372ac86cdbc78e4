"""The CAFFE engine: our own CUDA kernels, one step each, with cuBLAS for matrix products."""

from ... import ops
from ..kernel import Kernel, Setting
from .accuracy import AccuracyKernel
from .channels import PReLUKernel, ScaleKernel
from .depthwise import DepthwiseKernel, is_depthwise
from .dropout import DropoutKernel
from .functions import FunctionKernel
from .join import JoinKernel
from .lrn import LRNKernel
from .matmul import MatmulKernel
from .moves import ChannelsLastKernel, ShuffleKernel
from .norm import NormKernel
from .pointwise import ForkKernel, PointwiseKernel, ProductKernel, SumKernel
from .pool import PoolKernel
from .softmax import StagedSoftmaxKernel
from .winograd import WinogradKernel, suits_winograd


def _convolution(op: ops.Conv, setting: Setting) -> Kernel:
    if is_depthwise(op):
        return DepthwiseKernel(op, setting)
    return WinogradKernel(op, setting) if suits_winograd(op, setting) else MatmulKernel(op, setting)


KERNELS = {
    ops.Accuracy: AccuracyKernel,
    ops.ChannelsLast: ChannelsLastKernel,
    ops.Conv: _convolution,
    ops.Dropout: DropoutKernel,
    ops.Fork: ForkKernel,
    ops.Function: FunctionKernel,
    ops.Gemm: MatmulKernel,
    ops.Join: JoinKernel,
    ops.LRN: LRNKernel,
    ops.Norm: NormKernel,
    ops.Pointwise: PointwiseKernel,
    ops.Pool: PoolKernel,
    ops.PReLU: PReLUKernel,
    ops.Product: ProductKernel,
    ops.Scale: ScaleKernel,
    ops.Shuffle: ShuffleKernel,
    ops.Softmax: StagedSoftmaxKernel,
    ops.Sum: SumKernel,
}
