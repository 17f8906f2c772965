"""The loop IR: kernels made of loops, stores and scoped buffers, and the calls that run them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tinyconv.ir.binding import map_sizes
from tinyconv.ir.dtypes import IDENTITY, Combiner
from tinyconv.ir.expr import TAIL_PADDING, Buffer, Const, Expr, Load, loads, rewrite_indices
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import Condition, Guard, Index, IndexLike, Var, conjoin
from tinyconv.ir.lazy_arrays import Data
from tinyconv.ir.sizes import Size, Symbol, evaluator, largest
from tinyconv.ir.tiling import AnyTiling

# A kind says how a loop may run, never what it computes: running any loop serially is correct.
# "block", "warp" and "thread" bind a loop to a GPU's grid; directly nested ones count together.
# A warp runs a perfect nest of "matrix" loops as one instruction. An "async" loop is one copy to
# shared memory, which may land as late as the `Await` that waits for it.
LoopKind = Literal[
    "serial", "parallel", "unrolled", "vector", "block", "warp", "thread", "matrix", "async"
]
GRID_KINDS = ("block", "warp", "thread")


@frozen
class For:
    var: Var
    body: Body
    kind: LoopKind = "serial"
    reduction: bool = False  # whether its steps combine into the same elements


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
    guard: Guard
    then: Body
    otherwise: Body = ()


@frozen
class When:
    """Runs `body` if a boolean in memory is true, which it seldom is. `If` tests only indices."""

    flag: Load
    body: Body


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


Statement = For | Store | If | When | Allocate | Barrier | Await | Prefetch | Let
Body = tuple[Statement, ...]


@frozen
class Plan:
    """What the scheduler needs to know about one nest that writes a kernel's result."""

    result: str  # the prefix of that nest's loop names
    stages: tuple[str, ...] = ()  # the scratch buffers that feed it, in the order of computing
    reduction: str | None = None  # the one among them that `tiling` describes
    tiling: AnyTiling | None = None
    unrolled: tuple[str, ...] = ()  # axis names
    banded: bool = False  # each task of the kernel's last plan computes a box of the result
    is_recurrent: bool = False  # its stages are the nests inside a loop over independent rows
    weights: tuple[str, ...] = ()  # the stages that lead to the reduction's weights
    safeguards: tuple[str, ...] = ()  # those that check the algorithm, or stand in for it


@frozen
class Kernel:
    """A function of distinct buffers, which writes the last one or few of them."""

    name: str
    parameters: tuple[Buffer, ...]
    body: Body
    plans: tuple[Plan, ...] = ()
    shared_bytes: int = 0  # scratch outside parallel loops
    worker_bytes: int = 0  # scratch inside them, for each worker
    sizes: tuple[Symbol, ...] = ()  # the open ones, which it takes after its buffers
    forks_if: Guard = ()  # otherwise its parallel loops are too short to share
    checks_indices: bool = False  # whether it reports one that is out of range
    algorithm: str = ""


BAD_INDEX = -3  # what such a kernel writes to the status word, and what exported code then returns

Space = Literal["argument", "weights", "arena", "queue"]


@dataclass(frozen=True, eq=False)
class Slot:
    """Where a value that outlives a kernel is kept."""

    buffer: Buffer
    space: Space
    position: int = 0  # an argument's number, or a byte offset once memory is planned
    data: Data | None = None  # a weight, in the buffer's shape
    queue: int = 0  # its number; `position` then counts from the first byte that this call adds


class Queue(NamedTuple):
    """Memory that outlasts the calls of a stream, each of which adds to it. All are bytes."""

    done: int  # that earlier calls added
    held: int  # the last of those, which this call reads
    new: int
    ahead: int  # those and the zeros after them


@frozen
class Call:
    kernel: str
    arguments: tuple[str, ...]
    layers: tuple[str, ...] = ()
    result_count: int = 1

    @property
    def results(self) -> tuple[str, ...]:
        return self.arguments[-self.result_count :]


@frozen
class ShapeConstraints:
    """What a call with open sizes gives, and what must hold of that."""

    sizes: tuple[Symbol, ...] = ()
    constraints: tuple[int, ...] = ()  # none may be negative
    wanted: tuple[int, ...] = ()  # more that a back end needs among the measures


STATIC = ShapeConstraints()


