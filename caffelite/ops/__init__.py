"""The frozen descriptions through which layers ask engines for work. Only `Op` is public.

An op holds settings and shapes, never arrays or protobuf messages. Its operands are its layer's bottoms, tops,
parameters and saved values, in the layer's order. Every engine fills the saved values alike, so the engine may
change between a forward pass and its backward pass.
"""

from .base import AxisOp as AxisOp
from .base import Op as Op
from .detection import BoxLabels as BoxLabels
from .detection import Detection as Detection
from .detection import MultiBox as MultiBox
from .moves import ChannelsLast as ChannelsLast
from .moves import Constant as Constant
from .moves import Cut as Cut
from .moves import Fork as Fork
from .moves import Join as Join
from .moves import Rearrange as Rearrange
from .moves import Shuffle as Shuffle
from .scores import Accuracy as Accuracy
from .scores import Labels as Labels
from .scores import Largest as Largest
from .scores import PointwiseLoss as PointwiseLoss
from .scores import Softmax as Softmax
from .scores import SoftmaxLoss as SoftmaxLoss
from .scores import Total as Total
from .sequences import Attention as Attention
from .sequences import Embed as Embed
from .sequences import Positions as Positions
from .sequences import Recurrent as Recurrent
from .sequences import RowNorm as RowNorm
from .updates import Rates as Rates
from .updates import Status as Status
from .updates import Update as Update
from .values import LRN as LRN
from .values import Broadcast as Broadcast
from .values import Chain as Chain
from .values import Composition as Composition
from .values import Dropout as Dropout
from .values import Epilogue as Epilogue
from .values import Function as Function
from .values import Maximum as Maximum
from .values import Norm as Norm
from .values import Operand as Operand
from .values import PlaneLRN as PlaneLRN
from .values import Pointwise as Pointwise
from .values import PReLU as PReLU
from .values import Product as Product
from .values import Scale as Scale
from .values import Standardise as Standardise
from .values import StoredNorm as StoredNorm
from .values import Sum as Sum
from .windows import Conv as Conv
from .windows import Gemm as Gemm
from .windows import MaskedPool as MaskedPool
from .windows import Pool as Pool
from .windows import ProjectedLoss as ProjectedLoss
from .windows import RegionPool as RegionPool
from .windows import Resample as Resample
from .windows import Unpool as Unpool
from .windows import Window as Window
