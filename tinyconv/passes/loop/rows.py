"""Recognises a kernel in which every row stands on its own, as in a softmax or a norm.

for n, k: top[n] max= x[n, k]                   rows: n
for n, k: sum[n] += exp(x[n, k] - top[n])  ->   sweeps: top over k, sum over k, y over c
for n, c: y[n, c] = exp(...) / sum[n]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tinyconv.ir.expr import Apply, Buffer, Expr, Load, loads, map_children, substitute
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Var, within
from tinyconv.ir.loops import Allocate, For, Kernel, Store
from tinyconv.passes.loop.contiguity import split_at_divisions
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import single_store


class Sweep(NamedTuple):
    """One pass along a row: a reduction, or the writing of a result."""

    columns: Sequence[Var]
    store: Store


def totals(value: Expr) -> list[Load]:
    return [load for load in loads(value) if load.buffer.scope == "scratch"]


def _size(variables: Sequence[Var]) -> int:
    return math.prod(extents(variables))


def _rounding_products(value: Expr, maxima: set[Buffer]) -> Expr:
    """As one multiply-add, a*b - max(a*b) would keep a rounding error that exp magnifies."""
    match value:
        case Apply("sub", (Apply("mul") as product, Load(buffer) as top)) if buffer in maxima:
            return product + 0.0 - top
    return map_children(value, lambda child: _rounding_products(child, maxima))


def _visits_each_once(load: Load) -> bool:
    """Whether its variables are just the axes of its buffer."""
    axes = [i.variable for i in load.indices if i.terms]
    sizes = tuple(size for size in load.buffer.shape if size != 1)
    return len(set(axes)) == len(axes) and tuple(axis and axis.extent for axis in axes) == sizes


def _further_result(chain: Sequence[For], store: Store, places: dict[Buffer, Load]) -> Sweep | None:
    """In terms of the rows, at which `places` reads each total, if its own rows are the same."""
    read = totals(store.value)
    if not read or any(load.buffer not in places for load in read):
        return None
    if not (_visits_each_once(own := read[0]) and _visits_each_once(places[own.buffer])):
        return None
    pairs = zip(own.indices, places[own.buffer].indices, strict=True)
    rows = {var: place for position, place in pairs if (var := position.variable)}
    store = Store(store.target.at(rows), substitute(store.value, rows))
    is_aligned = all(load == places[load.buffer] for load in totals(store.value))
    return (
        Sweep([loop.var for loop in chain if loop.var not in rows], store) if is_aligned else None
    )


def with_plain_totals(kernel: Kernel) -> Kernel:
    """Splits the result's loops until it reads each total without a division, as a group's is."""
    return split_at_divisions(Schedule.of(kernel), kernel.plans[0].result, "scratch").kernel


def find_rows(kernel: Kernel) -> tuple[list[Var], list[Sweep]] | None:
    """The loops that count rows and each nest in their terms, with the reductions first."""
    kernel = with_plain_totals(kernel)
    nests = [single_store((s,), "a row") for s in kernel.body if not isinstance(s, Allocate)]
    stages = [nest for nest in nests if nest[1].combine]
    (chain, result), *others = nests[len(stages) :]
    read, places = totals(result.value), {}
    rows = [loop.var for loop in chain if any(loop.var in load.variables for load in read)]
    sweeps = [Sweep([loop.var for loop in chain if loop.var not in rows], result)]
    for chain, store in reversed(stages):
        at, *rivals = {load for load in read if load.buffer == store.target.buffer} or [None]
        if rivals or not at or not at.variables <= set(rows) or within(at.indices, at.buffer.shape):
            return None
        if math.prod(at.buffer.shape) != _size(rows):
            return None
        axes = {i.variable: j for i, j in zip(store.target.indices, at.indices, strict=True)}
        term = substitute(store.value, {var: place for var, place in axes.items() if var})
        over = [loop.var for loop in chain if loop.reduction]
        sweeps.insert(0, Sweep(over, Store(at, term, store.combine)))
        read, places[at.buffer] = read + totals(term), at
    further = [_further_result(*nest, places) for nest in others]
    sweeps += filter(None, further)
    terms = _size(sweeps[0].columns)
    fit = (_size(c) == terms or (_size(c) == 1 and not s.combine) for c, s in sweeps)
    if None in further or not all(fit):
        return None
    maxima = {store.target.buffer for _, store in sweeps if store.combine == "max"}
    return rows, [
        Sweep(c, replace(s, value=_rounding_products(s.value, maxima))) for c, s in sweeps
    ]
