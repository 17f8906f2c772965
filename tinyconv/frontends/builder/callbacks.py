"""Calls the functions of a branch or a loop, and makes values of what they take and give."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from tinyconv.errors import GraphError
from tinyconv.frontends.builder.graph import Checkpoint, Graph, Operand, Value
from tinyconv.frontends.builder.nesting import Nesting
from tinyconv.frontends.builder.operands import check_graph
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.ir.dtypes import DType, category

Built = TypeVar("Built")


def graph_of(label: str, operands: Any, *functions: Any) -> Graph:
    """Returns the graph of the first value among the operands, or else in the functions' reach."""
    for function in functions:
        if not callable(function):
            raise GraphError(f"{label}: got {type(function).__name__} where a function goes")

    def candidates() -> Iterator[Any]:
        yield from Nesting(operands).leaves
        for function in filter(inspect.isfunction, functions):
            names = inspect.getclosurevars(function)
            reached = [*names.nonlocals.values(), function.__defaults__, *names.globals.values()]
            yield from Nesting(reached).leaves

    if (first := next((x for x in candidates() if isinstance(x, Value)), None)) is None:
        raise GraphError(f"{label}: an operand must be a value from Graph.input or Graph.constant")
    return first.graph


def call_on(function: Callable[..., Any], argument: Any, spreads: bool = False) -> Any:
    """Calls a function on a tuple's items if it takes that many, and else on the whole argument.

    Unless it `spreads`, no item displaces a default, such as that of `lambda state, scale=scale`.
    """
    if not isinstance(argument, tuple | list):
        return function(argument)
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*argument)
    except (TypeError, ValueError):
        return function(argument)
    given = [signature.parameters[name] for name in bound.arguments]
    has_defaults = len(given) > 1 and given[1].default is not inspect.Parameter.empty
    return function(argument) if has_defaults and not spreads else function(*argument)


def as_values(graph: Graph, leaves: Sequence[Operand], dtypes: Sequence[DType] = ()) -> list[Value]:
    """Makes constants of arrays and numbers. The first few take `dtypes`, if of no lower kind."""
    check_graph(graph, *leaves)
    values = []
    for number, leaf in enumerate(leaves):
        if not isinstance(leaf, Value):
            dtype = dtype_beside(leaf, "bool")
            if number < len(dtypes) and category(dtypes[number]) >= category(dtype):
                dtype = dtypes[number]
            leaf = graph.constant(leaf, dtype)
        values.append(leaf)
    return values


class _StartOver(Exception):
    """Ends a trace in which a constant turned out to need another dtype."""


class Literals:
    """Gives the numbers and arrays in a first state or a first branch the dtypes that they meet.

    So a sum of floats may start at 0. That is known only once the step or the other branch is
    traced, and then all of it is built again.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._dtypes: list[DType] = []
        self._tried: list[list[DType]] = []
        self._leaves: Sequence[Operand] = ()

    def settled(self, build: Callable[[], Built]) -> Built:
        """Calls `build` until the dtypes agree. If it raises, the graph is left as it was."""
        while True:
            start = Checkpoint(self.graph)
            with suppress(_StartOver):
                try:
                    return build()
                except BaseException:
                    start.restore()
                    raise

    def first(self, leaves: Sequence[Operand]) -> list[Value]:
        values = as_values(self.graph, leaves, self._dtypes)
        self._leaves, self._dtypes = leaves, [value.dtype for value in values]
        self._tried.append(self._dtypes)
        return values

    def second(self, leaves: Sequence[Operand]) -> list[Value]:
        """Makes values of the leaves that meet the first ones, and of any more that follow."""
        values = as_values(self.graph, leaves, self._dtypes)
        wanted = [
            dtype if isinstance(leaf, Value) or category(x.dtype) < category(dtype) else x.dtype
            for leaf, dtype, x in zip(self._leaves, self._dtypes, values, strict=False)
        ]
        if wanted not in self._tried:
            self._dtypes = wanted
            raise _StartOver
        return values
