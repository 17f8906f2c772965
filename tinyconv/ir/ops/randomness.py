"""Defines the two ops from which every random op is built.

    %key = random_key()                           the one thing that differs from call to call
    %own = random_bits(%key, to=(), start=3)      a key for the graph's fourth draw
    %u = random_bits(%own, to=(2, 8), bits=24)

A draw is a pure function of its key and of each element's number. So it may be fused, shared among
threads, or computed again for a backward pass, and no pass needs to know that it is random.
"""

from __future__ import annotations

import numpy as np

from tinyconv.ir.dtypes import DType
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer, Convert, apply
from tinyconv.ir.formula import Axes, Formula, counter
from tinyconv.ir.frozen import frozen
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.types import Shape, TensorType

__all__ = ["RandomBits", "RandomKey"]

KEY = TensorType.plain((), "uint64")


@frozen
class RandomKey(Op):
    """Gives the call's key. The compiled code takes it after the inputs, and in a tool it is 0."""

    roles = ()
    is_source = True
    has_formula = False

    def infer(self, *types: TensorType) -> TensorType:
        return KEY

    def evaluate(self, *arrays: Array) -> Array:
        return np.zeros((), KEY.dtype)


@frozen
class RandomBits(Op):
    """Gives the top `bits` of SplitMix64's outputs, from number `start` on, in row-major order.

    The operand seeds that generator, whose every output is a hash of the seed and a counter.
    """

    to: Shape
    bits: int = 64
    start: int = 0

    roles = ("key",)

    @property
    def result_dtype(self) -> DType:
        return "int32" if self.bits < 32 else "int64" if self.bits < 64 else "uint64"

    def infer(self, *types: TensorType) -> TensorType:
        require([(x.shape, x.dtype) for x in types] == [((), KEY.dtype)], f"its key must be {KEY}")
        require(
            0 < self.bits <= 64 and self.start >= 0, "bits must be 1 to 64, and start 0 or more"
        )
        require([size >= 0 for size in self.to], f"{self.to} has a negative size")
        return TensorType.plain(self.to, self.result_dtype)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (key,) = operands
        state = key[()] + Convert(counter(axes) + self.start + 1, key.dtype) * 0x9E3779B97F4A7C15
        state = apply("xor", state, apply("shift_right", state, 30)) * 0xBF58476D1CE4E5B9
        state = apply("xor", state, apply("shift_right", state, 27)) * 0x94D049BB133111EB
        if self.bits > 31:  # This step changes none of the top 31 bits.
            state = apply("xor", state, apply("shift_right", state, 31))
        if self.bits < 64:
            state = Convert(apply("shift_right", state, 64 - self.bits), self.result_dtype)
        return Formula(axes, state)
