"""The loop IR: kernels made of loops, stores and scoped buffers. `module.py` has their calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from operator import is_
from typing import Literal, NamedTuple

from tinyconv.ir.dtypes import IDENTITY, Combiner, DotProduct
from tinyconv.ir.expr import (
    Buffer,
    Const,
    Expr,
    Load,
    loads,
    rewrite_indices,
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

    def around(self, body: Body) -> For:
        """Returns the same loop with another body."""
        return For(self.var, body, self.kind, self.reduction, self.id)


@frozen
class Store:
    """Where the guard holds, sets `target` to `value`, or combines the two."""

    target: Load
    value: Expr
    combine: Combiner | None = None
    guard: Guard = ()

    @cached_property
    def reads(self) -> list[Load]:
        return loads(self.value)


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
        return {loop.id: loop for loop in walk(self.body) if isinstance(loop, For)}

    def with_body(self, body: Body) -> Kernel:
        return replace(self, body=body)


def walk(body: Body) -> list[Statement]:
    """Lists every statement, each before those inside it."""
    found: list[Statement] = []
    for statement in body:
        found.append(statement)
        if isinstance(statement, For):
            found += statement.statements
        elif isinstance(statement, If):
            found += walk(statement.then + statement.otherwise)
        elif isinstance(statement, When | While):
            found += walk(statement.body)
    return found


def stores(body: Body) -> list[Store]:
    return [statement for statement in walk(body) if isinstance(statement, Store)]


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
    """Applies `change` to each body directly inside a statement.

    A loop in which nothing changes stays the same object, and so keeps what is cached on it.
    """
    if isinstance(statement, For):
        body = change(statement.body)
        is_same = len(body) == len(statement.body) and all(map(is_, body, statement.body))
        return statement if is_same else statement.around(body)
    if isinstance(statement, If):
        return If(statement.guard, change(statement.then), change(statement.otherwise))
    if isinstance(statement, When | While):
        return replace(statement, body=change(statement.body))
    return statement


def specialize(
    body: Body,
    values: Mapping[Var, IndexLike],
    assume: Callable[[Condition], Condition] = lambda condition: condition,
) -> Body:
    """Substitutes `values`, refines each condition with `assume`, and drops what cannot run."""

    def retest(condition: Condition) -> Condition:
        return assume(condition.substitute(values))

    def visit(body: Body) -> Iterator[Statement]:
        for statement in body:
            match statement:
                case For():
                    inner = tuple(visit(statement.body))
                    if not all(isinstance(step, Prefetch | Let) for step in inner):
                        yield statement.around(inner)
                case If(conditions, then, otherwise):
                    if guard := conjoin(map(retest, conditions)):
                        yield If(guard, tuple(visit(then)), tuple(visit(otherwise)))
                    else:
                        yield from visit(otherwise if guard is None else then)
                case When(condition, inner, often):
                    if inner := tuple(visit(inner)):
                        yield When(rewrite_indices(condition, values, retest), inner, often)
                case While(condition, inner, typical):
                    condition = rewrite_indices(condition, values, retest)
                    yield While(condition, tuple(visit(inner)), typical)
                case Read(symbol, value, checked):
                    yield Read(symbol, rewrite_indices(value, values, retest), checked)
                case Store(target, value, combine, conditions):
                    if (guard := conjoin(map(retest, conditions))) is not None:
                        value = rewrite_indices(value, values, retest)
                        if not (combine and value == Const(IDENTITY[combine], value.dtype)):
                            yield Store(target.at(values), value, combine, guard)
                case Prefetch(buffer, offset, to_write):
                    yield Prefetch(buffer, offset.substitute(values), to_write)
                case Let(symbol, definition):
                    yield Let(symbol, definition.substitute(values))
                case Allocate() | Barrier() | Await():
                    yield statement

    return tuple(visit(body))


def drop_dead_code(body: Body) -> Body:
    """Removes the branches and stores whose conditions cannot hold, and loops that do nothing."""
    return specialize(body, {})
