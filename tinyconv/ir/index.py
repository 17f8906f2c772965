"""Index arithmetic: flat affine forms over variables, floor divisions, remainders and tables.

A variable carries its own range, so an index simplifies as it is built and needs no context:
with `j` in range(8), `(8*i + j) // 8` is `i` and `j < 8` is true. An extent, a factor, a divisor or
the constant may be an open size, and then so may the bounds.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tinyconv.errors import CompilerError
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.sizes import Size, can_prove, constant_of, content, is_dynamic, multiples
from tinyconv.ir.tables import Listed, Ramp, Table


class Arithmetic:
    """The operators that variables and indices share. `==` compares; it builds nothing."""

    def __add__(self, other: IndexLike) -> Index:
        return linear([(self, 1), (other, 1)])

    def __sub__(self, other: IndexLike) -> Index:
        return linear([(self, 1), (other, -1)])

    def __rsub__(self, other: int) -> Index:
        return linear([(self, -1)], other)

    def __mul__(self, factor: int) -> Index:
        return linear([(self, factor)])

    def __neg__(self) -> Index:
        return self * -1

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(index(self), divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(index(self), divisor)[1]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        return _divide(index(self), divisor)

    def __ge__(self, other: IndexLike) -> Condition:
        return Condition.of(self - other)

    def __le__(self, other: IndexLike) -> Condition:
        return Condition.of(index(other) - self)

    def __lt__(self, other: IndexLike) -> Condition:
        return Condition.of(linear([(other, 1), (self, -1)], -1))

    def __gt__(self, other: IndexLike) -> Condition:
        return index(other) < self

    __radd__, __rmul__ = __add__, __mul__


@frozen
class Var(Arithmetic):
    """An axis or a loop counter, which takes the values in `range(extent)`."""

    name: str
    extent: int

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset([self])

    def __str__(self) -> str:
        return self.name


@frozen
class Division:
    """The floor quotient or the remainder of an index. Build one with `//` or `%`."""

    dividend: Index
    divisor: int
    remainder: bool

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = self.dividend.bounds
        if self.remainder:
            return 0, self.divisor - 1
        return low // self.divisor, high // self.divisor

    @property
    def variables(self) -> frozenset[Var]:
        return self.dividend.variables

    @cached_property
    def name(self) -> str:
        dividend = self.dividend.variable or f"({self.dividend})"
        return f"{dividend} {'%' if self.remainder else '//'} {_factor(self.divisor)}"


@frozen
class Lookup:
    """An entry of a constant table. Build one with `lookup`."""

    table: Table
    position: Index

    @property
    def bounds(self) -> tuple[int, int]:
        return self.table.bounds

    @property
    def variables(self) -> frozenset[Var]:
        return self.position.variables

    @cached_property
    def name(self) -> str:
        return f"{self.table}[{self.position}]"


Atom = Var | Division | Lookup


def _factor(size: int) -> str:
    return f"({size})" if isinstance(size, Size) and not size.symbol else str(size)


def signed(factor: int) -> int:
    """A number with a factor's sign, and about its magnitude."""
    return factor.when_large if isinstance(factor, Size) else factor


@frozen
class Index(Arithmetic):
    """A sum of atoms times integers, largest factor first, plus a constant."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """No value lies outside this closed interval."""
        low = high = self.constant
        for atom, factor in self.terms:
            least, most = atom.bounds if signed(factor) >= 0 else atom.bounds[::-1]
            low, high = low + factor * least, high + factor * most
        return low, high

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(atom.variables for atom, _ in self.terms))

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether it depends on a size that only a call knows."""
        return is_dynamic(self.constant) or any(
            is_dynamic(factor) or _is_dynamic(atom) for atom, factor in self.terms
        )

    @property
    def variable(self) -> Var | None:
        """The variable, if the index is nothing else."""
        match self.terms:
            case ((Var() as var, 1),) if not self.constant:
                return var
        return None

    def stride(self, var: Var) -> int | None:
        """How far one step of `var` moves the index, or None if that varies."""
        found = 0
        for atom, factor in self.terms:
            if atom == var:
                found = factor
            elif var in atom.variables:
                return None
        return found

    def substitute(self, values: Mapping[Var, IndexLike]) -> Index:
        if self.variables.isdisjoint(values):
            return self
        parts: list[tuple[IndexLike, int]] = []
        for atom, factor in self.terms:
            if isinstance(atom, Var):
                parts.append((values.get(atom, atom), factor))
            elif isinstance(atom, Lookup):
                parts.append((_entry(atom.table, atom.position.substitute(values)), factor))
            else:
                divided = _divide(atom.dividend.substitute(values), atom.divisor)
                parts.append((divided[atom.remainder], factor))
        return linear(parts, self.constant)

    def separate(self, variables: frozenset[Var]) -> tuple[Index, Index]:
        """The terms free of `variables`, and the others with the constant."""
        free = tuple(term for term in self.terms if term[0].variables.isdisjoint(variables))
        bound = tuple(term for term in self.terms if term not in free)
        return Index(free), Index(bound, self.constant)

    def __str__(self) -> str:
        text = ""
        for atom, factor in sorted(self.terms, key=lambda term: signed(term[1]) < 0):
            bare = not isinstance(atom, Division) or factor == 1
            name = atom.name if bare else f"({atom.name})"
            text += " - " if signed(factor) < 0 else " + "
            text += name if abs(factor) == 1 else f"{_factor(abs(factor))}*{name}"
        if text.startswith(" - "):
            return f"{self.constant}{text}" if self.constant else f"-{text[3:]}"
        if self.constant and text:
            text += f" + {self.constant}".replace(" + -", " - ", 1)
        return text[3:] or str(self.constant)


