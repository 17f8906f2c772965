"""Indices, guards and values as C expressions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from tinyconv.ir.dtypes import FLOATS, FORMATS, HALVES, DType, nearest_integer, saturating_dtype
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
from tinyconv.ir.index import Atom, Condition, Guard, Index, Lookup, Var, flatten, row_major
from tinyconv.ir.loops import BAD_INDEX
from tinyconv.ir.sizes import (
    LARGE,
    Size,
    SizeFunction,
    Symbol,
    can_prove,
    ceil_div,
    is_dynamic,
    larger,
    largest,
    lower_bound,
    signed,
)
from tinyconv.ir.tables import Listed, Ramp, Ratio
from tinyconv.ir.target import ACCESS_BYTES, BANKS_BYTES, WARP

FUNCTIONS = {"max": "maximum", "min": "minimum", "abs": "fabs"}  # the rest keep their names
ON_BITS = ("add", "sub", "mul", "div", "fmod", "pow", "and", "or", "xor")
LARGEST_INT = 2**31 - 1


def type_name(dtype: DType) -> str:
    return FORMATS[dtype].cuda


def literal(value: float, dtype: DType) -> str:
    if dtype not in FLOATS:
        number = nearest_integer(0 if math.isnan(value) else value, dtype)
        return f"{type_name(dtype)}({f'~{~number}' if number < -LARGEST_INT else number})"
    if dtype in HALVES:
        return f"narrowed<{dtype}>({literal(value, 'float32')})"
    with np.errstate(over="ignore"):
        rounded = np.array(value, dtype)[()]
    if math.isfinite(rounded):
        return str(rounded) + "f" * (dtype == "float32")
    name = "NOT_A_NUMBER" if math.isnan(rounded) else "INF" if rounded > 0 else "-INF"
    return name if dtype == "float32" else f"double({name})"


def _converted(text: str, old: DType, new: DType, lanes: int) -> str:
    if old in HALVES:
        return _converted(f"widen({text})", "float32", new, lanes)
    if new in HALVES:
        return f"narrowed<{new}>({_converted(text, old, 'float32', lanes)})"
    if old in FLOATS and new not in FLOATS and new != "bool":
        text = f"to_{type_name(saturating_dtype(new))}({text})"
    return f"cast<{type_name(new)}>({text})" if lanes > 1 else f"{type_name(new)}({text})"


def cell_type(buffer: Buffer) -> str:
    return buffer.storage or type_name(buffer.dtype)


def _magnitude(index: Index) -> int:
    """No partial sum of the index is larger."""
    reaches = (abs(f) * largest(map(_unsigned, a.bounds)) for a, f in index.terms)
    return _unsigned(index.constant) + sum(reaches)


def _unsigned(size: int) -> int:
    return Size(tuple((p, abs(f)) for p, f in size.terms)) if isinstance(size, Size) else abs(size)


@dataclass
class BracedBlock:
    """The lines between a pair of braces, and the names that hold there."""

    variables: dict[Var, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    integers: dict[str, str] = field(default_factory=dict)


class Expressions:
    """A quotient or a remainder gets a name, declared as far out as its variables allow."""

    def __init__(
        self, tables: dict[Listed, str], kernel_number: int | None, reports: bool = False
    ) -> None:
        """With a `kernel_number`, every access is checked and reports that number."""
        self.tables, self.kernel_number = tables, kernel_number
        self.has_status = reports or kernel_number is not None
        self.scopes = [BracedBlock()]
        self.axes: dict[str, list[int]] = {}  # those that each array has in C; arguments are flat
        self.threads_here: list[Var] = []  # those of the enclosing thread loops
        self.unrolled: set[Var] = set()
        self.values: dict[Expr, str] = {}
        self.symbols: dict[Symbol, str] = {}  # the open sizes, which are parameters
        self.magnitudes: set[int] = set()  # open ones, which each call must find to fit an int
        self._numbers = count()

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def _home(self, atom: Atom) -> BracedBlock:
        inward = (s for s in reversed(self.scopes) if not atom.variables.isdisjoint(s.variables))
        return next(inward, self.scopes[0])

    def _named(self, home: BracedBlock, text: str, magnitude: int = 0) -> str:
        if text not in home.integers:
            home.integers[text] = self.new_name("i")
            type_ = "long long" if self.is_long(magnitude) else "int"
            home.lines.append(f"const {type_} {home.integers[text]} = {text};")
        return home.integers[text]

    def is_long(self, magnitude: int) -> bool:
        self.magnitudes.update(filter(is_dynamic, [magnitude]))
        return not is_dynamic(magnitude) and magnitude > LARGEST_INT

    def size(self, size: int) -> str:
        """A number or a name."""
        if not isinstance(size, Size):
            return str(size)
        if size.symbol:
            return self.symbols[size.symbol]
        terms = (
            " * ".join([str(f)] * (f != 1 or not p) + [self._size_atom(a) for a in p])
            for p, f in size.terms
        )
        text = " + ".join(terms).replace("+ -", "- ")
        self.magnitudes.add(_unsigned(size))
        return text if text.isidentifier() else self._named(self.scopes[0], text)

    def _size_atom(self, atom: Symbol | SizeFunction) -> str:
        if isinstance(atom, Symbol):
            return self.symbols[atom]
        first, second = atom.parts
        if atom.name == "float32" or atom.name == "float64":
            steps = (1, 0, atom.name), (second, 0, atom.name)
            text = self._entry(Ramp(steps, (0, LARGEST_INT)), self.size(first))
        else:
            function = FUNCTIONS.get(atom.name, "floor_divide")
            text = f"{function}({self.size(first)}, {self.size(second)})"
        return self._named(self.scopes[0], text)

    def _atom(self, atom: Atom) -> str:
        home = self._home(atom)
        if isinstance(atom, Var):
            return home.variables[atom]
        if isinstance(atom, Lookup):
            text = self._entry(atom.table, self.index(atom.position))
        elif is_dynamic(lowest := atom.dividend.bounds[0]) and lower_bound(lowest) < -LARGE:
            function = "floor_remainder" if atom.remainder else "floor_divide"
            text = f"{function}({self.index(atom.dividend)}, {self.size(atom.divisor)})"
        else:
            # C's division is floor division once the dividend is lifted above zero.
            lift = max(0, ceil_div(-lower_bound(lowest), max(lower_bound(atom.divisor), 1)))
            text = self.index(atom.dividend + lift * atom.divisor)
            text = text if text.isidentifier() else f"({text})"
            text += f" {'%' if atom.remainder else '/'} {self.size(larger(atom.divisor, 1))}"
            text += f" - {lift}" * bool(lift and not atom.remainder)
        return self._named(home, text, largest(map(_unsigned, atom.bounds)))

    def _real(self, number: float | Ratio) -> str:
        if not isinstance(number, Ratio):
            return literal(number, "float64")
        text = f"double({self.size(number.numerator)}) / {self.size(number.denominator)}"
        return f"double(float({text}))" if number.dtype == "float32" else text

    def _entry(self, table: Listed | Ramp, position: str) -> str:
        def limited(number: str, low: int, high: int) -> str:
            below = f"minimum<long long>({number}, {self.size(high)})"
            return f"maximum<long long>({self.size(low)}, {below})"

        if isinstance(table, Listed):
            # Guards read tables too, so even a step that they discard must stay inside.
            name = self.tables.setdefault(table, f"table{len(self.tables)}")
            return f"{name}[{limited(position, 0, table.size - 1)}]"
        number = f"double({position})"
        for factor, addend, dtype in table.steps:
            # Spelled out, so that every copy of it is fused alike.
            number = f"fma({number}, {self._real(factor)}, {self._real(addend)})"
            number = f"double(float({number}))" if dtype == "float32" else number
        return limited(f"floor({number})", *table.bounds)

    def index(self, index: Index) -> str:
        """In 32 bits, unless that could overflow."""
        suffix, text = "LL" * self.is_long(_magnitude(index)), ""
        for atom, factor in sorted(index.terms, key=lambda term: signed(term[1]) < 0):
            scale = f"{self.size(abs(factor))}{suffix} * " * (abs(factor) != 1 or bool(suffix))
            text += f" {'-' if signed(factor) < 0 else '+'} {scale}{self._atom(atom)}"
        if index.constant or not text:
            text += f" + {self.size(index.constant)}".replace("+ -", "- ")
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def _condition(self, condition: Condition) -> str:
        terms, constant = Index(condition.slack.terms), condition.slack.constant
        if terms.terms and signed(terms.terms[0][1]) < 0:
            return f"{self.index(-terms)} < {self.size(constant + 1)}"
        return f"{self.index(terms)} >= {self.size(-constant)}"

    def guard(self, guard: Guard) -> str:
        return " && ".join(map(self._condition, guard))

    def _subscript(self, index: Index, last: int) -> str:
        low, high = index.bounds
        if self.kernel_number is None or (can_prove(low >= 0) and can_prove(high <= last)):
            return f"[{self.index(index)}]"
        return f"[checked({self.index(index)}, {self.size(last)}, status, {self.kernel_number})]"

    def _swizzled(self, load: Load) -> str:
        """The last subscript. A row's key is its number with the bits reversed, so that a column
        of single pieces, of pairs or of fours meets each bank once."""
        *_, row, column = load.indices
        cells = ACCESS_BYTES // load.buffer.item_size
        row_bytes = load.buffer.shape[-1] * load.buffer.item_size
        keys = min(row_bytes, BANKS_BYTES) // ACCESS_BYTES
        turn, bits = row // max(1, BANKS_BYTES // row_bytes), range(keys.bit_length() - 1)
        key = sum((turn // 2**bit % 2 * (keys >> bit + 1) for bit in bits), Index())
        text = f"({self.index(column // cells * cells)}) ^ ({self.index(key * cells)})"
        return (
            f"[({text}) + {self.index(column % cells)}]"
            if column % cells != Index()
            else f"[{text}]"
        )

    def _in_shared(self, load: Load) -> str:
        """Rows that unrolled loops add come last, where the compiler sees that they are fixed."""
        rank = max(self.axes[load.buffer.name], default=0) + 1
        if rank < len(load.indices):  # the other axes are 1 long, and have no subscripts
            shorter = replace(load.buffer, shape=load.buffer.shape[:rank])
            load = Load(shorter, load.indices[:rank], load.width)
        buffer, (*rows, column) = load.buffer, load.indices
        running = frozenset(load.variables - self.unrolled)
        fixed = [row.separate(running)[0] for row in rows]
        if self.kernel_number:
            fixed = [Index() for _ in rows]
        ends = [*(size - 1 for size in buffer.shape[:-1]), buffer.shape[-1] - load.width]
        at = [*(row - own for row, own in zip(rows, fixed, strict=True)), column]
        subscripts = [self._subscript(at[axis], ends[axis]) for axis in self.axes[buffer.name]]
        if buffer.swizzled:
            subscripts[-1] = self._swizzled(load)
        cell, offset = buffer.name + "".join(subscripts), flatten(fixed, buffer.strides[:-1])
        return cell if offset == Index() else f"(&{cell})[{self.index(offset)}]"

    def _cell(self, load: Load) -> str:
        buffer = load.buffer
        if buffer.scope == "argument":
            return buffer.name + self._subscript(load.offset, buffer.size - load.width)
        if buffer.scope == "shared" and buffer.shape:
            return self._in_shared(load)
        ends = [
            *(size - 1 for size in buffer.shape[:-1]),
            *(n - load.width for n in buffer.shape[-1:]),
        ]
        return buffer.name + "".join(
            self._subscript(load.indices[a], ends[a]) for a in self.axes[buffer.name]
        )

    def access(self, load: Load) -> str:
        first = self._cell(load)
        if load.width == 1:
            return first
        return f"{'at' if load.is_aligned else 'unaligned'}<{load.width}>({first})"

    def _read(self, load: Load) -> str:
        """A cell that is private to another thread of the warp comes by a shuffle."""
        if load.buffer.scope == "private":
            rank = len(self.threads_here)
            owner = flatten(load.indices[:rank], row_major(load.buffer.shape[:rank]))
            if owner != counter(self.threads_here):
                text = f"__shfl_sync(~0u, {self.access(load)}, {self.index(owner % WARP)})"
                # The shuffle widens a short integer to an int.
                is_widened = load.dtype not in FLOATS and load.buffer.item_size < 4
                return f"{type_name(load.dtype)}({text})" if is_widened else text
        if not load.buffer.storage:
            return self.access(load)
        if load.width & (load.width - 1) or not load.is_aligned:
            *leading, last = load.indices
            cells = tuple(load.buffer[*leading, last + lane] for lane in range(load.width))
            return self.value(Shuffle(cells, tuple(range(load.width))))
        return f"widen({self.access(load)})"

    def value(self, expr: Expr, precedence: int = 0) -> str:
        """`precedence` is that of the surrounding operator."""
        spell: Callable[[Expr], str] = self.value
        if expr in self.values:
            return self.values[expr]
        match expr:
            case Const(value, dtype):
                return literal(value, dtype)
            case Load():
                return self._read(expr)
            case Apply(function, (Load(Buffer(storage=str(narrow))) as load,)) if (
                function == ROUNDING[narrow]
            ):
                return self._read(load)
            case Apply(function, (left, right)) if left.dtype not in FLOATS and function in ON_BITS:
                return f"integer_{function}({spell(left)}, {spell(right)})"
            case Apply(function, (left, right)) if function in OPERATORS:
                symbol, own = OPERATORS[function]
                text = f"{self.value(left, own)} {symbol} {self.value(right, own + 1)}"
                return f"({text})" if own < precedence else text
            case IndirectLoad():
                return self._gather(expr)
            case Apply("lrint", (x,)):
                return _converted(f"rint({spell(x)})", x.dtype, "int32", x.lanes)
            case Apply(function, arguments):
                return f"{FUNCTIONS.get(function, function)}({', '.join(map(spell, arguments))})"
            case Select(guard, then, otherwise):
                text = f"{self.guard(guard)} ? {self.value(then, 1)} : {spell(otherwise)}"
                return f"({text})" if precedence else text
            case Convert(Index() as source, dtype):
                return _converted(self.index(source), "int64", dtype, 1)
            case Convert(Expr() as source, dtype):
                return _converted(spell(source), source.dtype, dtype, source.lanes)
            case Shuffle((source,), picks) if source.lanes == 1:
                return f"splat<{len(picks)}>({spell(source)})"
            case Shuffle(sources, picks):
                lanes = [lane for source in sources for lane in self._lanes(source)]
                listed = ", ".join(lanes[pick] for pick in picks)
                return f"vec<{type_name(expr.dtype)}, {len(picks)}>{{{listed}}}"
        raise TypeError(expr)

    def _gather(self, gather: IndirectLoad) -> str:
        status, offset = "status" if gather.checked else "0", self.index(gather.origin.offset)
        for at, size, stride in gather.steps:
            inside = f"inside({self.value(at)}, {self.size(size)}, {status}, {BAD_INDEX})"
            offset += f" + {inside} * {self.size(stride)}"
        return f"{gather.buffer.name}[{offset}]"

    def _lanes(self, expr: Expr) -> list[str]:
        text = self.value(expr, 3)
        return [text] if expr.lanes == 1 else [f"{text}.lane[{i}]" for i in range(expr.lanes)]
