"""Defines the ops. Each states its checks, its shape rule and its formula once, for any rank.

A module lists its ops in its own `__all__`. Pickles and the text parser find them here by name.
"""

# ruff: noqa: F403

from tinyconv.ir.ops.base import *
from tinyconv.ir.ops.convolution import *
from tinyconv.ir.ops.elementwise import *
from tinyconv.ir.ops.gathering import *
from tinyconv.ir.ops.gradients import *
from tinyconv.ir.ops.interpolation import *
from tinyconv.ir.ops.lowered import *
from tinyconv.ir.ops.matrices import *
from tinyconv.ir.ops.movement import *
from tinyconv.ir.ops.pooling import *
from tinyconv.ir.ops.randomness import *
from tinyconv.ir.ops.resampling import *
from tinyconv.ir.ops.running import *
from tinyconv.ir.ops.scattering import *
from tinyconv.ir.ops.selecting import *
from tinyconv.ir.ops.sorting import *
