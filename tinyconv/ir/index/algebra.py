"""Indices and the conditions on them, with the rules that simplify both as they are built.

An `Index` is a flat sum of atoms, each times a factor, plus a constant. An atom is a variable, a
floor division or remainder of another index, or an entry of a constant table. A variable carries
its own range, so simplifying needs no context and there is no separate pass for it:

    with j in range(8),    (8*i + j) // 8  is  i    and    j < 8  is true

An extent, a factor, a divisor or the constant may be a dynamic `Size`, and then so may the bounds.
Sizes (`ir/sizes.py`) are thus the parameters of an index, and only a `Var` is a variable of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache

from tinyconv.errors import CompilerError
from tinyconv.ir.frozen import cached_property, interned
from tinyconv.ir.sizes import (
    as_plain_int,
    can_prove,
    content,
    format_operand,
    is_dynamic,
    split_multiples,
)
from tinyconv.ir.tables import IndexTable


class Arithmetic:
    """The operators that variables and indices share.

    Arithmetic gives an `Index`, and an order such as `<` gives a `Condition`. `==` builds nothing:
    it compares forms. A factor or a divisor is a size, never another index.
    """

    def __add__(self, other: IndexLike) -> Index:
        return _linear(((self, 1), (other, 1)), 0)

    def __sub__(self, other: IndexLike) -> Index:
        return _linear(((self, 1), (other, -1)), 0)

    def __rsub__(self, other: int) -> Index:
        return linear([(self, -1)], other)

    def __mul__(self, factor: int) -> Index:
        return _linear(((self, factor),), 0)

    __radd__ = __add__
    __rmul__ = __mul__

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


@interned
class Var(Arithmetic):
    """An axis of a formula or the counter of a loop, which takes the values in `range(extent)`."""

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


@interned
class Division:
    """The floor quotient or the remainder of an index by a positive size.

    Build one with `//` or `%`, which first try to simplify it away.
    """

    dividend: Index
    divisor: int
    remainder: bool  # True for `%`, and False for `//`

    @cached_property
    def bounds(self) -> tuple[int, int]:
        if self.remainder:
            return 0, self.divisor - 1
        low, high = self.dividend.bounds
        return low // self.divisor, high // self.divisor

    @property
    def variables(self) -> frozenset[Var]:
        return self.dividend.variables

    @cached_property
    def name(self) -> str:
        dividend = self.dividend.variable or f"({self.dividend})"
        return f"{dividend} {'%' if self.remainder else '//'} {format_operand(self.divisor)}"


@interned
class Lookup:
    """The entry of a constant table at an index. Build one with `lookup` or `clamp`."""

    table: IndexTable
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
"""What an index is a sum of. Each has inclusive `bounds`, `variables`, and a `name` to sort by."""


@interned
class Index(Arithmetic):
    """A sum of atoms, each times a factor, plus a constant.

        8*i + j // 2 - 1    has the terms    (i, 8), (j // 2, 1)    and the constant -1

    Build one with operators, `index` or `linear`. They keep these invariants, so that equal sums
    compare and hash alike:

    - No atom appears twice, and no factor is 0.
    - A variable of extent 1 does not appear, since it is always 0.
    - Terms are sorted by the magnitude of their factors, largest first, and then by name.
    """

    terms: tuple[tuple[Atom, int], ...]
    constant: int = 0

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """A closed interval that holds every value. Its ends need not be reached."""
        low = high = self.constant
        for atom, factor in self.terms:
            at_low, at_high = atom.bounds
            if as_plain_int(factor) < 0:
                at_low, at_high = at_high, at_low
            low += factor * at_low
            high += factor * at_high
        return low, high

    @cached_property
    def variables(self) -> frozenset[Var]:
        """The variables at any depth, inside divisions and lookups too."""
        return union_of([atom.variables for atom, _ in self.terms])

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether computing it needs a dynamic size. A variable's extent does not count."""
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
        """Returns how far one step of `var` moves the index, or None if that varies.

        In 8*i + j // 2 the stride of i is 8, that of j is None, and that of any other is 0.
        """
        stride = 0
        for atom, factor in self.terms:
            if atom == var:
                stride = factor
            elif var in atom.variables:
                return None
        return stride

    def substitute(self, values: Mapping[Var, IndexLike]) -> Index:
        """Returns the index with variables replaced all at once, and simplified again.

        It is the same object if none of them appears.
        """
        if self.variables.isdisjoint(values):
            return self
        parts: list[tuple[IndexLike, int]] = []
        for atom, factor in self.terms:
            if isinstance(atom, Var):
                parts.append((values.get(atom, atom), factor))
            elif isinstance(atom, Lookup):
                parts.append((table_entry(atom.table, atom.position.substitute(values)), factor))
            else:
                quotient, remainder = _divide(atom.dividend.substitute(values), atom.divisor)
                parts.append((remainder if atom.remainder else quotient, factor))
        return _linear(tuple(parts), self.constant)

    def separate(self, variables: frozenset[Var]) -> tuple[Index, Index]:
        """Splits the index into the terms without `variables`, and the others with the constant.

        For the variable j, 8*i + j + 1 gives 8*i and j + 1.
        """
        invariant = tuple(term for term in self.terms if term[0].variables.isdisjoint(variables))
        dependent = tuple(term for term in self.terms if term not in invariant)
        return Index(invariant), Index(dependent, self.constant)

    def __str__(self) -> str:
        # Added terms come before subtracted ones, and each starts with " + " or " - ".
        text = ""
        for atom, factor in sorted(self.terms, key=lambda term: as_plain_int(term[1]) < 0):
            needs_brackets = isinstance(atom, Division) and factor != 1
            name = f"({atom.name})" if needs_brackets else atom.name
            text += " - " if as_plain_int(factor) < 0 else " + "
            text += name if abs(factor) == 1 else f"{format_operand(abs(factor))}*{name}"
        if not text:
            return str(self.constant)
        if text.startswith(" - "):  # Every term is subtracted, so the constant leads: 7 - i.
            return f"{self.constant}{text}" if self.constant else f"-{text[3:]}"
        if self.constant:
            text += f" + {self.constant}".replace(" + -", " - ", 1)
        return text[3:]


