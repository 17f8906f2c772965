"""Sizes that only a call knows, as polynomials that go wherever an int would.

    (h - 1) // 2 + 1    is    (h + 1)//2
    2 * h // 2 - h      is    0, a plain int

`==` and truth compare forms: a size is not 0 or 1 unless it always is. An order that depends on the
call gives a `Constraint`, which cannot steer an `if`. Code that needs an answer asks
`can_prove`, and code that only guesses at speed asks for the `size_hint`.
"""

from __future__ import annotations

import json
import keyword
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial, reduce
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.ir.frozen import cached_property, frozen

LONGEST_AXIS = 1 << 40
LARGE = 1 << 20  # where a size shows its sign, and its rank among others
TRIALS = 4

# A type checker takes a size for an int. At run time, `range` and NumPy must not.
if TYPE_CHECKING:
    Integer = int
else:
    Integer = object


@frozen
class Symbol:
    """A size that a call gives, that a loop's `Let` sets, or that stands for its `definition`."""

    name: str
    typical: int = 1
    least: int = 0
    limits: tuple[int, ...] = (LONGEST_AXIS,)  # it is at most each of these
    definition: int | None = None

    @property
    def parts(self) -> tuple[int, ...]:
        return self.limits

    @cached_property
    def size(self) -> int:
        return Size((((self,), 1),))

    @cached_property
    def trials(self) -> tuple[int, ...]:
        if self.limits == (LONGEST_AXIS,):
            return self.typical, self.typical + 1, 64 * self.typical + 1, 7 * self.typical + 3
        _, near, far, other = map(min, zip(*map(trials, self.limits), strict=True))
        return self.least, near, far if self.least else 0, (other + self.least) // 2

    def __str__(self) -> str:
        is_word = self.name.isidentifier() and not keyword.iskeyword(self.name)
        return self.name if is_word and self.name not in ("inf", "nan") else json.dumps(self.name)


@frozen
class Function:
    """Build one with `//`, `smaller`, `larger` or `scaled`. A divisor is taken to be positive."""

    name: Literal["//", "min", "max", "float32", "float64"]
    parts: tuple[int, Any]

    @cached_property
    def size(self) -> int:
        return Size((((self,), 1),))

    @cached_property
    def typical(self) -> int:
        return apply_function(self.name, *map(size_hint, self.parts))

    @cached_property
    def trials(self) -> tuple[int, ...]:
        return tuple(map(partial(apply_function, self.name), *map(trials, self.parts)))

    def __str__(self) -> str:
        if self.name == "//":
            return "//".join(str(x) if _is_word(x) else f"({x})" for x in self.parts)
        if self.name in ("min", "max"):
            return "{}({}, {})".format(self.name, *self.parts)
        return "floor({}({}) * {!r})".format(self.name, *self.parts)


Atom = Symbol | Function
Product = tuple[Atom, ...]


@lru_cache(maxsize=1 << 12)
def _rank(atom: Atom) -> tuple[int, str]:
    """An atom comes after those that it is made of, or bounded by."""
    inner = (a for part in atom.parts if isinstance(part, Size) for a in part.atoms)
    return 1 + max((_rank(a)[0] for a in inner), default=0), str(atom)


@lru_cache(maxsize=1 << 12)
def _order(product: Product) -> tuple[int, list[tuple[int, str]]]:
    return -len(product), list(map(_rank, product))


def _is_word(size: int) -> bool:
    return not isinstance(size, Size) or size.symbol is not None


