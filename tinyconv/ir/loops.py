"""The loop IR: kernels made of loops, stores and scoped buffers. `module.py` has their calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import is_
from typing import Any, Literal, NamedTuple

from tinyconv.ir.dtypes import IDENTITY, Combiner, DotProduct
from tinyconv.ir.expr import (
    Buffer,
    Const,
    Expr,
    Load,
    Select,
    loads,
    rewrite_indices,
    subexpressions,
)
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import Condition, Guard, Index, IndexLike, Var, conjoin
from tinyconv.ir.sizes import Symbol
from tinyconv.ir.tiling import AnyTiling

# A kind says how a loop may run, never what it computes: running any loop serially is correct.
# "block", "warp" and "thread" bind a loop to a GPU's grid; directly nested ones count together.
# A warp runs a perfect nest of "matrix" loops as one instruction. An "async" loop is one copy to
# shared memory, which may land as late as the `Await` that waits for it.
LoopKind = Literal[
    "serial", "parallel", "unrolled", "vector", "block", "warp", "thread", "matrix", "async"
]
GRID_KINDS: tuple[LoopKind, ...] = ("block", "warp", "thread")


class LoopId(NamedTuple):
    """Identifies a loop within its kernel. Dumps and schedules spell it as `stage.name`.

    A stage is one nest, named after the buffer that it writes. Its loops start with the names of
    its formula's axes.
    """

    stage: str
    name: str

    def sibling(self, name: str) -> LoopId:
        """Identifies another loop of the same stage."""
        return LoopId(self.stage, name)

    def suffixed(self, suffix: str) -> LoopId:
        """Identifies a loop that is split off this one, as `h_tile` is off `h`.

        A suffix from `SPLIT_SUFFIXES` cannot give the name of a user's axis.
        """
        return LoopId(self.stage, f"{self.name}_{suffix}")

    def var(self, extent: int) -> Var:
        """Makes the loop's counter. A user's name for a loop may have dots, as "o.i" does."""
        return Var(str(self.sibling(self.name.replace(".", "_"))), extent)

    def __str__(self) -> str:
        return f"{self.stage}.{self.name}" if self.stage else self.name


ANONYMOUS = LoopId("", "")  # for a loop that is made too late for any schedule to address it


@frozen
class For:
    """Runs `body` for each value of `var`, from 0 to its extent."""

    var: Var
    body: Body
    kind: LoopKind = "serial"
    reduction: bool = False  # whether its steps combine into the same elements
    id: LoopId = ANONYMOUS

    @staticmethod
    def named(
        id: LoopId, extent: int, body: Body = (), kind: LoopKind = "serial", reduction: bool = False
    ) -> For:
        """Makes a loop whose counter is named after it."""
        return For(id.var(extent), body, kind, reduction, id)

    @property
    def extent(self) -> int:
        return self.var.extent

    @cached_property
    def statements(self) -> list[Statement]:
        """Lists all that is inside it, as `walk` does."""
        return walk(self.body)

    @cached_property
    def stores(self) -> list[Store]:
        return stores(self.body)

    @cached_property
    def loops(self) -> dict[LoopId, For]:
        """Maps the identity of each loop inside it to that loop, outer ones first."""
        return _loops_in(self.body)

    @cached_property
    def buffers(self) -> frozenset[str]:
        """Names the buffers that are loaded or stored inside it."""
        return buffers_in(self.body)

    def around(self, body: Body) -> For:
        """Returns the same loop with another body.

        If that has the very same statements, it returns itself, and so keeps what is cached on it.
        """
        if len(body) == len(self.body) and all(map(is_, body, self.body)):
            return self
        return For(self.var, body, self.kind, self.reduction, self.id)


@frozen
class Store:
    """Where the guard holds, sets `target` to `value`, or combines the two."""

    target: Load
    value: Expr
    combine: Combiner | None = None
    guard: Guard = ()

    @cached_property
    def parts(self) -> list[Expr]:
        """Lists the subexpressions of its value."""
        return subexpressions(self.value)

    @cached_property
    def reads(self) -> list[Load]:
        return [part for part in self.parts if type(part) is Load]

    @cached_property
    def buffers(self) -> frozenset[str]:
        """Names the buffers of its target and of its `reads`."""
        return frozenset([access.buffer.name for access in (self.target, *self.reads)])

    @cached_property
    def conditions(self) -> list[Condition]:
        """Lists the conditions of its guard, and those of the selects in its value."""
        selects = [part for part in self.parts if type(part) is Select]
        return [*self.guard, *[condition for select in selects for condition in select.guard]]


@frozen
class If:
    """Branches on conditions over indices."""

    guard: Guard
    then: Body
    otherwise: Body = ()


@frozen
class When:
    """Runs `body` if a boolean value is true. `If` tests only indices."""

    condition: Expr
    body: Body
    often: bool = False  # otherwise the code is laid out for a body that seldom runs


@frozen
class While:
    """Runs `body` for as long as a boolean value is true."""

    condition: Expr
    body: Body
    typical: int | None = None  # a guess at its steps; without one, it may never end


@frozen
class Allocate:
    """Declares a buffer for the rest of the enclosing body, with every element set to `fill`."""

    buffer: Buffer
    fill: float | None = None
    offset: int | None = None  # once planned, bytes into the kernel's or the worker's scratch


@frozen
class Barrier:
    """Waits for every thread of a GPU block. Run serially, thread loops need none."""


@frozen
class Await:
    """Closes a group of a thread's "async" copies, and waits for all but the `pending` latest."""

    pending: int