def _is_dynamic(atom: Atom) -> bool:
    if isinstance(atom, Division):
        return atom.dividend.is_dynamic or is_dynamic(atom.divisor)
    return isinstance(atom, Lookup) and (atom.position.is_dynamic or atom.table.is_dynamic)


IndexLike = Arithmetic | int


def index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else linear([(value, 1)])


def linear(parts: Iterable[tuple[IndexLike, int]], constant: int = 0) -> Index:
    """The sum of each part times its factor."""
    factors: dict[Atom, int] = {}
    for part, scale in parts:
        if isinstance(part, Index):
            constant += part.constant * scale
            for atom, factor in part.terms:
                factors[atom] = factors.get(atom, 0) + factor * scale
        elif isinstance(part, (int, Size)):
            constant += part * scale
        elif isinstance(part, Var) and part.extent != 1:
            factors[part] = factors.get(part, 0) + scale
    terms = [term for term in factors.items() if term[1]]
    terms.sort(key=lambda term: (-abs(signed(term[1])), term[0].name))
    return Index(tuple(terms), constant)


def _alone(atom: Atom) -> Index:
    return Index(((atom, 1),))


def _entry(table: Table, position: Index) -> Index:
    # A position outside the table belongs to a step that a guard discards.
    if position.terms or position.is_dynamic or table.is_dynamic:
        return _alone(Lookup(table, position))
    return index(int(table.at(position.constant)))


def clamp(position: IndexLike, low: int, high: int) -> Index:
    return _entry(Ramp((), (low, high)), index(position))


