"""How the loops of a nest move through memory, which decides what a vector or a warp takes."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.expr import Expr, Load, loads
from tinyconv.ir.index import Var


def step(access: Load, var: Var) -> float:
    """How far the first step of `var` moves an access; infinite if it does not."""
    origin: dict[Var, int] = dict.fromkeys(access.variables, 0)
    moved = access.at(origin | {var: 1}).offset - access.at(origin).offset
    return abs((at_size_hints(moved) if moved.is_dynamic else moved).constant) or math.inf


def slowest_first(variables: Iterable[Var], access: Load) -> list[Var]:
    return sorted(variables, key=lambda var: -step(access, var))


def main_load(value: Expr, default: Load) -> Load:
    """The operand that changes with the most loops."""
    operands = (load for load in loads(value) if load.buffer.scope == "argument")
    return max(operands, key=lambda load: len(load.variables), default=default)
