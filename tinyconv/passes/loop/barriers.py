"""Puts a barrier wherever one thread loop could meet another's use of shared memory.

    for t in thread(64): a[t] = x[t]            for t in thread(64): a[t] = x[t]
    for t in thread(64): y[t] = a[63 - t]  ->   barrier()
                                                for t in thread(64): y[t] = a[63 - t]

Barriers go as late as they can, and never between the two planes of a double buffer.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tinyconv.ir.expr import loads
from tinyconv.ir.index import Index
from tinyconv.ir.loops import Barrier, Body, For, Kernel, Statement, stores, walk


class _Use(NamedTuple):
    buffer: str
    plane: Index | None  # the first index, if it is known and the same for all threads
    writes: bool


def _uses(statement: Statement) -> frozenset[_Use]:
    inner = {s.var for s in walk((statement,)) if isinstance(s, For)}
    found = set()
    for store in stores((statement,)):
        for access in (store.target, *loads(store.value)):
            if access.buffer.scope == "shared":
                first = access.indices[0]
                plane = first if inner.isdisjoint(first.variables) else None
                found.add(_Use(access.buffer.name, plane, access is store.target))
    return frozenset(found)


def _conflict(one: _Use, other: _Use) -> bool:
    if one.buffer != other.buffer or not (one.writes or other.writes):
        return False
    if one.plane is None or other.plane is None:
        return True
    difference = one.plane - other.plane
    variables = list(difference.variables)
    points = product(*(range(var.extent) for var in variables))
    return any(
        not difference.substitute(dict(zip(variables, point, strict=True))).constant
        for point in points
    )


def _anywhere(uses: frozenset[_Use]) -> frozenset[_Use]:
    """As a later step of a loop sees them."""
    return frozenset(use._replace(plane=None) for use in uses)


def _separate(body: Body, pending: frozenset[_Use]) -> tuple[Body, frozenset[_Use]]:
    """`pending` are the uses since the last barrier, before the body and after it."""
    result: list[Statement] = []
    for statement in body:
        uses = _uses(statement)
        if isinstance(statement, For) and statement.kind != "thread" and uses:
            inner, pending = _separate(statement.body, _anywhere(pending))
            if statement.kind != "block":  # the next block has memory of its own
                inner, pending = _separate(inner, _anywhere(pending))
            statement, pending = replace(statement, body=inner), _anywhere(pending)
        elif isinstance(statement, Barrier):
            pending = frozenset()
        elif any(_conflict(*pair) for pair in product(pending, uses)):
            result.append(Barrier())
            pending = uses
        else:
            pending |= uses
        result.append(statement)
    return tuple(result), pending


def insert_barriers(kernel: Kernel) -> Kernel:
    """Each outermost statement is a launch of its own, which waits for the one before."""
    launches = (_separate((statement,), frozenset())[0] for statement in kernel.body)
    return replace(kernel, body=tuple(statement for body in launches for statement in body))
