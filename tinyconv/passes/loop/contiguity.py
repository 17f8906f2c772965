"""Reshapes a nest so that its accesses are affine, and its loops follow memory.

for h, w, c: y[c // 3, c % 3, h, w] = ...    ->    for c_3, c, hw: y[c_3, c, hw] = ...
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from tinyconv.ir.expr import Load, Scope, loads
from tinyconv.ir.index import Division, Index, Var, signed
from tinyconv.ir.loops import Kernel, Store
from tinyconv.ir.sizes import is_dynamic
from tinyconv.passes.loop.nests import collapse, reorder, split
from tinyconv.passes.loop.tree import conditions, loops, perfect_nest


def innermost_nest(kernel: Kernel, owner: str) -> tuple[list[Var], Store | None]:
    """The perfect nest of `owner`'s loops that ends in its store, less any parallel loops."""
    for name, loop in loops(kernel).items():
        if name.startswith(f"{owner}.") and loop.kind != "parallel":
            chain, body = perfect_nest((loop,))
            if len(body) == 1 and isinstance(body[0], Store):
                return [step.var for step in chain], body[0]
    return [], None


def divisions(position: Index) -> list[Division]:
    found = [atom for atom, _ in position.terms if isinstance(atom, Division)]
    return [*found, *(inner for atom in found for inner in divisions(atom.dividend))]


def split_at_divisions(kernel: Kernel, owner: str, scope: Scope | None = None) -> Kernel:
    """Make an index such as y[c // 3, c % 3] affine, by splitting c; or only those into a scope."""
    while True:
        variables, store = innermost_nest(kernel, owner)
        accesses = [store.target, *loads(store.value)] if store else []
        accesses = [access for access in accesses if scope in (None, access.buffer.scope)]
        # A copy between arguments may fill its last block in part, as when it packs weights.
        is_copy = store and all(access.buffer.scope == "argument" for access in accesses)
        blocks = divisions(accesses[0].offset) if is_copy and accesses else []
        for division in (d for access in accesses for d in divisions(access.offset)):
            var = division.dividend.variable
            if not var or var not in variables or is_dynamic(division.divisor):
                continue
            if division in blocks or var.extent % division.divisor == 0:
                kernel = split(kernel, var.name, division.divisor, f"{var.name}_{division.divisor}")
                break
        else:
            return kernel


def merge_contiguous(kernel: Kernel, owner: str) -> Kernel:
    """Order the loops as the target lies in memory, and collapse those that run on unbroken."""
    variables, store = innermost_nest(kernel, owner)
    if store is None:
        return kernel
    accesses = [store.target, *loads(store.value)]
    tested = frozenset().union(*(condition.slack.variables for condition in conditions(store)))

    def continues(outer: Var, inner: Var) -> bool:
        steps = ((a.offset.stride(outer), a.offset.stride(inner)) for a in accesses)
        unbroken = all(
            small is not None and large == small * inner.extent for large, small in steps
        )
        return unbroken and tested.isdisjoint((outer, inner))

    order = in_memory_order(variables, store.target)
    kernel = reorder(kernel, [var.name for var in order])
    for outer, inner in pairwise(var for var in order if var.extent != 1):
        if continues(outer, inner):
            kernel = collapse(kernel, [outer.name, inner.name], inner.name)
    return kernel


def in_memory_order(variables: Sequence[Var], access: Load) -> list[Var]:
    return sorted(
        variables,
        key=lambda var: (
            -abs(signed(access.offset.stride(var) or 0) or math.inf)
            if var.extent != 1
            else -math.inf
        ),
    )