def union_of(sets: list[frozenset[Var]]) -> frozenset[Var]:
    """Returns the union of some sets of variables. Equal ones are shared, since they are large."""
    return _shared(frozenset().union(*sets))


@lru_cache(maxsize=1 << 10)
def _shared(variables: frozenset[Var]) -> frozenset[Var]:
    return variables


def _is_dynamic(atom: Atom) -> bool:
    if isinstance(atom, Division):
        return atom.dividend.is_dynamic or is_dynamic(atom.divisor)
    return isinstance(atom, Lookup) and (atom.position.is_dynamic or atom.table.is_dynamic)


IndexLike = Arithmetic | int
"""A variable, an index or a size."""


def index(value: IndexLike) -> Index:
    """Returns a variable or a size as an `Index`, and an index as it is."""
    return value if isinstance(value, Index) else _linear(((value, 1),), 0)


def linear(parts: Iterable[tuple[IndexLike, int]], constant: int = 0) -> Index:
    """Returns the sum of each part times its factor, plus `constant`, in canonical form."""
    return _linear(tuple(parts), constant)


@lru_cache(maxsize=1 << 13)
def _linear(parts: tuple[tuple[IndexLike, int], ...], constant: int) -> Index:
    factors: dict[Atom, int] = {}
    for part, scale in parts:
        if isinstance(part, Index):
            constant += part.constant * scale
            for atom, factor in part.terms:
                factors[atom] = factors.get(atom, 0) + factor * scale
        elif not isinstance(part, Arithmetic):
            constant += part * scale
        elif isinstance(part, Var) and part.extent != 1:
            factors[part] = factors.get(part, 0) + scale
    terms = [term for term in factors.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: (-abs(as_plain_int(term[1])), term[0].name))
    return Index(tuple(terms), constant)


def atom_index(atom: Atom) -> Index:
    """Returns the index that is just this atom, and simplifies nothing."""
    return Index(((atom, 1),))


def table_entry(table: IndexTable, position: Index) -> Index:
    """Returns `table[position]`, which folds to a constant if both are fixed.

    A position outside the table is no error: it belongs to a step that a guard discards.
    """
    if position.terms or position.is_dynamic or table.is_dynamic:
        return atom_index(Lookup(table, position))
    return index(int(table.at(position.constant)))


