"""Branches, outside a nest, on the part of its conditions that is known only at run time.

    for i in unrolled(6):                    if t < 9:
        if 6*t + i < 56: ...        ->           for i in unrolled(6): ...
                                             else:
                                                 for i in unrolled(6):
                                                     if i < 2: ...

This is loop unswitching, and the first half of the pass `peel`. A *static* loop is an unrolled or
a vector loop. A condition's *base* is its part in the other loops: `t` above. The nest is copied
for each *span* of the base's values, and in each copy the condition tests only static loops.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from tinyconv.ir.index import Condition, Index, Var, conjoin, index
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    If,
    Prefetch,
    Statement,
    Store,
    When,
    accesses,
    map_bodies,
    specialize,
    stores,
)
from tinyconv.ir.sizes import ceil_div, constant_of, is_dynamic, lower_bound, upper_bound

MOST_GROWTH = 24.0  # how many times larger a nest may become
MOST_CASES = 128  # for one condition
LONGEST_CHAIN = 8  # More cases are found by bisection.
LARGEST_ENUMERATION = 1 << 12  # of a base's values


def unswitch(body: Body, static: frozenset[Var]) -> Body:
    """Branches on each base as far out as it can. `static` are the counters of static loops.

    A condition whose cases would make too much code stays where it is.
    """
    return _merge_branches(_Unswitcher(static).visit(body, frozenset(), frozenset(), MOST_GROWTH))


class _SplitCondition(NamedTuple):
    """Spells a condition as `scale*base + rest >= 0`, where only static loops change `rest`."""

    base: Index
    scale: int
    rest: Index

    def transition(self) -> tuple[int, int]:
        """Returns the first and the last value of the base at which the outcome can change."""
        bottom, top = self.rest.bounds
        if self.scale > 0:
            return ceil_div(-top, self.scale), ceil_div(-bottom, self.scale)
        return bottom // -self.scale + 1, top // -self.scale + 1


class _Unswitcher:
    """Unswitches the nests of one kernel."""

    def __init__(self, static: frozenset[Var]) -> None:
        self.static = static
        self._splits: dict[Condition, _SplitCondition | None] = {}

    def visit(
        self, body: Body, outer: frozenset[Var], refused: frozenset[Index], allowed_growth: float
    ) -> Body:
        """Branches around `body` on the first base that allows it, or else looks further in.

        `outer` are the counters of the loops around it. `refused` are bases with too many cases.
        """
        if not any(store.conditions for store in stores(body)):
            return body
        for base in self._common_bases(body):
            if base in refused or not base.variables <= outer:
                continue
            cases = self._cases(body, base)
            if cases is not None:
                distinct = dict.fromkeys(cases.values())
                growth = sum(len(accesses(case)) for case in distinct) / len(accesses(body))
                if growth <= allowed_growth:
                    left = allowed_growth / max(growth, 1)
                    visited = {case: self.visit(case, outer, refused, left) for case in distinct}
                    return _branch(base, {span: visited[case] for span, case in cases.items()})
            refused |= {base}

        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, For | Store) and len(body) > 1:
                # On its own, it may have a base that its neighbours do not share.
                result += self.visit((statement,), outer, refused, allowed_growth)
            elif isinstance(statement, For):
                inner = self.visit(statement.body, outer | {statement.var}, refused, allowed_growth)
                result.append(statement.around(inner))
            elif isinstance(statement, When):
                inner = self.visit(statement.body, outer, refused, allowed_growth)
                result.append(replace(statement, body=inner))
            else:
                result.append(statement)
        return tuple(result)

    def _split(self, condition: Condition) -> _SplitCondition | None:
        if condition not in self._splits:
            self._splits[condition] = self._find_base(condition)
        return self._splits[condition]

    def _find_base(self, condition: Condition) -> _SplitCondition | None:
        """Separates a condition's base from the rest, or returns None if it has none to branch on.

        The base is normalised, so that `6*t + i < 56` and `12*t + j >= 1` share one.
        """
        run_time, rest = condition.slack.separate(self.static)
        if condition.slack.is_dynamic:
            if rest.terms:
                return None  # It compares a static loop with a dynamic size.
            fixed = constant_of(rest.constant)
            return _SplitCondition(condition.slack - fixed, 1, index(fixed))
        if not run_time.terms or not rest.variables <= self.static:
            return None
        factors = [factor for _, factor in run_time.terms]
        scale = math.gcd(*factors) if factors[0] > 0 else -math.gcd(*factors)
        base = Index(tuple((atom, factor // scale) for atom, factor in run_time.terms))
        return _SplitCondition(base, scale, rest)

    def _common_bases(self, body: Body) -> list[Index]:
        """Lists the bases that it pays to branch on around all of `body`.

        That must be one nest, or a register tile whose nests all test the base.
        """
        match [statement for statement in body if not isinstance(statement, Prefetch)]:
            case (Store() as store,):
                return [split.base for split in map(self._split, store.conditions) if split]
            case (For() as loop,) if loop.kind != "parallel":
                return self._common_bases(loop.body)
            case (Allocate(buffer), first, *others) if buffer.scope == "register":
                of_others = [self._common_bases((other,)) for other in others]
                of_first = self._common_bases((first,))
                return [base for base in of_first if all(base in bases for bases in of_others)]
        return []

    def _cases(self, body: Body, base: Index) -> dict[range, Body] | None:
        """Returns `body` for each span of `base`, or None if there are too many spans."""
        low, high = lower_bound(base.bounds[0]), upper_bound(base.bounds[1])
        starts = {low, high + 1}
        for condition in {c for store in stores(body) for c in store.conditions}:
            split = self._split(condition)
            if split and split.base == base:
                first, last = split.transition()
                first, last = max(first, low), min(last, high)
                if last - first > MOST_CASES:
                    return None
                starts.update(range(first, last + 1))
        spans = [range(start, stop) for start, stop in pairwise(sorted(starts))]
        reachable = _possible_values(base)
        if reachable is not None:
            spans = [span for span in spans if not reachable.isdisjoint(span)]
        return {span: self._assuming(body, base, span) for span in spans}

    def _assuming(self, body: Body, base: Index, span: range) -> Body:
        """Simplifies `body`, given that `base` lies in `span`."""

        def refine(condition: Condition) -> Condition:
            split = self._split(condition)
            if split and split.base == base:
                # Throughout a span, the outcome is the same as at its start.
                return Condition.of(split.rest + split.scale * span.start)
            return condition

        body = specialize(body, {}, refine)
        if not stores(body):
            return ()
        if base.variable and span.stop - span.start == 1:
            return specialize(body, {base.variable: span.start})
        return body


def _possible_values(base: Index) -> set[int] | None:
    """Returns a superset of the values that `base` takes, or None if that would be large."""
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
    """Builds the `If`s that pick the case of `base`.

    They test the widest span first. The final `else` is the empty case if there is one, and
    otherwise the case that most spans share.
    """
    if len(cases) > LONGEST_CHAIN:
        items, middle = list(cases.items()), len(cases) // 2
        middle_span, _ = items[middle]
        below, above = _branch(base, dict(items[:middle])), _branch(base, dict(items[middle:]))
        return (If((base < middle_span.start,), below, above),)
    repeats = Counter(cases.values())
    narrowest_first = sorted(cases, key=lambda span: span.stop - span.start)
    bodies = [cases[span] for span in narrowest_first]
    default = () if () in repeats else max(bodies, key=repeats.__getitem__)
    chain = default
    for span, body in zip(narrowest_first, bodies, strict=True):
        if body != default:
            guard = conjoin([base >= span.start, base < span.stop])
            chain = (If(guard, body, chain),) if guard else body
    return chain


def _merge_branches(body: Body) -> Body:
    """Makes one `If` of neighbours with the same guard, so that no register lives across both.

    Declarations of registers may stand between the two, and end up before the merged one.
    """
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, If):
            place = len(result) - 1
            while place >= 0 and _declares_registers(result[place]):
                place -= 1
            earlier = result[place] if place >= 0 else None
            if isinstance(earlier, If) and earlier.guard == statement.guard:
                del result[place]
                then = earlier.then + statement.then
                statement = If(earlier.guard, then, earlier.otherwise + statement.otherwise)
        result.append(statement)
    return tuple(map_bodies(statement, _merge_branches) for statement in result)


def _declares_registers(statement: Statement) -> bool:
    return isinstance(statement, Allocate) and statement.buffer.scope == "register"
