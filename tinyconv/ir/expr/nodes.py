"""Defines the nodes of an expression, the buffers that they read, and functions that build them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import copysign
from typing import Any, Literal

from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE, Combiner, DotProduct, DType, Narrow
from tinyconv.ir.frozen import cached_property, frozen, interned
from tinyconv.ir.index import (
    Condition,
    Guard,
    Index,
    IndexLike,
    Var,
    conjoin,
    flatten,
    index,
    union_of,
)
from tinyconv.ir.sizes import ceil_div, is_dynamic, room_for

FunctionName = str
"""A key of `SCALAR_FUNCTIONS`, the table that says what each function means."""

# Any other function gives the dtype of its last argument.
RESULT_TYPES: dict[str, DType] = {
    "eq": "bool", "ne": "bool", "lt": "bool", "le": "bool", "lrint": "int32",
    "bits32": "int32", "bits64": "int64",
}  # fmt: skip
# These functions are written between their arguments, with this symbol and this precedence.
OPERATORS = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}
# These functions round a float32 to a narrow format.
ROUNDING: dict[Narrow, FunctionName] = {
    "tf32": "round_tf32",
    "float16": "round_float16",
    "bfloat16": "round_bfloat16",
}

# A buffer's scope says where it lives. "scratch" is temporary memory in the call's arena.
# On a GPU, "shared" belongs to a block. So does "private", but its first axes count the block's
# threads. Each writes only its own part, which can therefore stay in registers, and may read
# those of its warp if the whole warp does so at once. A "fragment" is private to a warp in the same
# way, and its last two axes are a matrix that is spread over the warp's registers.
Scope = Literal["argument", "scratch", "register", "shared", "private", "fragment"]

CACHE_LINE = 64
# This many bytes after a `tail_padded` buffer may be read, if what is read there is never used.
TAIL_PADDING = 1 << 18


@interned
class Buffer:
    """Names an array in row-major order.

    The last five fields change where its elements lie in memory, but never a result.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DType
    scope: Scope = "argument"
    padded_axis: int | None = None  # an axis whose stride is padded by one cache line
    swizzled: bool = False  # each row has its 16-byte pieces in another order
    storage: Narrow | None = None  # all readers round to this, so the rest need not be kept
    aligned: bool = False  # each row starts a cache line
    tail_padded: bool = False  # see `TAIL_PADDING`

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """The step of each axis, in elements.

        In scratch, a fixed axis steps over the most that the dynamic ones inside it can hold. Its
        stride is then a constant, while neighbouring dynamic axes are still contiguous.
        """
        line = CACHE_LINE // ITEM_SIZE[self.dtype]
        strides: list[int] = []
        step = 1  # the elements inside the axis, at this call's sizes
        capacity = 1  # the most that those can be, in any call
        for axis, size in reversed(list(enumerate(self.shape))):
            if self.scope == "scratch" and not is_dynamic(size):
                step = capacity
            if axis == self.padded_axis:
                step, capacity = step + line, capacity + line
            strides.insert(0, step)
            if self.aligned and axis == len(self.shape) - 1:
                size = ceil_div(size, line) * line
            step, capacity = step * size, capacity * room_for(size)
        return tuple(strides)

    @cached_property
    def size(self) -> int:
        """The number of elements in memory.

        Scratch ends in a spare cache line, so that its last vector can be read whole.
        """
        spare = 0
        if self.scope == "scratch":
            largest_shape = tuple(map(room_for, self.shape))
            if largest_shape != self.shape:
                return replace(self, shape=largest_shape).size
            spare = CACHE_LINE // ITEM_SIZE[self.dtype]
        return (self.shape[0] * self.strides[0] if self.shape else 1) + spare

    @property
    def item_size(self) -> int:
        return ITEM_SIZE[self.storage or self.dtype]

    @property
    def bytes(self) -> int:
        return self.size * self.item_size

    def __getitem__(self, indices: IndexLike | tuple[IndexLike, ...]) -> Load:
        return Load(self, tuple(map(index, indices if isinstance(indices, tuple) else [indices])))


class Expr:
    """Is the base of all nodes: a scalar or a vector, with a dtype and a number of lanes.

    Python's arithmetic operators build `Apply` nodes, and make constants of numbers.
    """

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def type(self) -> tuple[DType, int]:
        """The dtype and the number of lanes."""
        return self.children[0].type

    @property
    def dtype(self) -> DType:
        return self.type[0]

    @property
    def lanes(self) -> int:
        return self.type[1]

    @cached_property
    def variables(self) -> frozenset[Var]:
        """The loop variables and axes that the value depends on."""
        return union_of([child.variables for child in self.children])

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
    """Holds a scalar constant, whose dtype is `precision`."""

    value: float
    precision: DType

    def __eq__(self, other: object) -> bool:
        """Keeps -0.0 apart from 0.0, since equal expressions share their code."""
        if type(other) is not Const:
            return NotImplemented
        if (self.value, self.precision) != (other.value, other.precision):
            return False
        return self.value != 0 or copysign(1, self.value) == copysign(1, other.value)

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.precision, 1


