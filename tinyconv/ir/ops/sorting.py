"""Defines a binary search, and the op behind sorts and top-k, which takes linear time on any input.

Each row of a sort goes through up to three steps:

1. Its elements become integer *keys*, of which the largest is to come first.
2. If only some are wanted, a threshold drops most of the others. Each key that is left keeps its
   *place* in the row.
3. A few keys are sorted by counting the rivals of each, and more by their digits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE, UNSIGNED, DType, limits
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer, Convert, Expr, Load, apply
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import IndexLike, Var
from tinyconv.ir.loop_builder import (
    LoopBuilder,
    Tensor,
    at_most,
    both,
    choose,
    either,
    less,
    one_if,
    same,
    value_of,
)
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.ops.routine import Routine
from tinyconv.ir.sizes import can_prove, ceil_div, larger, size_hint, smaller
from tinyconv.ir.types import TensorType

__all__ = ["Argsort", "SearchSorted"]

LANES = 8  # LLVM would pack the booleans of a wider comparison, and unpack them again.
BLOCK = 2 * LANES  # So many keys are tested against the threshold at once.
FEW = 128  # Up to so many keys, comparing all pairs in vectors beats sorting by digits.
FEW_GROUPS = 64  # Up to so many, trying the best key of each as a threshold beats a bisection.
FEWEST_TO_FILTER = 48  # In a shorter row, a threshold costs more than it saves.
GROUPS_FOR_EACH_WANTED = 4  # About 15% more keys than are wanted then pass the threshold.
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
LONGEST_ROW = (1 << 31) - 2 * BLOCK  # Places are int32.


@frozen
class Argsort(Routine):
    """Gives the indices of the first `count` elements in a stable sort of the axis `dim`.

    NaN counts as the largest.
    """

    dim: int
    count: int
    descending: bool = False

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        require(0 <= self.dim < len(x.shape), f"x has no axis {self.dim}")
        size = x.shape[self.dim]
        problem = f"k is {self.count}, but the axis has only {size} elements"
        require([self.count >= 0, self.count <= size], problem)
        require(size <= LONGEST_ROW, f"it sorts at most {LONGEST_ROW:,} elements")
        shape = (*x.shape[: self.dim], self.count, *x.shape[self.dim + 1 :])
        return TensorType.plain(shape, "int64")

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = map(_comparable, arrays)
        if self.descending:  # A stable sort of the reversed axis, read backwards, is stable too.
            backwards = np.argsort(np.flip(x, self.dim), self.dim, kind="stable")
            order = x.shape[self.dim] - 1 - np.flip(backwards, self.dim)
        else:
            order = np.argsort(x, self.dim, kind="stable")
        return np.asarray(order.take(range(self.count), self.dim), "int64")

    def write(self, code: LoopBuilder, y: Tensor, *operands: Tensor) -> None:
        (x,), dim = operands, self.dim
        size = x.shape[dim]
        with code.tasks(x.shape[:dim] + x.shape[dim + 1 :]) as at:
            before, after = at[:dim], at[dim:]
            room = (ceil_div(size, BLOCK) + 1) * BLOCK
            keys = code.scratch("keys", (2, room), _key_dtype(x.dtype))
            row = _Row(keys, code.scratch("places", (2, room), "int32"), size)
            with code.each([size]) as (i,):
                key = _key(x[*before, i, *after])
                code.set(keys[0, i], key if self.descending else -1 - key)
            with code.lanes(BLOCK) as lane:  # These fill the last block, and come last.
                code.set(keys[0, lane + size], limits(keys.dtype)[0])

            if can_prove(2 * self.count >= size) or can_prove(size < FEWEST_TO_FILTER):
                with code.loop("i", size) as i:
                    code.set(row.places[0, i], value_of(i, "int32"))
            else:
                row = _keep_best(code, row, self.count)
            side = _sort(code, row)
            with code.each([self.count]) as (i,):
                code.set(y[*before, i, *after], Convert(row.places[side, i], "int64"))


class _Row(NamedTuple):
    """Holds `size` keys and their places. Each buffer has two *sides*, and they start on side 0."""

    keys: Buffer
    places: Buffer
    size: int


def _comparable(x: Array) -> Array:
    """Widens bfloat16, whose NaN NumPy does not sort last."""
    return x.astype("float32") if x.dtype.name == "bfloat16" else x


def _key_dtype(dtype: DType) -> DType:
    return "int32" if ITEM_SIZE[dtype] < 4 or dtype in ("int32", "float32") else "int64"


def _key(x: Expr) -> Expr:
    """Returns a signed integer that is ordered as x is."""
    dtype = _key_dtype(x.dtype)
    lowest, highest = limits(dtype)
    if x.dtype in FLOATS:
        # The bits of a float are a sign and a magnitude. Both zeros get the same key.
        bits = apply("bits32" if dtype == "int32" else "bits64", x)
        magnitude = apply("and", bits, highest)
        return choose(same(x, x), choose(less(bits, 0), -magnitude, magnitude), highest)
    if x.dtype in UNSIGNED and ITEM_SIZE[x.dtype] == ITEM_SIZE[dtype]:
        return apply("xor", Convert(x, dtype), lowest)
    return x if x.dtype == dtype else Convert(x, dtype)


def _best_of_groups(code: LoopBuilder, row: _Row, wanted: int) -> Buffer:
    """Deals the keys into a few times `wanted` groups, and returns the best of each, in vectors."""
    vectors = larger(ceil_div(smaller(GROUPS_FOR_EACH_WANTED * wanted, row.size), LANES), 1)
    best = code.scratch("best", (vectors, LANES), row.keys.dtype)
    with code.loop("v", vectors) as v, code.lanes(LANES) as lane:
        code.set(best[v, lane], limits(best.dtype)[0])

    def deal(start: IndexLike, count: int) -> None:
        with code.loop("v", count) as v, code.lanes(LANES) as lane:
            code.set(best[v, lane], row.keys[0, v * LANES + lane + start], "max")

    # Each turn skips one key. Otherwise data with a period would put its best in a few groups.
    stride = vectors * LANES + 1
    with code.loop("turn", row.size // stride) as turn:
        deal(turn * stride, vectors)
    deal(row.size // stride * stride, ceil_div(row.size % stride, LANES))
    return best


def _threshold(code: LoopBuilder, best: Buffer, wanted: int) -> Load:
    """Finds the highest key that `wanted` groups reach. Seldom do many more keys reach it."""
    vectors, dtype = best.shape[0], best.dtype
    lowest, highest = limits(dtype)
    threshold, enough = code.variable("threshold", lowest, dtype), value_of(wanted, "int32")
    if can_prove(vectors * LANES <= FEW_GROUPS):
        with code.loop("v", vectors) as v:
            reaching = _counters(code)
            with code.loop("u", vectors) as u, code.loop("i", LANES) as i:
                _tally(code, reaching, lambda lane: at_most(best[v, lane], best[u, i]))
            with code.lanes(LANES) as lane:
                will_do = at_most(enough, reaching[lane])
                code.set(threshold, choose(will_do, best[v, lane], lowest), "max")
        return threshold

    # This is a bisection, which decides one bit at a time. The first step wraps round to 0.
    step = code.variable("step", lowest, dtype)
    with code.loop("bit", 8 * ITEM_SIZE[dtype]):
        trial, reaching = code.variable("trial", threshold + step), _counters(code)
        with code.loop("v", vectors) as v:
            _tally(code, reaching, lambda lane: at_most(trial, best[v, lane]))
        total = code.variable("total", 0, "int32")
        with code.lanes(LANES) as lane:
            code.add(total, reaching[lane])
        code.set(threshold, choose(at_most(enough, total), trial, threshold))
        code.set(step, choose(less(step, 0), highest // 2 + 1, apply("shift_right", step, 1)))
    return threshold


def _counters(code: LoopBuilder) -> Buffer:
    """Declares a vector of counts, which start at 0."""
    counts = code.registers("counts", (LANES,), "int32")
    with code.lanes(LANES) as lane:
        code.set(counts[lane], 0)
    return counts


def _tally(code: LoopBuilder, counts: Buffer, holds: Callable[[Var], Expr]) -> None:
    """Adds 1 to the count of each lane in which a condition holds."""
    with code.lanes(LANES) as lane:
        code.add(counts[lane], one_if(holds(lane), "int32"))


def _keep_best(code: LoopBuilder, row: _Row, wanted: int) -> _Row:
    """Moves to the front of the row, in order, some keys that include the `wanted` largest."""
    threshold = _threshold(code, _best_of_groups(code, row, wanted), wanted)
    kept = code.variable("kept", 0)

    def may_win(key: Expr) -> Expr:
        """Lets a tie with the threshold pass only while too few earlier keys have."""
        has_room = less(kept, value_of(wanted))
        return either(less(threshold, key), both(same(key, threshold), has_room))

    with code.loop("block", ceil_div(row.size, BLOCK)) as block:
        top = code.variable("top", row.keys[0, block * BLOCK])
        with code.lanes(BLOCK) as lane:
            code.set(top, row.keys[0, block * BLOCK + lane], "max")
        with code.when(may_win(top)), code.loop("j", BLOCK) as j:
            # Every key is written, but the end moves on only from one that passes.
            key = code.variable("key", row.keys[0, block * BLOCK + j])
            end = code.read("end", kept)
            code.set(row.keys[0, end], key)
            code.set(row.places[0, end], value_of(block * BLOCK + j, "int32"))
            code.add(kept, one_if(may_win(key)))
    return row._replace(size=code.read("candidates", kept, hint=wanted))


def _sort(code: LoopBuilder, row: _Row) -> int:
    """Sorts the places by their keys, and returns the side on which they end."""
    side = code.variable("side", 0)
    if can_prove(row.size <= FEW):
        _sort_by_rivals(code, row, side)
    elif can_prove(row.size > FEW):
        _sort_by_digits(code, row, side)
    else:
        with code.when(at_most(value_of(row.size), FEW)):
            _sort_by_rivals(code, row, side)
        with code.when(less(FEW, value_of(row.size))):
            _sort_by_digits(code, row, side)
    return code.read("last_side", side)


def _sort_by_rivals(code: LoopBuilder, row: _Row, side: Load) -> None:
    """Puts each place after as many others as have a better key, or the same and come earlier."""
    keys, places, size = row
    ranks = code.scratch("ranks", (FEW,), "int32")
    with code.loop("v", ceil_div(size, LANES)) as v:
        ahead, first = _counters(code), code.read("first", value_of(v * LANES), hint=size // 2)
        end = smaller(first + LANES, size)

        def own(lane: Var) -> Load:
            return keys[0, lane + first]

        # A rival in an earlier vector wins a tie, and one in a later vector loses it.
        with code.loop("rival", first) as rival:
            _tally(code, ahead, lambda lane: at_most(own(lane), keys[0, rival]))
        with code.loop("rival", size - first) as rival:
            _tally(code, ahead, lambda lane: less(own(lane), keys[0, rival + first]))
        with code.loop("rival", end - first) as rival:
            key, place = keys[0, rival + first], places[0, rival + first]
            _tally(
                code, ahead, lambda j: both(same(own(j), key), less(place, places[0, j + first]))
            )
        with code.lanes(LANES) as lane:
            code.set(ranks[v * LANES + lane], ahead[lane])
    with code.loop("i", size) as i:
        code.set(places[1, code.read("rank", ranks[i])], places[0, i])
    code.set(side, 1)


def _sort_by_digits(code: LoopBuilder, row: _Row, side: Load) -> None:
    """Writes a radix sort. Each round orders the keys by one digit, onto the other side."""
    keys, places, size = row
    starts = code.scratch("starts", (DIGITS,), "int32")
    with code.loop("round", 8 * ITEM_SIZE[keys.dtype] // DIGIT_BITS) as round_:
        old = code.read("old", side)

        def digit(position: IndexLike) -> int:
            # This makes the largest key the smallest unsigned number.
            reverse = apply("xor", keys[old, position], limits(keys.dtype)[1])
            shifted = apply("shift_right", reverse, value_of(round_ * DIGIT_BITS, keys.dtype))
            return code.read("digit", apply("and", shifted, DIGITS - 1))

        with code.loop("v", DIGITS // LANES) as v, code.lanes(LANES) as lane:
            code.set(starts[v * LANES + lane], 0)
        with code.loop("i", size) as i:
            code.add(starts[digit(i)], 1)
        with code.when(less(starts[digit(0)], value_of(size, "int32"))):  # Not all are alike.
            total = code.variable("total", 0, "int32")
            with code.loop("d", DIGITS) as d:
                count = code.variable("count", starts[d])
                code.set(starts[d], total)
                code.add(total, count)
            with code.loop("i", size) as i:
                start = starts[digit(i)]
                new = code.read("new", start)
                code.set(start, value_of(new + 1, "int32"))
                code.set(keys[1 - old, new], keys[old, i])
                code.set(places[1 - old, new], places[old, i])
            code.set(side, 1 - side)


@frozen
class SearchSorted(Routine):
    """Gives the place at which each element of `values` would go into an ascending row of x.

    x is one row for all values, or has a row for each of theirs. A value goes before those that it
    equals, or with `right` after them.
    """

    right: bool = False

    roles = ("x", "values")

    def infer(self, *types: TensorType) -> TensorType:
        x, values = types
        require(x.dtype == values.dtype, f"got both {x.dtype} and {values.dtype} operands")
        if len(x.shape) != 1:
            problem = f"the values have shape {values.shape}, and x has other rows: {x.shape}"
            require(len(x.shape) == len(values.shape) > 0, problem)
            require(all_equal(x.shape[:-1], values.shape[:-1]), problem)
        return TensorType.plain(values.shape, "int64")

    def evaluate(self, *arrays: Array) -> Array:
        x, values = map(_comparable, arrays)
        result = np.empty(values.shape, "int64")
        for row in np.ndindex(x.shape[:-1]):
            result[row] = np.searchsorted(x[row], values[row], "right" if self.right else "left")
        return result

    def write(self, code: LoopBuilder, y: Tensor, *operands: Tensor) -> None:
        x, values = operands
        with code.tasks(values.shape) as at:
            key = code.variable("key", _key(values[at]))
            low, high = code.variable("low", 0), code.variable("high", value_of(x.shape[-1]))
            with code.while_(less(low, high), size_hint(x.shape[-1]).bit_length()):
                middle = code.read("middle", apply("shift_right", low + high, 1))
                other = _key(x[*at[: len(x.shape) - 1], middle])
                goes_after = code.variable(
                    "goes_after", (at_most if self.right else less)(other, key)
                )
                code.set(low, choose(goes_after, value_of(middle + 1), low))
                code.set(high, choose(goes_after, high, value_of(middle)))
            code.set(y[at], low)
