"""The CAFFE engine: our own CUDA kernels, one step each, with cuBLAS for matrix products."""

from typing import Any

from ... import ops
from .. import register_kernel
from ..kernel import Setting, TunedKernel
from .accuracy import AccuracyKernel
from .attention import AttentionKernel
from .channels import PReLUKernel, ScaleKernel
from .depthwise import DepthwiseKernel, is_depthwise
from .dropout import DropoutKernel
from .embed import EmbedKernel, PositionsKernel
from .functions import FunctionKernel
from .join import JoinKernel
from .lrn import LRNKernel
from .matmul import MatmulKernel
from .moves import ChannelsLastKernel, ConstantKernel, ShuffleKernel
from .multibox import MultiBoxKernel
from .norm import NormKernel
from .pointwise import ForkKernel, PointwiseKernel, ProductKernel, SumKernel
from .pool import PoolKernel
from .recurrent import CellKernel
from .row_norm import RowNormKernel
from .softmax import StagedSoftmaxKernel
from .winograd import WinogradKernel, suits_winograd


class _AnyConvolution(TunedKernel):
    def __new__(cls, op: ops.Conv, setting: Setting) -> Any:
        if is_depthwise(op):
            return DepthwiseKernel(op, setting)
        return WinogradKernel(op, setting) if suits_winograd(op, setting) else MatmulKernel(op, setting)


register_kernel("CAFFE", ops.Accuracy)(AccuracyKernel)
register_kernel("CAFFE", ops.Attention)(AttentionKernel)
register_kernel("CAFFE", ops.ChannelsLast)(ChannelsLastKernel)
register_kernel("CAFFE", ops.Constant)(ConstantKernel)
register_kernel("CAFFE", ops.Conv)(_AnyConvolution)
register_kernel("CAFFE", ops.Dropout)(DropoutKernel)
register_kernel("CAFFE", ops.Embed)(EmbedKernel)
register_kernel("CAFFE", ops.Fork)(ForkKernel)
register_kernel("CAFFE", ops.Function)(FunctionKernel)
register_kernel("CAFFE", ops.Gemm)(MatmulKernel)
register_kernel("CAFFE", ops.Join)(JoinKernel)
register_kernel("CAFFE", ops.LRN)(LRNKernel)
register_kernel("CAFFE", ops.MultiBox)(MultiBoxKernel)
register_kernel("CAFFE", ops.Norm)(NormKernel)
register_kernel("CAFFE", ops.Pointwise)(PointwiseKernel)
register_kernel("CAFFE", ops.Pool)(PoolKernel)
register_kernel("CAFFE", ops.Positions)(PositionsKernel)
register_kernel("CAFFE", ops.PReLU)(PReLUKernel)
register_kernel("CAFFE", ops.Product)(ProductKernel)
register_kernel("CAFFE", ops.Recurrent)(CellKernel)
register_kernel("CAFFE", ops.RowNorm)(RowNormKernel)
register_kernel("CAFFE", ops.Scale)(ScaleKernel)
register_kernel("CAFFE", ops.Shuffle)(ShuffleKernel)
register_kernel("CAFFE", ops.Softmax)(StagedSoftmaxKernel)
register_kernel("CAFFE", ops.Sum)(SumKernel)
