"""Value expressions, shared by the formulas of ops and by the loop IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE, Combiner, DotProduct, DType, Narrow
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import (
    Condition,
    Guard,
    Index,
    IndexLike,
    Var,
    ceil_div,
    conjoin,
    flatten,
    index,
)
from tinyconv.ir.sizes import is_dynamic, room_for

FunctionName = str
"""A key of `SCALAR_FUNCTIONS`, the table that says what each function means."""

# Any other function gives the dtype of its last argument.
RESULT_TYPES: dict[str, DType] = {
    "eq": "bool", "ne": "bool", "lt": "bool", "le": "bool", "lrint": "int32"
}  # fmt: skip
OPERATORS = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}  # and precedence
ROUNDING: dict[Narrow, FunctionName] = {
    "tf32": "round_tf32",
    "float16": "round_float16",
    "bfloat16": "round_bfloat16",
}

# On a GPU, "shared" belongs to a block. So does "private", but its first axes count the block's
# threads. Each writes only its own part, which can therefore stay in registers, and may read
# those of its warp if the whole warp does so at once. A "fragment" is private to a warp in the same
# way, and its last two axes are a matrix that is spread over the warp's registers.
Scope = Literal["argument", "scratch", "register", "shared", "private", "fragment"]

CACHE_LINE = 64
TAIL_PADDING = (
    1 << 18
)  # bytes after a tail_padded buffer that may be read, if what is read there is never used


@frozen
class Buffer:
    """An array in row-major order. The last five fields change where cells lie, not results."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    scope: Scope = "argument"
    skew: int | None = None  # an axis whose steps skip one more cache line
    swizzled: bool = False  # each row has its 16-byte pieces in another order
    storage: Narrow | None = None  # all readers round to this, so the rest need not be kept
    aligned: bool = False  # each row starts a cache line
    tail_padded: bool = False  # see `TAIL_PADDING`

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """In scratch, a fixed axis steps over the most that open ones inside it can hold. Its
        stride is then a constant, while open axes still run on into each other.
        """
        line = CACHE_LINE // ITEM_SIZE[self.dtype]
        strides, step, capacity = list[int](), 1, 1
        for axis, size in reversed(list(enumerate(self.shape))):
            if self.scope == "scratch" and not is_dynamic(size):
                step = capacity
            if axis == self.skew:
                step, capacity = step + line, capacity + line
            strides.insert(0, step)
            size = ceil_div(size, line) * line if self.aligned and len(strides) == 1 else size
            step, capacity = step * size, capacity * room_for(size)
        return tuple(strides)

    @cached_property
    def size(self) -> int:
        """Elements of storage. Scratch ends in a spare line, so a last vector can be read whole."""
        if self.scope == "scratch" and (most := tuple(map(room_for, self.shape))) != self.shape:
            return replace(self, shape=most).size
        used = self.shape[0] * self.strides[0] if self.shape else 1
        return used + (CACHE_LINE // ITEM_SIZE[self.dtype] if self.scope == "scratch" else 0)

    @property
    def item_size(self) -> int:
        return ITEM_SIZE[self.storage or self.dtype]

    @property
    def bytes(self) -> int:
        return self.size * self.item_size

    def __getitem__(self, indices: IndexLike | tuple[IndexLike, ...]) -> Load:
        return Load(self, tuple(map(index, indices if isinstance(indices, tuple) else [indices])))


class Expr:
    """A value with a dtype and a number of lanes."""

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.children[0].type

    @property
    def dtype(self) -> DType:
        return self.type[0]

    @property
    def lanes(self) -> int:
        return self.type[1]

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(child.variables for child in self.children))

    def __add__(self, other: Expr | float) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return self * -1.0 if self.dtype in FLOATS else 0 - self

    __radd__, __rmul__ = __add__, __mul__


@frozen
class Const(Expr):
    value: float
    precision: DType

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.precision, 1


