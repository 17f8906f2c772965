"""Cuts a loop of open length into nearly equal shares, none much longer than a planned one.

    for w in range(n):                    for w_task in range(count):
        y[w] = x[w]          share ->         w_first = n*w_task // count
                                              w_count = n*(w_task + 1) // count - w_first
                                              for w in range(w_count): y[w_first + w] = ...

Unlike `split`, it leaves no guard, and no short last step. The share has a fixed most, so scratch
for it has a fixed size.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.index import Var, ceil_div, clamp
from tinyconv.ir.loops import Body, For, Kernel, Let, specialize
from tinyconv.ir.sizes import Symbol, larger, size_hint, smaller
from tinyconv.passes.loop.tree import edit, find_loop, prepend


def share(
    kernel: Kernel,
    loop: str,
    size: int,
    outer: str,
    unit: int = 1,
    multiple: int = 1,
    weight: tuple[int, int] | None = None,
) -> tuple[Kernel, Body]:
    """Shares start on a `unit`, and their number is a `multiple` unless the loop is too short.

    With a `weight`, a step's work in the call and in the plan, they have the planned work rather
    than the planned length. Also gives the `Let`s, for `define` to put in place once the loops have
    been reordered.
    """
    old = find_loop(kernel, loop)
    extent, planned = old.var.extent, ceil_div(size, unit)
    units, longest = ceil_div(extent, unit), planned + planned // 2
    count, stem = units, outer.replace(".", "_")
    if longest > 1:
        work, usual = weight or (1, 1)
        usual *= planned * multiple
        longest += planned % 2 + planned // 2 * bool(weight)
        fewest = ceil_div(units, longest * multiple) if weight else 1
        count = smaller(larger((units * work + usual // 2) // usual, fewest) * multiple, units)
        count = Symbol(f"{stem}s", size_hint(count), definition=count).size
    step = Var(outer, count)
    first = Symbol(f"{stem}_first", 0, limits=(units - 1,))
    start, cells = first.size * unit, min(size, size_hint(extent))
    length = Symbol(f"{stem}_count", cells, 1, (longest * unit, extent - start))
    lets = (
        Let(first, step * units // count),
        Let(length, clamp((step + 1) * units // count * unit, 0, extent) - start),
    )
    inner = Var(loop, length.size)
    body = (replace(old, var=inner, body=specialize(old.body, {old.var: inner + start})),)
    return edit(kernel, (old, (For(step, body, reduction=old.reduction),))), lets


def define(kernel: Kernel, loop: str, lets: Body) -> Kernel:
    """At the start of the innermost of the loops that they read."""
    if not lets:
        return kernel
    site = find_loop(kernel, loop)
    return edit(kernel, (site, (prepend(site, lets),)))
