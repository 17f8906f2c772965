"""Handles the last register tile of a dynamic axis, without a copy of the code for each remainder.

    for i in unrolled(6):                          for i in unrolled(6): sum[i] += x[6*t + i]
        if 6*t + i < w: sum[i] += x[6*t + i]       if 6*t + 6 <= w:
    for j in vector(8):                      ->        for j in vector(8): y[6*t + j] = ...
        if 6*t + j < w: y[6*t + j] = ...           else: <the same with its guard, in serial loops>

The pass `peel` calls both halves. `fill_tiles` lets sums fill whole tiles, since nothing reads the
part past the end. For that they read on into a buffer's tail padding or, if it has none, read the
last pixel again. `separate_edges` gives each nest that still has tests a fast and a slow version.

A *static* loop is an unrolled or a vector loop, which will leave no loop in the code.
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
from tinyconv.ir.index import Condition, Guard, Index, Var, clamp, conjoin
from tinyconv.ir.loops import Allocate, Body, For, If, Statement, Store, map_bodies, specialize
from tinyconv.ir.sizes import constant_of, is_dynamic, signed, size_hint
from tinyconv.passes.loop.tree import conditions, map_stores, nest, perfect_nest
from tinyconv.passes.loop.vectorize import can_mask

MOST_NESTED_TESTS = 32
ALWAYS = Condition(Index((), 0))
NEVER = Condition(Index((), -1))


def _can_overrun(load: Load, var: Var) -> bool:
    """Whether a load stays within the tail padding, however far `var` runs past the end."""
    if var not in load.variables:
        return True
    buffer = load.buffer
    if not (buffer.tail_padded or buffer.scope == "scratch"):
        return False
    stride = load.offset.stride(var)
    if stride is None or is_dynamic(stride):
        return False
    # Rows and lanes can both overrun, so each may take half of the padding.
    return 0 <= 2 * stride * var.extent * buffer.item_size <= TAIL_PADDING


def _is_dynamic_end(condition: Condition, variables: frozenset[Var]) -> bool:
    """Whether a condition says that each of some variables stays before a dynamic end."""
    if not (variables and condition.slack.is_dynamic):
        return False
    strides = (condition.slack.stride(var) for var in variables)
    return all(stride and not is_dynamic(stride) and stride < 0 for stride in strides)


def fill_tiles(body: Body, static: frozenset[Var], lanes: frozenset[Var]) -> Body:
    """Makes sums in registers test only whether their tile starts before a dynamic end.

    `static` holds the variables of all static loops, and `lanes` those of the vector loops.
    """

    def fill(store: Store) -> Store:
        if not (store.combine and store.target.buffer.scope == "register"):
            return store
        value = store.value
        guard = []
        for condition in store.guard:
            slack = condition.slack
            tested = slack.variables & static
            if not (_is_dynamic_end(condition, tested) and tested <= store.target.variables):
                guard.append(condition)
                continue
            is_safe = all(_can_overrun(load, var) for load in loads(value) for var in tested)
            row, *others = tested
            if not (is_safe or others or row in lanes) and slack.stride(row) == -1:
                # The condition is `position <= slack.constant`. Rows past that read the last again.
                position = -Index(slack.terms)
                clamped = clamp(position, 0, slack.constant)
                value = substitute(value, {row: clamped - position + row})
                is_safe = True
            guard.append(condition.substitute(dict.fromkeys(tested, 0)) if is_safe else condition)
        return replace(store, value=value, guard=tuple(guard))

    return specialize(map_stores(body, fill), {})


def _undecided(store: Store, static: frozenset[Var]) -> list[Condition]:
    """Returns the conditions that cutting the loops over `static` would not settle."""
    return [c for c in conditions(store) if c.slack.is_dynamic or not c.slack.variables <= static]


def _tests_block_vectors(chain: Sequence[For], store: Store) -> bool:
    """Whether tests would keep a static nest from becoming vectors, or from being transposed."""
    lane = chain[-1].var
    tests = _undecided(store, frozenset(loop.var for loop in chain))
    if any(lane in test.slack.variables for test in tests):
        return True
    strides = {access.offset.stride(lane) for access in (store.target, *loads(store.value))}
    return not strides <= {0, 1} and any(test in store.guard for test in tests)


def _largest_read(value: Expr) -> int:
    return max((size_hint(load.buffer.size) for load in loads(value)), default=0)


def _usually_false(store: Store) -> set[Condition]:
    """Returns the conditions of selects whose other side reads more, as in a concatenation."""
    selects = (part for part in subexpressions(store.value) if isinstance(part, Select))
    rare = (s for s in selects if _largest_read(s.then) < _largest_read(s.otherwise))
    return {s.guard[0] for s in rare if len(s.guard) == 1}


def _under(guard: Guard | None, body: Body) -> Body:
    """Returns `body` under a guard, which may be empty, or None for one that never holds."""
    if guard is None:
        return ()
    return (If(guard, body),) if guard else body


def _with_select_as_guard(store: Store, lane: Var) -> Store:
    """Turns `total += term if test else 0` into a guarded store, if all lanes agree on the test."""
    match store:
        case Store(_, Select(guard, term, Const(otherwise)), "add" | "max" as combine):
            if otherwise == IDENTITY[combine] and all(lane not in c.slack.variables for c in guard):
                return replace(store, value=term, guard=store.guard + guard)
    return store


def _by_column(chain: Sequence[For], store: Store) -> Body:
    """Unrolls a window's terms in the order of the input columns that they read.

    A depthwise tile then tests each column once, and not once for each pixel and tap. Any other
    nest keeps its loops.

        if c < w:
            <the terms that read column c>
            if c + 1 < w: ...
    """
    *unrolled, lanes = chain
    static = frozenset(loop.var for loop in unrolled)
    store = _with_select_as_guard(store, lanes.var)
    tests = [c for c in store.guard if c.slack.is_dynamic and c.slack.variables & static]
    far_edges = []
    # Columns a fixed distance apart have an order, in which each test implies the one before.
    is_affine = True
    for test in tests:
        _, in_tile = test.slack.separate(static)
        is_affine &= all(isinstance(a, Var) and not is_dynamic(f) for a, f in in_tile.terms)
        if all(signed(factor) < 0 for _, factor in in_tile.terms):
            far_edges.append(test)
    is_window = store.combine and any(loop.reduction for loop in unrolled)
    if not (is_window and is_affine and len(far_edges) == 1):
        return nest(chain, (store,))

    # Sort the terms by their distance from the far edge, and then by their tests of the near one.
    (far_edge,) = far_edges
    untested = nest(
        [lanes], (replace(store, guard=tuple(c for c in store.guard if c not in tests)),)
    )
    columns: dict[Index, dict[Guard | None, Body]] = {}
    for steps in product(*(range(loop.var.extent) for loop in unrolled)):
        at = {loop.var: step for loop, step in zip(unrolled, steps, strict=True)}
        column = columns.setdefault(far_edge.slack.substitute(at), {})
        near_edge = conjoin(test.substitute(at) for test in tests if test != far_edge)
        column[near_edge] = column.get(near_edge, ()) + specialize(untested, at)

    # Build from the last column back, since each one's test goes inside that of the one before.
    body: Body = ()
    for slack in sorted(columns, key=lambda slack: constant_of(slack.constant)):
        terms: Body = ()
        for near_edge, guarded_terms in columns[slack].items():
            terms += _under(near_edge, guarded_terms)
        exists = conjoin([slack >= 0])
        if len(columns) <= MOST_NESTED_TESTS:
            body = _under(exists, terms + body)
        else:
            body = _under(exists, terms) + body
    return body


class _Versioner:
    """Rewrites the static nests of one kernel. It only keeps count of the buffers that it adds."""

    def __init__(self) -> None:
        self.numbers = count()

    def visit(self, body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            chain, inner = perfect_nest((statement,))
            kinds = [loop.kind for loop in chain]
            is_static = kinds[-1:] == ["vector"] and set(kinds) <= {"unrolled", "vector"}
            if not (is_static and isinstance(inner[0], Store)):
                result.append(map_bodies(statement, self.visit))
            elif _tests_block_vectors(chain, inner[0]):
                result += self.fast_and_slow(chain, inner[0])
            else:
                result += _by_column(chain, inner[0])
        return tuple(result)

    def fast_and_slow(self, chain: Sequence[For], store: Store) -> Body:
        """Returns one test for a whole nest, which picks a version with no tests or a slow one."""
        static = frozenset(loop.var for loop in chain)
        usually_false = _usually_false(store)
        tests = []
        assumed = {}
        for condition in _undecided(store, static):
            holds = condition not in usually_false
            slack = condition.slack if holds else -condition.slack - 1
            outer, in_tile = slack.separate(static)
            if not in_tile.variables <= static:
                return self.slow(chain, store)
            if in_tile.terms or condition in store.guard:
                tests.append(outer + in_tile.bounds[0] >= 0)  # It holds at its worst in the tile.
                assumed[condition] = ALWAYS if holds else NEVER
        guard = conjoin(tests)
        if guard is None:
            return self.slow(chain, store)
        fast = specialize(nest(chain, (store,)), {}, lambda test: assumed.get(test, test))
        return (If(guard, fast, self.slow(chain, store)),) if guard else fast

    def scratch_tile(self, chain: Sequence[For], like: Expr) -> Load:
        """Returns the element, at the nest's variables, of a new buffer of the nest's shape."""
        variables = [loop.var for loop in chain]
        name = f"edge{next(self.numbers)}"
        return Buffer(name, extents(variables), like.dtype, "scratch")[*variables]

    def slow(self, chain: Sequence[For], store: Store) -> Body:
        """Returns a nest in serial loops. Those cannot index registers, so they use scratch."""
        if store.target.buffer.scope == "register":
            term = self.scratch_tile(chain, store.value)
            value = select(store.guard, store.value, IDENTITY[store.combine or "add"])
            terms = self.slow(
                [replace(loop, reduction=False) for loop in chain], Store(term, value)
            )
            update = nest(chain, (Store(store.target, term, store.combine),))
            return Allocate(term.buffer), *terms, *update

        spills: Body = ()
        for load in dict.fromkeys(x for x in loads(store.value) if x.buffer.scope == "register"):
            spilled = self.scratch_tile(chain, load)
            spills += (Allocate(spilled.buffer), *nest(chain, (Store(spilled, load),)))
            store = replace(store, value=replaced(store.value, load, spilled))
        *rows, lanes = chain
        if rows:  # A single row may still be a whole vector.
            serial_rows = [replace(loop, kind="serial") for loop in rows]
            return spills + nest(serial_rows, self.fast_and_slow([lanes], store))
        if lanes.reduction or not can_mask(store, lanes.var):
            lanes = replace(lanes, kind="serial")
        return spills + nest([lanes], (store,))


def separate_edges(body: Body) -> Body:
    """Takes the tests of dynamic sizes out of static nests, so that those can become vectors."""
    return _Versioner().visit(body)
