"""Op definitions. Each states its checks, its shape rule and its formula once, for any rank."""

from tinyconv.ir.ops.base import Constant, Input, Op
from tinyconv.ir.ops.convolution import Conv, ConvTranspose
from tinyconv.ir.ops.elementwise import Arange, BatchNorm, Cast, Elementwise, Prelu
from tinyconv.ir.ops.gathering import Gather, Rank, Unrank
from tinyconv.ir.ops.gradients import FirstMaximum, Pullback, WeightGradient
from tinyconv.ir.ops.lowered import Compute, InsertSlices, Queue, SliceMap
from tinyconv.ir.ops.matrices import Linear, Matmul
from tinyconv.ir.ops.movement import Concat, Expand, Flip, Pad, Permute, Reshape, Slice, Take
from tinyconv.ir.ops.pooling import AdaptivePool, AvgPool, MaxPool, Reduce
from tinyconv.ir.ops.recurrence import Recurrence, Step
from tinyconv.ir.ops.resampling import Resample

__all__ = [
    "AdaptivePool",
    "Arange",
    "AvgPool",
    "BatchNorm",
    "Cast",
    "Compute",
    "Concat",
    "Constant",
    "Conv",
    "ConvTranspose",
    "Elementwise",
    "Expand",
    "FirstMaximum",
    "Flip",
    "Gather",
    "Input",
    "InsertSlices",
    "Linear",
    "Matmul",
    "MaxPool",
    "Op",
    "Pad",
    "Permute",
    "Prelu",
    "Pullback",
    "Queue",
    "Rank",
    "Recurrence",
    "Reduce",
    "Resample",
    "Reshape",
    "Slice",
    "SliceMap",
    "Step",
    "Take",
    "Unrank",
    "WeightGradient",
]
