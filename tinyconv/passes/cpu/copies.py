"""Schedule templates for nests without a reduction: gathers, epilogues and small linear maps.

    for h, w, c: y[c, h, w] = x[h, w, c]    ->    for c_vector, hw_vector:
                                                      for c in unrolled(8):
                                                          for hw in vector(8): y[...] = x[...]

Loops that are contiguous together, as h and w are here, are merged first. Then the strides of the
accesses decide. Vectors run along the loop that writes contiguously. If another loop reads
contiguously, the two form square blocks, which `vectorize` transposes. `spread_over_threads` then
makes such a nest parallel.

In these templates, `split(loop, n, outer=name)` leaves the inner loop with the id of `loop`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import Load
from tinyconv.ir.loops import For, LoopId, Store
from tinyconv.ir.sizes import as_plain_int, ceil_div, is_dynamic, size_hint, upper_bound
from tinyconv.passes.loop.contiguity import merge_contiguous, split_at_divisions
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import ids, innermost_nest
from tinyconv.passes.loop.vectorize import SMALL_STRIDE

TASKS_FOR_EACH_THREAD = 4
SHORT_RUN = 16  # elements; inner loops that copy no more would cost more than their work


def _with_stride(loops: Sequence[For], access: Load, stride: int) -> For | None:
    return next((loop for loop in loops if access.offset.stride(loop.var) == stride), None)


def _filling_lanes(store: Store, lanes: int) -> int:
    """Scales `lanes`, which counts 32-bit values, so that narrower values fill a register too."""
    widest = max(ITEM_SIZE[part.dtype] for part in store.parts)
    return lanes * max(4 // widest, 1)


def _interleaved_pixel(
    loops: Sequence[For], target: Load, read_loop: For, lanes: int
) -> For | None:
    """Finds a loop to fuse with the innermost, where that writes too few elements for a vector.

    A transposed convolution writes `y[2*w + phase]` with two phases. Fused, w and phase are one
    long contiguous loop. That pays only if `read_loop` fills at least half a vector.
    """
    write_loop = loops[-1]
    if len(loops) < 2 or _with_stride(loops, target, 1) is not write_loop:
        return None
    if not upper_bound(write_loop.extent) < lanes <= 2 * upper_bound(read_loop.extent):
        return None
    pixel = _with_stride(loops, target, write_loop.extent)
    reads_along_another = read_loop is not pixel and read_loop is not write_loop
    return pixel if pixel is loops[-2] and reads_along_another else None


def _unroll_short_run(schedule: Schedule, outer: Sequence[For], lane: For) -> Schedule:
    """Unrolls the loops around a vector for as long as they copy only a few elements."""
    elements, short = upper_bound(lane.extent), []
    for loop in reversed(outer):
        elements *= upper_bound(loop.extent)
        if elements <= SHORT_RUN and not is_dynamic(loop.extent):
            short.append(loop.id)
    return schedule.unroll(*short) if short else schedule


def schedule_copy(schedule: Schedule, stage: str, lanes: int) -> Schedule:
    """Vectorises a stage that has no reduction."""
    schedule = merge_contiguous(split_at_divisions(schedule, stage), stage)
    loops, store = innermost_nest(schedule.kernel, stage)
    if store is None:
        return schedule
    source = max(store.reads, key=lambda load: len(load.variables), default=store.target)
    write_loop, read_loop = _with_stride(loops, store.target, 1), _with_stride(loops, source, 1)
    pixel = _interleaved_pixel(loops, store.target, read_loop, lanes) if read_loop else None
    if pixel:
        schedule = schedule.fuse_as(pixel.id.name, pixel.id, loops[-1].id)
        loops = innermost_nest(schedule.kernel, stage)[0]
        write_loop = loops[-1]

    # Vectors run along `lane`. With a `row`, the two loops form blocks that are transposed.
    lane, row = write_loop or read_loop or loops[-1], None
    if write_loop and read_loop and write_loop is not read_loop:
        read_stride = as_plain_int(source.offset.stride(write_loop.var) or 0)  # 0 if it varies
        if upper_bound(write_loop.extent) < min(lanes, upper_bound(read_loop.extent)):
            # The writes would not fill a vector, and the reads come closer.
            lane, row = read_loop, write_loop
        elif pixel or not 0 <= read_stride <= SMALL_STRIDE:
            # Only reads at a small, constant stride are cheaper to shuffle than to transpose.
            row = read_loop
    if write_loop is read_loop and not is_dynamic(lane.extent):
        lanes = _filling_lanes(store, lanes)

    inner = [row.id, lane.id] if row else [lane.id]
    for loop in inner:
        schedule = schedule.split(loop, lanes, outer=loop.suffixed("vector").name)
    outer = [loop.suffixed("vector") if loop in inner else loop for loop in ids(loops)]
    schedule = schedule.in_order(outer + inner).vectorize(lane.id)
    if row:
        return schedule.unroll(row.id)
    return _unroll_short_run(schedule, [loop for loop in loops if loop.id != lane.id], lane)


def schedule_linear_maps(
    schedule: Schedule, stage: str, feeders: Sequence[str], small_axes: Sequence[str], lanes: int
) -> Schedule:
    """Unrolls a stage's `small_axes`, and computes the maps that feed it in registers.

    This is for Winograd's transforms, each of which is one small linear map for each axis.
    """
    loops, store = innermost_nest(schedule.kernel, stage)
    assert store
    *others, lane = ids(loops)  # An algorithm with linear maps keeps its channels last.
    unrolled = [loop for loop in others if loop.name in small_axes]
    outer, site = [loop for loop in others if loop not in unrolled], lane.suffixed("vector")
    schedule = schedule.split(lane, _filling_lanes(store, lanes), outer=site.name)
    schedule = schedule.in_order([*outer, site, *unrolled, lane])
    for feeder in reversed(feeders):
        schedule = schedule.compute_at(feeder, site, "register")
    nests = [ids(innermost_nest(schedule.kernel, feeder)[0]) for feeder in feeders]
    for *rows, vector in [*nests, [*unrolled, lane]]:
        schedule = (schedule.unroll(*rows) if rows else schedule).vectorize(vector)
    return schedule


def spread_over_threads(
    schedule: Schedule, stage: str, threads: int, last: LoopId | None = None
) -> Schedule:
    """Makes enough of a stage's outermost loops parallel to keep every thread busy.

    It takes none that is inside the loop `last`.
    """
    wanted = TASKS_FOR_EACH_THREAD * threads
    for loop in list(schedule.kernel.loops.values()):  # outermost first
        if loop.id.stage != stage or loop.kind != "serial" or wanted <= 1:
            continue
        steps, task = size_hint(loop.extent), loop.id.suffixed("task")
        size = ceil_div(steps, wanted)
        if steps <= 2 * wanted:
            task = loop.id
        elif is_dynamic(loop.extent):
            schedule = schedule.split_evenly(loop.id, size, task.name, multiple=threads)
            schedule = schedule.place_bounds(task, at=task)
        else:
            schedule = schedule.split(loop.id, size, outer=task.name)
        schedule = schedule.parallelize(task)
        wanted = 1 if loop.id == last else ceil_div(wanted, max(steps, 1))
    return schedule
