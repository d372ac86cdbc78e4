"""The CAFFE engine: our own CUDA kernels, one step each, with cuBLAS for matrix products."""

from ... import ops
from .accuracy import AccuracyKernel
from .channels import PReLUKernel, ScaleKernel
from .dropout import DropoutKernel
from .gemm import GemmKernel
from .join import JoinKernel
from .lrn import LRNKernel
from .norm import NormKernel
from .pointwise import ForkKernel, PointwiseKernel, SumKernel
from .pool import PoolKernel
from .softmax import StagedSoftmaxKernel

KERNELS = {
    ops.Accuracy: AccuracyKernel,
    ops.Dropout: DropoutKernel,
    ops.Fork: ForkKernel,
    ops.Gemm: GemmKernel,
    ops.Join: JoinKernel,
    ops.LRN: LRNKernel,
    ops.Norm: NormKernel,
    ops.Pointwise: PointwiseKernel,
    ops.Pool: PoolKernel,
    ops.PReLU: PReLUKernel,
    ops.Scale: ScaleKernel,
    ops.Softmax: StagedSoftmaxKernel,
    ops.Sum: SumKernel,
}
