"""A graph as plain data, for pickles that must outlive changes to the IR's classes.

A node is stored as its op's name and attributes, and its type is inferred again on loading.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node, Output, make_node
from tinyconv.ir.ops.base import LazyConstant
from tinyconv.ir.sizes import Function, Size, Symbol, apply_function
from tinyconv.ir.tables import Ratio
from tinyconv.ir.types import Layout, Span, TensorType

Stored = dict[str, Any]

# From each format to the next. One that only adds ops, attributes or options with defaults needs no
# step, but still a number, so that an older release refuses it by name.
MIGRATIONS: dict[int, Callable[[Stored], Stored] | None] = {
    1: None,  # `Resample`, and steps in `Take`
    2: None,  # a program's `precision`
    3: lambda stored: stored | {"typical": {}, "assumptions": (), "state": []},  # open sizes
    4: None,  # integers, booleans and halves
    5: None,  # gradients, and a program's schedules and choices
    6: lambda stored: stored | {"writes": {}, "against_gradients": ""},
}
FORMAT = max(MIGRATIONS) + 1


def store_sizes(value: Any) -> Any:
    """With a dict in the place of each open size, of whatever holds one, and of each op."""
    match value:
        case Size(terms):
            return {"tinyconv.sum": store_sizes(terms)}
        case Symbol(name):
            return {"tinyconv.symbol": name}
        case Function(name, parts):
            return {"tinyconv.function": (name, *store_sizes(parts))}
        case Span(start, step, count):
            return {"tinyconv.span": store_sizes((start, step, count))}
        case ops.Op():
            return {"tinyconv.op": _store_op(value)}
        case Ratio(numerator, denominator, dtype):
            return {"tinyconv.ratio": store_sizes((numerator, denominator, dtype))}
    return tuple(map(store_sizes, value)) if type(value) is tuple else value


def load_sizes(value: Any) -> Any:
    match value:
        case {"tinyconv.sum": terms}:
            return sum(math.prod(product) * factor for product, factor in load_sizes(terms))
        case {"tinyconv.symbol": name}:
            return Symbol(name).size
        case {"tinyconv.function": parts}:
            return apply_function(*load_sizes(parts))
        case {"tinyconv.span": parts}:
            return Span(*load_sizes(parts))
        case {"tinyconv.op": (kind, attributes)}:
            return _load_op(kind, attributes)
        case {"tinyconv.ratio": parts}:
            return Ratio(*load_sizes(parts))
    return tuple(map(load_sizes, value)) if type(value) is tuple else value


def _store_op(op: ops.Op) -> tuple[Any, dict[str, Any]]:
    if isinstance(op, ops.Input):
        return "Input", {
            "shape": store_sizes(op.type.shape),
            "dtype": op.type.dtype,
            "order": op.type.layout.order,
        }
    op = ops.Constant(op.array) if isinstance(op, LazyConstant) else op
    kind = type(op)  # a class of the user's own is pickled by reference
    if not op.is_built_in and vars(op).keys() - {field.name for field in fields(op)}:
        return op, {}  # it is no dataclass
    attributes = {field.name: store_sizes(getattr(op, field.name)) for field in fields(op)}
    return kind.__name__ if getattr(ops, kind.__name__, None) is kind else kind, attributes


def _load_op(kind: Any, attributes: dict[str, Any]) -> ops.Op:
    if isinstance(kind, ops.Op):
        return kind
    attributes = {key: load_sizes(value) for key, value in attributes.items()}
    if kind == "Input":
        shape, dtype, order = (attributes[key] for key in ("shape", "dtype", "order"))
        return ops.Input(TensorType(shape, dtype, Layout(order)))
    op: ops.Op = (getattr(ops, kind) if isinstance(kind, str) else kind)(**attributes)
    return op


def store_network(network: Network) -> Stored:
    return {
        "format": FORMAT,
        "nodes": [(n.name, *_store_op(n.op), n.inputs, n.layers) for n in network.nodes],
        "outputs": [(o.name, o.value, o.layout.order) for o in network.outputs],
    }


def migrated(stored: Stored) -> Stored:
    if stored["format"] > FORMAT:
        raise UnsupportedError(
            f"this pickle has format {stored['format']}, and the newest known here is {FORMAT}; "
            "upgrade tinyconv"
        )
    for step in filter(None, map(MIGRATIONS.get, range(stored["format"], FORMAT))):
        stored = step(stored)
    return stored


def load_network(stored: Stored) -> Network:
    nodes: dict[str, Node] = {}
    for name, kind, attributes, inputs, (layer, *folded) in stored["nodes"]:
        node = make_node(name, _load_op(kind, attributes), map(nodes.__getitem__, inputs), layer)
        nodes[name] = replace(node, folded=tuple(folded))
    outputs = (Output(name, value, Layout(order)) for name, value, order in stored["outputs"])
    return Network(tuple(nodes.values()), tuple(outputs))