@frozen
class Size(Integer):
    """A sum of products of atoms, each times an integer. The constant, if any, comes last."""

    terms: tuple[tuple[Product, int], ...]

    __array_ufunc__ = None

    @cached_property
    def varying(self) -> Size:
        return self if self.terms[-1][0] else Size(self.terms[:-1])

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        return frozenset(atom for product, _ in self.terms for atom in product)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        inner = (x for atom in self.atoms if isinstance(atom, Function) for x in atom.parts)
        own = frozenset(atom for atom in self.atoms if isinstance(atom, Symbol))
        return own.union(*(x.symbols for x in inner if isinstance(x, Size)))

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if the size is nothing else."""
        match self.terms:
            case (((Symbol() as symbol,), 1),):
                return symbol
        return None

    @cached_property
    def typical(self) -> int:
        return sum(math.prod([a.typical for a in product]) * f for product, f in self.terms)

    @cached_property
    def trials(self) -> tuple[int, ...]:
        return tuple(
            sum([math.prod([a.trials[n] for a in product]) * f for product, f in self.terms])
            for n in range(TRIALS)
        )

    @cached_property
    def when_large(self) -> int:
        return substitute(self, lambda s: LARGE if s == Symbol(s.name, s.typical) else s.typical)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, _SIZES):
            return NotImplemented
        return _add(self, other) if other else self

    def __sub__(self, other: Any) -> Any:
        return _add(self, -other) if isinstance(other, _SIZES) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other if isinstance(other, _SIZES) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, _SIZES):
            return NotImplemented
        return self if type(other) is int and other == 1 else _multiply(self, other)

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __abs__(self) -> int:
        """Of a stride, whose sign is the same in every call."""
        return -self if self.when_large < 0 else self

    def __floordiv__(self, other: Any) -> Any:
        return _floor(self, other) if isinstance(other, _SIZES) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor(other, self) if isinstance(other, _SIZES) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __ge__(self, other: Any) -> Any:
        return claim(self - other) if isinstance(other, _SIZES) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return claim(other - self) if isinstance(other, _SIZES) else NotImplemented

    def __gt__(self, other: Any) -> Any:
        return claim(self - other - 1) if isinstance(other, _SIZES) else NotImplemented

    def __lt__(self, other: Any) -> Any:
        return claim(other - self - 1) if isinstance(other, _SIZES) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __index__(self) -> int:
        raise UnsupportedError(f"this needs a fixed size, and {self} is open")

    def __repr__(self) -> str:
        return self.text

    @cached_property
    def text(self) -> str:
        text = ""
        for product, factor in sorted(self.terms, key=lambda term: term[1] < 0):
            is_alone = len(product) == 1 and (factor == 1 or (factor == -1 and bool(text)))
            names = [f"({a})" if a.name == "//" and not is_alone else str(a) for a in product]
            names[:0] = [str(abs(factor))] * (abs(factor) != 1 or not product)
            text += f" {'-' if factor < 0 else '+'} {'*'.join(names)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


_SIZES: Any = int, Size, Integral


@frozen
class Constraint:
    """That `slack` is not negative, which is not so in every call as far as anyone can tell."""

    slack: int

    @property
    def can_hold(self) -> bool:
        return max(trials(self.slack)) >= 0 or upper_bound(self.slack) >= 0

    def __bool__(self) -> bool:
        if self.can_hold:
            raise UnsupportedError(f"this needs a fixed size, since {self} depends on the call")
        return False

    def __str__(self) -> str:
        return f"{self.slack - (rest := constant_of(self.slack))} >= {-rest}"


def claim(slack: int) -> Any:
    if not isinstance(slack, Size):
        return slack >= 0
    return (min(slack.trials) >= 0 and least(slack) >= 0) or Constraint(slack)


def can_prove(answer: object) -> bool:
    return not isinstance(answer, Constraint) and bool(answer)


def is_dynamic(*sizes: object) -> bool:
    return Size in map(type, sizes)


def size_hint(size: int) -> int:
    return size.typical if isinstance(size, Size) else size


def trials(size: int) -> tuple[int, ...]:
    """Its values in a few made-up calls. They refute most claims, far sooner than a proof fails."""
    return size.trials if isinstance(size, Size) else (size,) * TRIALS


def constant_of(size: int) -> int:
    if not isinstance(size, Size):
        return size
    return 0 if size.terms[-1][0] else size.terms[-1][1]


def content(size: int) -> int:
    """The largest integer that visibly divides it."""
    return math.gcd(*(factor for _, factor in size.terms)) if isinstance(size, Size) else size


def _terms(size: int) -> tuple[tuple[Product, int], ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _sum(terms: Iterable[tuple[Product, int]]) -> int:
    factors: dict[Product, int] = {}
    for product, factor in terms:
        factors[product] = factors.get(product, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    kept.sort(key=lambda term: _order(term[0]))
    return Size(tuple(kept)) if kept and kept[0][0] else factors.get((), 0)


@lru_cache(maxsize=1 << 13)
def _add(first: Size, second: int) -> int:
    if not isinstance(second, Size):
        constant = constant_of(first) + int(second)
        return Size(first.varying.terms + (((), constant),) * bool(constant))
    return _sum(_terms(first) + _terms(second))


@lru_cache(maxsize=1 << 13)
def _multiply(first: Size, second: int) -> int:
    if not isinstance(second, Size):
        return Size(tuple((p, f * int(second)) for p, f in first.terms)) if second else 0
    pairs = ((a + b, f * g) for a, f in _terms(first) for b, g in _terms(second))
    return _sum((tuple(sorted(product, key=_rank)), factor) for product, factor in pairs)


def _without(product: Product, atoms: Product) -> Product | None:
    rest = list(product)
    for atom in atoms:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def multiples(dividend: int, divisor: int) -> tuple[int, int]:
    """A quotient and a remainder. For an open divisor, only its visible multiples are taken out."""
    if not isinstance(divisor, Size):
        return divmod(dividend, divisor)
    (leading, unit), quotient = divisor.terms[0], 0
    while True:
        rests = ((_without(product, leading), factor) for product, factor in _terms(dividend))
        found = [(rest, f // unit) for rest, f in rests if rest is not None and f % unit == 0]
        if not found:
            return quotient, dividend
        quotient, dividend = quotient + _sum(found[:1]), dividend - _sum(found[:1]) * divisor


@lru_cache(maxsize=1 << 12)
def _floor(dividend: int, divisor: int) -> int:
    if isinstance(divisor, Size):
        whole, rest = multiples(dividend, divisor)
        return whole + rest if rest in (0, -1) else Function("//", (dividend, divisor)).size
    if divisor <= 0:
        return -dividend // -divisor if divisor else 1 // divisor
    whole = _sum((p, f // divisor) for p, f in _terms(dividend) if not p or f % divisor == 0)
    rest = dividend - whole * divisor
    if not isinstance(rest, Size):
        return whole
    if rest.terms[0][1] < 0:
        return whole - _floor(divisor - 1 - rest, divisor)
    if (common := math.gcd(divisor, content(rest - constant_of(rest)))) > 1:
        return whole + _floor(_floor(rest, common), divisor // common)
    for product, factor in rest.terms:
        match product, factor:
            case (Function("//", (inner, int(by))) as atom,), 1:
                return whole + _floor(inner + (rest - atom.size) * by, by * divisor)
    is_steady = len({trial // divisor for trial in trials(rest)}) == 1
    if is_steady and least(rest) // divisor == upper_bound(rest) // divisor:
        return whole + least(rest) // divisor
    return whole + Function("//", (rest, divisor)).size


def _extreme(name: Literal["min", "max"], first: int, second: int) -> int:
    for low, high in ((first, second), (second, first)):
        if can_prove(low <= high):
            return low if name == "min" else high
    first, second = sorted((first, second), key=lambda size: (not is_dynamic(size), str(size)))
    return Function(name, (first, second)).size


def smaller(*sizes: int) -> int:
    return reduce(lambda first, second: _extreme("min", first, second), sizes)


def larger(*sizes: int) -> int:
    return reduce(lambda first, second: _extreme("max", first, second), sizes)


def distance(first: int, second: int) -> int:
    return larger(first - second, second - first)


def largest(sizes: Iterable[int]) -> int:
    """`larger`, with no time spent on proving any away."""
    found = dict.fromkeys(sizes)
    fixed = [size for size in found if not is_dynamic(size)]
    kept = [*filter(is_dynamic, found), *([max(fixed)] if fixed else [])]
    while len(kept) > 1:  # in pairs, since a long chain would be too deep to walk
        pairs = zip(kept[::2], kept[1::2], strict=False)
        kept = [Function("max", pair).size for pair in pairs] + kept[len(kept) // 2 * 2 :]
    return kept[0]


def scaled(size: int, factor: float, dtype: Literal["float32", "float64"]) -> int:
    """The floor of a product in floating point, whose rounding can differ from a fraction's."""
    if not isinstance(size, Size):
        return math.floor(float(np.array(size, dtype) * np.array(factor, dtype)))
    numerator, denominator = float(factor).as_integer_ratio()
    if numerator < 1 << 10:
        return _floor(size * numerator, denominator)
    return Function(dtype, (size, float(factor))).size