@interned
class Load(Expr):
    """Reads `width` elements that lie side by side in memory, from the one at `indices` on."""

    buffer: Buffer
    indices: tuple[Index, ...]
    width: int = 1

    @cached_property
    def type(self) -> tuple[DType, int]:
        return self.buffer.dtype, self.width

    @cached_property
    def variables(self) -> frozenset[Var]:
        return union_of([i.variables for i in self.indices])

    @cached_property
    def offset(self) -> Index:
        """The position of the first element in the buffer's memory."""
        return flatten(self.indices, self.buffer.strides)

    @property
    def is_aligned(self) -> bool:
        """Whether it always starts a whole number of widths into its buffer."""
        return self.offset % self.width == Index(())

    def at(self, values: Mapping[Var, IndexLike]) -> Load:
        """Returns this load with some variables replaced in its indices."""
        if self.variables.isdisjoint(values):
            return self
        at = [i if i.variables.isdisjoint(values) else i.substitute(values) for i in self.indices]
        return Load(self.buffer, tuple(at), self.width)

    def widened_to(self, width: int) -> Load:
        """Returns the load of `width` elements from the same place."""
        return Load(self.buffer, self.indices, width)


@frozen
class IndirectLoad(Expr):
    """Reads an argument as a `Load` does, but some of its indices are computed values.

    It never leaves the buffer. If `checked`, an index that is out of range makes the call fail.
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
        """The element that it would read if all the computed indices were 0."""
        return self.buffer[tuple(0 if isinstance(i, Expr) else i for i in self.indices)]

    @property
    def steps(self) -> list[tuple[Expr, int, int]]:
        """Each computed index, with the size and the stride of its axis."""
        axes = zip(self.indices, self.buffer.shape, self.buffer.strides, strict=True)
        return [(i, size, stride) for i, size, stride in axes if isinstance(i, Expr)]


@frozen
class Apply(Expr):
    """Calls a scalar function on each lane of its arguments."""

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
    """Gives `then` where a guard on indices holds, and `otherwise` elsewhere.

    Only the chosen side is evaluated, so the other may read out of bounds.
    """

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
class Convert(Expr):
    """Converts a value, or an index, to the dtype `precision`, by the rules of `ops.Cast`."""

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
    """Takes the lanes numbered `picks` from the sources laid end to end.

    A broadcast is a shuffle that picks one lane again and again.
    """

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
        """The height of the row-major matrix that it transposes, or 0 if it is no transpose."""
        if len(self.sources) > 1 or len(self.picks) < 2:
            return 0
        width = self.picks[1]  # The second pick would be the start of the second row.
        rows = self.sources[0].lanes // width if width > 1 else 0
        return rows if rows > 1 and self == transposed(self.sources[0], rows) else 0


@frozen
class ReduceLanes(Expr):
    """Combines the lanes of a vector into a scalar."""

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
    """Gives, in each lane, the sum of the products of a group of neighbouring lanes."""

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
    """Builds a call. A number among the arguments takes the dtype of the last expression."""
    given = [x for x in arguments if isinstance(x, Expr)]
    typed = [a if isinstance(a, Expr) else number(a, given[-1].dtype) for a in arguments]
    return Apply(function, tuple(typed))


def number(value: Any, dtype: DType) -> Expr:
    """Builds the value of a number, or of a dynamic size."""
    if is_dynamic(value):
        return Convert(index(value), dtype)
    return Const(float(value) if dtype in FLOATS else value, dtype)


def rounds(expr: Expr) -> bool:
    """Tells whether the expression is a call that rounds to a narrow format."""
    return isinstance(expr, Apply) and expr.function in ROUNDING.values()


def select(conditions: Iterable[Condition], then: Expr, otherwise: Expr | float) -> Expr:
    """Builds a `Select`, or returns one side if the conditions are already decided."""
    if not isinstance(otherwise, Expr):
        otherwise = Const(otherwise, then.dtype)
    guard = conjoin(conditions)
    if guard is None:  # It never holds.
        return otherwise
    return Select(guard, then, otherwise) if guard else then


def broadcast(value: Expr, lanes: int) -> Expr:
    """Builds `lanes` copies of a value, end to end."""
    return value if lanes == 1 else Shuffle((value,), tuple(range(value.lanes)) * lanes)


def transposed(matrix: Expr, rows: int) -> Expr:
    """Builds the transpose of a vector that holds a row-major matrix."""
    width = matrix.lanes // rows
    return Shuffle((matrix,), tuple(r * width + c for c in range(width) for r in range(rows)))


def widened(x: Expr) -> Expr:
    """Converts a factor of a product to the dtype of the sum: short integers add up in int32."""
    return x if x.dtype in FLOATS else Convert(x, "int32")


def lane_of(lanes: int) -> Var:
    """Returns the variable that counts a vector's lanes.

    In the guard of a vector's store or select, it makes the guard hold lane by lane.
    """
    return Var("lane", lanes)
