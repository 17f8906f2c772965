"""Schedule steps that add a long sum in blocks, since rounding error grows with a sum's length.

for c in range(1024): sum += x[c]    ->    for c_block in range(4):
                                               part = 0
                                               for c in range(256): part += x[256*c_block + c]
                                               sum += part
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tinyconv.ir.loops import LoopId
from tinyconv.ir.sizes import ceil_div, is_dynamic
from tinyconv.passes.loop.schedule import Schedule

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
    """Does as `cut_sum` where some extents are dynamic. `widen_dynamic_sum` must follow."""
    place = max(n for n, loop in enumerate(loops) if is_dynamic(count_steps(schedule, [loop])))
    loop, inner = loops[place], loops[place + 1 :]
    steps = count_steps(schedule, inner)
    if 2 * steps > most:
        schedule, blocks, terms = cut_sum(schedule, inner, most, "block")
        return CutSum(schedule, loops[: place + 1] + blocks, terms)
    block = loop.suffixed("block")
    schedule = schedule.split_evenly(loop, most // steps, block.name)
    return CutSum(schedule, [*loops[:place], block], loops[place:])


def widen_dynamic_sum(schedule: Schedule, blocks: Sequence[LoopId], total: str) -> Schedule:
    """Finishes `cut_dynamic_sum`. There may be any number of blocks, so they add up in float64."""
    if blocks[-1] in schedule.state.unplaced:
        schedule = schedule.place_bounds(blocks[-1], blocks[-1])
    return schedule.widen_sum(total)