@frozen
class Prefetch:
    """Hints that an element is needed soon. It changes nothing, and may lie outside the buffer."""

    buffer: Buffer
    offset: Index
    to_write: bool = False


@frozen
class Let:
    """Sets a size for the rest of the enclosing body."""

    symbol: Symbol
    value: Index


@frozen
class Read:
    """Sets a size, for the rest of the enclosing body, to an int64 value from the data.

    The value must lie in the symbol's range. If `checked`, one that does not makes the call fail.
    """

    symbol: Symbol
    value: Expr
    checked: bool = False


Statement = For | Store | If | When | While | Allocate | Barrier | Await | Prefetch | Let | Read
Body = tuple[Statement, ...]


@frozen
class Plan:
    """Tells `tile` the roles of the stages behind one result, and how to schedule their sum.

    A kernel has one plan for each layer that it computes, and for each slice of its result.
    """

    result: str  # the stage that writes the result
    stages: tuple[str, ...] = ()  # the stages that feed it, in the order of computing
    reduction: str | None = None  # the one among them that is the sum
    tiling: AnyTiling | None = None
    unrolled: tuple[str, ...] = ()  # the short axes of linear maps, such as Winograd's points
    is_fused_tile: bool = (
        False  # each task of the kernel's last plan computes a tile of this result
    )
    is_routine: bool = False  # an op wrote the loops, and its stages are the copies among them
    weights: tuple[str, ...] = ()  # the stages that lead to the sum's weights
    safeguards: tuple[str, ...] = ()  # those that check a fast algorithm, or stand in for it
    dot: DotProduct | None = None  # the instruction whose groups the sum's last axis counts


@frozen
class Kernel:
    """A function of distinct buffers, which writes the last one or few of them."""

    name: str
    parameters: tuple[Buffer, ...]
    body: Body
    plans: tuple[Plan, ...] = ()
    shared_bytes: int = 0  # scratch outside parallel loops
    worker_bytes: int = 0  # scratch inside them, for each worker
    sizes: tuple[Symbol, ...] = ()  # the dynamic ones, which it takes after its buffers
    forks_if: Guard = ()  # otherwise its parallel loops are too short to share
    checks_indices: bool = False  # whether it reports one that is out of range
    algorithm: str = ""
    prefetches: bool = False  # whether its schedule asks for the `prefetch` pass

    @cached_property
    def loops(self) -> dict[LoopId, For]:
        """Maps each loop's identity to the loop, outer ones first."""
        return _loops_in(self.body)

    def with_body(self, body: Body) -> Kernel:
        return replace(self, body=body)


# Passes change a few statements at a time. So the next four functions take what each loop knows of
# its own body, and only the loops around a change have to work that out again.


def walk(body: Body) -> list[Statement]:
    """Lists every statement, each before those inside it."""
    found: list[Statement] = []
    for statement in body:
        found.append(statement)
        if type(statement) is For:
            found += statement.statements
        elif type(statement) in _BRANCHES:
            found += walk(_inside(statement))
    return found


def stores(body: Body) -> list[Store]:
    found: list[Store] = []
    for statement in body:
        if type(statement) is For:
            found += statement.stores
        elif type(statement) is Store:
            found.append(statement)
        elif type(statement) in _BRANCHES:
            found += stores(_inside(statement))
    return found


def _loops_in(body: Body) -> dict[LoopId, For]:
    found: dict[LoopId, For] = {}
    for statement in body:
        if type(statement) is For:
            found[statement.id] = statement
            found |= statement.loops
        elif type(statement) in _BRANCHES:
            found |= _loops_in(_inside(statement))
    return found


