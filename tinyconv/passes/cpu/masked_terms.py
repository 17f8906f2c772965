"""The CPU's `skip_masked_terms` pass: branches around the terms that a mask leaves out of a sum.

    for i, j:                                        for i:
        sum += where(inside[i], x[i, j], 0)    ->        when inside[i]:
                                                             for j: sum += x[i, j]

So a sum whose length is that of the longest of its kind, as in an adaptive `roi_align`, takes only
the steps that each result needs.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import Apply, Const, Expr, Load, Shuffle, gathers
from tinyconv.ir.loops import For, Kernel, Statement, Store, When, map_bodies


def _scalar(value: Expr) -> Expr:
    """Returns the scalar of which `value` is a broadcast, or else `value`."""
    match value:
        case Shuffle((source,)) if source.lanes == 1:
            return source
    return value


def _under_its_masks(store: Store) -> Statement:
    """Puts an indirect sum's store under a branch for each mask that all its lanes share."""
    match store:
        case Store(_, Apply("where", (test, term, other)), combine, ()) if combine:
            mask = _scalar(test)
            is_skipped = _scalar(other) == Const(IDENTITY[combine], term.dtype)
            if is_skipped and isinstance(mask, Load) and mask.width == 1 and gathers(term):
                return When(mask, (_under_its_masks(replace(store, value=term)),), often=True)
    return store


def _hoisted(loop: For) -> Statement:
    """Moves the branch that is a loop's whole body outside it, if every step goes the same way."""
    match loop.body:
        case (When(Load() as mask, body, often=True),) if loop.reduction or loop.kind == "unrolled":
            if mask.buffer.scope == "argument" and loop.var not in mask.variables:
                return When(mask, (_hoisted(loop.around(body)),), often=True)
    return loop


def skip_masked_terms(kernel: Kernel) -> Kernel:
    """Turns the masks of each indirect sum into branches, as far out as they can go."""

    def visit(statement: Statement) -> Statement:
        if isinstance(statement, Store):
            return _under_its_masks(statement)
        statement = map_bodies(statement, lambda body: tuple(map(visit, body)))
        return _hoisted(statement) if isinstance(statement, For) else statement

    return kernel.with_body(tuple(map(visit, kernel.body)))
