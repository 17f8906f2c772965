"""The GPU's `insert_barriers` pass: separates thread loops that could race on shared memory.

    for t in thread(64): a[t] = x[t]            for t in thread(64): a[t] = x[t]
    for t in thread(64): y[t] = a[63 - t]  ->   barrier()
                                                for t in thread(64): y[t] = a[63 - t]

Barriers go as late as they can. A *plane* is one step of a buffer's first axis, such as one half of
a double buffer, and uses of different planes need no barrier between them.

The pass first gives the shared buffers their offsets. One that is no longer needed makes room for a
later one, so uses of two different buffers can race too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tinyconv.ir.expr import Buffer
from tinyconv.ir.index import Index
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
)
from tinyconv.ir.sizes import ceil_div, upper_bound
from tinyconv.ir.target import BANKS_BYTES
from tinyconv.passes.loop.tree import loop_variables

LONGEST_CYCLE = 64  # A pipeline's planes repeat within so many steps of its loop.


class _SharedUse(NamedTuple):
    """Describes a read or a write of shared memory."""

    buffer: str
    place: range  # the bytes of the whole buffer
    plane: Index | None  # None unless it is known, and the same for all threads
    writes: bool


def insert_barriers(kernel: Kernel) -> Kernel:
    """Places a kernel's shared buffers, and adds the barriers that their uses need.

    Each outermost statement is a launch of its own, which waits for the one before.
    """
    body: Body = ()
    for launch in kernel.body:
        places = shared_places(launch)
        separated, _ = _with_barriers((_with_offsets(launch, places),), frozenset(), places)
        body += separated
    return kernel.with_body(body)


def shared_places(launch: Statement) -> dict[str, range]:
    """Returns the bytes of each shared buffer. It lies above those that are live along with it."""
    body: Body = (launch,)
    while len(body) == 1 and isinstance(body[0], For) and body[0].kind == "block":
        body = body[0].body

    lifetimes: dict[Buffer, range] = {}  # in statements of the block
    for time, statement in enumerate(body):
        for access in accesses((statement,)):
            buffer = access.buffer
            if buffer.scope == "shared":
                first_use = lifetimes[buffer].start if buffer in lifetimes else time
                lifetimes[buffer] = range(first_use, time + 1)

    places: dict[Buffer, range] = {}
    for buffer, lifetime in lifetimes.items():
        live = [other for other in places if _overlap(lifetimes[other], lifetime)]
        start = max((places[other].stop for other in live), default=0)
        places[buffer] = range(start, start + ceil_div(buffer.bytes, BANKS_BYTES) * BANKS_BYTES)
    return {buffer.name: place for buffer, place in places.items()}


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _with_offsets(statement: Statement, places: Mapping[str, range]) -> Statement:
    """Records each shared buffer's offset in its declaration. One that is never used gets 0."""
    if isinstance(statement, Allocate) and statement.buffer.scope == "shared":
        name = statement.buffer.name
        return replace(statement, offset=places[name].start if name in places else 0)
    return map_bodies(statement, lambda body: tuple(_with_offsets(s, places) for s in body))


def _shared_uses(statement: Statement, places: Mapping[str, range]) -> frozenset[_SharedUse]:
    """Collects the uses of shared memory anywhere inside a statement."""
    inner_counters = loop_variables((statement,))
    uses = set()
    for store in stores((statement,)):
        for access in (store.target, *store.reads):
            if access.buffer.scope == "shared":
                name, first_index = access.buffer.name, access.indices[0]
                plane = first_index if inner_counters.isdisjoint(first_index.variables) else None
                uses.add(_SharedUse(name, places[name], plane, writes=access is store.target))
    return frozenset(uses)


def _may_race(one: _SharedUse, other: _SharedUse) -> bool:
    """Says whether two uses may touch the same bytes, with at least one of them writing."""
    if not (_overlap(one.place, other.place) and (one.writes or other.writes)):
        return False
    if one.buffer != other.buffer or one.plane is None or other.plane is None:
        return True
    return _may_be_zero(one.plane - other.plane)


def _may_be_zero(difference: Index) -> bool:
    """Says whether a difference of planes, such as `(k + 1) % 2 - k % 2`, is 0 in any step."""
    counters = list(difference.variables)
    steps = [range(min(upper_bound(var.extent), LONGEST_CYCLE)) for var in counters]
    return any(
        not difference.substitute(dict(zip(counters, point, strict=True))).constant
        for point in product(*steps)
    )


def _forget_planes(uses: frozenset[_SharedUse]) -> frozenset[_SharedUse]:
    """Returns the uses as another step of a loop sees them, in which the counter has changed."""
    return frozenset(use._replace(plane=None) for use in uses)


def _with_barriers(
    body: Body, pending: frozenset[_SharedUse], places: Mapping[str, range]
) -> tuple[Body, frozenset[_SharedUse]]:
    """Adds barriers to `body`, given the uses that are `pending` since the last barrier before it.

    Returns the new body, and the uses that are pending at its end. An `If` counts as one statement,
    since each that `pipeline` makes holds only copies, which do not read each other.
    """
    result: list[Statement] = []
    for statement in body:
        uses = _shared_uses(statement, places)
        if isinstance(statement, For) and statement.kind not in ("warp", "thread") and uses:
            inner, pending = _with_barriers(statement.body, _forget_planes(pending), places)
            # A second visit finds the races between one step and the next. Blocks have none,
            # since each has its own shared memory.
            if statement.kind != "block":
                inner, pending = _with_barriers(inner, _forget_planes(pending), places)
            statement = statement.around(inner)
            pending = _forget_planes(pending)
        elif isinstance(statement, Barrier):
            pending = frozenset()
        elif any(_may_race(earlier, use) for earlier, use in product(pending, uses)):
            result.append(Barrier())
            pending = uses
        else:
            pending |= uses
        result.append(statement)
    return tuple(result), pending
