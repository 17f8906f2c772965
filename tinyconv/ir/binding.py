"""Substitutes numbers, or other sizes, for the dynamic sizes in any piece of IR.

    %y: f32[n, 8, (w + 1)//2]    with n=1, w=7    ->    %y: f32[1, 8, 4]

Whatever needs numbers (NumPy, torch, a cost model) works on such a specialised copy. The walk is
generic: it enters tuples and dataclasses, which is what the IR is made of, but no list or dict.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import is_
from typing import Any, TypeVar

from tinyconv.ir.expr import Buffer, Select, select
from tinyconv.ir.frozen import INTERNED_TYPES
from tinyconv.ir.index import Atom, Condition, Division, Index, Lookup, Var, index, linear, lookup
from tinyconv.ir.sizes import Size, Symbol, evaluator, size_hint
from tinyconv.ir.tables import Ratio, ratio
from tinyconv.ir.types import Span, TensorType, span

T = TypeVar("T")
_LEAF_TYPES = frozenset([int, str, bool, float, type(None)])  # skipped without a call, for speed


def bind(ir: T, sizes: Mapping[str, int]) -> T:
    """Returns `ir` with the dimensions named in `sizes` replaced. The others stay dynamic."""
    return map_sizes(ir, evaluator(sizes)) if sizes else ir


def at_size_hints(ir: T) -> T:
    """Returns `ir` with each dynamic size replaced by its hint, to plan on but not to run.

    An extent that is empty at the hints becomes 1, since other calls need a plan for that part.
    """
    return map_sizes(ir, size_hint, _resimplify_nonempty)


def symbols_in(ir: object) -> list[Symbol]:
    """Returns the symbols that the sizes in `ir` use, sorted by name."""
    return sorted(_symbols(ir), key=str)


def names_in(ir: object) -> frozenset[str]:
    """Returns the names of the symbols that the sizes in `ir` use."""
    return frozenset(symbol.name for symbol in _symbols(ir))


def _symbols(ir: object) -> set[Symbol]:
    found: set[Symbol] = set()
    seen: set[int] = set()
    parts: list[Any] = [ir]
    for part in parts:  # The list grows as it is read.
        kind: Any = type(part)
        if kind is tuple:
            parts += part
        elif kind in _LEAF_TYPES:
            continue
        elif kind is Size:
            found |= part.symbols
        elif kind in INTERNED_TYPES:
            found |= _symbols_of_interned(part)
        elif id(part) not in seen:
            seen.add(id(part))
            parts += [getattr(part, name) for name in _fields_with_sizes(kind)]
    return found


@lru_cache(maxsize=1 << 9)
def _fields_with_sizes(kind: type) -> tuple[str, ...]:
    """Names the fields of a class in which the walks look for sizes."""
    return () if hasattr(kind, "has_no_sizes") else tuple(getattr(kind, "__dataclass_fields__", ()))


@lru_cache(maxsize=1 << 13)
def _symbols_of_interned(node: object) -> frozenset[Symbol]:
    kind: Any = type(node)
    return frozenset(_symbols(tuple([getattr(node, name) for name in _fields_with_sizes(kind)])))


def _resimplify_atom(atom: Atom) -> Index:
    if isinstance(atom, Division):
        return atom.dividend % atom.divisor if atom.remainder else atom.dividend // atom.divisor
    if isinstance(atom, Lookup):
        return lookup(atom.table, atom.position)
    return index(atom)


def _resimplify(node: Any) -> Any:
    """Builds a node again with its simplifying constructor, which `dataclasses.replace` skips.

    With numbers in place more may fold: i // w is 0 once w is 8 and i < 8.
    """
    match node:
        case Index(terms, constant):
            return linear([(_resimplify_atom(atom), factor) for atom, factor in terms], constant)
        case Condition(slack):
            return Condition.of(slack)
        case Select(guard, then, otherwise):
            return select(guard, then, otherwise)
        case Ratio(numerator, denominator, dtype):
            return ratio(numerator, denominator, dtype)
        case Span(start, step, count):
            return span(start, step, count)
    return node


def _resimplify_nonempty(node: Any) -> Any:
    """Does what `_resimplify` does, and raises every extent to at least 1."""
    if isinstance(node, Var) and node.extent < 1:
        return replace(node, extent=1)
    if isinstance(node, Buffer | TensorType) and min(node.shape, default=1) < 1:
        return replace(node, shape=tuple(max(size, 1) for size in node.shape))
    return _resimplify(node)


def map_sizes(
    ir: T, change: Callable[[Size], int], finish: Callable[[Any], Any] = _resimplify
) -> T:
    """Returns `ir` with each dynamic size replaced by `change(size)`.

    Each dataclass that changed then goes through `finish`, innermost first. Parts that did not
    change stay the very same objects, and parts that were shared stay shared.
    """
    result: T = _SizeMapper(change, finish).visit(ir)
    return result


class _SizeMapper:
    """Does the work of `map_sizes`. A recursive closure would keep the IR until a collection."""

    def __init__(self, change: Callable[[Size], int], finish: Callable[[Any], Any]) -> None:
        self.change, self.finish = change, finish
        self.rewritten: dict[int, Any] = {}  # by the id of the old node

    def visit(self, old: Any) -> Any:
        kind: Any = type(old)
        if kind in _LEAF_TYPES:
            return old
        if kind is Size:
            return self.change(old)
        if kind is tuple:
            items = tuple(map(self.visit, old))
            return old if all(map(is_, old, items)) else items
        if kind in INTERNED_TYPES and not _symbols_of_interned(old):
            return old
        if id(old) not in self.rewritten:
            changes = {}
            for name in _fields_with_sizes(kind):
                value = getattr(old, name)
                new_value = self.visit(value)
                if new_value is not value:
                    changes[name] = new_value
            self.rewritten[id(old)] = self.finish(replace(old, **changes)) if changes else old
        return self.rewritten[id(old)]


def sizes_in(declared: Iterable[Sequence[int]], shapes: Iterable[Sequence[int]]) -> dict[str, int]:
    """Reads each dynamic size from the first axis that was declared to have it."""
    sizes: dict[str, int] = {}
    for symbolic_shape, shape in zip(declared, shapes, strict=True):
        for size, extent in zip(symbolic_shape, shape, strict=False):
            if isinstance(size, Size) and size.symbol:
                sizes.setdefault(size.symbol.name, extent)
    return sizes
