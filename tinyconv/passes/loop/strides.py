"""Measures how the loops of a nest move through memory, which decides what a vector takes."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.expr import Expr, Load, loads
from tinyconv.ir.index import Var


def step(access: Load, var: Var) -> float:
    """Returns how many elements the first step of `var` moves an access, or infinity for none.

    Unlike a stride, it is defined for an index with divisions too.
    """
    origin: dict[Var, int] = dict.fromkeys(access.variables, 0)
    moved = access.at(origin | {var: 1}).offset - access.at(origin).offset
    if moved.is_dynamic:
        moved = at_size_hints(moved)
    return abs(moved.constant) or math.inf


def slowest_first(variables: Iterable[Var], access: Load) -> list[Var]:
    """Orders variables as a nest should, to walk through an access in the order of memory."""
    return sorted(variables, key=lambda var: -step(access, var))


def main_load(value: Expr, default: Load) -> Load:
    """Finds the read of an argument that changes with the most loops."""
    operands = (load for load in loads(value) if load.buffer.scope == "argument")
    return max(operands, key=lambda load: len(load.variables), default=default)
