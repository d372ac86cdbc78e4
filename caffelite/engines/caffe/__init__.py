"""The CAFFE engine: our own CUDA kernels, one step each, with cuBLAS for matrix products."""

from typing import Any

from ... import ops
from .. import register_kernel
from ..kernel import Setting, TunedKernel
from .accuracy import AccuracyKernel
from .attention import AttentionKernel
from .broadcast import BroadcastKernel
from .channels import PReLUKernel, ScaleKernel
from .deconvolution import DeconvolutionKernel, is_thin_deconvolution
from .depthwise import DepthwiseKernel, is_depthwise
from .detection import DetectionKernel
from .direct import DirectKernel, direct_wins, suits_direct
from .dropout import DropoutKernel
from .embed import EmbedKernel, PositionsKernel
from .functions import FunctionKernel
from .head import faster
from .join import JoinKernel
from .largest import LargestKernel
from .losses import PointwiseLossKernel
from .lrn import LRNKernel
from .masks import UnpoolKernel
from .matmul import MatmulKernel
from .moves import ChannelsLastKernel, ConstantKernel, ShuffleKernel
from .multibox import MultiBoxKernel
from .norm import NormKernel, StoredNormKernel
from .plane_lrn import PlaneLRNKernel
from .pointwise import ForkKernel, MaximumKernel, PointwiseKernel, ProductKernel, SumKernel
from .pool import PoolKernel
from .rearrange import RearrangeKernel
from .recurrent import CellKernel
from .regions import RegionPoolKernel
from .resample import ResampleKernel
from .row_norm import RowNormKernel
from .softmax import StagedSoftmaxKernel
from .standardise import StandardiseKernel
from .stem import StemKernel, suits_stem
from .totals import TotalKernel
from .winograd import WinogradKernel, suits_winograd


class _AnyConvolution(TunedKernel):
    def __new__(cls, op: ops.Conv | ops.Gemm, setting: Setting) -> Any:
        if isinstance(op, ops.Conv) and is_thin_deconvolution(op):
            return DeconvolutionKernel(op, setting)
        if isinstance(op, ops.Conv) and is_depthwise(op):
            return DepthwiseKernel(op, setting)
        if isinstance(op, ops.Conv) and suits_stem(op, setting):
            return StemKernel(op, setting)
        if suits_direct(op, setting):
            direct = DirectKernel(op, setting)
            return direct if direct_wins(op, setting) else faster(direct, lambda: MatmulKernel(op, setting))
        if isinstance(op, ops.Conv) and suits_winograd(op, setting):
            return WinogradKernel(op, setting)
        return MatmulKernel(op, setting)


register_kernel("CAFFE", ops.Accuracy)(AccuracyKernel)
register_kernel("CAFFE", ops.Attention)(AttentionKernel)
register_kernel("CAFFE", ops.Broadcast)(BroadcastKernel)
register_kernel("CAFFE", ops.ChannelsLast)(ChannelsLastKernel)
register_kernel("CAFFE", ops.Constant)(ConstantKernel)
register_kernel("CAFFE", ops.Conv)(_AnyConvolution)
register_kernel("CAFFE", ops.Detection)(DetectionKernel)
register_kernel("CAFFE", ops.Dropout)(DropoutKernel)
register_kernel("CAFFE", ops.Embed)(EmbedKernel)
register_kernel("CAFFE", ops.Fork)(ForkKernel)
register_kernel("CAFFE", ops.Function)(FunctionKernel)
register_kernel("CAFFE", ops.Gemm)(_AnyConvolution)
register_kernel("CAFFE", ops.Join)(JoinKernel)
register_kernel("CAFFE", ops.Largest)(LargestKernel)
register_kernel("CAFFE", ops.LRN)(LRNKernel)
register_kernel("CAFFE", ops.MaskedPool)(PoolKernel)
register_kernel("CAFFE", ops.Maximum)(MaximumKernel)
register_kernel("CAFFE", ops.MultiBox)(MultiBoxKernel)
register_kernel("CAFFE", ops.Norm)(NormKernel)
register_kernel("CAFFE", ops.PlaneLRN)(PlaneLRNKernel)
register_kernel("CAFFE", ops.Pointwise)(PointwiseKernel)
register_kernel("CAFFE", ops.PointwiseLoss)(PointwiseLossKernel)
register_kernel("CAFFE", ops.Pool)(PoolKernel)
register_kernel("CAFFE", ops.Positions)(PositionsKernel)
register_kernel("CAFFE", ops.PReLU)(PReLUKernel)
register_kernel("CAFFE", ops.Product)(ProductKernel)
register_kernel("CAFFE", ops.Rearrange)(RearrangeKernel)
register_kernel("CAFFE", ops.Recurrent)(CellKernel)
register_kernel("CAFFE", ops.RegionPool)(RegionPoolKernel)
register_kernel("CAFFE", ops.Resample)(ResampleKernel)
register_kernel("CAFFE", ops.RowNorm)(RowNormKernel)
register_kernel("CAFFE", ops.Scale)(ScaleKernel)
register_kernel("CAFFE", ops.Shuffle)(ShuffleKernel)
register_kernel("CAFFE", ops.Softmax)(StagedSoftmaxKernel)
register_kernel("CAFFE", ops.Standardise)(StandardiseKernel)
register_kernel("CAFFE", ops.StoredNorm)(StoredNormKernel)
register_kernel("CAFFE", ops.Sum)(SumKernel)
register_kernel("CAFFE", ops.Total)(TotalKernel)
register_kernel("CAFFE", ops.Unpool)(UnpoolKernel)
