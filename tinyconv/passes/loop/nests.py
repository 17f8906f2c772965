"""Transforms that reshape a nest: split, fuse, reorder, and mark the kinds of loops.

    for i in range(10):                  for i_outer in range(3):
        y[i] = x[i]          split ->        for i in range(4):
                                                 if 4*i_outer + i < 10: y[4*i_outer + i] = ...

Guards sit on stores, so a nest stays perfect until `peel` turns them into branches.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import substitute
from tinyconv.ir.formula import Axes
from tinyconv.ir.index import conjoin, unflatten
from tinyconv.ir.loops import (
    GRID_KINDS,
    Body,
    For,
    Kernel,
    LoopId,
    LoopKind,
    Store,
    map_bodies,
    specialize,
)
from tinyconv.ir.sizes import ceil_div, is_dynamic, sample_values, upper_bound
from tinyconv.passes.loop.tree import edit, find_loop, map_stores, nest, perfect_nest


def textbook_nest(stage: str, axes: Axes, over: Axes, store: Store) -> Body:
    """Puts a store in a loop for each of a formula's axes, and then each of its sum's."""
    loops = [For.named(LoopId(stage, a.name), a.extent, reduction=a in over) for a in axes + over]
    counters = {axis: loop.var for axis, loop in zip(axes + over, loops, strict=True)}
    guard = conjoin(condition.substitute(counters) for condition in store.guard)
    assert guard is not None
    value = substitute(store.value, counters)
    return nest(loops, (Store(store.target.at(counters), value, store.combine, guard),))


def split_loop(loop: For, factor: int, outer_id: LoopId, inner_id: LoopId) -> For:
    """Returns two loops in the place of one. The inner has `factor` steps, and keeps the kind."""
    extent = loop.extent
    is_whole = factor == extent
    outer = For.named(outer_id, 1 if is_whole else ceil_div(extent, factor))
    # A dynamic extent may be known never to reach the factor.
    can_fill = is_whole or max(sample_values(extent)) >= factor
    inner = For.named(inner_id, factor if can_fill else min(factor, upper_bound(extent)))
    position = outer.var * factor + inner.var
    body = specialize(loop.body, {loop.var: position})
    if extent % inner.extent:
        inside = position < extent
        body = map_stores(body, lambda store: replace(store, guard=(*store.guard, inside)))
    inner = For(inner.var, body, loop.kind, loop.reduction, inner_id)
    return For(outer.var, (inner,), "serial", loop.reduction, outer_id)


def split(kernel: Kernel, loop: LoopId, factor: int, outer: LoopId, inner: LoopId) -> Kernel:
    old = find_loop(kernel, loop)
    return edit(kernel, (old, (split_loop(old, factor, outer, inner),)))


def fuse_loops(loops: Sequence[For], fused_id: LoopId) -> For:
    """Returns one loop in the place of a perfect nest."""
    extents = [loop.extent for loop in loops]
    var = fused_id.var(math.prod(extents))
    positions = dict(zip((loop.var for loop in loops), unflatten(var, extents), strict=True))
    innermost = loops[-1]
    body = specialize(innermost.body, positions)
    return For(var, body, innermost.kind, innermost.reduction, fused_id)


def _nest_of(kernel: Kernel, loops: Sequence[LoopId]) -> list[For]:
    """Returns the perfect nest that starts at the outermost of these loops, and has them all."""
    outermost = next(loop for loop in kernel.loops.values() if loop.id in loops)
    chain = perfect_nest((outermost,))[0]
    if not set(loops) <= {loop.id for loop in chain}:
        raise ScheduleError(f"{', '.join(map(str, loops))} are not loops of one perfect nest")
    return chain


def fuse(kernel: Kernel, loops: Sequence[LoopId], fused: LoopId) -> Kernel:
    """Makes one loop of several in a perfect nest, in the place of the last that is listed."""
    chain = _nest_of(kernel, loops)
    parts = [find_loop(kernel, loop) for loop in loops]
    if len({part.reduction for part in parts}) > 1:
        raise ScheduleError("it joins a loop of the sum and a loop of the result")
    place = [loop.id for loop in chain].index(loops[-1])
    outer = [loop for loop in chain[:place] if loop.id not in loops]
    inner = [loop for loop in chain[place:] if loop.id not in loops]
    parts[-1] = parts[-1].around(nest(inner, chain[-1].body))
    return edit(kernel, (chain[0], nest(outer, (fuse_loops(parts, fused),))))


def reorder(kernel: Kernel, loops: Sequence[LoopId]) -> Kernel:
    """Puts loops of one perfect nest in this order. The others keep their places."""
    chain = _nest_of(kernel, loops)
    wanted = (find_loop(kernel, loop) for loop in loops)
    order = [next(wanted) if loop.id in loops else loop for loop in chain]
    if all(new is old for new, old in zip(order, chain, strict=True)):
        return kernel
    return edit(kernel, (chain[0], nest(order, chain[-1].body)))


def check_kind(loop: For, kind: LoopKind) -> None:
    """Refuses a kind under which a loop would race, or could not be written out."""
    name = loop.id.name
    if loop.reduction and kind in ("parallel", *GRID_KINDS):
        raise ScheduleError(f"the steps of {name} add to one result, so they would race")
    if kind not in ("serial", "parallel", "block") and is_dynamic(loop.extent):
        raise ScheduleError(f"{name} has the dynamic extent {loop.extent}; split it first")


def mark(kernel: Kernel, loops: Collection[LoopId], kind: LoopKind) -> Kernel:
    """Says how some loops run: in parallel, unrolled, as a vector, or across a GPU's grid."""
    return kernel.with_body(_marked(kernel.body, loops, kind))


def _marked(body: Body, loops: Collection[LoopId], kind: LoopKind) -> Body:
    result = []
    for loop in body:
        if type(loop) is For and loop.id in loops:
            check_kind(loop, kind)
            if kind == "vector" and not (len(loop.body) == 1 and isinstance(loop.body[0], Store)):
                raise ScheduleError(f"{loop.id} must hold just one store to become a vector")
            loop = For(loop.var, loop.body, kind, loop.reduction, loop.id)
        if not (type(loop) is For and loop.loops.keys().isdisjoint(loops)):
            loop = map_bodies(loop, lambda inner: _marked(inner, loops, kind))
        result.append(loop)
    return tuple(result)
