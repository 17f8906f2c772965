"""Constant folding on an exported graph, by torch itself, so that it works for any op.

    w = weight_norm(g, v)
    y = conv2d(x, w)          ->    y = conv2d(x, w), where w is a tensor that is known now

`varying_calls` picks the ops that are left to translate, and `fold_constants` runs all the others.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from tinyconv.frontends.pytorch.aten import SHAPE_READERS
from tinyconv.frontends.pytorch.effects import is_random
from tinyconv.frontends.pytorch.exported import op_name
from tinyconv.torch_internals import SYMBOLIC_TYPES, expr_of, hint_of

# Ops whose names start like this are not folded, so that a quantised weight stays in bytes.
NEVER_FOLDED = "quantized_decomposed::dequantize", "fake_quantize_per"


def _draws_random_numbers(node: Node) -> bool:
    """Tells whether it is a random op, or the branch of a `cond` that holds one."""
    if node.op == "get_attr":
        attribute = getattr(node.graph.owning_module, str(node.target))
        inner = getattr(attribute, "graph", None)
        return inner is not None and any(map(_draws_random_numbers, inner.nodes))
    return is_random(node.target, node.args, node.kwargs)


def _has_dynamic_size(example: Any) -> bool:
    """Tells whether it is a symbolic number, or a tensor with one among its sizes."""
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    return any(isinstance(size, SYMBOLIC_TYPES) and expr_of(size).free_symbols for size in sizes)


def varying_calls(nodes: Iterable[Node], inputs: Collection[Node]) -> list[Node]:
    """Returns, in order, the calls that are read and whose results can differ from run to run."""
    varying = set(inputs)
    calls = []
    for node in nodes:
        if node.op == "get_attr" and _draws_random_numbers(node):
            varying.add(node)
        elif node.op == "call_function" and node.users:
            operands = node.all_input_nodes
            if op_name(node) in SHAPE_READERS:  # The values of its first operand do not matter.
                operands = operands[1:]
            if (
                not varying.isdisjoint(operands)
                or op_name(node).startswith(NEVER_FOLDED)
                or _has_dynamic_size(node.meta.get("val"))
                or _draws_random_numbers(node)
            ):
                varying.add(node)
                calls.append(node)
    return calls


def fold_constants(
    exported: ExportedProgram, known: Mapping[Node, Any], varying: Collection[Node]
) -> dict[Node, Any]:
    """Returns the `known` placeholders, and the value of each node that is not `varying`."""
    values = dict(known)
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            values[node] = getattr(exported.graph_module, node.target)
        elif node.op == "call_function" and node.users and node not in varying:
            values[node] = _run_in_torch(node, values)
    return values


def _run_in_torch(node: Node, values: Mapping[Node, Any]) -> Any:
    """Runs an op on known values. An operand that gives only its shape need not be known."""

    def value_of(operand: Node) -> Any:
        if op_name(node) in SHAPE_READERS and operand is node.args[0]:
            example = operand.meta["val"]
            shape = tuple(map(hint_of, example.shape))
            return torch.empty(shape, dtype=example.dtype, device=example.device)
        return values[operand]

    target: Any = node.target
    return target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))