@frozen
class Load(Expr):
    """`width` elements that lie side by side in memory, from the one at `indices` on."""

    buffer: Buffer
    indices: tuple[Index, ...]
    width: int = 1

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.buffer.dtype, self.width

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(i.variables for i in self.indices))

    @cached_property
    def offset(self) -> Index:
        return flatten(self.indices, self.buffer.strides)

    @property
    def is_aligned(self) -> bool:
        """Whether it always starts a whole number of widths into its buffer."""
        return self.offset % self.width == Index()

    def at(self, values: Mapping[Var, IndexLike]) -> Load:
        return Load(self.buffer, tuple(i.substitute(values) for i in self.indices), self.width)


@frozen
class Gather(Expr):
    """Like a `Load` from an argument, but some of its indices are values.

    It never leaves the buffer. If `checked`, one that is out of range makes the call fail.
    """

    buffer: Buffer
    indices: tuple[Index | Expr, ...]
    checked: bool
    width: int = 1

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(i for i in self.indices if isinstance(i, Expr))

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.buffer.dtype, self.width

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(i.variables for i in self.indices))

    @property
    def origin(self) -> Load:
        """The element that it would read if all the values were 0."""
        return self.buffer[tuple(0 if isinstance(i, Expr) else i for i in self.indices)]

    @property
    def steps(self) -> list[tuple[Expr, int, int]]:
        """Each value, with the size and the stride of its axis."""
        axes = zip(self.indices, self.buffer.shape, self.buffer.strides, strict=True)
        return [(i, size, stride) for i, size, stride in axes if isinstance(i, Expr)]


@frozen
class Apply(Expr):
    function: FunctionName
    arguments: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.arguments

    @cached_property
    def type(self) -> tuple[DType, int]:
        last = self.arguments[-1]
        return RESULT_TYPES.get(self.function, last.dtype), last.lanes


@frozen
class Select(Expr):
    """`then` where the guard holds, else `otherwise`. Only the chosen side is evaluated."""

    guard: Guard
    then: Expr
    otherwise: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.then, self.otherwise

    @cached_property
    def variables(self) -> frozenset[Var]:
        tested = (condition.slack.variables for condition in self.guard)
        return self.then.variables.union(self.otherwise.variables, *tested)


@frozen
class Cast(Expr):
    """A value in another dtype, or an index as a value."""

    source: Expr | Index
    precision: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.source,) if isinstance(self.source, Expr) else ()

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.precision, self.source.lanes if isinstance(self.source, Expr) else 1

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.source.variables


@frozen
class Shuffle(Expr):
    """The lanes numbered `picks` of the sources laid end to end. A broadcast picks one lane."""

    sources: tuple[Expr, ...]
    picks: tuple[int, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.sources

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.sources[0].dtype, len(self.picks)

    @cached_property
    def transposed_rows(self) -> int:
        """If it transposes a matrix that lies row after row, how many rows that has."""
        width = self.picks[1] if self.picks[1:] and not self.sources[1:] else 0
        rows = self.sources[0].lanes // width if width > 1 else 0
        return rows if rows > 1 and self == transposed(self.sources[0], rows) else 0


@frozen
class ReduceLanes(Expr):
    combine: Combiner
    source: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.source,)

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.source.dtype, 1


@frozen
class Dot(Expr):
    """In each lane, the sum of the products of a group of neighbouring lanes."""

    instruction: DotProduct
    x: Expr
    weight: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.x, self.weight

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.instruction.sums, self.x.lanes // self.instruction.group


def apply(function: FunctionName, *arguments: Expr | float) -> Expr:
    dtype = next(x.dtype for x in reversed(arguments) if isinstance(x, Expr))
    typed = (a if isinstance(a, Expr) else number(a, dtype) for a in arguments)
    return Apply(function, tuple(typed))


def number(value: Any, dtype: DType) -> Expr:
    """A constant, or an open size."""
    if is_dynamic(value):
        return Cast(index(value), dtype)
    return Const(float(value) if dtype in FLOATS else value, dtype)


