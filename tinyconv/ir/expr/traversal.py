"""Walks over expressions, and rebuilds them with some parts changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from tinyconv.ir.expr.nodes import (
    Apply,
    Const,
    Convert,
    Dot,
    Expr,
    IndirectLoad,
    Load,
    ReduceLanes,
    Select,
    Shuffle,
)
from tinyconv.ir.index import Condition, Index, IndexLike, Var, conjoin


def map_children(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuilds a node with `change` applied to each of its direct children."""
    match expr:  # The common cases bind no names, since that would take longer than their work.
        case Apply():
            return Apply(expr.function, tuple(map(change, expr.arguments)))
        case Const() | Load():
            return expr
        case Select():
            return Select(expr.guard, change(expr.then), change(expr.otherwise))
        case Convert(Expr() as source, dtype):
            return Convert(change(source), dtype)
        case Shuffle(sources, picks):
            return Shuffle(tuple(map(change, sources)), picks)
        case ReduceLanes(combine, source):
            return ReduceLanes(combine, change(source))
        case Dot(instruction, x, weight):
            return Dot(instruction, change(x), change(weight))
        case IndirectLoad(_, indices):
            return replace(
                expr, indices=tuple(change(i) if isinstance(i, Expr) else i for i in indices)
            )
    return expr


def map_loads(expr: Expr, change: Callable[[Load], Expr]) -> Expr:
    """Rebuilds an expression with `change` applied to each of its loads."""
    if isinstance(expr, Load):
        return change(expr)
    return map_children(expr, lambda child: map_loads(child, change))


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    """Rebuilds an expression with `new` in the place of each occurrence of `old`."""
    return new if expr == old else map_children(expr, lambda child: replaced(child, old, new))


def rewrite_indices(
    expr: Expr, values: Mapping[Var, IndexLike], retest: Callable[[Condition], Condition]
) -> Expr:
    """Substitutes `values` in every index, and passes each condition through `retest`.

    A select whose guard is then decided gives way to its chosen side.
    """
    match expr:
        case Load():
            return expr.at(values)
        case Apply():
            arguments = [rewrite_indices(x, values, retest) for x in expr.arguments]
            return Apply(expr.function, tuple(arguments))
        case Const():
            return expr
    visit = partial(rewrite_indices, values=values, retest=retest)
    match expr:
        case Select():
            guard = conjoin(map(retest, expr.guard))
            if guard is None:  # It never holds.
                return visit(expr.otherwise)
            if not guard:
                return visit(expr.then)
            return Select(guard, visit(expr.then), visit(expr.otherwise))
        case Convert(Index() as source, dtype):
            return Convert(source.substitute(values), dtype)
        case IndirectLoad(_, indices):
            at = (visit(i) if isinstance(i, Expr) else i.substitute(values) for i in indices)
            return replace(expr, indices=tuple(at))
    return map_children(expr, visit)


def substitute(expr: Expr, values: Mapping[Var, IndexLike]) -> Expr:
    """Replaces variables by indices, in loads and in guards alike."""
    if expr.variables.isdisjoint(values):
        return expr
    return rewrite_indices(expr, values, lambda condition: condition.substitute(values))


def subexpressions(expr: Expr) -> list[Expr]:
    """Lists the expression and all its parts, outer ones first and then from left to right."""
    found, pending = [], [expr]
    while pending:
        expr = pending.pop()
        found.append(expr)
        if type(expr) is Apply:
            pending += expr.arguments[::-1]
        elif type(expr) is not Load:
            pending += expr.children[::-1]
    return found


def loads(expr: Expr) -> list[Load]:
    """Lists the expression's loads, with repeats."""
    return [part for part in subexpressions(expr) if isinstance(part, Load)]


def gathers(expr: Expr) -> list[IndirectLoad]:
    """Lists the expression's indirect loads, with repeats."""
    return [part for part in subexpressions(expr) if isinstance(part, IndirectLoad)]


def all_reads(expr: Expr) -> list[Load]:
    """Lists the expression's loads, and then the origin of each indirect one."""
    parts = subexpressions(expr)
    origins = [part.origin for part in parts if isinstance(part, IndirectLoad)]
    return [part for part in parts if isinstance(part, Load)] + origins


def unconditional(expr: Expr) -> Iterator[Expr]:
    """Yields the parts that are evaluated whatever the guards say, outer ones first."""
    yield expr
    if not isinstance(expr, Select):
        for child in expr.children:
            yield from unconditional(child)
