"""`vectorize` for GPUs. Their lanes are separate registers, so only loads and stores gain.

    for i in unrolled(4):                      a_held[0 :+4] = a[4*t :+4]
        for j in vector(4):             ->     for i in unrolled(4):
            y[i, j] += a[4*t + i] * b[j]           y[i, 0 :+4] += splat4(a_held[i]) * b[0 :+4]

Nothing is shuffled. A vector loop whose target is not one aligned access is just unrolled.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tinyconv.ir.expr import Buffer, Load, loads, map_loads
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Statement, Store, map_bodies
from tinyconv.passes.loop.tree import nest, perfect_nest
from tinyconv.passes.loop.vectorize import is_tested, widen


def _whole(access: Load, lane: Var) -> Load:
    return replace(access.at({lane: 0}), width=lane.extent)


def is_one_access(access: Load, lane: Var) -> bool:
    """Whether the steps of `lane` touch one aligned vector."""
    return access.offset.stride(lane) == 1 and _whole(access, lane).is_aligned


def _swapped(old: Load, new: Load, load: Load) -> Load:
    return new if load == old else load


def _hold_shared_rows(loop: For) -> Body:
    """Read at once the shared elements that the steps of an unrolled loop use one by one."""
    (_, *inner), body = perfect_nest((loop,))
    if (
        not inner
        or inner[-1].var.extent != loop.var.extent
        or len(body) > 1
        or not isinstance(body[0], Store)
    ):
        return (loop,)
    for load in loads(body[0].value):
        repeated = load.variables.isdisjoint(step.var for step in inner)
        if load.buffer.scope == "shared" and repeated and is_one_access(load, loop.var):
            held = Buffer(f"{load.buffer.name}_held", (loop.var.extent,), load.dtype, "register")
            fill = Store(_whole(held[loop.var], loop.var), _whole(load, loop.var))
            value = map_loads(body[0].value, partial(_swapped, load, held[loop.var]))
            return Allocate(held), fill, *nest([loop, *inner], (replace(body[0], value=value),))
    return (loop,)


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
            case For(kind="unrolled"):
                yield from (map_bodies(part, _vectorized) for part in _hold_shared_rows(statement))
            case _:
                yield map_bodies(statement, _vectorized)


def _vectorized(body: Body) -> Body:
    return tuple(_visit(body))


def vectorize_accesses(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_vectorized(kernel.body))