def apply_function(name: Any, first: int, second: Any) -> int:
    if name == "//":
        divisor: int = second if is_dynamic(second) else max(second, 1)
        return first // divisor
    if name not in ("min", "max"):
        return scaled(first, second, name)
    return _extreme(name, first, second)


def substitute(size: int, value: Callable[[Symbol], int]) -> int:
    if not isinstance(size, Size):
        return size
    values = {
        atom: value(atom)
        if isinstance(atom, Symbol)
        else apply_function(atom.name, *(substitute(part, value) for part in atom.parts))
        for atom in size.atoms
    }
    return sum(math.prod(map(values.__getitem__, product)) * f for product, f in size.terms)


def evaluator(given: Mapping[str, int]) -> Callable[[int], int]:
    """Gives a size's value in a call with these sizes. Symbols that it lacks stay."""
    known: dict[Symbol, int] = {}

    def value(symbol: Symbol) -> int:
        if symbol.definition is None:
            return given.get(symbol.name, symbol.size)
        if symbol not in known:
            known[symbol] = substitute(symbol.definition, value)
        return known[symbol]

    return lambda size: substitute(size, value)


def least(size: int) -> int:
    return -upper_bound(-size)


def upper_bound(size: int) -> int:
    return _most(size.varying) + constant_of(size) if isinstance(size, Size) else size