@dataclass(frozen=True, eq=False)
class Module:
    """A whole program. Its arguments are the inputs and then the outputs."""

    kernels: tuple[Kernel, ...]
    calls: tuple[Call, ...]
    slots: Mapping[str, Slot]
    weight_bytes: int = 0
    value_bytes: int = 0  # the part of the arena that holds values; scratch follows it
    shape_constraints: ShapeConstraints = STATIC
    queues: tuple[Queue, ...] = ()

    @property
    def arguments(self) -> list[Slot]:
        found = (slot for slot in self.slots.values() if slot.space == "argument")
        return sorted(found, key=lambda slot: slot.position)

    @cached_property
    def checks_indices(self) -> bool:
        return any(kernel.checks_indices for kernel in self.kernels)

    def calls_of(self, kernel: Kernel) -> list[Call]:
        return self._calls_by_kernel.get(kernel.name, [])

    @cached_property
    def _calls_by_kernel(self) -> dict[str, list[Call]]:
        found: dict[str, list[Call]] = {}
        for call in self.calls:
            found.setdefault(call.kernel, []).append(call)
        return found

    def map_kernels(self, change: Callable[[Kernel], Kernel]) -> Module:
        return replace(self, kernels=tuple(map(change, self.kernels)))

    @property
    def outline(self) -> Module:
        """Without its kernels' statements: all that a runtime needs beside the code."""
        return self.map_kernels(lambda kernel: replace(kernel, body=(), plans=()))

    def at(self, given: Sequence[int]) -> Module:
        """Its memory in a call with these sizes, in the contract's order. Statements stay open."""
        if not self.shape_constraints.sizes:
            return self
        value = evaluator(
            {s.name: n for s, n in zip(self.shape_constraints.sizes, given, strict=False)}
        )
        slots = {name: map_sizes(slot, value) for name, slot in self.slots.items()}
        kernels = tuple(
            replace(k, shared_bytes=value(k.shared_bytes), worker_bytes=value(k.worker_bytes))
            for k in self.kernels
        )
        return Module(kernels, self.calls, slots, self.weight_bytes, value(self.value_bytes))

    def arena_bytes(self, workers: int) -> int:
        scratch = (kernel.shared_bytes + workers * kernel.worker_bytes for kernel in self.kernels)
        if not self.shape_constraints.sizes:
            return self.value_bytes + max(scratch, default=0)
        return self.value_bytes + largest([0, *scratch]) + TAIL_PADDING

    @property
    def queue_bytes(self) -> int:
        return sum(2 * (queue.held + queue.ahead) + TAIL_PADDING for queue in self.queues)

    @cached_property
    def measures(self) -> dict[int, int]:
        """The open sizes that a call works out before it starts, and their places in its table.

        The table starts with the sizes that the call gives.
        """
        wanted = [
            *(symbol.size for symbol in self.shape_constraints.sizes),
            *(size for slot in self.arguments for size in slot.buffer.shape),
            self.queue_bytes,
            *(symbol.size for kernel in self.kernels for symbol in kernel.sizes),
            *(slot.position for slot in self.slots.values()),
            *(size for queue in self.queues for size in queue),
            *self.shape_constraints.wanted,
            self.value_bytes,
        ]
        found = dict.fromkeys(size for size in wanted if isinstance(size, Size))
        return {size: place for place, size in enumerate(found)}


def walk(body: Body) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    pending = [*reversed(body)]
    while pending:
        yield (statement := pending.pop())
        if isinstance(statement, For | When):
            pending += reversed(statement.body)
        elif isinstance(statement, If):
            pending += reversed(statement.then + statement.otherwise)


def stores(body: Body) -> list[Store]:
    return [statement for statement in walk(body) if isinstance(statement, Store)]


def accesses(body: Body) -> list[Load]:
    """Everything that the stores of `body` write and read."""
    return [access for store in stores(body) for access in (store.target, *store.reads)]


def map_bodies(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    if isinstance(statement, For):
        return For(statement.var, change(statement.body), statement.kind, statement.reduction)
    if isinstance(statement, If):
        return If(statement.guard, change(statement.then), change(statement.otherwise))
    if isinstance(statement, When):
        return When(statement.flag, change(statement.body))
    return statement


def specialize(
    body: Body,
    values: Mapping[Var, IndexLike],
    assume: Callable[[Condition], Condition] = lambda condition: condition,
) -> Body:
    """Substitute `values`, refine each condition with `assume`, and drop what cannot run."""

    def retest(condition: Condition) -> Condition:
        return assume(condition.substitute(values))

    def visit(body: Body) -> Iterator[Statement]:
        for statement in body:
            match statement:
                case For():
                    inner = tuple(visit(statement.body))
                    if not all(isinstance(step, Prefetch | Let) for step in inner):
                        yield For(statement.var, inner, statement.kind, statement.reduction)
                case If(conditions, then, otherwise):
                    if guard := conjoin(map(retest, conditions)):
                        yield If(guard, tuple(visit(then)), tuple(visit(otherwise)))
                    else:
                        yield from visit(otherwise if guard is None else then)
                case When(flag, inner):
                    if inner := tuple(visit(inner)):
                        yield When(flag.at(values), inner)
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