def evenly_spaced(entries: Any, position: IndexLike) -> Index | None:
    """`entries[position]` as arithmetic, if they only repeat and step evenly."""
    first = int(entries[0])
    repeats = int(np.argmax(entries != first)) or len(entries)
    step = int(entries[repeats % len(entries)]) - first
    if np.array_equal(entries, first + np.arange(len(entries)) // repeats * step):
        return index(position) // repeats * step + first
    return None


def lookup(table: Any, position: IndexLike) -> Index:
    """`table[position]`, for a table or an array."""
    if isinstance(table, Table):
        return _entry(table, index(position))
    even = evenly_spaced(entries := np.ravel(table), position)
    return _entry(Listed.of(entries), index(position)) if even is None else even


def _digits(value: Index, unit: int) -> tuple[Index, int, Index] | None:
    """`large`, `base` and `small` with value = large*base + small and 0 <= small < base.

    The base divides `unit`, which may be 0.
    """
    (low, high), unit = value.bounds, content(unit)
    for count, (atom, factor) in enumerate(value.terms, 1):
        if (unit := math.gcd(unit, content(factor))) == 1:
            break
        least, most = atom.bounds if signed(factor) >= 0 else atom.bounds[::-1]
        low, high = low - factor * least, high - factor * most
        if low // unit == high // unit:
            large = Index(tuple((a, f // unit) for a, f in value.terms[:count]), low // unit)
            return large, unit, Index(value.terms[count:], value.constant - low // unit * unit)
    return None


@lru_cache(maxsize=1 << 11)
def _divide(dividend: Index, divisor: int) -> tuple[Index, Index]:
    """The floor quotient and the remainder, with as little as possible left under the division."""
    carried, constant = multiples(dividend.constant, divisor)
    parts = [(atom, factor, *multiples(factor, divisor)) for atom, factor in dividend.terms]
    whole = Index(tuple((atom, times) for atom, _, times, left in parts if not left), carried)
    rest = Index(tuple((atom, factor) for atom, factor, _, left in parts if left), constant)
    low, high = rest.bounds
    if is_dynamic(low, high, divisor) and can_prove(low >= 0) and can_prove(high < divisor):
        return whole, rest
    if low // divisor == high // divisor:
        return whole + low // divisor, rest - low // divisor * divisor
    # (8*i + j) // 24 is i // 3 when j < 8.
    if digits := _digits(rest, divisor):
        large, common, small = digits
        quotient, remainder = _divide(large, divisor // common)
        return whole + quotient, remainder * common + small

    quotient, remainder = (_alone(Division(rest, divisor, kind)) for kind in (False, True))
    match rest.terms:
        case (*_, (Division(inner, by, False) as last, 1)):
            quotient = ((rest - _alone(last)) * by + inner) // (by * divisor)
        case ((Division(inner, by, True), 1),) if by % divisor == 0:
            remainder = (inner + constant) % divisor
    return whole + quotient, remainder


def flatten(indices: Sequence[IndexLike], strides: Sequence[int]) -> Index:
    """An element's offset, with quotients and remainders rejoined: 7*(p // 7) + p % 7 is p."""

    def divisions(offset: Index) -> list[Division]:
        return [atom for atom, _ in offset.terms if isinstance(atom, Division)]

    def expand(offset: Index, remainders: list[Division]) -> Index:
        def expanded(atom: Atom) -> Index:
            if isinstance(atom, Division) and atom in remainders:
                return atom.dividend - atom.dividend // atom.divisor * atom.divisor
            return _alone(atom)

        return linear([(expanded(atom), factor) for atom, factor in offset.terms], offset.constant)

    offset = linear(zip(indices, strides, strict=True))
    while len(found := divisions(offset)) > 1:
        remainders = [atom for atom in found if atom.remainder]
        attempts = (expand(offset, some) for some in [remainders, *([r] for r in remainders)])
        simpler = next((a for a in attempts if len(divisions(a)) < len(found)), None)
        if simpler is None:
            break
        offset = simpler
    return offset


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def unflatten(offset: IndexLike, shape: Sequence[int]) -> tuple[Index, ...]:
    """The indices of the element at `offset` in a dense array."""
    rest, indices = index(offset), []
    for axis in reversed(range(len(shape))):
        # The outermost axis that varies takes no remainder: an offset past the end stays past it.
        outermost = math.prod(shape[:axis]) == 1
        rest, digit = (Index(), rest) if outermost else _divide(rest, shape[axis])
        indices.append(digit)
    return tuple(reversed(indices))


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor if is_dynamic(divisor) else -(-dividend // divisor)


@frozen
class Condition:
    """True where `slack` is not negative. Build one with a comparison."""

    slack: Index

    @staticmethod
    def of(slack: Index) -> Condition:
        # 8*i + j < 24 is i < 3 when j < 8.
        while digits := _digits(slack, 0):
            slack = digits[0]
        # p // 7 < 3 is p < 21, which peeling can reason about.
        match [term for term in slack.terms if isinstance(term[0], Division)]:
            case [(Division(dividend, divisor, False) as quotient, 1 | -1 as sign)]:
                others = (slack - _alone(quotient) * sign) * divisor
                return Condition.of(others + dividend * sign + (divisor - 1) * (sign < 0))
        return Condition(slack)

    @cached_property
    def decided(self) -> bool | None:
        low, high = self.slack.bounds
        return True if can_prove(low >= 0) else False if can_prove(high < 0) else None

    def __bool__(self) -> bool:
        if self.decided is None:
            raise CompilerError(f"{self} depends on its variables; give it to `select`, not `if`")
        return self.decided

    def substitute(self, values: Mapping[Var, IndexLike]) -> Condition:
        slack = self.slack.substitute(values)
        return self if slack is self.slack else Condition.of(slack)

    def __str__(self) -> str:
        terms = Index(self.slack.terms)
        if terms.terms and signed(terms.terms[0][1]) < 0:
            return f"{-terms} < {self.slack.constant + 1}"
        return f"{terms} >= {-self.slack.constant}"


Guard = tuple[Condition, ...]
"""Conditions that must all hold."""


def conjoin(conditions: Iterable[Condition]) -> Guard | None:
    """The conditions still in doubt, or None if one of them is false."""
    tightest: dict[object, Condition] = {}
    for condition in conditions:
        if condition.decided is False:
            return None
        if condition.decided is None:
            key = condition.slack.terms, condition.slack.constant - _slack(condition)
            tightest[key] = min(tightest.get(key, condition), condition, key=_slack)
    return tuple(tightest.values())


def _slack(condition: Condition) -> int:
    return constant_of(condition.slack.constant)


def within(indices: Sequence[IndexLike], shape: Sequence[int]) -> Guard:
    """The conditions for `indices` to lie inside `shape`, less those that always hold."""
    pairs = zip(map(index, indices), shape, strict=True)
    doubtful = (
        (i, n) for i, n in pairs if not (can_prove(i.bounds[0] >= 0) and can_prove(i.bounds[1] < n))
    )
    return tuple(c for i, size in doubtful for c in (i >= 0, i < size) if c.decided is not True)
