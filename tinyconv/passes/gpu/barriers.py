"""Puts a barrier wherever one thread loop could meet another's use of shared memory.

    for t in thread(64): a[t] = x[t]            for t in thread(64): a[t] = x[t]
    for t in thread(64): y[t] = a[63 - t]  ->   barrier()
                                                for t in thread(64): y[t] = a[63 - t]

Barriers go as late as they can, and never between the planes of a pipeline. Shared buffers first
get their places: one that is no longer needed makes room for a later one.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tinyconv.ir.expr import Buffer, loads
from tinyconv.ir.index import Index, ceil_div
from tinyconv.ir.loops import (
    Allocate,
    Barrier,
    Body,
    For,
    Kernel,
    Statement,
    accesses,
    map_bodies,
    stores,
    walk,
)
from tinyconv.ir.sizes import upper_bound
from tinyconv.ir.target import BANKS_BYTES

LONGEST_CYCLE = 64  # steps, after which planes have long repeated


class _Use(NamedTuple):
    buffer: str
    place: range  # of bytes
    plane: Index | None  # the first index, if it is known and the same for all threads
    writes: bool


def _uses(statement: Statement, places: dict[str, range]) -> frozenset[_Use]:
    inner = {s.var for s in walk((statement,)) if isinstance(s, For)}
    found = set()
    for store in stores((statement,)):
        for access in (store.target, *loads(store.value)):
            if access.buffer.scope == "shared":
                first = access.indices[0]
                plane = first if inner.isdisjoint(first.variables) else None
                name = access.buffer.name
                found.add(_Use(name, places[name], plane, access is store.target))
    return frozenset(found)


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _conflict(one: _Use, other: _Use) -> bool:
    if not (_overlap(one.place, other.place) and (one.writes or other.writes)):
        return False
    if one.buffer != other.buffer or one.plane is None or other.plane is None:
        return True
    difference = one.plane - other.plane
    variables = list(difference.variables)
    points = product(*(range(min(upper_bound(var.extent), LONGEST_CYCLE)) for var in variables))
    return any(
        not difference.substitute(dict(zip(variables, point, strict=True))).constant
        for point in points
    )


def _anywhere(uses: frozenset[_Use]) -> frozenset[_Use]:
    """As a later step of a loop sees them."""
    return frozenset(use._replace(plane=None) for use in uses)


def _separate(
    body: Body, pending: frozenset[_Use], places: dict[str, range]
) -> tuple[Body, frozenset[_Use]]:
    """`pending` are the uses since the last barrier, before the body and after it."""
    result: list[Statement] = []
    for statement in body:
        uses = _uses(statement, places)
        if isinstance(statement, For) and statement.kind not in ("warp", "thread") and uses:
            inner, pending = _separate(statement.body, _anywhere(pending), places)
            if statement.kind != "block":  # the next block has memory of its own
                inner, pending = _separate(inner, _anywhere(pending), places)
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


def shared_places(launch: Statement) -> dict[str, range]:
    """Each shared buffer goes above those that are in use at the same time."""
    body: Body = (launch,)
    while len(body) == 1 and isinstance(body[0], For) and body[0].kind == "block":
        body = body[0].body
    lives: dict[Buffer, range] = {}
    for time, statement in enumerate(body):
        for buffer in (a.buffer for a in accesses((statement,)) if a.buffer.scope == "shared"):
            lives[buffer] = range(lives[buffer].start if buffer in lives else time, time + 1)
    places: dict[Buffer, range] = {}
    for buffer, life in lives.items():
        start = max((at.stop for b, at in places.items() if _overlap(lives[b], life)), default=0)
        places[buffer] = range(start, start + ceil_div(buffer.bytes, BANKS_BYTES) * BANKS_BYTES)
    return {buffer.name: place for buffer, place in places.items()}


def _placed(statement: Statement, places: dict[str, range]) -> Statement:
    if isinstance(statement, Allocate) and statement.buffer.scope == "shared":
        return replace(statement, offset=places.get(statement.buffer.name, range(0)).start)
    return map_bodies(statement, lambda body: tuple(_placed(s, places) for s in body))


def insert_barriers(kernel: Kernel) -> Kernel:
    """Each outermost statement is a launch of its own, which waits for the one before."""
    body: Body = ()
    for launch in kernel.body:
        places = shared_places(launch)
        body += _separate((_placed(launch, places),), frozenset(), places)[0]
    return replace(kernel, body=body)
