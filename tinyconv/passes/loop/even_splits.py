"""Splits a loop of dynamic extent into nearly equal parts, none much longer than planned.

    for w in range(n):                        for w_task in range(count):
        y[w] = x[w]       split_evenly ->         w_first = n*w_task // count
                                                  w_count = n*(w_task + 1) // count - w_first
                                                  for w in range(w_count): y[w_first + w] = ...

Unlike `split`, it leaves no guard and no short last step. A part has a fixed greatest length, so
scratch for it has a fixed size. The `Let`s that bound each part would break the perfect nest, so
`place_bounds` inserts them later, once the loops are in their order.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tinyconv.errors import ScheduleError
from tinyconv.ir.index import clamp
from tinyconv.ir.loops import Body, For, Kernel, Let, LoopId, specialize
from tinyconv.ir.sizes import Symbol, ceil_div, larger, size_hint, smaller
from tinyconv.passes.loop.tree import edit, find_loop, loops_around, prepend


class EvenSplit(NamedTuple):
    """Describes a split whose bounds are still to be placed."""

    outer: LoopId
    inner: For
    lets: tuple[Let, Let]  # a part's first step and its count
    length: int  # of a part in this call
    planned_length: int  # and at the size hints


def _count_parts(
    units: int, planned: int, multiple: int, beside: EvenSplit | None
) -> tuple[int, int]:
    """Returns how many parts `units` make, and the greatest length of one.

    Parts are `planned` units long on average. Beside another split they are shorter where that
    one's are longer, so that their product stays as planned.
    """
    longest = planned + planned // 2
    if longest == 1:
        return units, longest
    longest += planned % 2
    work, planned_work, fewest = 1, planned * multiple, 1
    if beside:
        longest += planned // 2
        work, planned_work = beside.length, planned_work * beside.planned_length
        fewest = ceil_div(units, longest * multiple)
    nearest = (units * work + planned_work // 2) // planned_work
    return smaller(larger(nearest, fewest) * multiple, units), longest


def split_evenly(
    kernel: Kernel,
    loop: LoopId,
    size: int,
    outer: LoopId,
    unit: int = 1,
    multiple: int = 1,
    beside: EvenSplit | None = None,
) -> tuple[Kernel, EvenSplit]:
    """Cuts a loop into parts of about `size` steps, which the new loop `outer` counts.

    Each starts on a multiple of `unit`. Their number is a multiple of `multiple`, unless the loop
    is too short for that.
    """
    old = find_loop(kernel, loop)
    extent, stem = old.extent, f"{outer.stage}_{outer.name}".replace(".", "_")
    units = ceil_div(extent, unit)
    count, longest = _count_parts(units, ceil_div(size, unit), multiple, beside)
    if longest > 1:
        count = Symbol(f"{stem}s", size_hint(count), definition=count).size
    part = outer.var(count)

    first = Symbol(f"{stem}_first", 0, limits=(units - 1,))
    start = first.size * unit
    limits = longest * unit, extent - start
    length = Symbol(f"{stem}_count", min(size, size_hint(extent)), 1, limits)
    end = clamp((part + 1) * units // count * unit, 0, extent)
    lets = Let(first, part * units // count), Let(length, end - start)

    step = loop.var(length.size)
    inner = replace(old, var=step, body=specialize(old.body, {old.var: step + start}))
    kernel = edit(kernel, (old, (For(part, (inner,), "serial", old.reduction, outer),)))
    planned_length = ceil_div(max(size_hint(extent), 1), max(size_hint(count), 1))
    return kernel, EvenSplit(outer, inner, lets, ceil_div(extent, count), planned_length)


def insert_lets(kernel: Kernel, loop: LoopId, lets: Body) -> Kernel:
    """Sets some sizes at the start of a loop's body, after any that it sets already."""
    if not lets:
        return kernel
    site = find_loop(kernel, loop)
    return edit(kernel, (site, (prepend(site, lets),)))


def place_bounds(kernel: Kernel, loop: LoopId, split: EvenSplit) -> Kernel:
    """Sets the bounds of a split's parts in `loop`, which lies between the split's two loops."""
    site = find_loop(kernel, loop)
    outside = {outer.id for outer in loops_around(kernel.body, site) or ()} | {loop}
    inner = find_loop(kernel, split.inner.id)
    if split.outer not in outside or loops_around(site.body, inner) is None:
        raise ScheduleError(f"it must be {split.outer} or inside that, and outside {inner.id}")
    return insert_lets(kernel, loop, split.lets)
