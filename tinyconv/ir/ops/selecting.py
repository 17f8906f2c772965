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
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.types import TensorType

__all__ = ["CountTrue", "SuppressOverlaps", "TruePositions"]

LANES = 8  # LLVM would pack the booleans of a wider comparison, and unpack them again.
BLOCK = 4 * LANES  # So many elements or boxes are tested between two branches.
LEFT, TOP, RIGHT, BOTTOM, AREA = FIELDS = range(5)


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

        def new_table(name: str) -> _BoxTable:
            room = ceil_div(steps, BLOCK) * BLOCK
            labels = code.scratch(f"{name}_groups", (room,), "int64") if groups else None
            return _BoxTable(code.scratch(name, (len(FIELDS), room), boxes.dtype), labels)

        with code.tasks(order.shape[:2]) as (image, class_):
            listed = apply("max", apply("min", counts[image, class_], value_of(steps)), 0)
            count = code.read("count", listed, hint=steps)
            candidates, kept = new_table("candidates"), new_table("kept")
            with code.loop("i", count) as i:
                box = code.read_index("box", order[image, class_, i], boxes.shape[1])
                left, top, right, bottom = (boxes[image, box, corner] for corner in range(4))
                fields = [left, top, right, bottom, (right - left) * (bottom - top)]
                candidates.put(code, i, fields, groups[0][image, box] if groups else None)
            # A box of NaN overlaps nothing, so the last block of kept boxes needs no mask.
            with code.loop("i", ceil_div(count, BLOCK) * BLOCK) as i:
                kept.put(code, i, [np.nan] * len(FIELDS), 0)
            with code.each([steps]) as (i,):
                code.set(y[image, class_, i], False)

            step, total = code.variable("step", 0), code.variable("total", 0)
            with code.while_(both(less(step, value_of(count)), less(total, limit[()])), steps):
                own = code.read("own", step)
                with code.when(_is_clear(code, candidates, own, kept, total, threshold[()])):
                    fields = [candidates.fields[field, own] for field in FIELDS]
                    group = candidates.groups[own] if candidates.groups else None
                    kept.put(code, code.read("end", total), fields, group)
                    code.set(y[image, class_, own], True)
                    code.add(total, 1)
                code.add(step, 1)


class _BoxTable(NamedTuple):
    """Holds boxes with each of their `FIELDS` in a row of its own, so that they load as vectors."""

    fields: Buffer
    groups: Buffer | None

    def put(
        self,
        code: LoopBuilder,
        i: IndexLike,
        fields: Sequence[Expr | float],
        group: Expr | int | None,
    ) -> None:
        for field, value in zip(FIELDS, fields, strict=True):
            code.set(self.fields[field, i], value)
        if self.groups and group is not None:
            code.set(self.groups[i], group)


def _is_clear(
    code: LoopBuilder, boxes: _BoxTable, own: int, kept: _BoxTable, total: Expr, threshold: Expr
) -> Expr:
    """Tells whether none of the `total` kept boxes suppresses the box `own`."""
    start, hit = code.variable("start", 0), code.variable("hit", 0, "int32")
    with code.while_(both(less(start, total), same(hit, 0)), kept.fields.shape[1] // BLOCK // 4):
        first, hits = code.read("first", start), code.registers("hits", (LANES,), "int32")
        with code.lanes(LANES) as lane:
            code.set(hits[lane], 0)
        with code.loop("v", BLOCK // LANES) as v, code.lanes(LANES) as lane:
            rival = v * LANES + lane + first
            suppresses = less(threshold, _overlap(kept.fields, rival, boxes.fields, own))
            if kept.groups and boxes.groups:
                suppresses = both(suppresses, same(kept.groups[rival], boxes.groups[own]))
            code.add(hits[lane], one_if(suppresses, "int32"))
        with code.lanes(LANES) as lane:
            code.add(hit, hits[lane])
        code.add(start, BLOCK)
    return same(hit, 0)


def _overlap(one: Buffer, i: IndexLike, other: Buffer, j: IndexLike) -> Expr:
    """Returns the intersection over union of a box from each of two tables."""

    def shared(low: int, high: int) -> Expr:
        # Unlike `max` and `min`, these spend nothing on a NaN, which the areas pass on anyway.
        start = choose(less(one[low, i], other[low, j]), other[low, j], one[low, i])
        end = choose(less(other[high, j], one[high, i]), other[high, j], one[high, i])
        return choose(less(0, end - start), end - start, 0)

    # The `max` keeps the product from fusing with the subtraction, which would round differently.
    intersection = apply("max", shared(LEFT, RIGHT) * shared(TOP, BOTTOM), 0)
    return intersection / (one[AREA, i] + other[AREA, j] - intersection)
