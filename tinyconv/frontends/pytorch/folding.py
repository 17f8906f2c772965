"""Constant folding on an exported graph, by torch itself, so that it works for any op.

    w = weight_norm(g, v)
    y = conv2d(x, w)          ->    y = conv2d(x, w), where w is a tensor that is known now

`varying_calls` picks the ops that are left to translate, and `fold_constants` runs all the others.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tinyconv.frontends.pytorch.aten import SHAPE_READERS
from tinyconv.frontends.pytorch.effects import is_random
from tinyconv.frontends.pytorch.exported import example_of, op_name, subgraph_of
from tinyconv.torch_internals import SYMBOLIC_TYPES, depends_on_data, expr_of, is_scalar_assertion

# Ops whose names start like this are not folded, so that a quantised weight stays in bytes.
NEVER_FOLDED = "quantized_decomposed::dequantize", "fake_quantize_per"


def draws_random_numbers(node: Node) -> bool:
    """Tells whether it is a random op, or a graph that holds one, such as a branch of a `cond`."""
    if inner := subgraph_of(node):
        return any(map(draws_random_numbers, inner.graph.nodes))
    return is_random(node.target, node.args, node.kwargs)


def _sizes_of(example: Any) -> Sequence[Any]:
    return example.shape if isinstance(example, torch.Tensor) else [example]


def _has_dynamic_size(example: Any) -> bool:
    """Tells whether it is a number that follows from the inputs' sizes, or has one in its shape."""
    return any(
        isinstance(size, SYMBOLIC_TYPES)
        and expr_of(size).free_symbols
        and not depends_on_data(size)
        for size in _sizes_of(example)
    )


def _reads_only_shape(node: Node) -> bool:
    """Tells whether the values of a node's first operand do not matter, not even to its shape."""
    return op_name(node) in SHAPE_READERS and not depends_on_data(_sizes_of(node.meta["val"]))


def varying_calls(nodes: Iterable[Node], inputs: Collection[Node]) -> list[Node]:
    """Returns, in order, the calls that are read and whose results can differ from run to run.

    An assertion counts as read.
    """
    varying = set(inputs)
    calls = []
    for node in nodes:
        if node.op == "get_attr" and draws_random_numbers(node):
            varying.add(node)
        elif node.op == "call_function" and (node.users or is_scalar_assertion(node.target)):
            operands = node.all_input_nodes
            if _reads_only_shape(node):
                operands = operands[1:]
            if (
                not varying.isdisjoint(operands)
                or op_name(node).startswith(NEVER_FOLDED)
                or _has_dynamic_size(node.meta.get("val"))
                or draws_random_numbers(node)
            ):
                varying.add(node)
                calls.append(node)
    return calls


def varying_calls_at_any_depth(graph: Graph, inputs: Collection[Node]) -> Iterator[Node]:
    """Yields what `varying_calls` returns, and the same for each graph that those calls take.

    A higher-order op's last argument lists its captures, which are its graphs' last inputs.
    """
    calls = varying_calls(graph.nodes, inputs)
    varying = {*inputs, *calls}
    for node in calls:
        yield node
        for inner in filter(None, map(subgraph_of, node.all_input_nodes)):
            ports = inner.graph.find_nodes(op="placeholder")
            captures = node.args[-1] if isinstance(node.args[-1], list | tuple) else ()
            passed = zip(reversed(ports), reversed(captures), strict=False)
            known = {port for port, capture in passed if capture not in varying}
            yield from varying_calls_at_any_depth(inner.graph, set(ports) - known)


def fold_constants(
    module: GraphModule, known: Mapping[Node, Any], varying: Collection[Node]
) -> dict[Node, Any]:
    """Returns the `known` placeholders, and the value of each node that is not `varying`."""
    values = dict(known)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = getattr(module, node.target)
        elif node.op == "call_function" and node.users and node not in varying:
            values[node] = _run_in_torch(node, values)
    return values


def _run_in_torch(node: Node, values: Mapping[Node, Any]) -> Any:
    """Runs an op on known values. An operand that gives only its shape need not be known."""

    def value_of(operand: Node) -> Any:
        if _reads_only_shape(node) and operand is node.args[0]:
            example = operand.meta["val"]
            return torch.empty(
                example_of(operand).shape, dtype=example.dtype, device=example.device
            )
        return values[operand]

    target: Any = node.target
    return target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))
