"""Schedules for nests without a reduction: gathers, epilogues and small linear maps.

The strides of a nest's accesses decide. Vectors run along the loop that writes contiguously; if
another loop reads contiguously, the two form square blocks that `vectorize` transposes.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import Load, loads, subexpressions
from tinyconv.ir.index import Var, ceil_div, signed
from tinyconv.ir.loops import Kernel, Store
from tinyconv.ir.sizes import is_dynamic, size_hint, upper_bound
from tinyconv.passes.loop import collapse, compute_at, define, mark, mark_all, reorder, share, split
from tinyconv.passes.loop.contiguity import innermost_nest, merge_contiguous, split_at_divisions
from tinyconv.passes.loop.tree import axis_of, loops
from tinyconv.passes.loop.vectorize import SMALL_STRIDE

TASKS_FOR_EACH_THREAD = 4
SHORT_RUN = 16  # cells; inner loops that copy no more would cost more than their work


def _names(variables: Sequence[Var]) -> list[str]:
    return [var.name for var in variables]


def _contiguous(variables: Sequence[Var], access: Load) -> Var | None:
    return next((var for var in variables if access.offset.stride(var) == 1), None)


def _filling(store: Store, lanes: int) -> int:
    """As many lanes as fill a vector, where every step is on values shorter than 32 bits."""
    return lanes * max(4 // max(ITEM_SIZE[part.dtype] for part in subexpressions(store.value)), 1)


def schedule_copy(kernel: Kernel, owner: str, lanes: int) -> Kernel:
    kernel = merge_contiguous(split_at_divisions(kernel, owner), owner)
    variables, store = innermost_nest(kernel, owner)
    if store is None:
        return kernel
    source = max(loads(store.value), key=lambda load: len(load.variables), default=store.target)
    writes, reads = _contiguous(variables, store.target), _contiguous(variables, source)
    is_woven = False
    if writes and reads and upper_bound(writes.extent) < lanes <= 2 * upper_bound(reads.extent):
        # Phases are too few for a vector, but they run on into the next pixel.
        pixel = next(
            (v for v in variables if store.target.offset.stride(v) == writes.extent), reads
        )
        if reads not in (pixel, writes) and variables[-2:] == [pixel, writes]:
            kernel = collapse(kernel, _names([pixel, writes]), pixel.name)
            variables = innermost_nest(kernel, owner)[0]
            writes, is_woven = variables[-1], True
    lane, row = writes or reads or variables[-1], None
    if writes and reads and writes != reads:
        if upper_bound(writes.extent) < min(lanes, upper_bound(reads.extent)):
            lane, row = reads, writes
        elif is_woven or not 0 <= signed(source.offset.stride(writes) or 0) <= SMALL_STRIDE:
            row = reads

    inner = [var.name for var in (row, lane) if var]
    if writes == reads and not is_dynamic(lane.extent):
        lanes = _filling(store, lanes)
    for name in inner:
        kernel = split(kernel, name, lanes, f"{name}_vector")
    outer = [f"{name}_vector" if name in inner else name for name in _names(variables)]
    kernel = mark(reorder(kernel, outer + inner), lane.name, "vector")
    if row:
        return mark(kernel, row.name, "unrolled")
    cells = upper_bound(lane.extent)
    for var in reversed([var for var in variables if var != lane]):
        if (cells := cells * upper_bound(var.extent)) <= SHORT_RUN and not is_dynamic(var.extent):
            kernel = mark(kernel, var.name, "unrolled")
    return kernel


def schedule_linear_maps(
    kernel: Kernel, owner: str, feeders: Sequence[str], small: Sequence[str], lanes: int
) -> Kernel:
    """Unroll `owner`'s `small` axes, and compute the maps that feed it in registers."""
    variables, store = innermost_nest(kernel, owner)
    assert store
    lane = variables[-1].name  # an algorithm with linear maps keeps its channels last
    unrolled = [name for name in _names(variables) if axis_of(name) in small]
    outer = [name for name in _names(variables[:-1]) if name not in unrolled]
    kernel = split(kernel, lane, _filling(store, lanes), site := f"{lane}_vector")
    kernel = reorder(kernel, [*outer, site, *unrolled, lane])
    for feeder in reversed(feeders):
        kernel = compute_at(kernel, feeder, site, "register")
    for nest in [*(_names(innermost_nest(kernel, f)[0]) for f in feeders), [*unrolled, lane]]:
        kernel = mark_all(kernel, unrolled=nest[:-1], vector=nest[-1:])
    return kernel


def spread_over_threads(kernel: Kernel, owner: str, threads: int) -> Kernel:
    """Make enough of the outermost loops parallel to keep every thread busy."""
    wanted = TASKS_FOR_EACH_THREAD * threads
    for name, loop in loops(kernel).items():
        if name.startswith(f"{owner}.") and loop.kind == "serial" and wanted > 1:
            steps = size_hint(loop.var.extent)
            size, task = ceil_div(steps, wanted), f"{name}_task"
            if steps > 2 * wanted and is_dynamic(loop.var.extent):
                kernel, lets = share(kernel, name, size, task, multiple=threads)
                kernel = define(kernel, name := task, lets)
            elif steps > 2 * wanted:
                kernel = split(kernel, name, size, name := task)
            kernel = mark(kernel, name, "parallel")
            wanted = ceil_div(wanted, max(steps, 1))
    return kernel
