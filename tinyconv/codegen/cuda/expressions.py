"""Writes a value of the loop IR as a C expression.

A vector is a `vec<T, N>`. prelude.cuh overloads the operators and functions for it, so scalars and
vectors are written alike.
"""

from __future__ import annotations

from tinyconv.codegen.cuda.accesses import AccessWriter
from tinyconv.codegen.cuda.spelling import (
    RENAMED_FUNCTIONS,
    converted,
    literal,
    type_name,
)
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import (
    OPERATORS,
    ROUNDING,
    Apply,
    Buffer,
    Const,
    Convert,
    Expr,
    IndirectLoad,
    Load,
    Select,
    Shuffle,
)
from tinyconv.ir.formula import counter
from tinyconv.ir.index import Index, Var, flatten, row_major
from tinyconv.ir.module import BAD_INDEX
from tinyconv.ir.tables import Listed
from tinyconv.ir.target import WARP

# On integers these call integers.cuh, since C leaves overflow and division by zero undefined.
INTEGER_FUNCTIONS = (
    *("add", "sub", "mul", "div", "fmod", "pow"),
    *("and", "or", "xor", "shift_left", "shift_right"),
)
TIGHTEST = 3  # a precedence above that of any operator


class Expressions(AccessWriter):
    """Writes the values of one function."""

    def __init__(self, tables: dict[Listed, str], kernel_number: int | None) -> None:
        super().__init__(tables, kernel_number)
        self.enclosing_threads: list[Var] = []  # the counters of the thread loops around this place
        self.named_values: dict[Expr, str] = {}  # the temporaries of the current statement

    def value(self, expr: Expr, precedence: int = 0) -> str:
        """Writes a value. `precedence` is that of the surrounding operator."""
        if expr in self.named_values:
            return self.named_values[expr]
        match expr:
            case Const(value, dtype):
                return literal(value, dtype)
            case Load():
                return self._read(expr)
            case Apply(function, (Load(Buffer(storage=str(narrow))) as load,)) if (
                function == ROUNDING[narrow]
            ):
                return self._read(load)  # It was rounded when it was stored.
            case Apply(function, (left, right)) if (
                left.dtype not in FLOATS and function in INTEGER_FUNCTIONS
            ):
                return f"integer_{function}({self.value(left)}, {self.value(right)})"
            case Apply(function, (left, right)) if function in OPERATORS:
                symbol, level = OPERATORS[function]
                text = f"{self.value(left, level)} {symbol} {self.value(right, level + 1)}"
                return f"({text})" if level < precedence else text
            case IndirectLoad():
                return self._indirect_load(expr)
            case Apply("lrint", (x,)):
                return converted(f"rint({self.value(x)})", x.dtype, "int32", x.lanes)
            case Apply(function, arguments):
                callee = RENAMED_FUNCTIONS.get(function, function)
                return f"{callee}({', '.join(map(self.value, arguments))})"
            case Select(guard, then, otherwise):
                text = f"{self.guard(guard)} ? {self.value(then, 1)} : {self.value(otherwise)}"
                return f"({text})" if precedence else text
            case Convert(Index() as source, dtype):
                return converted(self.index(source), "int64", dtype, 1)
            case Convert(Expr() as source, dtype):
                return converted(self.value(source), source.dtype, dtype, source.lanes)
            case Shuffle((source,), picks) if source.lanes == 1:
                return f"splat<{len(picks)}>({self.value(source)})"
            case Shuffle(sources, picks):
                lanes = [lane for source in sources for lane in self._lanes(source)]
                picked = ", ".join(lanes[pick] for pick in picks)
                return f"vec<{type_name(expr.dtype)}, {len(picks)}>{{{picked}}}"
        raise TypeError(expr)

    def _read(self, load: Load) -> str:
        """Writes a load, and widens it if its buffer is stored in a narrow format.

        An element that is private to another thread of the warp comes by a warp shuffle.
        """
        buffer = load.buffer
        if buffer.scope == "private":
            # The leading axes of a private buffer say which thread holds the element.
            rank = len(self.enclosing_threads)
            owner = flatten(load.indices[:rank], row_major(buffer.shape[:rank]))
            if owner != counter(self.enclosing_threads):
                text = f"__shfl_sync(~0u, {self.access(load)}, {self.index(owner % WARP)})"
                comes_as_int = load.dtype not in FLOATS and buffer.item_size < 4
                return f"{type_name(load.dtype)}({text})" if comes_as_int else text
        if not buffer.storage:
            return self.access(load)
        is_power_of_two = load.width.bit_count() == 1
        if is_power_of_two and load.is_aligned:
            return f"widen({self.access(load)})"
        # `widen` reads a vector as whole words, so any other is put together from its elements.
        *leading, last = load.indices
        elements = tuple(buffer[*leading, last + lane] for lane in range(load.width))
        return self.value(Shuffle(elements, tuple(range(load.width))))

    def _indirect_load(self, load: IndirectLoad) -> str:
        """Reads at computed indices. One that is out of range counts as 0, and may be reported."""
        status = "status" if load.checked else "0"
        offset = self.index(load.origin.offset)
        for position, size, stride in load.steps:
            inside = f"inside({self.value(position)}, {self.size(size)}, {status}, {BAD_INDEX})"
            offset += f" + {inside} * {self.size(stride)}"
        return f"{load.buffer.name}[{offset}]"

    def _lanes(self, expr: Expr) -> list[str]:
        """Writes each lane of a value as a scalar."""
        text = self.value(expr, TIGHTEST)
        return [text] if expr.lanes == 1 else [f"{text}.lane[{i}]" for i in range(expr.lanes)]
