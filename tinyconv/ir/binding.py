"""Puts numbers, or other sizes, in the place of the open sizes in any piece of IR.

    %y: f32[n, 8, (w + 1)//2]    with n=1, w=7    ->    %y: f32[1, 8, 4]

So whatever needs numbers (NumPy, torch, a cost model) works on a fixed twin.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tinyconv.ir.expr import Buffer, Select, select
from tinyconv.ir.index import Condition, Division, Index, Lookup, Var, index, linear, lookup
from tinyconv.ir.sizes import Size, Symbol, evaluator, size_hint
from tinyconv.ir.tables import Ratio, ratio
from tinyconv.ir.types import Span, TensorType, span

T = TypeVar("T")
PLAIN = frozenset([int, str, bool, float, type(None)])


def _as_index(atom: Var | Division | Lookup) -> Index:
    if isinstance(atom, Division):
        return divmod(atom.dividend, atom.divisor)[atom.remainder]
    return lookup(atom.table, atom.position) if isinstance(atom, Lookup) else index(atom)


def _simplified(thing: Any) -> Any:
    match thing:
        case Index(terms, constant):
            return linear([(_as_index(atom), factor) for atom, factor in terms], constant)
        case Condition(slack):
            return Condition.of(slack)
        case Select(guard, then, otherwise):
            return select(guard, then, otherwise)
        case Ratio(numerator, denominator, dtype):
            return ratio(numerator, denominator, dtype)
        case Span(start, step, count):
            return span(start, step, count)
    return thing


def _filled(thing: Any) -> Any:
    if isinstance(thing, Var) and thing.extent < 1:
        return replace(thing, extent=1)
    if isinstance(thing, Buffer | TensorType) and min(thing.shape, default=1) < 1:
        return replace(thing, shape=tuple(max(size, 1) for size in thing.shape))
    return _simplified(thing)


def map_sizes(
    thing: T, change: Callable[[Size], int], finish: Callable[[Any], Any] = _simplified
) -> T:
    """Parts without a size stay the very same objects."""
    done: dict[int, Any] = {}

    def visit(old: Any) -> Any:
        if type(old) is Size:
            return change(old)
        if type(old) is tuple:
            new = tuple(map(visit, old))
            return old if all(a is b for a, b in zip(old, new, strict=True)) else new
        if not hasattr(type(old), "__dataclass_fields__"):
            return old
        if id(old) not in done:
            own = [(k, getattr(old, k)) for k in old.__dataclass_fields__]
            changed = {k: x for k, v in own if type(v) not in PLAIN and (x := visit(v)) is not v}
            done[id(old)] = finish(replace(old, **changed)) if changed else old
        return done[id(old)]

    result: T = visit(thing)
    return result


def bind(thing: T, sizes: Mapping[str, int]) -> T:
    return map_sizes(thing, evaluator(sizes)) if sizes else thing


def at_size_hints(thing: T) -> T:
    """To plan on. A part that only other sizes need, such as a phase, gets one cell."""
    return map_sizes(thing, size_hint, _filled)


def symbols_in(thing: object) -> list[Symbol]:
    found: set[Symbol] = set()

    def note(size: Size) -> int:
        found.update(size.symbols)
        return size

    map_sizes(thing, note)
    return sorted(found, key=str)