def _split_digits(value: Index, multiple: int) -> tuple[Index, int, Index] | None:
    """Splits an index like a two-digit number, or returns None if that cannot be proved.

    The result is `upper`, `base` and `lower`, with value = upper*base + lower, 0 <= lower < base
    and base > 1. If j < 8, then 8*i + j gives i, 8 and j. The base divides `multiple`; pass 0 to
    allow any base.
    """
    low, high = value.bounds
    base = content(multiple)
    # Terms move to the upper digit one by one, largest first. `low` and `high` bound those left.
    for count, (atom, factor) in enumerate(value.terms, 1):
        base = math.gcd(base, content(factor))
        if base == 1:
            break
        at_low, at_high = atom.bounds
        if as_plain_int(factor) < 0:
            at_low, at_high = at_high, at_low
        low -= factor * at_low
        high -= factor * at_high
        carry = low // base
        if carry == high // base:
            upper = Index(tuple((x, scale // base) for x, scale in value.terms[:count]), carry)
            lower = Index(value.terms[count:], value.constant - carry * base)
            return upper, base, lower
    return None


@lru_cache(maxsize=1 << 11)
def _divide(dividend: Index, divisor: int) -> tuple[Index, Index]:
    """Returns the floor quotient and the remainder, with as little as possible left to divide."""
    # Multiples of the divisor move out: (8*i + j + 9) // 4 is 2*i + 2 + (j + 1) // 4.
    whole_terms = []
    rest_terms = []
    for atom, factor in dividend.terms:
        times, left_over = split_multiples(factor, divisor)
        if left_over:
            rest_terms.append((atom, factor))
        else:
            whole_terms.append((atom, times))
    whole_constant, rest_constant = split_multiples(dividend.constant, divisor)
    whole = Index(tuple(whole_terms), whole_constant)
    rest = Index(tuple(rest_terms), rest_constant)

    # A dynamic range needs a proof: (w*i + j) // w is i when j < w.
    low, high = rest.bounds
    if is_dynamic(low, high, divisor) and can_prove(low >= 0) and can_prove(high < divisor):
        return whole, rest

    # The range may leave just one quotient: j // 8 is 0 and j % 8 is j when j < 8.
    quotient_at_low = low // divisor
    if quotient_at_low == high // divisor:
        return whole + quotient_at_low, rest - quotient_at_low * divisor

    # A lower digit cannot change the quotient: (8*i + j) // 24 is i // 3 when j < 8.
    if digits := _split_digits(rest, divisor):
        upper, base, lower = digits
        quotient, remainder = _divide(upper, divisor // base)
        return whole + quotient, remainder * base + lower

    quotient = atom_index(Division(rest, divisor, remainder=False))
    remainder = atom_index(Division(rest, divisor, remainder=True))
    match rest.terms:
        case (*_, (Division(inner, inner_divisor, False) as last, 1)):
            # Nested quotients merge: (i + j // 2) // 3 is (2*i + j) // 6.
            merged = (rest - atom_index(last)) * inner_divisor + inner
            quotient = merged // (inner_divisor * divisor)
        case ((Division(inner, inner_divisor, True), 1),) if inner_divisor % divisor == 0:
            # Nested remainders merge: (i % 8) % 4 is i % 4.
            remainder = (inner + rest_constant) % divisor
    return whole + quotient, remainder


@interned
class Condition:
    """The inequality `slack >= 0` over variables: `i < 4` has the slack 3 - i.

    Build one with a comparison. An equality takes two conditions.
    """

    slack: Index

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def of(slack: Index) -> Condition:
        """Returns the condition `slack >= 0`, simplified."""
        # A lower digit cannot change the sign: 8*i + j < 24 is i < 3 when j < 8.
        while digits := _split_digits(slack, 0):
            slack = digits[0]
        # A lone quotient is multiplied out: p // 7 < 3 is p < 21, which loop peeling can solve.
        match [term for term in slack.terms if isinstance(term[0], Division)]:
            case [(Division(dividend, divisor, False) as quotient, 1 | -1 as sign)]:
                others = (slack - atom_index(quotient) * sign) * divisor
                rounding = divisor - 1 if sign < 0 else 0
                return Condition.of(others + dividend * sign + rounding)
        return Condition(slack)

    @cached_property
    def decided(self) -> bool | None:
        """True or False if the variables' ranges prove or refute it, and otherwise None."""
        low, high = self.slack.bounds
        if can_prove(low >= 0):
            return True
        if can_prove(high < 0):
            return False
        return None

    def __bool__(self) -> bool:
        if self.decided is None:
            raise CompilerError(f"{self} depends on its variables; give it to `select`, not `if`")
        return self.decided

    def substitute(self, values: Mapping[Var, IndexLike]) -> Condition:
        """Returns the condition with variables replaced, and simplified again."""
        slack = self.slack.substitute(values)
        return self if slack is self.slack else Condition.of(slack)

    def __str__(self) -> str:
        # The leading factor is shown as positive: i < 4, rather than -i >= -3.
        left = Index(self.slack.terms)
        if left.terms and as_plain_int(left.terms[0][1]) < 0:
            return f"{-left} < {self.slack.constant + 1}"
        return f"{left} >= {-self.slack.constant}"