def buffers_in(body: Body) -> frozenset[str]:
    """Names the buffers of all the `accesses` of `body`."""
    found: frozenset[str] = frozenset()
    for statement in body:
        if type(statement) is For or type(statement) is Store:
            found |= statement.buffers
        elif type(statement) is not Allocate:
            found |= {access.buffer.name for access in accesses((statement,))}
    return found


_BRANCHES = frozenset([If, When, While])


def _inside(branch: Any) -> Body:
    """Returns the statements directly inside one of the `_BRANCHES`."""
    body: Body = branch.then + branch.otherwise if type(branch) is If else branch.body
    return body


def accesses(body: Body) -> list[Load]:
    """Lists everything that `body` writes and reads."""
    found = [access for store in stores(body) for access in (store.target, *store.reads)]
    return found + [load for value in control_values(body) for load in loads(value)]


def control_values(body: Body) -> list[Expr]:
    """Lists the values that steer `body`: its conditions, and what it reads as sizes."""
    steered = (s for s in walk(body) if isinstance(s, When | While | Read))
    return [s.value if isinstance(s, Read) else s.condition for s in steered]


def own_symbols(body: Body) -> list[Symbol]:
    """Lists the sizes that `body` sets itself."""
    return [statement.symbol for statement in walk(body) if isinstance(statement, Let | Read)]


def map_bodies(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    """Applies `change` to each body directly inside a statement."""
    if type(statement) is For:
        return statement.around(change(statement.body))
    if type(statement) is If:
        return If(statement.guard, change(statement.then), change(statement.otherwise))
    if type(statement) is When or type(statement) is While:
        return replace(statement, body=change(statement.body))
    return statement


_INERT = frozenset([Prefetch, Let])  # A loop of nothing else has no effect.


def specialize(
    body: Body,
    values: Mapping[Var, IndexLike],
    assume: Callable[[Condition], Condition] = lambda condition: condition,
) -> Body:
    """Substitutes `values`, refines each condition with `assume`, and drops what cannot run."""

    def retest(condition: Condition) -> Condition:
        return assume(condition.substitute(values))

    return _specialized(body, values, retest)


def _specialized(
    body: Body, values: Mapping[Var, IndexLike], retest: Callable[[Condition], Condition]
) -> Body:
    result: list[Statement] = []
    for statement in body:
        match statement:
            case For():
                inner = _specialized(statement.body, values, retest)
                if not _INERT.issuperset(map(type, inner)):
                    result.append(statement.around(inner))
            case Store():
                result += _specialized_store(statement, values, retest)
            case Allocate() | Barrier() | Await():
                result.append(statement)
            case If(conditions, then, otherwise):
                if guard := conjoin(map(retest, conditions)):
                    sides = (_specialized(side, values, retest) for side in (then, otherwise))
                    result.append(If(guard, *sides))
                else:
                    result += _specialized(otherwise if guard is None else then, values, retest)
            case When(condition, inner, often):
                if inner := _specialized(inner, values, retest):
                    result.append(When(rewrite_indices(condition, values, retest), inner, often))
            case While(condition, inner, typical):
                condition = rewrite_indices(condition, values, retest)
                result.append(While(condition, _specialized(inner, values, retest), typical))
            case Read(symbol, value, checked):
                result.append(Read(symbol, rewrite_indices(value, values, retest), checked))
            case Prefetch(buffer, offset, to_write):
                result.append(Prefetch(buffer, offset.substitute(values), to_write))
            case Let(symbol, definition):
                result.append(Let(symbol, definition.substitute(values)))
    return tuple(result)


def _specialized_store(
    store: Store, values: Mapping[Var, IndexLike], retest: Callable[[Condition], Condition]
) -> Body:
    """Returns the store, which is the same object if nothing changes, or nothing if it is dead."""
    guard = store.guard and conjoin(map(retest, store.guard))
    if guard is None:
        return ()
    target, value = store.target.at(values), store.value
    has_selects = len(store.conditions) > len(store.guard)
    if has_selects or (values and not value.variables.isdisjoint(values)):
        value = rewrite_indices(value, values, retest)
    if store.combine and type(value) is Const and value.value == IDENTITY[store.combine]:
        return ()
    if target is store.target and value is store.value and guard == store.guard:
        return (store,)
    return (Store(target, value, store.combine, guard),)


def drop_dead_code(body: Body) -> Body:
    """Removes the branches and stores whose conditions cannot hold, and loops that do nothing."""
    return specialize(body, {})
