"""Recognises the loop nests of a fused reduction, such as a softmax or a norm.

    for n, k: top[n] max= x[n, k]                   rows: n
    for n, k: sum[n] += exp(x[n, k] - top[n])  ->   sweeps: top over k, sum over k, y over c
    for n, c: y[n, c] = exp(...) / sum[n]

A *row* is the set of elements that reduce to one *total*, and a *column* is a position in a row. In
a fused reduction no row needs another's totals, so a schedule can finish each before the next. Both
targets' schedules start from `find_rows`, and the graph passes ask it what they may fuse.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinyconv.ir.expr import Apply, Buffer, Expr, Load, loads, map_children, substitute
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Var, within
from tinyconv.ir.loops import Allocate, For, Kernel, Store
from tinyconv.passes.loop.contiguity import split_at_divisions
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import single_store


class RowSweep(NamedTuple):
    """Describes one walk along a row, which reduces it or writes a result."""

    columns: Sequence[Var]  # the counters of the walk
    store: Store  # in terms of those, and of the counters of the rows


class RowStructure(NamedTuple):
    """Describes a kernel as `for rows: sweep; sweep; ...`. The reductions come first."""

    rows: list[Var]
    sweeps: list[RowSweep]


def totals_read(value: Expr) -> list[Load]:
    """Lists the reads of earlier reductions, whose totals are the kernel's only scratch buffers."""
    return [load for load in loads(value) if load.buffer.scope == "scratch"]


def count_points(variables: Sequence[Var]) -> int:
    """Counts the steps of nested loops over `variables`."""
    return math.prod(extents(variables))


def with_plain_totals(kernel: Kernel) -> Kernel:
    """Splits the result's loops until it indexes each total without a division.

    A group norm reads `sum[c // 8]`, for example, which becomes `sum[c_outer]`.
    """
    return split_at_divisions(Schedule.of(kernel), kernel.plans[0].result, "scratch").kernel


def find_rows(kernel: Kernel) -> RowStructure | None:
    """Finds the rows and sweeps of a lowered kernel, or returns None if it is no fused reduction.

    The kernel's nests are its reductions, its main result and any further results, in that order.
    The rows are counted by those loops of the main result with which it indexes the totals.
    """
    kernel = with_plain_totals(kernel)
    nests = [single_store((s,), "a row") for s in kernel.body if not isinstance(s, Allocate)]
    reductions = [(loops, store) for loops, store in nests if store.combine]
    (result_loops, result), *further_results = nests[len(reductions) :]
    reads = totals_read(result.value)
    rows = [loop.var for loop in result_loops if any(loop.var in x.variables for x in reads)]
    sweeps = [RowSweep([loop.var for loop in result_loops if loop.var not in rows], result)]

    # Going backwards, each reduction's readers are in terms of the rows before it is.
    row_totals: dict[Buffer, Load] = {}
    for loops, store in reversed(reductions):
        total = _total_of_row(store.target.buffer, reads, rows)
        if total is None:
            return None
        pairs = zip(store.target.indices, total.indices, strict=True)
        term = substitute(store.value, {old.variable: new for old, new in pairs if old.variable})
        columns = [loop.var for loop in loops if loop.reduction]
        sweeps.insert(0, RowSweep(columns, Store(total, term, store.combine)))
        reads += totals_read(term)
        row_totals[total.buffer] = total

    for loops, store in further_results:
        sweep = _sweep_of_further_result(loops, store, row_totals)
        if sweep is None:
            return None
        sweeps.append(sweep)
    if not _have_one_length(sweeps):
        return None
    return RowStructure(rows, _with_rounded_products(sweeps))


def _total_of_row(buffer: Buffer, reads: Sequence[Load], rows: Sequence[Var]) -> Load | None:
    """Returns the element of `buffer` that belongs to a row, if each row reads just its own."""
    distinct = {load for load in reads if load.buffer == buffer}
    if len(distinct) != 1:
        return None
    (total,) = distinct
    may_lie_outside = within(total.indices, buffer.shape)
    if may_lie_outside or not total.variables <= set(rows):
        return None
    return total if math.prod(buffer.shape) == count_points(rows) else None


def _visits_each_once(load: Load) -> bool:
    """Says whether each index of a load is a variable of its own, which runs over a whole axis."""
    axes = [position.variable for position in load.indices if position.terms]
    lengths = tuple(axis.extent if axis else None for axis in axes)
    shape = tuple(size for size in load.buffer.shape if size != 1)
    return len(set(axes)) == len(axes) and lengths == shape


def _sweep_of_further_result(
    loops: Sequence[For], store: Store, row_totals: Mapping[Buffer, Load]
) -> RowSweep | None:
    """Rewrites a further result in terms of the main result's rows, if it has the same rows."""
    reads = totals_read(store.value)
    if not reads or any(load.buffer not in row_totals for load in reads):
        return None
    read, total = reads[0], row_totals[reads[0].buffer]
    if not (_visits_each_once(read) and _visits_each_once(total)):
        return None
    pairs = zip(read.indices, total.indices, strict=True)
    as_rows = {old.variable: new for old, new in pairs if old.variable}
    store = Store(store.target.at(as_rows), substitute(store.value, as_rows))
    if any(load != row_totals[load.buffer] for load in totals_read(store.value)):
        return None
    return RowSweep([loop.var for loop in loops if loop.var not in as_rows], store)


def _have_one_length(sweeps: Sequence[RowSweep]) -> bool:
    """Says whether each sweep is as long as the first, or else writes one element for the row."""
    row_length = count_points(sweeps[0].columns)
    for columns, store in sweeps:
        length = count_points(columns)
        writes_one_element = length == 1 and not store.combine
        if length != row_length and not writes_one_element:
            return False
    return True


def _with_rounded_products(sweeps: Sequence[RowSweep]) -> list[RowSweep]:
    """Rounds the product in each `a*b - max(a*b)`, by adding zero to it.

    Otherwise it would become a fused multiply-add. That would give the product's rounding error in
    the place of 0 at the maximum, which the `exp` of a softmax then magnifies.
    """
    maxima = {store.target.buffer for _, store in sweeps if store.combine == "max"}

    def rounded(value: Expr) -> Expr:
        match value:
            case Apply("sub", (Apply("mul") as product, Load(buffer) as top)) if buffer in maxima:
                return product + 0.0 - top
        return map_children(value, rounded)

    return [
        RowSweep(columns, replace(store, value=rounded(store.value))) for columns, store in sweeps
    ]
