"""The NUMBA engine: threaded, vectorised CPU kernels. Numba itself is imported only when one has to be compiled."""

from ... import ops
from ...devices import convert
from .. import register_kernel
from .attention import AttentionKernel
from .channels import ChainKernel, LRNKernel, NormKernel, PReLUKernel, ScaleKernel
from .conv import ConvKernel
from .detection import DetectionKernel
from .inference import BroadcastKernel, ConstantKernel, RearrangeKernel, StandardiseKernel
from .linear import GemmKernel
from .moves import ChannelsLastKernel, JoinKernel, ShuffleKernel, copy_on_threads
from .multibox import MultiBoxKernel
from .narrow import NarrowConvKernel, NarrowGemmKernel, NarrowPoolKernel
from .pointwise import ForkKernel, PointwiseKernel, SumKernel
from .projected_loss import ProjectedLossKernel
from .recurrent import CellKernel
from .softmax import SoftmaxKernel, SoftmaxLossKernel
from .windows import PoolKernel, ResampleKernel

convert.threaded_copy = copy_on_threads

register_kernel("NUMBA", ops.Attention)(AttentionKernel)
register_kernel("NUMBA", ops.Broadcast)(BroadcastKernel)
register_kernel("NUMBA", ops.Chain)(ChainKernel)
register_kernel("NUMBA", ops.ChannelsLast)(ChannelsLastKernel)
register_kernel("NUMBA", ops.Constant)(ConstantKernel)
register_kernel("NUMBA", ops.Conv)(ConvKernel)
register_kernel("NUMBA", ops.Detection)(DetectionKernel)
register_kernel("NUMBA", ops.Fork)(ForkKernel)
register_kernel("NUMBA", ops.Gemm)(GemmKernel)
register_kernel("NUMBA", ops.Join)(JoinKernel)
register_kernel("NUMBA", ops.LRN)(LRNKernel)
register_kernel("NUMBA", ops.MultiBox)(MultiBoxKernel)
register_kernel("NUMBA", ops.Norm)(NormKernel)
register_kernel("NUMBA", ops.Pointwise)(PointwiseKernel)
register_kernel("NUMBA", ops.Pool)(PoolKernel)
register_kernel("NUMBA", ops.PReLU)(PReLUKernel)
register_kernel("NUMBA", ops.ProjectedLoss)(ProjectedLossKernel)
register_kernel("NUMBA", ops.Rearrange)(RearrangeKernel)
register_kernel("NUMBA", ops.Recurrent)(CellKernel)
register_kernel("NUMBA", ops.Resample)(ResampleKernel)
register_kernel("NUMBA", ops.Scale)(ScaleKernel)
register_kernel("NUMBA", ops.Shuffle)(ShuffleKernel)
register_kernel("NUMBA", ops.Softmax)(SoftmaxKernel)
register_kernel("NUMBA", ops.SoftmaxLoss)(SoftmaxLossKernel)
register_kernel("NUMBA", ops.Standardise)(StandardiseKernel)
register_kernel("NUMBA", ops.Sum)(SumKernel)

# Later, so that they are asked first.
register_kernel("NUMBA", ops.Conv)(NarrowConvKernel)
register_kernel("NUMBA", ops.Gemm)(NarrowGemmKernel)
register_kernel("NUMBA", ops.Pool)(NarrowPoolKernel)
