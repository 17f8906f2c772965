"""Translates torch's higher-order ops, whose operands include graphs, into ops with regions.

    cond(flag, true_graph, false_graph, captures)             ->    Cond
    while_loop(test_graph, body_graph, states, captures)      ->    WhileLoop
    scan(step_graph, states, sequences, captures)             ->    Scan
    map_impl(step_graph, sequences, captures)                 ->    Scan, with no states
    associative_scan(combine_graph, sequences, captures)      ->    Scan, from the first rows on

Each graph arrives as a function, which translates it for the given operands and returns its
outputs. A capture goes to that function as it came, so a weight is a constant inside it too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import control, shapes
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.pytorch import scalars

Subgraph = Callable[..., list[Any]]


def as_values(graph: Graph, operands: Sequence[Any]) -> list[Value]:
    """Returns tensors and numbers as values of the graph, each in its own dtype."""

    def as_value(x: Any) -> Value:
        if x is None:
            raise UnsupportedError("it passes None on, where it must pass a tensor")
        if isinstance(x, torch.Tensor):
            return graph.constant(x, x.dtype)
        return x if isinstance(x, Value) else scalars.as_value(graph, x)

    return list(map(as_value, operands))


def as_flag(graph: Graph, predicate: Any) -> Value:
    return control.as_flag(graph, *as_values(graph, [predicate]))


def _cond(
    graph: Graph,
    name: str,
    predicate: Any,
    then: Subgraph,
    otherwise: Subgraph,
    captures: Sequence[Any],
) -> list[Any]:
    if isinstance(predicate, torch.Tensor | bool):
        return (then if predicate else otherwise)(*captures)
    return control.add_cond(
        as_flag(graph, predicate),
        lambda _: as_values(graph, then(*captures)),
        lambda _: as_values(graph, otherwise(*captures)),
        name,
    )


def _while_loop(
    graph: Graph,
    name: str,
    test: Subgraph,
    body: Subgraph,
    states: Sequence[Any],
    captures: Sequence[Any],
) -> list[Any]:
    def step(inputs: list[Value]) -> list[Value]:
        following = body(*inputs, *captures)
        return [as_flag(graph, *test(*following, *captures)), *as_values(graph, following)]

    first = as_values(graph, states)
    return control.add_while(as_flag(graph, *test(*first, *captures)), step, first, name)


def _scan(
    graph: Graph,
    name: str,
    body: Subgraph,
    states: Sequence[Any],
    sequences: Sequence[Any],
    captures: Sequence[Any],
) -> list[Any]:
    is_given: list[bool] = []  # for each output, since a step may give None in the place of a row

    def step(inputs: list[Value]) -> list[Value]:
        outputs = body(*inputs, *captures)
        is_given[:] = [output is not None for output in outputs]
        return as_values(graph, [output for output in outputs if output is not None])

    first, rows = as_values(graph, states), as_values(graph, sequences)
    if not rows:
        raise UnsupportedError("it has no sequence to step along")
    results = iter(control.add_scan(step, first, rows, rows[0].shape[0], name=name))
    return [next(results) if given else None for given in is_given]


def _map(
    graph: Graph, name: str, body: Subgraph, sequences: Sequence[Any], captures: Sequence[Any]
) -> list[Any]:
    return _scan(graph, name, body, [], sequences, captures)


def _associative_scan(
    graph: Graph, name: str, combine: Subgraph, sequences: Sequence[Any], captures: Sequence[Any]
) -> list[Any]:
    rows = as_values(graph, sequences)
    first, rest = [shapes.select(x, 0, 0) for x in rows], [shapes.slice(x, 0, 1) for x in rows]
    results = _scan(graph, name, lambda *inputs: combine(*inputs) * 2, first, rest, captures)
    stacks = zip(first, results[len(rows) :], strict=True)
    return [shapes.concat([shapes.unsqueeze(head, 0), tail]) for head, tail in stacks]


REGION_CONVERTERS: dict[str, Callable[..., list[Any]]] = {
    "higher_order::cond": _cond,
    "higher_order::while_loop": _while_loop,
    "higher_order::scan": _scan,
    "higher_order::map_impl": _map,
    "higher_order::associative_scan": _associative_scan,
}
"""Each takes the graph and a name for the node, and then the op's own arguments."""
