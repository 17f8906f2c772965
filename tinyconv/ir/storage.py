"""Turns a graph into plain data and back, for pickles that must outlive changes to the IR.

A node is stored as its op's name and attributes, and its type is inferred again on loading. Every
released format must go on loading: `migrated` brings an older one up to date first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.former_names import rename_fields
from tinyconv.ir.graph import Network, Node, Output, make_node
from tinyconv.ir.ops.base import LazyConstant
from tinyconv.ir.ops.recurrence import RecurrentStep
from tinyconv.ir.sizes import Size, SizeFunction, Symbol, apply_function
from tinyconv.ir.tables import Ratio
from tinyconv.ir.types import Layout, Span, TensorType

Stored = dict[str, Any]

# The step from each format to the next, with what the next one added. A format that only adds ops,
# attributes or options with defaults needs no step. It still needs a number, so that an older
# release refuses it with a clear message.
MIGRATIONS: dict[int, Callable[[Stored], Stored] | None] = {
    1: None,  # `Resample`, and steps in `Take`
    2: None,  # a program's `precision`
    3: lambda stored: stored | {"typical": {}, "assumptions": (), "state": []},  # dynamic sizes
    4: None,  # integers, booleans and halves
    5: None,  # gradients, and a program's schedules and choices
    6: lambda stored: stored | {"writes": {}, "against_gradients": ""},
    7: None,  # `atanh`, `int16`, and new steps in schedules
}
FORMAT = max(MIGRATIONS) + 1

# The ops that older pickles know by another name.
RENAMED_OPS: dict[str, type[ops.Op]] = {"Assemble": ops.InsertSlices, "Step": RecurrentStep}


def store_sizes(value: Any) -> Any:
    """Replaces the dynamic sizes, ranges, ratios and ops in an attribute by tagged dicts."""
    match value:
        case Size(terms):
            return {"tinyconv.sum": store_sizes(terms)}
        case Symbol(name):
            return {"tinyconv.symbol": name}
        case SizeFunction(name, parts):
            return {"tinyconv.function": (name, *store_sizes(parts))}
        case Span(start, step, count):
            return {"tinyconv.span": store_sizes((start, step, count))}
        case ops.Op():
            return {"tinyconv.op": _store_op(value)}
        case Ratio(numerator, denominator, dtype):
            return {"tinyconv.ratio": store_sizes((numerator, denominator, dtype))}
    return tuple(map(store_sizes, value)) if type(value) is tuple else value


def load_sizes(value: Any) -> Any:
    """Undoes `store_sizes`."""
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
    """Returns the kind of an op and its attributes.

    The kind of a built-in op is its name. That of a user's op is its class, which pickle stores by
    reference, or the op itself if its fields do not hold all its state.
    """
    if isinstance(op, ops.Input):
        return "Input", {
            "shape": store_sizes(op.type.shape),
            "dtype": op.type.dtype,
            "order": op.type.layout.order,
        }
    if isinstance(op, LazyConstant):
        op = ops.Constant(op.array)
    if not op.is_built_in and vars(op).keys() - {field.name for field in fields(op)}:
        return op, {}
    kind = type(op)
    attributes = {field.name: store_sizes(getattr(op, field.name)) for field in fields(op)}
    is_known_by_name = getattr(ops, kind.__name__, None) is kind
    return (kind.__name__ if is_known_by_name else kind), attributes


def _load_op(kind: Any, attributes: dict[str, Any]) -> ops.Op:
    """Undoes `_store_op`."""
    if isinstance(kind, ops.Op):
        return kind
    rename_fields(attributes.values())
    attributes = {key: load_sizes(value) for key, value in attributes.items()}
    if kind == "Input":
        shape, dtype, order = (attributes[key] for key in ("shape", "dtype", "order"))
        return ops.Input(TensorType(shape, dtype, Layout(order)))
    if isinstance(kind, str):
        kind = RENAMED_OPS.get(kind) or getattr(ops, kind)
    op: ops.Op = kind(**attributes)
    return op


def store_network(network: Network) -> Stored:
    """Returns a network as plain data. Kernels, tilings and inner layouts are left out."""
    return {
        "format": FORMAT,
        "nodes": [(n.name, *_store_op(n.op), n.inputs, n.layers) for n in network.nodes],
        "outputs": [(o.name, o.value, o.layout.order) for o in network.outputs],
    }


def migrated(stored: Stored) -> Stored:
    """Brings stored data up to the current format, or raises UnsupportedError if it is newer."""
    if stored["format"] > FORMAT:
        raise UnsupportedError(
            f"this pickle has format {stored['format']}, and the newest known here is {FORMAT}; "
            "upgrade tinyconv"
        )
    for number in range(stored["format"], FORMAT):
        if step := MIGRATIONS.get(number):
            stored = step(stored)
    return stored


def load_network(stored: Stored) -> Network:
    """Rebuilds a network from data in the current format."""
    nodes: dict[str, Node] = {}
    for name, kind, attributes, inputs, (layer, *folded) in stored["nodes"]:
        node = make_node(name, _load_op(kind, attributes), (nodes[x] for x in inputs), layer)
        nodes[name] = replace(node, folded=tuple(folded))
    outputs = (Output(name, value, Layout(order)) for name, value, order in stored["outputs"])
    return Network(tuple(nodes.values()), tuple(outputs))
