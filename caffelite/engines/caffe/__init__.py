"""The CAFFE engine: our own CUDA kernels, one step each, with cuBLAS for matrix products."""

from ... import ops
from .channels import PReLUKernel, ScaleKernel
from .gemm import GemmKernel
from .norm import NormKernel
from .pointwise import ForkKernel, PointwiseKernel, SumKernel
from .pool import PoolKernel
from .softmax import StagedSoftmaxKernel

KERNELS = {
    ops.Fork: ForkKernel,
    ops.Gemm: GemmKernel,
    ops.Norm: NormKernel,
    ops.Pointwise: PointwiseKernel,
    ops.Pool: PoolKernel,
    ops.PReLU: PReLUKernel,
    ops.Scale: ScaleKernel,
    ops.Softmax: StagedSoftmaxKernel,
    ops.Sum: SumKernel,
}
