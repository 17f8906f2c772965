"""Defines the ops that pick elements by their values: the true ones, or boxes that lie apart."""

from __future__ import annotations

import numpy as np

from tinyconv.errors import InputError
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer, Convert, Expr, apply
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import IndexLike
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
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.ops.routine import Routine
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.types import TensorType

__all__ = ["SuppressOverlaps", "TruePositions"]

LANES = 32
# A table of boxes has a row for each of these.
LEFT, TOP, RIGHT, BOTTOM, AREA = FIELDS = range(5)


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

            with code.loop("v", size // LANES) as v:
                has_any = code.variable("has_any", 0, "bool")
                with code.lanes(LANES) as lane:
                    code.set(has_any, x[v * LANES + lane], "max")
                with code.when(has_any):
                    append(v * LANES, LANES)
            append(size // LANES * LANES, size % LANES)
            with code.while_(has_room):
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
        room = ceil_div(steps, LANES) * LANES
        with code.tasks(order.shape[:2]) as (image, class_):
            listed = apply("max", apply("min", counts[image, class_], value_of(steps)), 0)
            count = code.read("count", listed, hint=steps)
            candidates = code.scratch("candidates", (len(FIELDS), room), boxes.dtype)
            kept = code.scratch("kept", (len(FIELDS), room), boxes.dtype)
            # These are the candidates' groups, and then those of the kept boxes.
            labels = code.scratch("labels", (2, room), "int64") if groups else None
            with code.loop("i", count) as i:
                box = code.read_index("box", order[image, class_, i], boxes.shape[1])
                left, top, right, bottom = (boxes[image, box, corner] for corner in range(4))
                for field, value in enumerate([left, top, right, bottom]):
                    code.set(candidates[field, i], value)
                code.set(candidates[AREA, i], (right - left) * (bottom - top))
                if labels:
                    code.set(labels[0, i], groups[0][image, box])
            # A box of NaN overlaps nothing, so the last vector of kept boxes needs no mask.
            with (
                code.loop("field", len(FIELDS)) as row,
                code.loop("v", ceil_div(count, LANES)) as v,
                code.lanes(LANES) as lane,
            ):
                code.set(kept[row, v * LANES + lane], np.nan)
            with code.each([steps]) as (i,):
                code.set(y[image, class_, i], False)

            step, total = code.variable("step", 0), code.variable("total", 0)
            with code.while_(both(less(step, value_of(count)), less(total, limit[()]))):
                own = code.read("own", step)
                start, hit = code.variable("start", 0), code.variable("hit", 0, "int32")
                with code.while_(both(less(start, total), same(hit, 0))):
                    first = code.read("first", start)
                    with code.lanes(LANES) as lane:
                        is_rival = less(
                            threshold[()], _overlap(kept, lane + first, candidates, own)
                        )
                        if labels:
                            is_rival = both(is_rival, same(labels[1, lane + first], labels[0, own]))
                        code.set(hit, Convert(is_rival, "int32"), "max")
                    code.add(start, LANES)
                with code.when(same(hit, 0)):
                    end = code.read("end", total)
                    for field in FIELDS:
                        code.set(kept[field, end], candidates[field, own])
                    if labels:
                        code.set(labels[1, end], labels[0, own])
                    code.set(y[image, class_, own], True)
                    code.add(total, 1)
                code.add(step, 1)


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
