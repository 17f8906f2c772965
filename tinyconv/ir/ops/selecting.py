"""Defines the ops that pick elements by their values: the true ones, or boxes that lie apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinyconv.errors import InputError
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer, Expr, apply
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import IndexLike, Var
from tinyconv.ir.loop_builder import (
    LoopBuilder,
    Tensor,
    both,
    choose,
    less,
    one_if,
    same,
    value_of,
)
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.ops.routine import Routine
from tinyconv.ir.types import TensorType

__all__ = ["CountTrue", "SuppressOverlaps", "TruePositions"]

LANES = 8  # LLVM would pack the booleans of a wider comparison, and unpack them again.
BLOCK = 4 * LANES  # So many elements or boxes are tested between two branches.


@frozen
class CountTrue(Op):
    """Counts the true elements of a vector. Unlike a cast and a sum, it stores no integers."""

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        require(x.dtype == "bool" and len(x.shape) == 1, "x must be a vector of booleans")
        return TensorType.plain((), "int64")

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x,) = operands
        k = Var("k", x.shape[0])
        return Formula(axes, one_if(x[k]), (k,), "add")


@frozen
class TruePositions(Routine):
    """Gives the positions of the first `count` true elements of a vector, and 0 for any lacking."""

    count: int

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        require(x.dtype == "bool" and len(x.shape) == 1, "x must be a vector of booleans")
        require(self.count >= 0, "the count is negative")
        return TensorType.plain((self.count,), "int64")

    def evaluate(self, *arrays: Array) -> Array:
        found = np.flatnonzero(arrays[0])[: self.count].astype("int64")
        return np.pad(found, (0, self.count - len(found)))

    def write(self, code: LoopBuilder, y: Tensor, *operands: Tensor) -> None:
        (x,) = operands
        (size,) = x.shape
        with code.tasks():
            found = code.variable("found", 0)
            has_room = less(found, value_of(self.count))

            def append(start: IndexLike, count: int) -> None:
                """Writes each position, but moves on only from a true one. That has no branch."""
                with code.loop("i", count) as i, code.when(has_room):
                    code.set(y[code.read("end", found)], value_of(i + start))
                    code.add(found, one_if(x[i + start]))

            with code.loop("block", size // BLOCK) as block:
                has_any = code.variable("has_any", 0, "bool")
                with code.lanes(BLOCK) as lane:
                    code.set(has_any, x[block * BLOCK + lane], "max")
                with code.when(has_any):
                    append(block * BLOCK, BLOCK)
            append(size // BLOCK * BLOCK, size % BLOCK)
            with code.while_(has_room, typical=0):
                code.set(y[code.read("end", found)], 0)
                code.add(found, 1)


@frozen
class SuppressOverlaps(Routine):
    """Tells which boxes greedy non-maximum suppression keeps.

    `boxes` is (batch, boxes, 4), with the low corner first. `order` is (batch, classes, steps), and
    lists each class's boxes from the best down, of which only the first `counts[batch, class]` take
    part. A box is kept unless its intersection over union with a kept one exceeds the scalar
    `threshold`, or `limit` are kept already. With `groups`, an integer for each box, only boxes of
    one group suppress each other. The result has a boolean for each element of `order`.
    """

    roles = ("boxes", "order", "counts", "threshold", "limit", "groups")

    def infer(self, *types: TensorType) -> TensorType:
        boxes, order, counts, threshold, limit, *groups = types
        require(boxes.dtype in FLOATS, f"the boxes are {boxes.dtype}; they must be floats")
        require(threshold.dtype == boxes.dtype, "the threshold must have the dtype of the boxes")
        integers = (order, counts, limit, *groups)
        require(all(x.dtype == "int64" for x in integers), "indices and counts must be int64")
        require(threshold.shape == limit.shape == (), "the threshold and the limit are scalars")
        batch, classes, _ = order.shape
        _, count, _ = boxes.shape
        expected = [(batch, count, 4), (batch, classes), (batch, count)]
        for x, shape in zip((boxes, counts, *groups), expected[: 2 + len(groups)], strict=True):
            problem = f"an operand has shape {x.shape}; it must be {shape}"
            require(len(x.shape) == len(shape) and all_equal(x.shape, shape), problem)
        return TensorType.plain(order.shape, "bool")

    def evaluate(self, *arrays: Array) -> Array:
        boxes, order, counts, threshold, limit, *groups = arrays
        result = np.zeros(order.shape, bool)
        for row in np.ndindex(counts.shape):
            listed = order[row][: max(counts[row], 0)]
            if ((listed < 0) | (listed >= boxes.shape[1])).any():
                raise InputError("an index is out of range")
            low, high = boxes[row[0], listed, :2], boxes[row[0], listed, 2:]
            group = groups[0][row[0], listed] if groups else np.zeros(len(listed))
            is_kept = result[row][: len(listed)]
            with np.errstate(all="ignore"):
                areas = (high - low).prod(1)
                for i in range(len(listed)):
                    sides = np.minimum(high[is_kept], high[i]) - np.maximum(low[is_kept], low[i])
                    shared = np.where(sides > 0, sides, 0).prod(1)
                    overlaps = shared / (areas[is_kept] + areas[i] - shared) > threshold
                    is_rival = overlaps & (group[is_kept] == group[i])
                    is_kept[i] = len(is_rival) < limit and not is_rival.any()
        return result

    def write(self, code: LoopBuilder, y: Tensor, *operands: Tensor) -> None:
        boxes, order, counts, threshold, limit, *groups = operands
        steps = order.shape[2]
        room = (steps // BLOCK + 1) * BLOCK
        with code.tasks(order.shape[:2]) as (image, class_):
            with code.each([steps]) as (i,):
                code.set(y[image, class_, i], False)
            # Each field of the kept boxes has a buffer of its own, so that they load as vectors.
            kept = [
                code.scratch(f"kept_{name}", (room,), boxes.dtype) for name in _Box._fields[:-1]
            ]
            kept += [code.scratch("kept_group", (room,), "int64") for _ in groups]
            step, total = code.variable("step", 0), code.variable("total", 0)

            def start_block() -> None:
                """Fills the next block with boxes of NaN, which overlap nothing."""
                end = code.read("end", total)
                for field in kept:
                    with code.lanes(BLOCK) as lane:
                        code.set(field[lane + end], np.nan if field.dtype in FLOATS else 0)

            start_block()
            count = code.variable("count", apply("min", counts[image, class_], value_of(steps)))
            with code.while_(both(less(step, count), less(total, limit[()])), steps):
                own = code.read("own", step)
                number = code.read_index("box", order[image, class_, own], boxes.shape[1])
                left, top, right, bottom = (boxes[image, number, corner] for corner in range(4))
                area = code.variable("area", _rounded((right - left) * (bottom - top)))
                box = _Box(left, top, right, bottom, area, *(x[image, number] for x in groups))
                with code.when(_is_clear(code, box, kept, total, threshold[()])):
                    end = code.read("end", total)
                    for field, value in zip(kept, box, strict=False):
                        assert value is not None
                        code.set(field[end], value)
                    code.set(y[image, class_, own], True)
                    code.add(total, 1)
                    with code.when(same(apply("and", total, BLOCK - 1), 0), often=False):
                        start_block()
                code.add(step, 1)


class _Box(NamedTuple):
    left: Expr
    top: Expr
    right: Expr
    bottom: Expr
    area: Expr
    group: Expr | None = None


def _is_clear(
    code: LoopBuilder, box: _Box, kept: Sequence[Buffer], total: Expr, threshold: Expr
) -> Expr:
    """Tells whether none of the `total` kept boxes suppresses this one."""
    start, hit = code.variable("start", 0), code.variable("hit", 0, "int32")
    with code.while_(both(less(start, total), same(hit, 0)), kept[0].shape[0] // BLOCK // 4):
        first, hits = code.read("first", start), code.registers("hits", (LANES,), "int32")
        with code.lanes(LANES) as lane:
            code.set(hits[lane], 0)
        with code.loop("v", BLOCK // LANES) as v, code.lanes(LANES) as lane:
            rival = _Box(*(field[v * LANES + lane + first] for field in kept))
            suppresses = less(threshold, _overlap(rival, box))
            if rival.group and box.group:
                suppresses = both(suppresses, same(rival.group, box.group))
            code.add(hits[lane], one_if(suppresses, "int32"))
        with code.lanes(LANES) as lane:
            code.add(hit, hits[lane])
        code.add(start, BLOCK)
    return same(hit, 0)


def _rounded(product: Expr) -> Expr:
    """Keeps a product from fusing with a sum, which could change a tie with the threshold."""
    return apply("max", product, -np.inf)


def _overlap(one: _Box, other: _Box) -> Expr:
    """Returns the intersection over union of two boxes."""

    def shared(low: Expr, other_low: Expr, high: Expr, other_high: Expr) -> Expr:
        # Unlike `max` and `min`, these spend nothing on a NaN, which the areas pass on anyway.
        start = choose(less(low, other_low), other_low, low)
        end = choose(less(other_high, high), other_high, high)
        return choose(less(0, end - start), end - start, 0)

    width = shared(one.left, other.left, one.right, other.right)
    height = shared(one.top, other.top, one.bottom, other.bottom)
    intersection = _rounded(width * height)
    return intersection / (one.area + other.area - intersection)
