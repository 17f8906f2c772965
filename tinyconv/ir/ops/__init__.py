"""Op definitions. Each states its checks, its shape rule and its formula once, for any rank."""

from tinyconv.ir.ops.base import Constant, Input, Op
from tinyconv.ir.ops.convolution import Conv, ConvTranspose, Linear
from tinyconv.ir.ops.elementwise import BatchNorm, Cast, Elementwise, Prelu
from tinyconv.ir.ops.lowered import Assemble, Compute, Piece
from tinyconv.ir.ops.movement import Concat, Flip, Pad, Reshape
from tinyconv.ir.ops.pooling import AvgPool, MaxPool, Mean

__all__ = [
    "Assemble",
    "AvgPool",
    "BatchNorm",
    "Cast",
    "Compute",
    "Concat",
    "Constant",
    "Conv",
    "ConvTranspose",
    "Elementwise",
    "Flip",
    "Input",
    "Linear",
    "MaxPool",
    "Mean",
    "Op",
    "Pad",
    "Piece",
    "Prelu",
    "Reshape",
]
