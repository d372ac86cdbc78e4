"""The NUMBA engine: threaded, vectorised CPU kernels. Numba itself is imported only when one has to be compiled."""

from ... import ops
from ...devices import convert
from .channels import ChainKernel, LRNKernel, NormKernel, PReLUKernel, ScaleKernel
from .conv import ConvKernel
from .detection import DetectionKernel
from .linear import GemmKernel
from .moves import ChannelsLastKernel, JoinKernel, transpose
from .pointwise import ForkKernel, PointwiseKernel, SumKernel
from .projected_loss import ProjectedLossKernel
from .softmax import SoftmaxKernel, SoftmaxLossKernel
from .windows import PoolKernel

KERNELS = {
    ops.Chain: ChainKernel,
    ops.ChannelsLast: ChannelsLastKernel,
    ops.Conv: ConvKernel,
    ops.Detection: DetectionKernel,
    ops.Fork: ForkKernel,
    ops.Gemm: GemmKernel,
    ops.Join: JoinKernel,
    ops.LRN: LRNKernel,
    ops.Norm: NormKernel,
    ops.Pointwise: PointwiseKernel,
    ops.Pool: PoolKernel,
    ops.PReLU: PReLUKernel,
    ops.ProjectedLoss: ProjectedLossKernel,
    ops.Scale: ScaleKernel,
    ops.Softmax: SoftmaxKernel,
    ops.SoftmaxLoss: SoftmaxLossKernel,
    ops.Sum: SumKernel,
}

convert.host_transpose = transpose
