"""Ends register tiles where only the call knows, without a copy of the code for each remainder.

    for i in unrolled(6):                          for i in unrolled(6): sum[i] += x[6*t + i]
        if 6*t + i < w: sum[i] += x[6*t + i]       if 6*t + 6 <= w:
    for j in vector(8):                      ->        for j in vector(8): y[6*t + j] = ...
        if 6*t + j < w: y[6*t + j] = ...           else: <the same with its guard, in real loops>

Sums fill whole tiles, of which nothing reads the part past the end. For that they read on into a
buffer's room or, if it has none, read the last pixel again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, product

from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import (
    TAIL_PADDING,
    Buffer,
    Const,
    Expr,
    Load,
    Select,
    loads,
    replaced,
    select,
    subexpressions,
    substitute,
)
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Condition, Guard, Index, Var, clamp, conjoin, signed
from tinyconv.ir.loops import Allocate, Body, For, If, Statement, Store, map_bodies, specialize
from tinyconv.ir.sizes import constant_of, is_dynamic, size_hint
from tinyconv.passes.loop.tree import conditions, map_stores, nest, perfect_nest
from tinyconv.passes.loop.vectorize import can_mask

DEEPEST = 32  # tests inside each other


def _has_room(load: Load, var: Var) -> bool:
    if var not in load.variables:
        return True
    stride, buffer = load.offset.stride(var), load.buffer
    if (
        stride is None
        or is_dynamic(stride)
        or not (buffer.tail_padded or buffer.scope == "scratch")
    ):
        return False
    return 0 <= 2 * stride * var.extent * buffer.item_size <= TAIL_PADDING


def fill_tiles(body: Body, static: frozenset[Var], lanes: frozenset[Var]) -> Body:
    def fill(store: Store) -> Store:
        if not (store.combine and store.target.buffer.scope == "register"):
            return store
        value, guard = store.value, []
        for condition in store.guard:
            slack = condition.slack
            own = slack.variables & static
            steps = [slack.stride(var) for var in own]
            is_end = all(step and not is_dynamic(step) and step < 0 for step in steps)
            if own and slack.is_dynamic and is_end and own <= store.target.variables:
                has_room = all(_has_room(load, var) for load in loads(value) for var in own)
                if not has_room and steps == [-1] and own.isdisjoint(lanes):
                    position, (row,) = -Index(slack.terms), own
                    last = clamp(position, 0, slack.constant)
                    value, has_room = substitute(value, {row: last - position + row}), True
                if has_room:
                    condition = condition.substitute(dict.fromkeys(own, 0))
            guard.append(condition)
        return replace(store, value=value, guard=tuple(guard))

    return specialize(map_stores(body, fill), {})


def _largest_read(value: Expr) -> int:
    return max((size_hint(load.buffer.size) for load in loads(value)), default=0)


def _usually_false(store: Store) -> set[Condition]:
    """Those of selects that mostly take their other side, as in a concatenation."""
    selects = (part for part in subexpressions(store.value) if isinstance(part, Select))
    rare = (s for s in selects if _largest_read(s.then) < _largest_read(s.otherwise))
    return {s.guard[0] for s in rare if len(s.guard) == 1}


class _Versions:
    def __init__(self) -> None:
        self.numbers = count()

    def visit(self, body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            chain, inner = perfect_nest((statement,))
            kinds = [loop.kind for loop in chain]
            is_static = kinds[-1:] == ["vector"] and {*kinds} <= {"unrolled", "vector"}
            if is_static and isinstance(store := inner[0], Store):
                is_hindered = _is_hindered(chain, store)
                result += self.both(chain, store) if is_hindered else _by_column(chain, store)
            else:
                result.append(map_bodies(statement, self.visit))
        return tuple(result)

    def both(self, chain: Sequence[For], store: Store) -> Body:
        """The nest as it mostly runs, with no test left in it, and as it always can."""
        static, rare = frozenset(loop.var for loop in chain), _usually_false(store)
        tests, assumed = [], {}
        for condition in _undecided(store, static):
            slack = -condition.slack - 1 if condition in rare else condition.slack
            outer, rest = slack.separate(static)
            if not rest.variables <= static:
                return self.slowly(chain, store)
            if rest.terms or condition in store.guard:
                tests.append(outer + rest.bounds[0] >= 0)
                assumed[condition] = Condition(Index((), -(condition in rare)))
        fast = specialize(nest(chain, (store,)), {}, lambda test: assumed.get(test, test))
        if (guard := conjoin(tests)) is None:
            return self.slowly(chain, store)
        return (If(guard, fast, self.slowly(chain, store)),) if guard else fast

    def new(self, shape: tuple[int, ...], like: Expr) -> Buffer:
        return Buffer(f"edge{next(self.numbers)}", shape, like.dtype, "scratch")

    def slowly(self, chain: Sequence[For], store: Store) -> Body:
        """Real loops cannot index registers, so those go through scratch."""
        variables = [loop.var for loop in chain]
        if store.target.buffer.scope == "register":
            cell = self.new(extents(variables), store.value)[*variables]
            value = select(store.guard, store.value, IDENTITY[store.combine or "add"])
            terms = self.slowly([replace(x, reduction=False) for x in chain], Store(cell, value))
            rest = nest(chain, (Store(store.target, cell, store.combine),))
            return Allocate(cell.buffer), *terms, *rest
        copies: Body = ()
        for load in dict.fromkeys(x for x in loads(store.value) if x.buffer.scope == "register"):
            cell = self.new(extents(variables), load)[*variables]
            copies += (Allocate(cell.buffer), *nest(chain, (Store(cell, load),)))
            store = replace(store, value=replaced(store.value, load, cell))
        *outer, lanes = (replace(loop, kind="serial") for loop in chain)
        if can_mask(store, lanes.var) and not lanes.reduction:
            lanes = chain[-1]
        return copies + nest(
            outer, self.both(chain[-1:], store) if outer else nest([lanes], (store,))
        )


def _by_column(chain: Sequence[For], store: Store) -> Body:
    """A window's terms in the order of their inputs, with one test for each, up to the far edge."""
    *unrolled, lanes = chain
    static = frozenset(loop.var for loop in unrolled)
    match store:
        case Store(_, Select(guard, term, Const(nothing)), "add" | "max" as combine) if (
            nothing == IDENTITY[combine] and all(lanes.var not in c.slack.variables for c in guard)
        ):
            store = replace(store, value=term, guard=store.guard + guard)
    tests = [c for c in store.guard if c.slack.is_dynamic and c.slack.variables & static]
    constraints = [c.slack.separate(static)[1] for c in tests]
    ends = [
        c for c, m in zip(tests, constraints, strict=True) if all(signed(f) < 0 for _, f in m.terms)
    ]
    # Columns a fixed distance apart have an order, in which each test implies the one before.
    is_affine = all(
        isinstance(a, Var) and not is_dynamic(f) for m in constraints for a, f in m.terms
    )
    if not (store.combine and is_affine and len(ends) == 1 and any(x.reduction for x in unrolled)):
        return nest(chain, (store,))
    rest = replace(store, guard=tuple(c for c in store.guard if c not in tests))
    columns: dict[Index, dict[Guard | None, Body]] = {}
    for steps in product(*(range(loop.var.extent) for loop in unrolled)):
        at = {loop.var: step for loop, step in zip(unrolled, steps, strict=True)}
        column = columns.setdefault(ends[0].slack.substitute(at), {})
        start = conjoin(test.substitute(at) for test in tests if test not in ends)
        column[start] = column.get(start, ()) + specialize(nest([lanes], (rest,)), at)
    body: Body = ()
    for slack in sorted(columns, key=lambda slack: constant_of(slack.constant)):
        parts = (s for start, terms in columns[slack].items() for s in _under(start, terms))
        inside, after = (body, ()) if len(columns) <= DEEPEST else ((), body)
        body = (*_under(conjoin([slack >= 0]), (*parts, *inside)), *after)
    return body


def _under(guard: Guard | None, body: Body) -> Body:
    return () if guard is None else (If(guard, body),) if guard else body


def _undecided(store: Store, static: frozenset[Var]) -> list[Condition]:
    """The conditions that cutting the loops over `static` would not settle."""
    return [c for c in conditions(store) if c.slack.is_dynamic or not c.slack.variables <= static]


def _is_hindered(chain: Sequence[For], store: Store) -> bool:
    """Whether tests would keep a nest from becoming vectors, or from being transposed."""
    lane, tests = chain[-1].var, _undecided(store, frozenset(loop.var for loop in chain))
    strides = {access.offset.stride(lane) for access in (store.target, *loads(store.value))}
    is_tested = any(lane in test.slack.variables for test in tests)
    return is_tested or (not strides <= {0, 1} and not set(tests).isdisjoint(store.guard))


def separate_edges(body: Body) -> Body:
    return _Versions().visit(body)
