"""Builds `topk` without a sorting algorithm, since the IR has no control flow that data decides.

An element's rank is the number of elements that precede it, which takes a comparison of all pairs.
To keep that cheap, a long axis is a tournament: it is cut into groups, and only the top k of each
group go on to the next round.
"""

from __future__ import annotations

import math

from tinyconv.errors import LimitError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, gathering, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, nearest_integer
from tinyconv.ir.sizes import ceil_div, is_dynamic, lower_bound

__all__ = ["topk"]

MOST_COMPARISONS = 1 << 34  # in one round
SMALLEST_GROUP = 64


def _top_by_all_pairs(x: Value, count: int, descending: bool) -> Value:
    """Returns the indices of the first `count` elements in a stable sort of the last axis."""
    with building("rank", None, x=x) as (step, _):
        if lower_bound(x.node.type.size * x.shape[-1]) > MOST_COMPARISONS:
            raise LimitError(
                f"it would take over {MOST_COMPARISONS:,} comparisons; ask for fewer of the largest"
            )
        positions = shapes.iota(x.graph, x.shape[-1], "int32")
        ranks = step.add(ops.Rank(descending), x, positions, part="ranks")
        indices = step.add(ops.Unrank(count), ranks, positions, part="places")
        return functions.cast(indices, "int64")


def _top_by_tournament(x: Value, count: int, descending: bool, is_first_round: bool) -> Value:
    """Returns the same indices as `_top_by_all_pairs`, in several rounds if the axis is long."""
    if is_dynamic(count):
        return _top_by_all_pairs(x, count, descending)
    *rows, size = x.shape
    group_size = max(4 * count, SMALLEST_GROUP)  # A round keeps at most a quarter of a group.
    # The number of rounds cannot depend on the call, so a dynamic axis always has two.
    is_final = not is_first_round if is_dynamic(size) else size <= group_size
    if is_final:
        return _top_by_all_pairs(x, count, descending)

    x.graph.require(size >= count, f"k is {count}, but the axis has only {size} elements")
    groups = ceil_div(size, group_size)
    # The last group is filled with a value that sorts last. NaN counts as the largest.
    lowest = -math.inf if x.dtype in FLOATS else nearest_integer(-math.inf, x.dtype)
    x = shapes.pad(x, [0, groups * group_size - size], value=lowest if descending else math.nan)
    in_group = _top_by_all_pairs(shapes.reshape(x, (*rows, groups, group_size)), count, descending)
    group_starts = shapes.unsqueeze(shapes.iota(x.graph, groups) * group_size, 1)
    candidates = shapes.reshape(in_group + group_starts, (*rows, groups * count))

    elements = gathering.gather_along(x, -1, candidates, checked=False)
    winners = _top_by_tournament(elements, count, descending, is_first_round=False)
    return gathering.gather_along(candidates, -1, winners, checked=False)


def topk(
    x: Operand, k: int, dim: int = -1, largest: bool = True, *, name: str | None = None
) -> tuple[Value, Value]:
    """Returns the k largest or smallest elements along `dim`, sorted, and their indices.

    Equal elements keep their order, and NaN counts as the largest.
    """
    with building("topk", name, x=x) as (step, (x,)):
        (count,) = arguments.sizes("k", [k], 0)
        dim = arguments.axis(dim, x.ndim)
        is_last_axis = dim == x.ndim - 1
        keys = x if is_last_axis else shapes.transpose(x, dim, -1)
        descending = bool(largest)
        if not descending and x.dtype not in FLOATS:
            # An ascending tournament pads with NaN, which integers lack. `~` reverses their order.
            keys = ~keys
            descending = True
        indices = _top_by_tournament(keys, count, descending, is_first_round=True)
        if not is_last_axis:
            indices = shapes.transpose(indices, dim, -1)
        return step.finish(gathering.gather_along(x, dim, indices, checked=False)), indices
