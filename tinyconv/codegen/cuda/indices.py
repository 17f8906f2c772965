"""Writes sizes, indices and guards as C integer expressions.

Each quotient, remainder and table lookup gets a name, which is declared as far out as its variables
allow. So `x[m // 14, m % 14, k]`, inside a loop over `k`, becomes:

    const int i0 = m / 14;
    const int i1 = m % 14;
    for (int k = 0; k < 8; ++k) {
      ... x[112 * i0 + 8 * i1 + k] ...

Arithmetic is in 32 bits, which a GPU does faster, unless its bounds show that it could overflow.
Bounds that depend on dynamic sizes are collected, and each call checks them. No call can check a
size that the function sets itself, so whatever uses one is in 64 bits.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count

from tinyconv.codegen.cuda.spelling import LARGEST_INT, RENAMED_FUNCTIONS, literal
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.index import Atom, Condition, Division, Guard, Index, Lookup, Var
from tinyconv.ir.sizes import (
    LARGE,
    Size,
    SizeFunction,
    Symbol,
    as_plain_int,
    ceil_div,
    is_dynamic,
    larger,
    largest,
    lower_bound,
)
from tinyconv.ir.tables import Listed, Ramp, Ratio


def _without_signs(size: int) -> int:
    """Makes every term of a size positive, which bounds any partial sum of them."""
    if isinstance(size, Size):
        return Size(tuple((product, abs(factor)) for product, factor in size.terms))
    return abs(size)


def _atom_magnitude(atom: Atom) -> int:
    return largest(map(_without_signs, atom.bounds))


def _magnitude(index: Index) -> int:
    """Returns a bound on the absolute value of any partial sum of an index."""
    terms = (abs(factor) * _atom_magnitude(atom) for atom, factor in index.terms)
    return _without_signs(index.constant) + sum(terms)


@dataclass
class BracedBlock:
    """Holds the lines between a pair of braces, and the names that are declared there."""

    variables: dict[Var, str] = field(default_factory=dict)  # loop counters
    lines: list[str] = field(default_factory=list)
    integers: dict[str, str] = field(default_factory=dict)  # names, by the text that defines them


class IndexWriter:
    """Writes the integer expressions of one function, and may add declarations to its blocks."""

    def __init__(self, tables: dict[Listed, str]) -> None:
        """`tables` names the constant tables of the whole source. New ones are added to it."""
        self.tables = tables
        self.scopes = [BracedBlock()]  # the open blocks, from the function's body inward
        self.symbols: dict[Symbol, str] = {}  # the parameters that hold the dynamic sizes
        self.own_symbols: dict[Symbol, str] = {}  # the locals that `Let` and `Read` have declared
        self.magnitudes: set[int] = set()  # dynamic bounds, which each call must find to fit an int
        self.program_names: set[str] = set()  # those of buffers and loops, which `new_name` avoids
        self._numbers = count()

    def new_name(self, prefix: str) -> str:
        """Returns an unused name for a temporary."""
        while True:
            name = f"{prefix}{next(self._numbers)}"
            if name not in self.program_names:
                return name

    def _uses_own_size(self, part: object) -> bool:
        return bool(self.own_symbols) and not self.own_symbols.keys().isdisjoint(symbols_in(part))

    def needs_64_bits(self, magnitude: int) -> bool:
        """Tells whether a bound is beyond an int. A dynamic one is left for each call to check."""
        if self._uses_own_size(magnitude):
            return True
        if is_dynamic(magnitude):
            self.magnitudes.add(magnitude)
            return False
        return magnitude > LARGEST_INT

    def _outermost_block_for(self, atom: Atom) -> BracedBlock:
        """Returns the first block in which all the variables of an atom are declared."""
        if not isinstance(atom, Var) and self._uses_own_size(atom):
            return self.scopes[-1]
        for block in reversed(self.scopes):
            if not atom.variables.isdisjoint(block.variables):
                return block
        return self.scopes[0]

    def _declare(self, block: BracedBlock, text: str, magnitude: int = 0) -> str:
        """Returns a name for the integer `text`, which `block` declares once."""
        if text not in block.integers:
            name = block.integers[text] = self.new_name("i")
            type_ = "long long" if self.needs_64_bits(magnitude) else "int"
            block.lines.append(f"const {type_} {name} = {text};")
        return block.integers[text]

    def size(self, size: int) -> str:
        """Writes a size so that it needs no further parentheses."""
        if not isinstance(size, Size):
            return str(size)
        if size.symbol:
            return self._size_atom(size.symbol)
        terms = []
        for product, factor in size.terms:
            factors = [self._size_atom(atom) for atom in product]
            if factor != 1 or not factors:
                factors.insert(0, str(factor))
            terms.append(" * ".join(factors))
        text = " + ".join(terms).replace("+ -", "- ")
        if self._uses_own_size(size):
            return f"({text})"
        self.magnitudes.add(_without_signs(size))
        return text if text.isidentifier() else self._declare(self.scopes[0], text)

    def _size_atom(self, atom: Symbol | SizeFunction) -> str:
        """Returns the name of one factor of a dynamic size."""
        if isinstance(atom, Symbol):
            return self.own_symbols.get(atom) or self.symbols[atom]
        first, second = atom.parts
        is_own = self._uses_own_size(atom.size)
        if atom.name == "float32" or atom.name == "float64":
            # This is floor(float(first) * second), the length of a resized axis.
            steps = (1, 0, atom.name), (second, 0, atom.name)
            text = self._table_entry(Ramp(steps, (0, LARGEST_INT)), self.size(first))
        else:
            function = "floor_divide" if atom.name == "//" else RENAMED_FUNCTIONS[atom.name]
            if is_own and atom.name != "//":
                function += "<long long>"
            text = f"{function}({self.size(first)}, {self.size(second)})"
        return text if is_own else self._declare(self.scopes[0], text)

    def index(self, index: Index) -> str:
        """Writes an index as a sum, with its positive terms first."""
        is_long = self.needs_64_bits(_magnitude(index))
        text = ""
        for atom, factor in sorted(index.terms, key=lambda term: as_plain_int(term[1]) < 0):
            text += " - " if as_plain_int(factor) < 0 else " + "
            scale = self.size(abs(factor))
            if is_long:
                text += f"1LL * {scale} * " if is_dynamic(factor) else f"{scale}LL * "
            elif abs(factor) != 1:
                text += f"{scale} * "
            text += self._atom(atom)
        if index.constant or not text:
            text += f" + {self.size(index.constant)}".replace("+ -", "- ")
        if text.startswith(" - "):
            return "-" + text.removeprefix(" - ")
        return text.removeprefix(" + ")

    def _atom(self, atom: Atom) -> str:
        """Returns the name of one term of an index, without its factor."""
        block = self._outermost_block_for(atom)
        if isinstance(atom, Var):
            return block.variables[atom]
        if isinstance(atom, Lookup):
            text = self._table_entry(atom.table, self.index(atom.position))
        else:
            text = self._division(atom)
        return self._declare(block, text, _atom_magnitude(atom))

    def _division(self, division: Division) -> str:
        """Writes a floor quotient or its remainder, though C's own division rounds toward zero."""
        dividend, divisor = division.dividend, division.divisor
        lowest = dividend.bounds[0]
        if is_dynamic(lowest) and lower_bound(lowest) < -LARGE:
            function = "floor_remainder" if division.remainder else "floor_divide"
            return f"{function}({self.index(dividend)}, {self.size(divisor)})"
        # The two roundings agree once a multiple of the divisor lifts the dividend above zero.
        lift = max(0, ceil_div(-lower_bound(lowest), max(lower_bound(divisor), 1)))
        lifted = self.index(dividend + lift * divisor)
        if not lifted.isidentifier():
            lifted = f"({lifted})"
        nonzero = self.size(larger(divisor, 1))  # A dynamic divisor is 0 for an empty axis.
        if division.remainder:
            return f"{lifted} % {nonzero}"
        return f"{lifted} / {nonzero} - {lift}" if lift else f"{lifted} / {nonzero}"

    def _table_entry(self, table: Listed | Ramp, position: str) -> str:
        """Writes a read of a stored table, or the arithmetic that gives the entry of a ramp."""
        if isinstance(table, Listed):
            # Guards read tables too, so even a step that they discard must stay inside.
            name = self.tables.setdefault(table, f"table{len(self.tables)}")
            return f"{name}[{self._clamped(position, 0, table.size - 1)}]"
        number = f"double({position})"
        for factor, addend, dtype in table.steps:
            # With `*` and `+`, the compiler could fuse one copy of this and not another.
            number = f"fma({number}, {self._double(factor)}, {self._double(addend)})"
            if dtype == "float32":
                number = f"double(float({number}))"
        return self._clamped(f"floor({number})", *table.bounds)

    def _clamped(self, number: str, low: int, high: int) -> str:
        at_most_high = f"minimum<long long>({number}, {self.size(high)})"
        return f"maximum<long long>({self.size(low)}, {at_most_high})"

    def _double(self, number: float | Ratio) -> str:
        """Writes a ramp's factor or addend as a double."""
        if not isinstance(number, Ratio):
            return literal(number, "float64")
        text = f"double({self.size(number.numerator)}) / {self.size(number.denominator)}"
        return f"double(float({text}))" if number.dtype == "float32" else text

    def guard(self, guard: Guard) -> str:
        """Writes the test that all of a guard's conditions hold."""
        return " && ".join(map(self._condition, guard))

    def _condition(self, condition: Condition) -> str:
        """Writes `slack >= 0` with its variables on the left and its constant on the right."""
        varying, constant = Index(condition.slack.terms), condition.slack.constant
        if varying.terms and as_plain_int(varying.terms[0][1]) < 0:
            return f"{self.index(-varying)} < {self.size(constant + 1)}"
        return f"{self.index(varying)} >= {self.size(-constant)}"
