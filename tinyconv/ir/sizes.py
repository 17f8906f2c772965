"""Symbolic sizes: integer polynomials over dynamic dimensions, which go wherever an int would.

Both IRs use them in shapes, loop extents and strides. Arithmetic on a `Size` simplifies as it goes:

    (h - 1) // 2 + 1    is    (h + 1)//2
    2 * h // 2 - h      is    0, a plain int

A fixed size is always a plain int. Throughout the package, a size that is annotated `int` may be
either an int or a `Size`; `is_dynamic` tells which.

`==` and truth compare forms, not values: `h == 1` is false and `bool(h)` is true, although h may be
0 or 1 in some call. An order such as `h >= 4` gives True if it is proved for every call, and else a
`Constraint`, which cannot steer an `if`. Code that needs an answer asks `can_prove(h >= 4)`, and
code that only estimates speed asks for the `size_hint`.

The sections below are the representation, arithmetic, comparisons, bounds and substitution. They
share a module because they are mutually recursive: `//` and `min` simplify by bounds, and a bound
is found by arithmetic.
"""

from __future__ import annotations

import json
import keyword
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial, reduce
from numbers import Integral
from operator import add, mul
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.ir.frozen import cached_property, frozen, interned

LONGEST_AXIS = 1 << 40  # Proofs assume that no dynamic dimension is larger.
LARGE = 1 << 20  # At this value a dimension is taken to outweigh any constant beside it.
SAMPLE_COUNT = 4  # See `sample_values`.

# Scaling by a float with a numerator below this, such as 1.5 = 3/2, is done in integers.
_SMALL_NUMERATOR = 1 << 10

# A type checker takes a size for an int. At run time, `range` and NumPy must not.
if TYPE_CHECKING:
    _SizeBase = int
else:
    _SizeBase = object


# The representation


@interned
class Symbol:
    """A named integer whose value is known only at run time. Use its `size` in arithmetic.

    It is a dynamic dimension of an input, a value that a `Let` statement sets in a kernel (such as
    the start of a tile), or a name for the size in `definition`.

    Proofs rely on `least <= value <= limit` for each of `limits`. A limit may itself be dynamic:
    the length of a tile has the limits `(8, h - start)`.
    """

    name: str
    typical: int = 1  # the size hint, which guides choices and is never a bound
    least: int = 0
    limits: tuple[int, ...] = (LONGEST_AXIS,)
    definition: int | None = None  # used to evaluate the symbol, but not in proofs

    @property
    def parts(self) -> tuple[int, ...]:
        """The sizes that bound it, under the name that a `SizeFunction` has for its arguments."""
        return self.limits

    @property
    def size(self) -> int:
        """The polynomial that is just this symbol."""
        return Size((((self,), 1),))

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """Its value in each of the made-up calls of `sample_values`."""
        if self.limits == (LONGEST_AXIS,):
            # The hint, its neighbour, a far larger value and an awkward one.
            return self.typical, self.typical + 1, 64 * self.typical + 1, 7 * self.typical + 3
        # A limited symbol takes the ends and the middle of its range. In the large call a start,
        # which may be 0, is 0, and so leaves a length all of its range.
        _, near, large, awkward = map(min, zip(*map(sample_values, self.limits), strict=True))
        return self.least, near, large if self.least else 0, (awkward + self.least) // 2

    def __str__(self) -> str:
        # A name that the parser would read as anything else is quoted.
        is_word = self.name.isidentifier() and not keyword.iskeyword(self.name)
        return self.name if is_word and self.name not in ("inf", "nan") else json.dumps(self.name)


@interned
class SizeFunction:
    """An operation on two arguments that no polynomial can express, such as `h//2` or `min(h, 8)`.

    Build one with `//`, `smaller`, `larger` or `scaled`, which first try to simplify it away. A
    divisor is taken to be positive. "float32" and "float64" stand for the floor of a size times a
    float, multiplied in that dtype.
    """

    name: Literal["//", "min", "max", "float32", "float64"]
    parts: tuple[int, Any]  # the arguments

    @property
    def size(self) -> int:
        """The polynomial that is just this function's value."""
        return Size((((self,), 1),))

    @cached_property
    def typical(self) -> int:
        return apply_function(self.name, *map(size_hint, self.parts))

    @cached_property
    def samples(self) -> tuple[int, ...]:
        return tuple(map(partial(apply_function, self.name), *map(sample_values, self.parts)))

    def __str__(self) -> str:
        if self.name == "//":
            return "//".join(map(format_operand, self.parts))
        first, second = self.parts
        if self.name in ("min", "max"):
            return f"{self.name}({first}, {second})"
        return f"floor({self.name}({first}) * {second!r})"


