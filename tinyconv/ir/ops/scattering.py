"""Defines the op that writes elements at positions from the data. It undoes a `Gather`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal

import numpy as np

from tinyconv.errors import InputError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Expr, apply
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import IndexLike
from tinyconv.ir.loop_builder import LoopBuilder, Tensor, at_most, both, choose, less, value_of
from tinyconv.ir.ops.gathering import Gather, check_positions
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.ops.routine import Routine
from tinyconv.ir.sizes import upper_bound
from tinyconv.ir.types import Shape, TensorType

__all__ = ["Scatter"]

Update = Literal["set", "add", "mul", "max", "min"]
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@frozen
class Scatter(Routine):
    """Returns x after `x[positions] = src`. The positions are operands that broadcast to `src`.

    `follows` has an entry for each axis of x. A number names the axis of `src` that indexes it, and
    None means that the next operand does. Elements are written in the row-major order of `src`, and
    `update` says how each combines with what is there.
    """

    follows: tuple[int | None, ...]
    update: Update = "set"
    wraps: bool = True  # a negative position counts from the end
    checked: bool = True  # otherwise a write that is out of range is left out

    layout_from = 1

    def operand_names(self, count: int) -> Sequence[str]:
        return ["x", "src", *(f"at{number}" for number in range(count - 2))]

    def gather(self, shape: Shape) -> Gather:
        """Returns the op that reads the elements which this one writes from a `src` of `shape`."""
        return Gather(shape, self.follows, self.wraps, self.checked)

    def infer(self, *types: TensorType) -> TensorType:
        x, src, *positions = types
        require(
            x.dtype == src.dtype, f"x is {x.dtype} and src {src.dtype}; convert one with tc.cast"
        )
        require(x.dtype != "bool" or self.update != "add", "booleans do not add up; use max")
        check_positions(positions, self.follows, src.shape)
        followed = [dim for dim in self.follows if dim is not None]
        require(len(set(followed)) == len(followed), "two axes follow the same one")
        for size, dim in zip(x.shape, self.follows, strict=True):
            if dim is not None:
                require(dim >= 0, f"src has no axis {dim}")
                require(size >= src.shape[dim], f"x has shape {x.shape}, too small for {src.shape}")
        return TensorType.plain(x.shape, x.dtype)

    def evaluate(self, *arrays: Array) -> Array:
        x, src, *positions = arrays
        remaining, counters = iter(positions), np.indices(src.shape, sparse=True)
        offsets, inside = np.zeros(src.shape, "int64"), np.ones(src.shape, bool)
        for size, dim in zip(x.shape, self.follows, strict=True):
            at = next(remaining) if dim is None else counters[dim]
            at = np.where(at < 0, at + size, at) if self.wraps else at
            offsets, inside = offsets * size + at, inside & (at >= 0) & (at < size)
        if self.checked and not inside.all():
            raise InputError("an index is out of range")
        result = x.flatten()
        offsets, values = np.asarray(offsets)[inside], np.asarray(src)[inside]
        if self.update == "set":
            written, from_end = np.unique(offsets[::-1], return_index=True)
            result[written] = values[::-1][from_end]
        else:
            with np.errstate(all="ignore"):
                UFUNCS[self.update].at(result, offsets, values)
        return result.reshape(x.shape)

    def write(self, code: LoopBuilder, y: Tensor, *operands: Tensor) -> None:
        x, src, *positions = operands
        with code.each(y.shape, like=y) as at:
            code.set(y[at], x[at])
        if 0 in src.shape:
            return

        # Steps along a followed axis write different elements. So the first such axes are tasks,
        # and the last ones are a block that moves whole if it has the same positions throughout.
        rank = len(src.shape)
        first = next((dim for dim in range(rank) if dim not in self.follows), 0)
        last = rank
        while last > first and last - 1 in self.follows and _ignore(positions, last - 1 - rank):
            last -= 1
        with code.tasks(src.shape[:first]) as task, ExitStack() as stack:
            loops = [stack.enter_context(code.loop("i", size)) for size in src.shape[first:last]]
            outer = (*task, *loops)
            sizes = [size for size, dim in zip(y.shape, self.follows, strict=True) if dim is None]
            places = iter([
                self._place(code, stack, _broadcast(at, outer, rank), size)
                for at, size in zip(positions, sizes, strict=True)
            ])  # fmt: skip
            with code.each(src.shape[last:], like=src) as inner:
                own = (*outer, *inner)
                target = y[tuple(next(places) if dim is None else own[dim] for dim in self.follows)]
                if self.update == "set":
                    code.set(target, src[own])
                else:
                    code.set(target, apply(self.update, target, src[own]))

    def _place(self, code: LoopBuilder, stack: ExitStack, at: Expr, size: int) -> int:
        """Makes an index of a position. If unchecked, a branch on it stays open in `stack`."""
        if self.wraps:
            at = choose(less(at, 0), at + value_of(size), at)
        if self.checked:
            return code.read_index("at", at, size)
        stack.enter_context(code.when(both(at_most(0, at), less(at, value_of(size)))))
        return code.read("at", at)


def _ignore(positions: Sequence[Tensor], from_end: int) -> bool:
    """Tells whether all positions are broadcast along an axis, which has a negative number."""
    return all(
        len(at.shape) < -from_end or upper_bound(at.shape[from_end]) == 1 for at in positions
    )


def _broadcast(at: Tensor, outer: Sequence[IndexLike], rank: int) -> Expr:
    """Reads a position for the element of `src` whose first indices are `outer`."""
    axes = enumerate(at.shape, rank - len(at.shape))
    return at[tuple(0 if upper_bound(size) == 1 else outer[dim] for dim, size in axes)]
