"""The GPU's `vectorize` pass: turns vector loops into wide loads and stores.

    for j in vector(4): y[i, j] += a[i] * b[j]    ->    y[i, 0 :+4] += splat4(a[i]) * b[0 :+4]

A thread keeps the lanes of a vector in separate registers, so only memory accesses gain, and no
shuffle pays. A vector loop whose target is not one aligned access is just unrolled.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.expr import Load
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Body, For, Kernel, Statement, Store, map_bodies
from tinyconv.passes.loop.tree import is_tested
from tinyconv.passes.loop.vectorize import as_vector, widen


def vectorize_accesses(kernel: Kernel) -> Kernel:
    """Replaces each vector loop with one store of a vector, or else unrolls it."""
    return kernel.with_body(_vectorize_body(kernel.body))


def is_one_access(access: Load, lane: Var) -> bool:
    """Says whether the steps of `lane` touch one aligned vector."""
    return access.offset.stride(lane) == 1 and as_vector(access, lane).is_aligned


def runs_in_vectors(access: Load, var: Var, lanes: int) -> bool:
    """Says whether the steps of `var` touch whole aligned vectors of so many lanes."""
    if var.extent % lanes != 0:
        return False
    vector, lane = Var("vector", var.extent // lanes), Var("lane", lanes)
    return is_one_access(access.at({var: lanes * vector + lane}), lane)


def _vectorize_body(body: Body) -> Body:
    return tuple(map(_vectorize_statement, body))


def _vectorize_statement(statement: Statement) -> Statement:
    if not (isinstance(statement, For) and statement.kind == "vector"):
        return map_bodies(statement, _vectorize_body)
    lane = statement.var
    match statement.body:
        case (Store() as store,) if is_one_access(store.target, lane) and not is_tested(
            store, lane
        ):
            value = widen(store.value, lane, small_stride=1)
            return replace(store, target=as_vector(store.target, lane), value=value)
    return replace(statement, kind="unrolled")
