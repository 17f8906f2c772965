"""`vectorize` for GPUs. Their lanes are separate registers, so only loads and stores gain.

    for j in vector(4): y[i, j] += a[i] * b[j]    ->    y[i, 0 :+4] += splat4(a[i]) * b[0 :+4]

Nothing is shuffled. A vector loop whose target is not one aligned access is just unrolled.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tinyconv.ir.expr import Load
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Body, For, Kernel, Statement, Store, map_bodies
from tinyconv.passes.loop.tree import is_tested
from tinyconv.passes.loop.vectorize import widen


def _whole(access: Load, lane: Var) -> Load:
    return replace(access.at({lane: 0}), width=lane.extent)


def is_one_access(access: Load, lane: Var) -> bool:
    """Whether the steps of `lane` touch one aligned vector."""
    return access.offset.stride(lane) == 1 and _whole(access, lane).is_aligned


def runs_in_vectors(access: Load, var: Var, lanes: int) -> bool:
    lane = Var("lane", lanes)
    whole = Var("vector", var.extent // lanes)
    return var.extent % lanes == 0 and is_one_access(access.at({var: lanes * whole + lane}), lane)


def _visit(body: Body) -> Iterator[Statement]:
    for statement in body:
        match statement:
            case For(lane, (Store() as store,), "vector") if is_one_access(
                store.target, lane
            ) and not is_tested(store, lane):
                yield replace(
                    store, target=_whole(store.target, lane), value=widen(store.value, lane, 1)
                )
            case For(kind="vector"):
                yield replace(statement, kind="unrolled")
            case _:
                yield map_bodies(statement, _vectorized)


def _vectorized(body: Body) -> Body:
    return tuple(_visit(body))


def vectorize_accesses(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_vectorized(kernel.body))
