"""Handles the last register tile of a dynamic axis, without a copy of the code for each remainder.

    for i in unrolled(6):                          for i in unrolled(6): sum[i] += x[6*t + i]
        if 6*t + i < w: sum[i] += x[6*t + i]       if 6*t + 6 <= w:
    for j in vector(8):                      ->        for j in vector(8): y[6*t + j] = ...
        if 6*t + j < w: y[6*t + j] = ...           else: <the same with its guard, in serial loops>

There are three transforms. The pass `peel` calls `fill_tiles`, and later `separate_edges`, which
applies one of the other two to each static nest.

- `fill_tiles` lets sums fill whole tiles, since nothing reads the part past the end. For that they
  read on into a buffer's tail padding or, if it has none, read the last pixel again.
- `_Versioner.fast_and_slow` takes a nest whose tests keep it from becoming vectors, and gives it a
  fast version without them and a slow one for the edges.
- `_by_column` reorders the terms of a sliding window, so that each input column is tested once.

A *static* loop is an unrolled or a vector loop, which will leave no loop in the code. A static nest
is a `chain` of them around one store. Its *lanes* are the steps of the vector loop, and its *rows*
are those of the unrolled loops.

A test is a `Condition`, which is always kept as `slack >= 0`. So `6*t + i < w` has the *slack*
`w - 1 - 6*t - i`. Its `terms` are those with loop variables, and its `constant` is the rest,
`w - 1`, which may be a dynamic size. A guard is a conjunction of conditions.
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
    all_reads,
    loads,
    replaced,
    select,
    substitute,
)
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Condition, Guard, Index, Var, clamp, conjoin
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    If,
    Statement,
    Store,
    drop_dead_code,
    map_bodies,
    specialize,
    stores,
)
from tinyconv.ir.sizes import as_plain_int, constant_of, is_dynamic, size_hint
from tinyconv.passes.loop.tree import map_stores, nest, perfect_nest
from tinyconv.passes.loop.vectorize import can_mask

MOST_NESTED_TESTS = 32  # With more columns, `_by_column` puts its tests one after another.
ALWAYS = Condition(Index((), 0))
NEVER = Condition(Index((), -1))


def _can_overrun(load: Load, var: Var) -> bool:
    """Tells whether a load stays within the tail padding, however far `var` runs past the end."""
    if var not in load.variables:
        return True
    buffer = load.buffer
    # With dynamic sizes, the arena ends in tail padding after all scratch (`Module.arena_bytes`).
    if not (buffer.tail_padded or buffer.scope == "scratch"):
        return False
    stride = load.offset.stride(var)
    if stride is None or is_dynamic(stride):
        return False
    # Rows and lanes can both overrun, so each may take half of the padding.
    return 0 <= 2 * stride * var.extent * buffer.item_size <= TAIL_PADDING


def _is_dynamic_end(condition: Condition, variables: frozenset[Var]) -> bool:
    """Tells whether a condition says that each of `variables` stays before a dynamic end."""
    if not (variables and condition.slack.is_dynamic):
        return False
    strides = (condition.slack.stride(var) for var in variables)
    return all(stride and not is_dynamic(stride) and stride < 0 for stride in strides)


def _repeat_last_row(value: Expr, row: Var, slack: Index) -> Expr:
    """Makes the rows that fail `slack >= 0` compute `value` for the last row that passes.

    `row` must have a stride of -1 in `slack`. For the row i and the test `6*t + i < w`, the
    position is `6*t + i` and the last one is `w - 1`. So i becomes `min(6*t + i, w - 1) - 6*t`,
    and `x[6*t + i]` becomes `x[min(6*t + i, w - 1)]`.
    """
    position = -Index(slack.terms)
    last_position = slack.constant
    clamped = clamp(position, 0, last_position)
    return substitute(value, {row: clamped - position + row})


def fill_tiles(body: Body, static: frozenset[Var], lanes: frozenset[Var]) -> Body:
    """Makes sums in registers test only whether their tile starts before a dynamic end.

    `static` holds the variables of all static loops, and `lanes` those of the vector loops.
    """

    def fill(store: Store) -> Store:
        if not (store.guard and store.combine and store.target.buffer.scope == "register"):
            return store
        value = store.value
        guard = []
        for condition in store.guard:
            slack = condition.slack
            tested = slack.variables & static
            if not (_is_dynamic_end(condition, tested) and tested <= store.target.variables):
                guard.append(condition)
                continue
            can_fill = all(_can_overrun(load, var) for load in all_reads(value) for var in tested)
            tests_one_row = len(tested) == 1 and tested.isdisjoint(lanes)
            if not can_fill and tests_one_row:
                (row,) = tested
                if slack.stride(row) == -1:
                    value = _repeat_last_row(value, row, slack)
                    can_fill = True
            if can_fill:
                at_tile_start = dict.fromkeys(tested, 0)
                guard.append(condition.substitute(at_tile_start))
            else:
                guard.append(condition)
        return replace(store, value=value, guard=tuple(guard))

    # A guard at a tile's start may be decided, or may repeat another.
    return drop_dead_code(map_stores(body, fill))


def _undecided(store: Store, static: frozenset[Var]) -> list[Condition]:
    """Returns the conditions that cutting the loops over `static` would not settle."""
    return [c for c in store.conditions if c.slack.is_dynamic or not c.slack.variables <= static]


def _tests_block_vectors(chain: Sequence[For], store: Store) -> bool:
    """Tells whether tests would keep the `vectorize` pass from using whole vectors for a nest.

    A test that differs between lanes does. So does a guard on a store with an access that is
    strided along the lanes: `vectorize` can do that access along the rows and transpose the tile in
    registers, but only if the store has no guard.
    """
    lane = chain[-1].var
    tests = _undecided(store, frozenset(loop.var for loop in chain))
    if any(lane in test.slack.variables for test in tests):
        return True
    strides = {access.offset.stride(lane) for access in (store.target, *loads(store.value))}
    is_strided = not strides <= {0, 1}
    return is_strided and any(test in store.guard for test in tests)


def _largest_read(value: Expr) -> int:
    """Returns the size hint, in elements, of the largest buffer that `value` reads."""
    return max((size_hint(load.buffer.size) for load in loads(value)), default=0)


def _usually_false(store: Store) -> set[Condition]:
    """Guesses which conditions of the store's selects fail in most tiles.

    A select, as in a concatenation, is taken to choose most often the side that reads the larger
    buffer. The fast version is built for that side, so a wrong guess costs only time.
    """
    selects = (part for part in store.parts if isinstance(part, Select))
    rare = (s for s in selects if _largest_read(s.then) < _largest_read(s.otherwise))
    return {s.guard[0] for s in rare if len(s.guard) == 1}


def _negated(slack: Index) -> Index:
    """Returns the slack of the opposite test. In integers, `slack < 0` is `-slack - 1 >= 0`."""
    return -slack - 1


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
    far_edges = []  # the tests that fail once the column is large enough, as `c < w` does
    # If the tests are affine, the columns are fixed distances apart. Then they can be sorted, so
    # that each one's test implies that of the one before.
    is_affine = True
    for test in tests:
        _, in_tile = test.slack.separate(static)
        if any(not isinstance(atom, Var) or is_dynamic(factor) for atom, factor in in_tile.terms):
            is_affine = False
        if all(as_plain_int(factor) < 0 for _, factor in in_tile.terms):
            far_edges.append(test)
    is_window = store.combine and any(loop.reduction for loop in unrolled)
    if not (is_window and is_affine and len(far_edges) == 1):
        return nest(chain, (store,))

    # Sort the terms by their distance from the far edge, and then by their tests of the near one.
    (far_edge,) = far_edges
    untested = nest(
        [lanes], (replace(store, guard=tuple(c for c in store.guard if c not in tests)),)
    )
    # A column's key is its slack at the far edge. Its terms are grouped by their other tests.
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
        """Returns `body` with each static nest either versioned or passed to `_by_column`."""
        result: list[Statement] = []
        for statement in body:
            if not any(store.conditions for store in stores((statement,))):
                result.append(statement)
                continue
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
            should_hold = condition not in usually_false  # in the fast version
            slack = condition.slack if should_hold else _negated(condition.slack)
            outer, in_tile = slack.separate(static)
            if not in_tile.variables <= static:  # A term such as `(t + i) // 2` does not separate.
                return self.slow(chain, store)
            # A select that goes one way for the whole tile hinders no vector, so it can stay.
            varies_in_tile = bool(in_tile.terms)
            if varies_in_tile or condition in store.guard:
                least_slack = outer + in_tile.bounds[0]  # over the whole tile
                tests.append(least_slack >= 0)
                assumed[condition] = ALWAYS if should_hold else NEVER
        guard = conjoin(tests)
        if guard is None:  # No tile could take the fast version.
            return self.slow(chain, store)
        fast = specialize(nest(chain, (store,)), values={}, assume=lambda c: assumed.get(c, c))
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
