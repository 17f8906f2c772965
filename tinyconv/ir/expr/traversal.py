"""Walks over expressions, and rebuilds them with some parts changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tinyconv.ir.expr.nodes import (
    Apply,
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
    match expr:
        case Apply(function, arguments):
            return Apply(function, tuple(map(change, arguments)))
        case Select(guard, then, otherwise):
            return Select(guard, change(then), change(otherwise))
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

    def visit(expr: Expr) -> Expr:
        match expr:
            case Load():
                return expr.at(values)
            case Convert(Index() as source, dtype):
                return Convert(source.substitute(values), dtype)
            case IndirectLoad(_, indices):
                at = (visit(i) if isinstance(i, Expr) else i.substitute(values) for i in indices)
                return replace(expr, indices=tuple(at))
            case Select(conditions, then, otherwise):
                guard = conjoin(map(retest, conditions))
                if guard is None:  # It never holds.
                    return visit(otherwise)
                if not guard:
                    return visit(then)
                return Select(guard, visit(then), visit(otherwise))
        return map_children(expr, visit)

    return visit(expr)


def substitute(expr: Expr, values: Mapping[Var, IndexLike]) -> Expr:
    """Replaces variables by indices, in loads and in guards alike."""
    if expr.variables.isdisjoint(values):
        return expr
    return rewrite_indices(expr, values, lambda condition: condition.substitute(values))


def subexpressions(expr: Expr) -> Iterator[Expr]:
    """Yields the expression and all its parts, outer ones first and then from left to right."""
    pending = [expr]
    while pending:
        expr = pending.pop()
        yield expr
        pending.extend(reversed(expr.children))


def loads(expr: Expr) -> list[Load]:
    """Lists the expression's loads, with repeats."""
    return [part for part in subexpressions(expr) if isinstance(part, Load)]


def gathers(expr: Expr) -> list[IndirectLoad]:
    """Lists the expression's indirect loads, with repeats."""
    return [part for part in subexpressions(expr) if isinstance(part, IndirectLoad)]


def all_reads(expr: Expr) -> list[Load]:
    """Lists the expression's loads, and then the origin of each indirect one."""
    return loads(expr) + [gather.origin for gather in gathers(expr)]


def unconditional(expr: Expr) -> Iterator[Expr]:
    """Yields the parts that are evaluated whatever the guards say, outer ones first."""
    yield expr
    if not isinstance(expr, Select):
        for child in expr.children:
            yield from unconditional(child)
