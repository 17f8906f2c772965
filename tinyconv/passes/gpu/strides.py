"""How the loops of a nest move through memory, which decides what neighbouring threads take."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tinyconv.ir.expr import Expr, Load, loads
from tinyconv.ir.index import Var
from tinyconv.passes.gpu.wide_accesses import is_one_access

SECTOR_BYTES, LINE_BYTES = 32, 128  # memory is fetched in sectors, and looked up in lines


def step(access: Load, var: Var) -> float:
    """How far the first step of `var` moves an access; infinite if it does not."""
    origin: dict[Var, int] = dict.fromkeys(access.variables, 0)
    moved = access.at(origin | {var: 1}).offset - access.at(origin).offset
    return abs(moved.constant) or math.inf


def slowest_first(variables: Iterable[Var], access: Load) -> list[Var]:
    return sorted(variables, key=lambda var: -step(access, var))


def runs_in_vectors(access: Load, var: Var, lanes: int) -> bool:
    lane = Var("lane", lanes)
    whole = Var("vector", var.extent // lanes)
    return var.extent % lanes == 0 and is_one_access(access.at({var: lanes * whole + lane}), lane)


def main_load(value: Expr, default: Load) -> Load:
    """The operand that changes with the most loops."""
    operands = (load for load in loads(value) if load.buffer.scope == "argument")
    return max(operands, key=lambda load: len(load.variables), default=default)