def rounds(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.function in ROUNDING.values()


def select(conditions: Iterable[Condition], then: Expr, otherwise: Expr | float) -> Expr:
    if not isinstance(otherwise, Expr):
        otherwise = Const(otherwise, then.dtype)
    guard = conjoin(conditions)
    return otherwise if guard is None else Select(guard, then, otherwise) if guard else then


def broadcast(value: Expr, lanes: int) -> Expr:
    """`lanes` copies of a value, end to end."""
    return value if lanes == 1 else Shuffle((value,), tuple(range(value.lanes)) * lanes)


def transposed(matrix: Expr, rows: int) -> Expr:
    width = matrix.lanes // rows
    return Shuffle((matrix,), tuple(r * width + c for c in range(width) for r in range(rows)))


def widened(x: Expr) -> Expr:
    """As a factor of a product. Short integers add up in int32."""
    return x if x.dtype in FLOATS else Cast(x, "int32")


def map_children(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    match expr:
        case Apply(function, arguments):
            return Apply(function, tuple(map(change, arguments)))
        case Select(guard, then, otherwise):
            return Select(guard, change(then), change(otherwise))
        case Cast(Expr() as source, dtype):
            return Cast(change(source), dtype)
        case Shuffle(sources, picks):
            return Shuffle(tuple(map(change, sources)), picks)
        case ReduceLanes(combine, source):
            return ReduceLanes(combine, change(source))
        case Dot(instruction, x, weight):
            return Dot(instruction, change(x), change(weight))
        case Gather(_, indices):
            return replace(
                expr, indices=tuple(change(i) if isinstance(i, Expr) else i for i in indices)
            )
    return expr


def map_loads(expr: Expr, change: Callable[[Load], Expr]) -> Expr:
    if isinstance(expr, Load):
        return change(expr)
    return map_children(expr, lambda child: map_loads(child, change))


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    return new if expr == old else map_children(expr, lambda child: replaced(child, old, new))


def rewrite_indices(
    expr: Expr, values: Mapping[Var, IndexLike], retest: Callable[[Condition], Condition]
) -> Expr:
    """Substitute `values` in every index, pass conditions through `retest`, and fold selects."""

    def visit(expr: Expr) -> Expr:
        match expr:
            case Load():
                return expr if expr.variables.isdisjoint(values) else expr.at(values)
            case Cast(Index() as source, dtype):
                return Cast(source.substitute(values), dtype)
            case Gather(_, indices):
                at = (visit(i) if isinstance(i, Expr) else i.substitute(values) for i in indices)
                return replace(expr, indices=tuple(at))
            case Select(conditions, then, otherwise):
                guard = conjoin(map(retest, conditions))
                if not guard:
                    return visit(otherwise if guard is None else then)
                return Select(guard, visit(then), visit(otherwise))
        return map_children(expr, visit)

    return visit(expr)


def substitute(expr: Expr, values: Mapping[Var, IndexLike]) -> Expr:
    if expr.variables.isdisjoint(values):
        return expr
    return rewrite_indices(expr, values, lambda condition: condition.substitute(values))


def lane_of(lanes: int) -> Var:
    """In the guard of a vector's store or select, this makes the guard hold lane by lane."""
    return Var("lane", lanes)


def subexpressions(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        yield (expr := pending.pop())
        pending.extend(reversed(expr.children))


def loads(expr: Expr) -> list[Load]:
    return [part for part in subexpressions(expr) if isinstance(part, Load)]


def gathers(expr: Expr) -> list[Gather]:
    return [part for part in subexpressions(expr) if isinstance(part, Gather)]


def unconditional(expr: Expr) -> Iterator[Expr]:
    """The parts that are evaluated whatever the guards say, outer ones first."""
    yield expr
    for child in () if isinstance(expr, Select) else expr.children:
        yield from unconditional(child)