def room_for(size: int) -> int:
    """The most that it can be if that is a modest number, and else itself."""
    return upper_bound(size) if upper_bound(size) <= LARGE else size


@lru_cache(maxsize=1 << 12)
def _range(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.least, _lowest(map(upper_bound, atom.limits), max(atom.trials))
    first, second = ((least(part), upper_bound(part)) for part in atom.parts)
    corners = [apply_function(atom.name, a, b) for a in first for b in second]
    return min(corners), max(corners)


def _lowest(bounds: Iterator[int], reached: int) -> int:
    """No bound can be below a value that is `reached`, so the search ends there."""
    best = next(bounds)
    while best > reached and (bound := next(bounds, None)) is not None:
        best = min(best, bound)
    return best


@lru_cache(maxsize=1 << 13)
def _most(size: Size) -> int:
    return _lowest(_upper_bounds(size), max(size.trials))


def _upper_bounds(size: Size) -> Iterator[int]:
    """Bounds the last atom by its parts, so that they cancel: h - 2*(h//2) is at most 1."""
    atom = max(size.atoms, key=_rank)
    terms = [(_without(product, (atom,)), product, f) for product, f in size.terms]
    factor = _sum((others, f) for others, _, f in terms if others is not None)
    rest = _sum((product, f) for others, product, f in terms if others is None)
    low, high = least(factor), upper_bound(factor)
    is_monotonic = not (low < 0 < high or (isinstance(factor, Size) and atom in factor.atoms))
    match atom if is_monotonic else None:
        case Symbol(_, _, lowest, limits):
            yield from (upper_bound(factor * x + rest) for x in (limits if high > 0 else [lowest]))
        case Function("//", (dividend, int(by))):
            yield upper_bound(factor * (dividend - (by - 1) * (high <= 0)) + rest * by) // by
        case Function("min" | "max" as name, parts):
            either = min if (name == "min") == (high > 0) else max
            yield either(upper_bound(factor * part + rest) for part in parts)
    yield upper_bound(rest) + max(a * f for a in _range(atom) for f in (low, high))
