"""Moves guards out of inner loops, leaving straight-line code for each case.

    for t in range(10):                          for t in range(10):
        for i in unrolled(6):                        if t < 9:
            if 6*t + i < 56: y[6*t + i] = 0    ->        for i in unrolled(6): y[6*t + i] = 0
                                                     else:
                                                         for i in unrolled(2): y[i + 54] = 0

A condition is a base, known only at run time, plus a part in the unrolled and vector loops. First
the code branches on the base, as far out as a nest allows; then those loops are cut where the
condition changes. A condition whose cases would make too much code is left where it is. So
is one that compares an unrolled or vector loop with an open size, for `edges`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise, takewhile

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import CACHE_LINE, Load, loads
from tinyconv.ir.index import Condition, Index, Var, ceil_div, conjoin, index, signed, within
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    If,
    Kernel,
    Prefetch,
    Statement,
    Store,
    When,
    accesses,
    map_bodies,
    specialize,
    stores,
    walk,
)
from tinyconv.ir.sizes import constant_of, is_dynamic, least, upper_bound
from tinyconv.passes.cpu.edges import fill_tiles, separate_edges
from tinyconv.passes.loop.tree import conditions, drop_single_steps
from tinyconv.passes.loop.vectorize import is_transposing

MOST_GROWTH = 24.0  # how many times larger peeling may make a nest
MOST_CASES = 128  # for one condition
LONGEST_CHAIN = 8  # more cases are found by bisection
LARGEST_ENUMERATION = 1 << 12


def peel(kernel: Kernel) -> Kernel:
    body = drop_single_steps(kernel.body)
    lanes, rows = (
        frozenset(s.var for s in walk(body) if isinstance(s, For) and s.kind == kind)
        for kind in ("vector", "unrolled")
    )
    static = lanes | rows
    body = _round_up_vectors(fill_tiles(body, static, lanes) if kernel.sizes else body)
    body = _Unswitcher(static).visit(body, frozenset(), frozenset(), MOST_GROWTH)
    body = _merge_branches(body)
    body = separate_edges(body) if kernel.sizes else body
    return replace(kernel, body=tuple(_cut_static_loops(body, static)))


def _round_up_vectors(body: Body) -> Body:
    """Let accumulators work on whole vectors, where nothing reads the lanes past the end."""
    across = (s for s in walk(body) if isinstance(s, For) and s.kind == "vector" and s.reduction)
    added_up = {x.buffer for loop in across for s in stores(loop.body) for x in loads(s.value)}

    def readable(load: Load, lane: Var) -> bool:
        stride = load.offset.stride(lane)
        # The filling of an aligned row has room for a vector that starts on a multiple of its size.
        is_filled = load.buffer.aligned and (load.offset - lane) % lane.extent == Index()
        has_room = load.buffer.scope == "scratch" or (is_filled and lane.extent.bit_count() == 1)
        has_room &= lane.extent * load.width * ITEM_SIZE[load.dtype] <= CACHE_LINE
        last = -1 - (load.width > 1)  # the groups of a dot product lie inside the lanes
        in_row = not within(load.indices[last:], load.buffer.shape[last:])
        in_last = all(lane not in i.variables for i in load.indices[:last])
        return stride == 0 or (stride == load.width and (has_room or (in_row and in_last)))

    def visit(statement: Statement) -> Statement:
        match statement:
            case For(lane, (Store(target, value, "add" | "max", guard) as store,), "vector") if (
                target.buffer.scope == "register"
                and target.buffer not in added_up
                and target.indices[-1:] == (index(lane),)
                and all(signed(c.slack.stride(lane) or 0) < 0 for c in _testing(store, lane))
                and set(_testing(store, lane)) <= set(guard)
                and all(readable(load, lane) for load in loads(value))
            ):
                first_lane = tuple(condition.substitute({lane: 0}) for condition in guard)
                return replace(statement, body=specialize((replace(store, guard=first_lane),), {}))
        return map_bodies(statement, lambda inner: tuple(map(visit, inner)))

    return tuple(map(visit, body))


def _testing(store: Store, var: Var) -> list[Condition]:
    return [condition for condition in conditions(store) if var in condition.slack.variables]


class _Unswitcher:
    """Branches on the run-time part of conditions."""

    def __init__(self, static: frozenset[Var]) -> None:
        self.static = static

    def decompose(self, condition: Condition) -> tuple[Index, int, Index] | None:
        """`base`, `scale` and `rest`, such that the condition is `scale*base + rest >= 0`."""
        dynamic, rest = condition.slack.separate(self.static)
        if condition.slack.is_dynamic:
            fixed = constant_of(rest.constant)
            return None if rest.terms else (condition.slack - fixed, 1, index(fixed))
        if not dynamic.terms or not rest.variables <= self.static:
            return None
        scale = math.gcd(*(factor for _, factor in dynamic.terms))
        scale *= 1 if dynamic.terms[0][1] > 0 else -1
        return Index(tuple((atom, factor // scale) for atom, factor in dynamic.terms)), scale, rest

    def movable(self, body: Body) -> list[Index]:
        """The bases that it pays to branch on around all of `body`."""
        match [statement for statement in body if not isinstance(statement, Prefetch)]:
            case (Store() as store,):
                return [parts[0] for c in conditions(store) if (parts := self.decompose(c))]
            case (For(_, inner, kind),) if kind != "parallel":
                return self.movable(inner)
            case (Allocate(buffer), first, *others) if buffer.scope == "register":
                rest = [self.movable((other,)) for other in others]
                return [base for base in self.movable((first,)) if all(base in r for r in rest)]
        return []

    def visit(self, body: Body, bound: frozenset[Var], left: frozenset[Index], room: float) -> Body:
        """`left` holds the bases given up on, and `room` the growth still allowed."""
        for base in self.movable(body):
            if base in left or not base.variables <= bound:
                continue
            if (cases := self.cases(body, base)) is not None:
                distinct = dict.fromkeys(cases.values())
                growth = sum(len(accesses(case)) for case in distinct) / len(accesses(body))
                if growth <= room:
                    room /= max(growth, 1)
                    done = {case: self.visit(case, bound, left, room) for case in distinct}
                    return _branch(base, {span: done[case] for span, case in cases.items()})
            left |= {base}

        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, For | Store) and len(body) > 1:
                result += self.visit((statement,), bound, left, room)
            elif isinstance(statement, For):
                inner = self.visit(statement.body, bound | {statement.var}, left, room)
                result.append(replace(statement, body=inner))
            elif isinstance(statement, When):
                result.append(
                    replace(statement, body=self.visit(statement.body, bound, left, room))
                )
            else:
                result.append(statement)
        return tuple(result)

    def cases(self, body: Body, base: Index) -> dict[range, Body] | None:
        """`body` for each span of `base` on which its conditions do not depend on the base."""
        low, high = least(base.bounds[0]), upper_bound(base.bounds[1])
        cuts = {low, high + 1}
        for condition in {c for store in stores(body) for c in conditions(store)}:
            if (parts := self.decompose(condition)) and parts[0] == base:
                scale, (bottom, top) = parts[1], parts[2].bounds
                if scale > 0:
                    first, last = ceil_div(-top, scale), ceil_div(-bottom, scale)
                else:
                    first, last = bottom // -scale + 1, top // -scale + 1
                if min(last, high) - max(first, low) > MOST_CASES:
                    return None
                cuts.update(range(max(first, low), min(last, high) + 1))
        spans = [range(*ends) for ends in pairwise(sorted(cuts))]
        if (reachable := _values(base)) is not None:
            spans = [span for span in spans if not reachable.isdisjoint(span)]
        return {span: self.assume(body, base, span) for span in spans}

    def assume(self, body: Body, base: Index, span: range) -> Body:
        def refine(condition: Condition) -> Condition:
            if (parts := self.decompose(condition)) and parts[0] == base:
                # Throughout a longer span the answer is the same as at its start.
                return Condition.of(parts[2] + parts[1] * span.start)
            return condition

        body = specialize(body, {}, refine)
        if not stores(body):
            return ()
        return (
            specialize(body, {base.variable: span.start})
            if base.variable and span.stop - span.start == 1
            else body
        )


def _values(base: Index) -> set[int] | None:
    """A superset of the values that `base` takes, if it is small."""
    if base.is_dynamic or is_dynamic(*base.bounds):
        return None
    ranges = [(range(atom.bounds[0], atom.bounds[1] + 1), factor) for atom, factor in base.terms]
    if math.prod(len(steps) for steps, _ in ranges) > LARGEST_ENUMERATION:
        return None
    values = {0}
    for steps, factor in ranges:
        values = {value + factor * step for value in values for step in steps}
    return values


def _branch(base: Index, cases: dict[range, Body]) -> Body:
    """An if-chain with the widest span first and the most repeated body as its `else`."""
    if len(cases) > LONGEST_CHAIN:
        items, middle = list(cases.items()), len(cases) // 2
        below, above = (_branch(base, dict(half)) for half in (items[:middle], items[middle:]))
        return (If((base < items[middle][0].start,), below, above),)
    repeats = Counter(cases.values())
    spans = sorted(cases, key=lambda span: span.stop - span.start)
    default = max((cases[span] for span in spans), key=lambda case: (not case, repeats[case]))
    chain = default
    for span in spans:
        if cases[span] != default:
            guard = conjoin([base >= span.start, base < span.stop])
            chain = (If(guard, cases[span], chain),) if guard else cases[span]
    return chain


def _merge_branches(body: Body) -> Body:
    """Make one branch of neighbours with the same guard, so that registers need not cross them."""
    result: list[Statement] = []
    for statement in body:
        registers = len(list(takewhile(_declares_registers, reversed(result))))
        match result[-registers - 1 :][:1], statement:
            case [If(guard, then, otherwise)], If() if guard == statement.guard:
                del result[-registers - 1]
                statement = If(guard, then + statement.then, otherwise + statement.otherwise)
        result.append(statement)
    return tuple(map_bodies(statement, _merge_branches) for statement in result)


def _declares_registers(statement: Statement) -> bool:
    return isinstance(statement, Allocate) and statement.buffer.scope == "register"


def _cut_static_loops(body: Body, static: frozenset[Var]) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, For) and statement.kind in ("unrolled", "vector"):
            if woven := _woven(statement, static):
                yield from woven
                continue
            for steps in _uniform_runs(statement, static):
                var = Var(statement.var.name, len(steps))
                part = statement.body
                if var != statement.var:
                    part = specialize(part, {statement.var: var + steps.start})
                inner = tuple(_cut_static_loops(part, static | {var}))
                if stores(inner):
                    yield from (
                        inner if len(steps) == 1 else [replace(statement, var=var, body=inner)]
                    )
        else:
            yield map_bodies(statement, lambda inner: tuple(_cut_static_loops(inner, static)))


def _woven(loop: For, static: frozenset[Var]) -> list[For]:
    """A transposing copy with only its lanes cut, if its rows then need no cutting."""
    match loop:
        case For(row, (For(lane, (Store() as store,), "vector") as inner,), "unrolled") if (
            not store.combine and _testing(store, row)
        ):
            parts = []
            for steps in _uniform_runs(inner, static - {row}):
                var = Var(lane.name, len(steps))
                for part in stores(specialize((store,), {lane: var + steps.start})):
                    if not is_transposing(part, row, var):
                        return []
                    parts.append(replace(loop, body=(For(var, (part,), "vector"),)))
            return parts
    return []


def _uniform_runs(loop: For, static: frozenset[Var]) -> Iterator[range]:
    """Runs of steps that decide the loop's conditions alike; a step that decides none is alone."""
    tested = {c for store in stores(loop.body) for c in _testing(store, loop.var)}
    tested = {c for c in tested if c.slack.variables <= static and not c.slack.is_dynamic}

    def outcomes(step: int) -> object:
        decided = [condition.substitute({loop.var: step}).decided for condition in tested]
        return step if None in decided else decided

    for _, run in groupby(range(loop.var.extent), outcomes):
        steps = list(run)
        yield range(steps[0], steps[-1] + 1)
