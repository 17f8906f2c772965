"""Defines running sums."""

from __future__ import annotations

import numpy as np

from tinyconv.ir.dtypes import FLOATS, DType
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Convert, Expr
from tinyconv.ir.frozen import frozen
from tinyconv.ir.loop_builder import LoopBuilder, Tensor
from tinyconv.ir.ops.base import type_of
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.ops.routine import Routine
from tinyconv.ir.types import TensorType

__all__ = ["Cumsum"]


def _accumulator(dtype: DType) -> DType:
    return "float64" if dtype in FLOATS else dtype  # as in torch


def _as(dtype: DType, x: Expr) -> Expr:
    return x if x.dtype == dtype else Convert(x, dtype)


@frozen
class Cumsum(Routine):
    """Gives the sum of the elements up to each one on the axis `dim`. Floats add up in float64."""

    dim: int
    exclusive: bool = False  # each sum leaves out its own element
    reverse: bool = False  # the sums start from the end

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        require(0 <= self.dim < len(x.shape), f"x has no axis {self.dim}")
        require(x.dtype != "bool", "booleans do not add up; convert them with tc.cast")
        return TensorType.plain(x.shape, x.dtype)

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        order = slice(None, None, -1 if self.reverse else 1)
        terms = np.moveaxis(x, self.dim, 0)[order].astype(_accumulator(type_of(x).dtype))
        if self.exclusive:
            terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
        with np.errstate(all="ignore"):
            return np.moveaxis(terms.cumsum(0, terms.dtype)[order], 0, self.dim).astype(x.dtype)

    def write(self, code: LoopBuilder, y: Tensor, *operands: Tensor) -> None:
        (x,), dim = operands, self.dim
        size, wide = x.shape[dim], _accumulator(x.dtype)
        # Unless the sums run along the last axis, those that lie side by side advance together.
        others = x.shape[:dim] + x.shape[dim + 1 :]
        width = x.shape[dim + 1 :][-1:]
        with code.tasks(others[: len(others) - len(width)]) as task:
            totals = (code.scratch if width else code.registers)("totals", width, wide)
            with code.each(width) as column:
                code.set(totals[column], 0)
            with code.loop("step", size) as step:
                row = (*task[:dim], size - 1 - step if self.reverse else step, *task[dim:])

                def record() -> None:
                    with code.each(width) as column:
                        code.set(y[*row, *column], _as(y.dtype, totals[column]))

                if self.exclusive:
                    record()
                with code.each(width) as column:
                    code.set(totals[column], totals[column] + _as(wide, x[*row, *column]))
                if not self.exclusive:
                    record()
