"""Provides the builder with which a routine writes its loops. `with` blocks nest as the loops do.

    total = code.variable("total", 0, "int64")        total = register(i64[]); total[] = 0
    with code.loop("i", size) as i:             ->    for i in range(size):
        code.set(total, total + x[i])                     total[] = total[] + x[i]

An *index* is affine, and is made of counters and sizes. A *value* is an expression. `code.read`
makes an index of a value, and `value_of` a value of an index.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from tinyconv.ir.dtypes import Combiner, DType
from tinyconv.ir.expr import Buffer, Convert, Expr, Load, apply, number
from tinyconv.ir.index import Index, IndexLike, Var, index, unflatten
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    LoopId,
    LoopKind,
    Read,
    Statement,
    Store,
    When,
    While,
    stores,
)
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import Symbol, size_hint
from tinyconv.ir.types import Shape, TensorType


@dataclass(frozen=True)
class Tensor:
    """An operand or the result of a routine, which is indexed logically whatever its layout."""

    buffer: Buffer
    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def __getitem__(self, at: IndexLike | tuple[IndexLike, ...]) -> Load:
        return self.buffer[self.type.layout.indices(at if isinstance(at, tuple) else (at,))]


def value_of(position: IndexLike, dtype: DType = "int64") -> Expr:
    """Returns a counter, a size or any other index as a value."""
    at = index(position)
    return Convert(at, dtype) if at.terms else number(at.constant, dtype)


def less(left: Expr | float, right: Expr | float) -> Expr:
    return apply("lt", left, right)


def at_most(left: Expr | float, right: Expr | float) -> Expr:
    return apply("le", left, right)


def same(left: Expr, right: Expr | float) -> Expr:
    return apply("eq", left, right)


def both(left: Expr, right: Expr) -> Expr:
    return apply("and", left, right)


def either(left: Expr, right: Expr) -> Expr:
    return apply("or", left, right)


def choose(condition: Expr, then: Expr | float, otherwise: Expr | float) -> Expr:
    """Returns `then if condition else otherwise`. Both are computed, and one must be a value."""
    return apply("where", condition, then, otherwise)


def one_if(condition: Expr, dtype: DType = "int64") -> Expr:
    """Returns 1 where a condition holds, and 0 elsewhere."""
    return Convert(condition, dtype)


class LoopBuilder:
    """Collects the statements of one kernel. All must lie inside `tasks` or `each`."""

    def __init__(self, taken: Iterable[str]) -> None:
        """`taken` has the names of the kernel's parameters and dynamic sizes."""
        self._names = set(taken)
        self._namer = Namer(self._names)
        self._bodies: list[list[Statement]] = [[]]  # the open blocks, from the outermost in
        self.copies: list[str] = []  # the stages that `each` has made

    @property
    def body(self) -> Body:
        return tuple(self._bodies[0])

    def _new_name(self, stem: str) -> str:
        name = self._namer(stem)
        self._names.add(name)
        return name

    @contextmanager
    def _block(self, make: Callable[[Body], Statement], runs: bool = True) -> Iterator[None]:
        self._bodies.append([])
        yield
        body = tuple(self._bodies.pop())
        if runs and body:
            self._bodies[-1].append(make(body))

    # Loops and branches

    @contextmanager
    def _counted(self, id: LoopId, extent: int, kind: LoopKind) -> Iterator[Var]:
        var = id.var(extent)

        def make(body: Body) -> For:
            sums_lanes = kind == "vector" and var not in stores(body)[0].target.variables
            return For(var, body, kind, sums_lanes, id)

        with self._block(make, runs=extent != 0):
            yield var

    def loop(self, name: str, extent: int) -> AbstractContextManager[Var]:
        """Repeats a block for each value of a counter, in order."""
        return self._counted(LoopId("", self._new_name(name)), extent, "serial")

    def lanes(self, count: int) -> AbstractContextManager[Var]:
        """Makes a vector of one `set`. If its target is a scalar, it must combine the lanes."""
        return self._counted(LoopId("", self._new_name("j")), count, "vector")

    @contextmanager
    def tasks(self, shape: Sequence[int] = ()) -> Iterator[tuple[Index, ...]]:
        """Runs a block for each element of `shape`, in any order or all at once."""
        with self._counted(LoopId("", self._new_name("row")), math.prod(shape), "parallel") as row:
            yield (index(0),) * len(shape) if 0 in shape else unflatten(row, shape)

    @contextmanager
    def each(self, shape: Sequence[int], like: Tensor | None = None) -> Iterator[tuple[Var, ...]]:
        """Runs one `set` for each element of `shape`. The target schedules it, as it does a copy.

        If `shape` stands for the last axes of `like`, the loops follow their order in its memory.
        """
        stage = self._new_name("copy")
        self.copies.append(stage)
        order = list(range(len(shape)))
        if like is not None:
            first = len(like.shape) - len(shape)
            order = [axis - first for axis in like.type.layout.order if axis >= first]
        with ExitStack() as stack:
            counters = {
                axis: stack.enter_context(
                    self._counted(LoopId(stage, f"i{axis}"), shape[axis], "serial")
                )
                for axis in order
            }
            yield tuple(counters[axis] for axis in range(len(shape)))

    def while_(self, condition: Expr, typical: int) -> AbstractContextManager[None]:
        """Repeats a block for as long as a condition holds, which is about `typical` times."""
        return self._block(lambda body: While(condition, body, size_hint(typical)))

    def when(self, condition: Expr, often: bool = True) -> AbstractContextManager[None]:
        """Runs a block if a condition holds."""
        return self._block(lambda body: When(condition, body, often))

    # Memory

    def set(self, target: Load, value: Expr | float, combine: Combiner | None = None) -> None:
        """Stores a value, or with `combine` adds it or keeps the larger."""
        typed = value if isinstance(value, Expr) else number(value, target.dtype)
        self._bodies[-1].append(Store(target, typed, combine))

    def add(self, target: Load, value: Expr | float) -> None:
        self.set(target, value, "add")

    def variable(self, name: str, first: Expr | float, dtype: DType = "int64") -> Load:
        """Declares a scalar with a first value, whose dtype it takes unless that is a number."""
        buffer = self.registers(name, (), first.dtype if isinstance(first, Expr) else dtype)
        self.set(buffer[()], first)
        return buffer[()]

    def registers(self, name: str, shape: Shape, dtype: DType) -> Buffer:
        """Declares a few elements that are best kept in registers, for the rest of the block."""
        buffer = Buffer(self._new_name(name), shape, dtype, "register")
        self._bodies[-1].append(Allocate(buffer))
        return buffer

    def scratch(self, name: str, shape: Shape, dtype: DType) -> Buffer:
        """Declares working memory for the rest of the block. It starts with any contents."""
        buffer = Buffer(self._new_name(name), shape, dtype, "scratch")
        self._bodies[-1].append(Allocate(buffer))
        return buffer

    def read(self, name: str, value: Expr, hint: int = 1) -> int:
        """Returns an integer value as it is now, as a size for the rest of the block.

        The routine itself must have made the value, and kept it from being negative or too large.
        """
        return self._read(Symbol(self._new_name(name), max(size_hint(hint), 1)), value, False)

    def read_index(self, name: str, value: Expr, size: int) -> int:
        """Does what `read` does for an operand's index. The call fails if it is out of range."""
        return self._read(Symbol(self._new_name(name), 0, limits=(size - 1,)), value, True)

    def _read(self, symbol: Symbol, value: Expr, checked: bool) -> int:
        wide = value if value.dtype == "int64" else Convert(value, "int64")
        self._bodies[-1].append(Read(symbol, wide, checked))
        return symbol.size
