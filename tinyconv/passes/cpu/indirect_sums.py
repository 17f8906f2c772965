"""The schedule template for a sum that reads at computed positions, as in `roi_align`.

    for k, c, w, t:                                  for k in parallel(100):
        sum[k, w, c] += x[at[k, w, t], c] * ...          for w, c_tile:
    for k, c, w: y[k, w, c] = sum[k, w, c]      ->           for t: <8 vectors of c>
                                                             y[k, w, c] = <those vectors>

No cost model can tell what such a sum reads, so the planner leaves it alone. Vectors run along the
row that shares a position, and a register tile is long, to spread the work of finding that.
"""

from __future__ import annotations

import math

from tinyconv.ir.expr import gathers
from tinyconv.ir.formula import Formula
from tinyconv.ir.loops import LoopId, Plan
from tinyconv.ir.sizes import upper_bound
from tinyconv.ir.target import Cpu
from tinyconv.passes.cpu.copies import schedule_copy, spread_over_threads
from tinyconv.passes.graph.queries import row_axis
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.strides import step
from tinyconv.passes.loop.tree import ids, innermost_nest

TILE_VECTORS = 8
MOST_PIXELS = 1024  # whose totals wait in scratch, to be transposed into the result together


def schedule_indirect_sum(schedule: Schedule, plan: Plan, cpu: Cpu) -> Schedule:
    """Takes all the steps for a plan whose one stage is an indirect sum."""
    (total,) = plan.stages
    loops, store = innermost_nest(schedule.kernel, total)
    result_loops, result = innermost_nest(schedule.kernel, plan.result)
    if not (store and result):  # The result is a scalar.
        return schedule
    result_loops.sort(key=lambda loop: -step(result.target, loop.var))
    kept = {loop.var: loop.id.name for loop in loops if not loop.reduction}
    row_var = row_axis(Formula(tuple(kept), store.value))
    row = LoopId(plan.result, kept[row_var]) if row_var else result_loops[-1].id

    # A vector that is put together from single elements gains nothing from a longer tile.
    lanes, source = cpu.lanes(store.value.dtype), gathers(store.value)[0].origin
    is_contiguous = row_var is not None and source.offset.stride(row_var) == 1
    tile = TILE_VECTORS * lanes if is_contiguous else lanes

    # The loops that are inside the row in the result's layout stay with one tile of it.
    place = ids(result_loops).index(row)
    outer, pixels = result_loops[:place], result_loops[place + 1 :]
    while math.prod(upper_bound(loop.extent) for loop in pixels) > MOST_PIXELS:
        outer.append(pixels.pop(0))
    site = row.suffixed("tile")
    schedule = schedule.split(row, tile, outer=site.name)
    schedule = schedule.in_order([*ids(outer), site, row, *ids(pixels)])
    schedule = spread_over_threads(schedule, plan.result, cpu.threads, last=site)
    schedule = schedule.compute_at(total, site)

    loops = innermost_nest(schedule.kernel, total)[0]
    lane = LoopId(total, row.name)
    vectors = lane.suffixed("vector")
    over = [loop.id for loop in loops if loop.reduction]
    others = [loop for loop in ids(loops) if loop != lane and loop not in over]
    schedule = schedule.split(lane, lanes, outer=vectors.name)
    schedule = schedule.in_order([*others, *over, vectors, lane]).unroll(vectors).vectorize(lane)
    return schedule_copy(schedule.cache_write(over[0], "tile"), plan.result, lanes)
