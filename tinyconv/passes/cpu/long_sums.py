"""Schedule steps that add a long sum in blocks, since rounding error grows with a sum's length.

for c in range(1024): sum += x[c]    ->    for c_block in range(4):
                                               part = 0
                                               for c in range(256): part += x[256*c_block + c]
                                               sum += part

A sum of dynamic length may have any number of blocks. So its total is kept in float64, or else is
*spilled* there once it has taken as many blocks as float32 can.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tinyconv.ir.expr import Convert, Load, select
from tinyconv.ir.formula import counter, extents
from tinyconv.ir.index import Var, conjoin, index
from tinyconv.ir.loops import Allocate, For, If, Kernel, Let, LoopId, Store, stores, walk
from tinyconv.ir.sizes import ceil_div, is_dynamic, size_hint
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import edit, find_allocation, loops_around, nest, writers_of

MOST_PARTIAL_SUMS = 256  # are added in sequence; more get another level of blocks


class CutSum(NamedTuple):
    """Holds a schedule, and a sum's loops in it: those over blocks, and those within one."""

    schedule: Schedule
    blocks: list[LoopId]
    terms: list[LoopId]


def count_steps(schedule: Schedule, loops: Sequence[LoopId]) -> int:
    return math.prod(schedule.kernel.loops[loop].extent for loop in loops)


def cut_sum(schedule: Schedule, loops: list[LoopId], most: int, suffix: str) -> CutSum:
    """Divides a sum's loops so that the inner ones have at most `most` steps, splitting one."""
    for place in reversed(range(len(loops))):
        loop = loops[place]
        extent = schedule.kernel.loops[loop].extent
        if extent <= most:
            most //= extent
            continue
        if most == 1:
            return CutSum(schedule, loops[: place + 1], loops[place + 1 :])
        divisors = (size for size in range(most, most // 2, -1) if extent % size == 0)
        size, blocks = (
            next(divisors, ceil_div(extent, ceil_div(extent, most))),
            loop.suffixed(suffix),
        )
        schedule = schedule.split(loop, size, outer=blocks.name)
        return CutSum(schedule, [*loops[:place], blocks], loops[place:])
    return CutSum(schedule, [], loops)


def cut_dynamic_sum(schedule: Schedule, loops: list[LoopId], most: int) -> CutSum:
    """Does as `cut_sum` where some extents are dynamic. `bound_blocks` must follow."""
    place = max(n for n, loop in enumerate(loops) if is_dynamic(count_steps(schedule, [loop])))
    loop, inner = loops[place], loops[place + 1 :]
    steps = count_steps(schedule, inner)
    if 2 * steps > most:
        schedule, blocks, terms = cut_sum(schedule, inner, most, "block")
        return CutSum(schedule, loops[: place + 1] + blocks, terms)
    block, outer = loop.suffixed("block"), count_steps(schedule, loops[:place])
    is_short = size_hint(count_steps(schedule, loops)) <= most
    if is_short and not is_dynamic(outer) and 1 < outer <= most // steps:
        # A block takes the outer loops whole, so that there is only one at the size hints.
        schedule = schedule.split_evenly(loop, most // (outer * steps), block.name)
        return CutSum(schedule.in_order([block, *loops]), [block], loops)
    schedule = schedule.split_evenly(loop, most // steps, block.name)
    return CutSum(schedule, [*loops[:place], block], loops[place:])


def bound_blocks(schedule: Schedule, blocks: Sequence[LoopId]) -> Schedule:
    """Finishes `cut_dynamic_sum`, once the loops are in their order."""
    if blocks[-1] in schedule.state.unplaced:
        return schedule.place_bounds(blocks[-1], blocks[-1])
    return schedule


class _BlockedSum(NamedTuple):
    """Describes a total in scratch, to which each block of a sum adds its registers."""

    merge: Store
    blocks: list[For]  # the sum's loops between the total's declaration and `merge`
    sweep: list[For]  # the loops around `merge` in one block


def _dynamic_blocked_sum(kernel: Kernel, total: str) -> _BlockedSum | None:
    """Describes the sum into a buffer, if that is in float32 and has a dynamic number of blocks."""
    merge, *others = writers_of(kernel.body, total)
    is_merge = isinstance(merge.value, Load) and merge.value.buffer.scope == "register"
    if others or not is_merge or merge.combine != "add" or merge.target.dtype != "float32":
        return None
    outside = loops_around(kernel.body, find_allocation(kernel, total)) or []
    loops = (loops_around(kernel.body, merge) or [])[len(outside) :]
    places = [place for place, loop in enumerate(loops) if loop.reduction]
    blocks = [loops[place] for place in places]
    if not is_dynamic(*(loop.extent for loop in blocks)):
        return None
    sweep = loops[places[-1] + 1 :]
    is_plain = not any(isinstance(statement, Let) for statement in walk(tuple(sweep[:1])))
    return _BlockedSum(merge, blocks, sweep) if is_plain else None


def totals_to_spill(kernel: Kernel) -> dict[str, _BlockedSum]:
    """Finds the sums that `spill_long_totals` keeps accurate, by the names of their totals."""
    targets = (s.target.buffer for s in stores(kernel.body) if s.combine) if kernel.sizes else ()
    names = dict.fromkeys(buffer.name for buffer in targets if buffer.scope == "scratch")
    return {name: found for name in names if (found := _dynamic_blocked_sum(kernel, name))}


def spill_long_totals(kernel: Kernel) -> Kernel:
    """Lets each float32 total take any number of blocks, at no cost to a sum that has few.

    In a long sum, the total now and then moves into a second one in float64. It comes back after
    the last block. That is rare, so it is done in plain loops, which compile quickly.
    """
    for name in totals_to_spill(kernel):
        found = _dynamic_blocked_sum(kernel, name)  # An earlier edit has replaced some loops.
        assert found
        kernel = _with_spill(kernel, found)
    return kernel


def _with_spill(kernel: Kernel, blocked: _BlockedSum) -> Kernel:
    merge, blocks, sweep = blocked
    counters = [loop.var for loop in blocks]
    block, count = counter(counters), math.prod(extents(counters))
    left = count - 1 - block
    is_due = conjoin([index(count) > MOST_PARTIAL_SUMS, left % MOST_PARTIAL_SUMS < 1])
    if is_due is None:
        return kernel

    copies = {loop.var: Var(f"{loop.var.name}_spill", loop.extent) for loop in sweep}
    guard = tuple(condition.substitute(copies) for condition in merge.guard)
    total = merge.target.at(copies)
    wide = Load(
        replace(total.buffer, name=f"{total.buffer.name}_wide", dtype="float64"), total.indices
    )
    earlier = select([block >= MOST_PARTIAL_SUMS], wide, 0.0)
    moves = (
        Store(wide, earlier + Convert(total, "float64"), guard=guard),
        Store(total, select([left < 1], Convert(wide, "float32"), 0.0), guard=guard),
    )
    spill = If(is_due, nest([For(var, ()) for var in copies.values()], moves))
    allocation, last = find_allocation(kernel, total.buffer.name), blocks[-1]
    return edit(
        kernel,
        (allocation, (allocation, Allocate(wide.buffer))),
        (last, (last.around((*last.body, spill)),)),
    )