SizeAtom = Symbol | SizeFunction
"""A variable of the polynomials."""

Monomial = tuple[SizeAtom, ...]
"""A product of atoms in the order of `_rank`. The empty one is 1, and `(h, h)` is h squared."""


@interned
class Size(_SizeBase):
    """A polynomial in canonical form: a sum of monomials, each times an integer coefficient.

        2*h*w + w - 3    has the terms    ((h, w), 2), ((w,), 1), ((), -3)

    The operators keep these invariants, so that equal polynomials compare and hash alike:

    - No monomial appears twice, and no coefficient is 0.
    - Terms are sorted by `_term_order`: the highest degree is first, and a constant is last.
    - Some term is not constant. Otherwise the result is a plain int.
    """

    terms: tuple[tuple[Monomial, int], ...]

    # This makes a NumPy integer on the left defer to the reflected operators here.
    __array_ufunc__ = None

    @cached_property
    def without_constant(self) -> Size:
        return self if self.terms[-1][0] else Size(self.terms[:-1])

    @cached_property
    def atoms(self) -> frozenset[SizeAtom]:
        """The atoms of its own terms, without those inside a function's arguments."""
        return frozenset(atom for monomial, _ in self.terms for atom in monomial)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols at any depth of functions, but not those in a symbol's limits."""
        symbols: set[Symbol] = set()
        for atom in self.atoms:
            if isinstance(atom, Symbol):
                symbols.add(atom)
                continue
            for argument in atom.parts:
                if isinstance(argument, Size):
                    symbols |= argument.symbols
        return frozenset(symbols)

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if the size is nothing else."""
        match self.terms:
            case (((Symbol() as symbol,), 1),):
                return symbol
        return None

    @cached_property
    def typical(self) -> int:
        return sum(
            math.prod([atom.typical for atom in monomial]) * coefficient
            for monomial, coefficient in self.terms
        )

    @cached_property
    def samples(self) -> tuple[int, ...]:
        totals: Iterable[int] = (0,) * SAMPLE_COUNT
        for monomial, coefficient in self.terms:
            values: Iterable[int] = (coefficient,) * SAMPLE_COUNT
            for atom in monomial:
                values = map(mul, values, atom.samples)
            totals = tuple(map(add, totals, values))
        return tuple(totals)

    @cached_property
    def when_large(self) -> int:
        """Its value when the inputs' dimensions are `LARGE`, and other symbols have their hints."""

        def value(symbol: Symbol) -> int:
            is_dimension = symbol == Symbol(symbol.name, symbol.typical)  # no limit or definition
            return LARGE if is_dimension else symbol.typical

        return substitute(self, value)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return _add(self, other) if other else self

    def __sub__(self, other: Any) -> Any:
        return _add(self, -other) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other if isinstance(other, _OPERAND_TYPES) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return self if type(other) is int and other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __abs__(self) -> int:
        """Returns the magnitude of a size whose sign is the same in every call, as a stride's is.

        Use `distance` for a difference that may have either sign.
        """
        return -self if self.when_large < 0 else self

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self, other) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        # A remainder has no atom of its own, so that 2*(h//2) + h%2 cancels to h.
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __ge__(self, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return _non_negative(self - other)

    def __le__(self, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return _non_negative(other - self)

    def __gt__(self, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return _non_negative(self - other - 1)

    def __lt__(self, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return _non_negative(other - self - 1)

    def __index__(self) -> int:
        raise UnsupportedError(f"this needs a fixed size, and {self} is dynamic")

    def __repr__(self) -> str:
        return self.text

    @cached_property
    def text(self) -> str:
        """The polynomial as the text format writes it, with the positive terms first."""
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            # A quotient needs brackets in 2*(h//2) and in -(h//2), but not in w - h//2.
            is_subtracted = coefficient == -1 and text != ""
            is_alone = len(monomial) == 1 and (coefficient == 1 or is_subtracted)
            factors = [f"({x})" if x.name == "//" and not is_alone else str(x) for x in monomial]
            if abs(coefficient) != 1 or not monomial:
                factors.insert(0, str(abs(coefficient)))
            if text:
                text += " - " if coefficient < 0 else " + "
            elif coefficient < 0:
                text = "-"
            text += "*".join(factors)
        return text


# `Integral` covers NumPy's integers. It comes last because it is slow to test.
_OPERAND_TYPES: Any = int, Size, Integral


@lru_cache(maxsize=1 << 12)
def _rank(atom: SizeAtom) -> tuple[int, str]:
    """Returns a sort key that puts an atom after those that it is made of, or is limited by."""
    inner = (x for part in atom.parts if isinstance(part, Size) for x in part.atoms)
    depth = 1 + max((_rank(x)[0] for x in inner), default=0)
    return depth, str(atom)


@lru_cache(maxsize=1 << 12)
def _term_order(monomial: Monomial) -> tuple[int, list[tuple[int, str]]]:
    """Returns a sort key that puts monomials of higher degree first."""
    return -len(monomial), list(map(_rank, monomial))


def format_operand(size: int) -> str:
    """Returns a size as text, in brackets unless it is a number or a lone symbol."""
    return f"({size})" if isinstance(size, Size) and not size.symbol else str(size)


def is_dynamic(*sizes: object) -> bool:
    """Returns whether any of `sizes` is known only at run time."""
    return Size in map(type, sizes)


def size_hint(size: int) -> int:
    """Returns the value when every symbol has its hint. It may guide speed, but not correctness."""
    return size.typical if isinstance(size, Size) else size


def sample_values(size: int) -> tuple[int, ...]:
    """Returns the size's values in `SAMPLE_COUNT` made-up calls, which are the same for all sizes.

    They are counterexamples: they refute most false inequalities far sooner than a proof fails.
    """
    return size.samples if isinstance(size, Size) else (size,) * SAMPLE_COUNT


def as_plain_int(size: int) -> int:
    """Returns a stand-in for a stride, to test its sign or to sort strides by their magnitudes."""
    return size.when_large if isinstance(size, Size) else size


def constant_of(size: int) -> int:
    """Returns the constant term: 3 for 2*h + 3."""
    if not isinstance(size, Size):
        return size
    return 0 if size.terms[-1][0] else size.terms[-1][1]


def content(size: int) -> int:
    """Returns the polynomial's content, the gcd of its coefficients: 2 for 4*h + 6.

    The size is a multiple of that in every call.
    """
    if not isinstance(size, Size):
        return size
    return math.gcd(*(coefficient for _, coefficient in size.terms))


# Arithmetic


def _terms(size: int) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> int:
    """Returns the sum of `terms` in canonical form, which is an int if only a constant is left."""
    coefficients: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    nonzero = sorted(filter(coefficients.get, coefficients), key=_term_order)
    if nonzero and nonzero[0]:  # The leading term has atoms.
        return Size(tuple([(monomial, coefficients[monomial]) for monomial in nonzero]))
    return coefficients.get((), 0)


@lru_cache(maxsize=1 << 13)
def _add(first: Size, second: int) -> int:
    if isinstance(second, Size):
        return _sum(first.terms + second.terms)
    # Adding an int changes only the last term, so nothing needs sorting.
    constant = constant_of(first) + int(second)
    if constant == 0:
        return first.without_constant
    return Size((*first.without_constant.terms, ((), constant)))


@lru_cache(maxsize=1 << 13)
def _multiply(first: Size, second: int) -> int:
    if isinstance(second, Size):
        return _sum(
            (tuple(sorted(left + right, key=_rank)), left_coefficient * right_coefficient)
            for left, left_coefficient in first.terms
            for right, right_coefficient in second.terms
        )
    if second == 0:
        return 0
    scale = int(second)
    return Size(tuple((monomial, coefficient * scale) for monomial, coefficient in first.terms))


def _divide_monomial(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    """Returns the exact quotient, such as h for h*w over w, or None if there is none."""
    quotient = list(monomial)
    for atom in divisor:
        if atom not in quotient:
            return None
        quotient.remove(atom)
    return tuple(quotient)


def split_multiples(dividend: int, divisor: int) -> tuple[int, int]:
    """Returns a quotient and a rest with `dividend == quotient*divisor + rest`.

    For a fixed divisor this is `divmod`. For a dynamic one it is long division of polynomials, so
    the rest may be negative or exceed the divisor: h*w + 5 over w gives h and 5, whatever w is.
    """
    if not isinstance(divisor, Size):
        return divmod(dividend, divisor)
    leading_monomial, leading_coefficient = divisor.terms[0]
    quotient = 0
    rest = dividend
    while True:
        for monomial, coefficient in _terms(rest):
            cofactor = _divide_monomial(monomial, leading_monomial)
            if cofactor is not None and coefficient % leading_coefficient == 0:
                multiple = _sum([(cofactor, coefficient // leading_coefficient)])
                break
        else:
            return quotient, rest
        quotient += multiple
        rest -= multiple * divisor


@lru_cache(maxsize=1 << 12)
def _floor_divide(dividend: int, divisor: int) -> int:
    """Returns `dividend // divisor`, with as little as possible left under the division."""
    if isinstance(divisor, Size):
        # (h*w) // w is h, and (h*w - 1) // w is h - 1. Any other rest depends on how large w is.
        whole, rest = split_multiples(dividend, divisor)
        return whole + rest if rest in (0, -1) else SizeFunction("//", (dividend, divisor)).size
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if divisor < 0:
        return -dividend // -divisor

    # Multiples of the divisor move out: (4*h + w + 9) // 4 is h + 2 + (w + 1)//4.
    whole = _sum(
        (monomial, coefficient // divisor)
        for monomial, coefficient in _terms(dividend)
        if not monomial or coefficient % divisor == 0
    )
    rest = dividend - whole * divisor
    if not isinstance(rest, Size):
        return whole

    # The leading coefficient is made positive: (-h) // 2 is -((h + 1)//2).
    if rest.terms[0][1] < 0:
        return whole - _floor_divide(divisor - 1 - rest, divisor)

    # A factor that the divisor shares with every variable term cancels: (2*h + 1) // 4 is h//2.
    common = math.gcd(divisor, content(rest.without_constant))
    if common > 1:
        return whole + _floor_divide(_floor_divide(rest, common), divisor // common)

    # Nested quotients merge: (h//2 + 1) // 3 is (h + 2)//6.
    for monomial, coefficient in rest.terms:
        match monomial, coefficient:
            case (SizeFunction("//", (inner, int(inner_divisor))) as atom,), 1:
                merged = inner + (rest - atom.size) * inner_divisor
                return whole + _floor_divide(merged, inner_divisor * divisor)

    # Bounds may leave just one value: min(h, 7) // 8 is 0.
    samples_agree = len({sample // divisor for sample in rest.samples}) == 1
    if samples_agree and lower_bound(rest) // divisor == upper_bound(rest) // divisor:
        return whole + lower_bound(rest) // divisor
    return whole + SizeFunction("//", (rest, divisor)).size


def ceil_div(dividend: int, divisor: int) -> int:
    """Returns the quotient, rounded up."""
    if isinstance(divisor, Size):
        return cast(int, (dividend + divisor - 1) // divisor)
    return -(-dividend // divisor)


@lru_cache(maxsize=1 << 12, typed=True)
def _min_or_max(name: Literal["min", "max"], first: int, second: int) -> int:
    """Returns the minimum or maximum. A provable order decides it: min(h, h + 1) is h."""
    for low, high in ((first, second), (second, first)):
        if can_prove(low <= high):
            return low if name == "min" else high
    # Sorting makes min(8, h) and min(h, 8) the same atom.
    first, second = sorted((first, second), key=lambda size: (not is_dynamic(size), str(size)))
    return SizeFunction(name, (first, second)).size


def smaller(*sizes: int) -> int:
    """Returns the minimum of `sizes`. Python's `min` raises if their order depends on the call."""
    return reduce(partial(_min_or_max, "min"), sizes)


def larger(*sizes: int) -> int:
    """Returns the maximum of `sizes`. Python's `max` raises if their order depends on the call."""
    return reduce(partial(_min_or_max, "max"), sizes)


def holds(slack: int) -> int:
    """Returns the truth of `slack >= 0` as a size, which is 1 or 0."""
    return smaller(larger(slack + 1, 0), 1)


def distance(first: int, second: int) -> int:
    """Returns the absolute difference, whichever is larger in a call."""
    return larger(first - second, second - first)


def largest(sizes: Iterable[int]) -> int:
    """Returns the maximum of many sizes. Unlike `larger`, it tries no proofs, and so is quick."""
    distinct = dict.fromkeys(sizes)
    candidates = [size for size in distinct if is_dynamic(size)]
    fixed = [size for size in distinct if not is_dynamic(size)]
    if fixed:
        candidates.append(max(fixed))
    # The result is a balanced tree, since a long chain would be too deep to walk recursively.
    while len(candidates) > 1:
        pairs = zip(candidates[::2], candidates[1::2], strict=False)
        unpaired = candidates[-1:] if len(candidates) % 2 else []
        candidates = [SizeFunction("max", pair).size for pair in pairs] + unpaired
    return candidates[0]


def scaled(size: int, factor: float, dtype: Literal["float32", "float64"]) -> int:
    """Returns `floor(size * factor)` with the product rounded to `dtype`, as a resize computes it.

    That rounding can change the floor, so only a simple factor becomes integer arithmetic: h
    scaled by 1.5 is (3*h)//2, but scaled by 0.7 it stays `floor(float32(h) * 0.7)`.
    """
    if not isinstance(size, Size):
        return math.floor(float(np.array(size, dtype) * np.array(factor, dtype)))
    numerator, denominator = float(factor).as_integer_ratio()
    if numerator < _SMALL_NUMERATOR:
        return _floor_divide(size * numerator, denominator)
    return SizeFunction(dtype, (size, float(factor))).size


def apply_function(name: Any, first: int, second: Any) -> int:
    """Returns the simplified value of the `SizeFunction` called `name` at these arguments."""
    if name == "//":
        # A dynamic divisor is 0 when an array is empty. Generated code then divides by 1 too.
        divisor: int = second if is_dynamic(second) else max(second, 1)
        return first // divisor
    if name in ("min", "max"):
        return _min_or_max(name, first, second)
    return scaled(first, second, name)


# Comparisons


@frozen
class Constraint:
    """The inequality `slack >= 0`, which a comparison of sizes gives when it cannot prove it.

    `h >= 4` has the slack h - 4. An op's shape checks hand these on, for each call to check.
    """

    slack: int

    @property
    def can_hold(self) -> bool:
        """Whether some call may satisfy it. False is a proof that none does."""
        return max(sample_values(self.slack)) >= 0 or upper_bound(self.slack) >= 0

    def __bool__(self) -> bool:
        """Returns False if no call satisfies it, and otherwise raises."""
        if self.can_hold:
            raise UnsupportedError(f"this needs a fixed size, since {self} depends on the call")
        return False

    def __str__(self) -> str:
        constant = constant_of(self.slack)
        return f"{self.slack - constant} >= {-constant}"


@lru_cache(maxsize=1 << 12, typed=True)
def _non_negative(slack: int) -> bool | Constraint:
    """Returns the result of `slack >= 0`: a bool if it is fixed or proved, or else a constraint."""
    if not isinstance(slack, Size):
        return slack >= 0
    if min(slack.samples) >= 0 and lower_bound(slack) >= 0:
        return True
    return Constraint(slack)


def can_prove(comparison: object) -> bool:
    """Returns whether a comparison of sizes is known to hold in every call: `can_prove(a <= b)`.

    False means only that no proof was found, so it says nothing of the opposite comparison.
    """
    return not isinstance(comparison, Constraint) and bool(comparison)


# Bounds


def lower_bound(size: int) -> int:
    """Returns a plain int that the size is never below. No call need reach it."""
    if not isinstance(size, Size):
        return size
    return constant_of(size) - _best_upper_bound(-size.without_constant)


def upper_bound(size: int) -> int:
    """Returns a plain int that the size is never above. No call need reach it."""
    if not isinstance(size, Size):
        return size
    # Leaving out the constant lets h + 1 and h + 2 share an entry of the cache.
    return _best_upper_bound(size.without_constant) + constant_of(size)


def room_for(size: int) -> int:
    """Returns how many elements to allocate for a size: 8 for min(h, 8), but h for h.

    That is the upper bound, unless it exceeds `LARGE`.
    """
    bound = upper_bound(size)
    return bound if bound <= LARGE else size


@lru_cache(maxsize=1 << 13)
def _best_upper_bound(size: Size) -> int:
    return _tightest(_upper_bounds(size), max(size.samples))


def _tightest(upper_bounds: Iterator[int], sampled: int) -> int:
    """Returns the least of `upper_bounds`, but stops at one that a `sampled` value shows exact."""
    best = next(upper_bounds)
    while best > sampled and (bound := next(upper_bounds, None)) is not None:
        best = min(best, bound)
    return best


def _upper_bounds(size: Size) -> Iterator[int]:
    """Yields valid upper bounds, each found by eliminating the atom of the highest rank.

    Interval arithmetic alone would forget that the terms of h - 2*(h//2) are related. So the size
    is written as `factor*atom + rest`, and the atom is replaced by a bound in terms of atoms of
    lower rank, which can then cancel against `rest`.
    """
    atom = max(size.atoms, key=_rank)
    factor_terms = []
    rest_terms = []
    for monomial, coefficient in size.terms:
        cofactor = _divide_monomial(monomial, (atom,))
        if cofactor is None:
            rest_terms.append((monomial, coefficient))
        else:
            factor_terms.append((cofactor, coefficient))
    factor, rest = _sum(factor_terms), _sum(rest_terms)
    factor_low, factor_high = lower_bound(factor), upper_bound(factor)

    # Replacing the atom by a bound is sound only if the size moves one way as the atom grows.
    changes_sign = factor_low < 0 < factor_high
    is_linear = not (isinstance(factor, Size) and atom in factor.atoms)
    if is_linear and not changes_sign:
        is_rising = factor_high > 0
        match atom:
            case Symbol(_, _, lowest, limits):
                # If count has the limit h - start, then start + count - h is at most 0.
                for extreme in limits if is_rising else (lowest,):
                    yield upper_bound(factor * extreme + rest)
            case SizeFunction("//", (dividend, int(divisor))):
                # 2*(h//2) lies between h - 1 and h, so h - 2*(h//2) is at most 1.
                extreme = dividend if is_rising else dividend - (divisor - 1)
                yield upper_bound(factor * extreme + rest * divisor) // divisor
            case SizeFunction("min" | "max" as name, arguments):
                # min(h, 8) - h is min(0, 8 - h), and h - min(h, 8) is max(0, h - 8).
                combine = min if (name == "min") == is_rising else max
                yield combine(upper_bound(factor * argument + rest) for argument in arguments)

    # Interval arithmetic is always sound.
    corners = (end * scale for end in _interval(atom) for scale in (factor_low, factor_high))
    yield upper_bound(rest) + max(corners)


@lru_cache(maxsize=1 << 12)
def _interval(atom: SizeAtom) -> tuple[int, int]:
    """Returns a lower and an upper bound of one atom, as plain ints."""
    if isinstance(atom, Symbol):
        return atom.least, _tightest(map(upper_bound, atom.limits), max(atom.samples))
    # Every function is monotonic in each argument, so its extremes are at the corners.
    first, second = ((lower_bound(part), upper_bound(part)) for part in atom.parts)
    corners = [apply_function(atom.name, a, b) for a in first for b in second]
    return min(corners), max(corners)


# Substitution


def substitute(size: int, value: Callable[[Symbol], int]) -> int:
    """Returns the size with each symbol replaced by `value(symbol)`, and simplified again."""
    if not isinstance(size, Size):
        return size
    values: dict[SizeAtom, int] = {}
    for atom in size.atoms:
        if isinstance(atom, Symbol):
            values[atom] = value(atom)
        else:
            first, second = atom.parts
            values[atom] = apply_function(
                atom.name, substitute(first, value), substitute(second, value)
            )
    return sum(
        math.prod(map(values.__getitem__, monomial)) * coefficient
        for monomial, coefficient in size.terms
    )


def evaluator(dimensions: Mapping[str, int]) -> Callable[[int], int]:
    """Returns a function that evaluates a size, given the dimensions' values by name.

    A symbol with a definition takes that definition's value. Others that have no value stay.
    """
    defined: dict[Symbol, int] = {}

    def value(symbol: Symbol) -> int:
        if symbol.definition is None:
            return dimensions.get(symbol.name, symbol.size)
        if symbol not in defined:
            defined[symbol] = substitute(symbol.definition, value)
        return defined[symbol]

    return lambda size: substitute(size, value)
