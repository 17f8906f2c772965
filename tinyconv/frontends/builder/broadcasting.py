"""Lets a dynamic size of 1 broadcast, by repeating it in an `Expand` ahead of the op that needs it.

    (n, 4) + (m, 4)    ->    expand(x, (j, 4), stretched=(0,)) + expand(y, (j, 4), stretched=(0,))

Such an axis is read with a stride that is 0 in the calls where its size is 1. That keeps its
producer from fusing with the op. So two sizes that are only one size written in two ways, as h and
2*(h//2) are at a skip connection, must simply be equal, which every op checks for itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

from tinyconv.frontends.builder.graph import BuildStep, Value
from tinyconv.ir import ops
from tinyconv.ir.ops.elementwise import broadcast_shape
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import (
    LARGE,
    Constraint,
    Size,
    SizeFunction,
    can_prove,
    constant_of,
    content,
    is_dynamic,
    larger,
    smaller,
    substitute,
    upper_bound,
)
from tinyconv.ir.types import Shape

CLOSE = 64  # Two forms of one size differ by less than this part of it, once it is large.
# A joint size takes in no more, so that proofs stay quick. Any other must be 1 or equal to it.
MOST_SOURCES = 6

SizeTest = Callable[[int, int], bool]


def _may_be_equal(first: int, second: int) -> bool:
    tests = equal(first, second)
    return all(test.can_hold if isinstance(test, Constraint) else test for test in tests)


def _where_all_are(size: int, number: int) -> int:
    return substitute(size, lambda _: number)


@lru_cache(maxsize=1 << 10)
def is_one_size(first: int, second: int) -> bool:
    """Tells whether two sizes depend on the same symbols, and are equal in ordinary calls.

    Either they grow alike, or they agree until one meets a limit, as t and min(t, 512) do.
    """
    if not (isinstance(first, Size) and isinstance(second, Size)):
        return first == second
    if first.symbols != second.symbols:
        return False
    for power in range(1, LARGE.bit_length()):
        one, other = _where_all_are(first, 1 << power), _where_all_are(second, 1 << power)
        if one == other > 1:
            return True
    return abs(one - other) * CLOSE <= one and _may_be_equal(first, second)


_must_be_equal: ContextVar[SizeTest] = ContextVar("must_be_equal", default=is_one_size)


@contextmanager
def taking_as_equal(test: SizeTest) -> Iterator[None]:
    """Puts another test in the place of `is_one_size`, for an importer that knows more."""
    token = _must_be_equal.set(test)
    try:
        yield
    finally:
        _must_be_equal.reset(token)


def _is_repeated(size: int) -> bool:
    """Tells whether every op broadcasts this size unaided, as it does 1 and that of `x[:1]`."""
    return upper_bound(size) == 1


def _may_be_one(size: int) -> bool:
    """Tells whether a dynamic size is 1 in some calls and more in others."""
    if not is_dynamic(size) or _is_repeated(size):
        return False
    offset = constant_of(size)
    return (1 - offset) % content(size - offset) == 0 and _may_be_equal(size, 1)


def stretches(size: int, to: int) -> bool:
    """Tells whether an axis of `size` is to be repeated to the length `to`, whenever it is 1."""
    return to not in (1, size) and _may_be_one(size) and not _must_be_equal.get()(size, to)


def _any_of(sizes: set[int]) -> int:
    """Returns the size to which these broadcast, if any may be 1. Beside 0, a 1 gives 0.

    It is flat, since the time for a proof would grow fourfold with each level of nesting.
    """
    *others, last = sorted(sizes, key=str)
    return larger(*others, last) * smaller(*others, 1) * smaller(last, 1)


def _arguments_of_max(size: int) -> set[int]:
    """Takes apart the nested maxima of dynamic sizes."""
    for atom in size.atoms if isinstance(size, Size) else ():
        is_max = isinstance(atom, SizeFunction) and atom.name == "max"
        if is_max and atom.size == size and all(map(is_dynamic, atom.parts)):
            return set().union(*map(_arguments_of_max, atom.parts))
    return {size}


def _sources(size: int) -> set[int]:
    """Returns the sizes that have been broadcast to this one, or else just itself."""
    for atom in size.atoms if isinstance(size, Size) else ():
        if len(found := _arguments_of_max(atom.size)) > 1 and _any_of(found) == size:
            return found
    return {size}


def joint_size(first: int, second: int) -> int | None:
    """Returns the size of a broadcast along one axis, or None if neither size is stretched.

    It is one of the two wherever that is right, which keeps the sizes after it simple.
    """
    if _is_repeated(first) or _is_repeated(second):
        return None
    pairs = [(size, to) for size, to in ((first, second), (second, first)) if stretches(size, to)]
    for size, to in pairs:
        if len(pairs) == 1 or can_prove(size <= to) or _sources(size) <= _sources(to):
            return to
    if not pairs:
        return None
    sources = _sources(first) | _sources(second)
    if len(sources) > MOST_SOURCES:
        return max(first, second, key=lambda size: len(_sources(size)))
    return _any_of(sources)


def _joint_sizes(shapes: Sequence[Shape]) -> dict[int, int]:
    """Returns the result's size for each axis that is stretched, which counts from the end."""
    sizes = {}
    for axis in range(-max(map(len, shapes)), 0):
        found = [shape[axis] for shape in shapes if len(shape) >= -axis]
        result, *others = [size for size in found if not _is_repeated(size)] or [1]
        for size in others:
            if (joint := joint_size(result, size)) is not None:
                result = sizes[axis] = joint
    return sizes


def _with_sizes(shape: Shape, sizes: dict[int, int]) -> Shape:
    axes = enumerate(shape, -len(shape))
    return tuple(n if _is_repeated(n) else sizes.get(axis, n) for axis, n in axes)


def joint_shape(*shapes: Shape) -> Shape:
    """Returns the shape to which these broadcast. `expand_op` checks that each one does."""
    sizes = _joint_sizes(shapes)
    return broadcast_shape(*(_with_sizes(shape, sizes) for shape in shapes))


def expand_op(shape: Shape, to: Shape) -> ops.Expand:
    """Returns the op that broadcasts a value of `shape` to the shape `to`."""
    pairs = enumerate(zip(shape, to[len(to) - len(shape) :], strict=True), len(to) - len(shape))
    return ops.Expand(to, tuple(axis for axis, pair in pairs if stretches(*pair)))


def stretched(step: BuildStep, values: Sequence[Value], core: int = 0) -> list[Value]:
    """Expands the dynamic axes that broadcasting may repeat. The last `core` axes take no part."""
    batches = [x.shape[: x.ndim - core] for x in values]
    if not any(is_dynamic(*batch) for batch in batches):
        return list(values)
    sizes = _joint_sizes(batches)
    results = []
    for x, batch in zip(values, batches, strict=True):
        shape = _with_sizes(batch, sizes) + x.shape[len(batch) :]
        if shape != x.shape:
            x = step.add(expand_op(x.shape, shape), x, part="stretched")
        results.append(x)
    return results
