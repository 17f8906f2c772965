"""Turns a graph into plain data and back, for pickles and files that outlive changes to the IR.

A node is stored as its op's name and attributes, and its type is inferred again on loading. An
attribute that is an object of the IR becomes a tagged dict, such as {"tinyconv.symbol": "h"}. Every
released format must go on loading: `migrated` brings an older one up to date first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir import expr, index, ops
from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.encoding import Split, fold
from tinyconv.ir.former_names import FIELDS, up_to_date
from tinyconv.ir.former_ops import FormerOp, former_op
from tinyconv.ir.former_recurrences import RecurrentStep
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Guarded, Network, Node, Output, Region, make_node
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.base import Absent, LazyConstant
from tinyconv.ir.ops.field_checks import check_fields, has_type
from tinyconv.ir.regions import CONTROL_OPS
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS
from tinyconv.ir.sizes import Size, SizeFunction, Symbol, apply_function
from tinyconv.ir.tables import Listed, Ramp, Ratio
from tinyconv.ir.types import Layout, Span, TensorType

Stored = dict[str, Any]

_PLAIN = frozenset([int, float, bool, str, type(None), tuple, list, dict])  # told apart at once
_TERMS = tuple[tuple[tuple[int, ...], int], ...]  # of a sum, once its atoms are loaded as sizes
_NODES = tuple[tuple[str, ops.Op, tuple[str, ...], tuple[str, ...], str], ...]  # of a region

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
    7: None,  # `atanh`, `int16`, new steps in schedules, formulas as tagged dicts, and files
    8: None,  # regions and late sizes, loop programs, random ops, and more functions and dtypes
}
FORMAT = max(MIGRATIONS) + 1

# The ops that older pickles know by another name, or that only those hold.
RENAMED_OPS: dict[str, type[ops.Op]] = {
    "Assemble": ops.InsertSlices,
    "RecurrentStep": RecurrentStep,
    "Step": RecurrentStep,
}


# The other classes that an attribute may hold, by names that must stay although a class's changes.
RECORDS: dict[str, type] = {
    "Apply": expr.Apply,
    "Buffer": expr.Buffer,
    "Condition": index.Condition,
    "Const": expr.Const,
    "Convert": expr.Convert,
    "Division": index.Division,
    "Dot": expr.Dot,
    "DotProduct": DotProduct,
    "Formula": Formula,
    "Index": index.Index,
    "IndirectLoad": expr.IndirectLoad,
    "Layout": Layout,
    "Load": expr.Load,
    "Lookup": index.Lookup,
    "Ramp": Ramp,
    "Select": expr.Select,
    "SliceMap": ops.SliceMap,
    "Symbol": Symbol,
    "TensorType": TensorType,
    "Var": index.Var,
}
_RECORD_NAMES = {kind: name for name, kind in RECORDS.items()}


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _op_named(name: str) -> Any:
    return RENAMED_OPS.get(name) or CONTROL_OPS.get(name) or getattr(ops, name, None)


def _describe_op(op: ops.Op) -> tuple[Any, dict[str, Any]]:
    """Returns the kind of an op and its attributes.

    The kind of a built-in op is its name. That of a user's op is its class, or the op itself if its
    fields do not hold all its state. Pickles and files each have their own way to store those two.
    """
    if isinstance(op, ops.Input):
        type_ = op.type
        return "Input", {"shape": type_.shape, "dtype": type_.dtype, "order": type_.layout.order}
    if isinstance(op, Absent):
        return "Absent", {"type": op.type, "is_parameter": op.is_parameter}
    if isinstance(op, LazyConstant):
        op = ops.Constant(op.array, op.is_parameter)
    kind, attributes = type(op), _fields_of(op)
    if _op_named(kind.__name__) is kind:
        return kind.__name__, attributes
    return (op, {}) if vars(op).keys() - attributes.keys() else (kind, attributes)


def _split_container(value: Any) -> Split | None:
    """Lets `fold` enter a tuple, a list, or the values of a dict."""
    if type(value) in (tuple, list):
        return value, type(value)
    if type(value) is dict:
        return value.values(), lambda items: dict(zip(value, items, strict=True))
    return None


def _split_to_store(value: Any) -> Split | None:
    def tagged(tag: str, content: Any) -> Split:
        return [content], lambda stored: {f"tinyconv.{tag}": stored[0]}

    if type(value) in _PLAIN:
        return _split_container(value)
    match value:
        case Size(terms):
            return tagged("sum", terms)
        case Symbol(name) if value == Symbol(name):
            return tagged("symbol", name)
        case SizeFunction(name, parts):
            return tagged("function", (name, *parts))
        case Span(start, step, count):
            return tagged("span", (start, step, count))
        case Ratio(numerator, denominator, dtype):
            return tagged("ratio", (numerator, denominator, dtype))
        case Listed(entries):
            return tagged("table", entries)
        case Region(network, constraints):
            nodes = [(n.name, n.op, n.inputs, n.layers, n.algorithm) for n in network.nodes]
            return tagged("region", (nodes, [o.value for o in network.outputs], constraints))
        case ops.Op():
            kind, attributes = _describe_op(value)
            return [attributes], lambda stored: {"tinyconv.op": (kind, stored[0])}
    if type(value) in _RECORD_NAMES:
        return tagged("record", (_RECORD_NAMES[type(value)], _fields_of(value)))
    return None


def store_value(value: Any) -> Any:
    """Replaces the IR's objects in a value by tagged dicts. What was shared stays shared."""
    return fold(value, _split_to_store)


def _load_tagged(tagged: dict[Any, Any]) -> Any:
    """Makes the object of a tagged dict, whose own content has been loaded."""
    match tagged:
        case {"tinyconv.sum": terms} if has_type(terms, _TERMS):
            return sum(math.prod(product) * factor for product, factor in terms)
        case {"tinyconv.symbol": str(name)}:
            return Symbol(name).size
        case {"tinyconv.function": (name, first, second)}:
            check_fields(SizeFunction(name, (first, second)))
            if has_type(second, float if name.startswith("float") else int):
                return apply_function(name, first, second)
        case {"tinyconv.span": parts}:
            return check_fields(Span(*parts))
        case {"tinyconv.ratio": parts}:
            return check_fields(Ratio(*parts))
        case {"tinyconv.table": np.ndarray() as entries}:
            return Listed.of(entries)
        case {"tinyconv.op": (kind, dict(attributes))}:
            return _load_op(kind, attributes)
        case {"tinyconv.region": (list(nodes), list(outputs), constraints)}:
            if has_type(tuple(nodes), _NODES) and has_type(constraints, Guarded):
                return Region.of(_load_nodes(nodes), outputs, constraints)
        case {"tinyconv.record": (str(name), dict(values))}:
            kind = RECORDS[name]
            renamed = {FIELDS.get((kind, key)) or key: value for key, value in values.items()}
            record = check_fields(kind(**renamed))
            if isinstance(record, expr.Apply):
                _check_call(record)
            hash(record)  # Each level caches its own, so that a deep one needs no recursion.
            return record.size if isinstance(record, Symbol) else record
        case {"tinyconv.instance": (type() as kind, dict(state))}:
            op: Any = object.__new__(kind)
            vars(op).update(state)
            return op
    raise GraphError(f"a stored {next(iter(tagged))} is not valid")


def _check_call(call: expr.Apply) -> None:
    function = SCALAR_FUNCTIONS.get(call.function)
    if function is None or function.arity != len(call.arguments):
        raise GraphError(f"there is no function {call.function!r} of {len(call.arguments)} values")


def is_tagged(value: Any) -> bool:
    """Tells whether a stored value stands for one of the IR's objects."""
    if type(value) is not dict or len(value) != 1:
        return False
    (key,) = value
    return isinstance(key, str) and key.startswith("tinyconv.")


def _split_to_load(value: Any) -> Split | None:
    if is_tagged(value):
        return value.values(), lambda items: _load_tagged(dict(zip(value, items, strict=True)))
    if type(value) not in _PLAIN:
        return (), lambda _: up_to_date(value)
    return _split_container(value)


def load_value(value: Any) -> Any:
    """Undoes `store_value`."""
    return fold(value, _split_to_load)


def _load_op(kind: Any, attributes: dict[str, Any]) -> ops.Op:
    """Undoes `_describe_op`."""
    if isinstance(kind, ops.Op):
        return kind
    if kind == "Input":
        shape, dtype, order = (attributes[key] for key in ("shape", "dtype", "order"))
        return ops.Input(TensorType(shape, dtype, Layout(order)))
    if kind == "Absent":
        return Absent(**attributes)
    found = _op_named(kind) if isinstance(kind, str) else kind
    if not (isinstance(found, type) and issubclass(found, ops.Op)):
        raise GraphError(f"there is no op {kind!r}")
    return found(**attributes)


def store_network(network: Network) -> Stored:
    """Returns a network as plain data. Kernels, tilings and inner layouts are left out."""
    stored_ops = store_value([node.op for node in network.nodes])
    return {
        "format": FORMAT,
        "nodes": [
            (node.name, *op["tinyconv.op"], node.inputs, node.layers)
            for node, op in zip(network.nodes, stored_ops, strict=True)
        ],
        "outputs": [(o.name, o.value, o.layout.order) for o in network.outputs],
        "algorithms": {node.name: node.algorithm for node in network.nodes if node.algorithm},
    }


def migrated(stored: Stored) -> Stored:
    """Brings stored data up to the current format, or raises UnsupportedError if it is newer."""
    if stored["format"] > FORMAT:
        raise UnsupportedError(
            f"this graph has format {stored['format']}, and the newest known here is {FORMAT}; "
            "upgrade tinyconv"
        )
    for number in range(stored["format"], FORMAT):
        if step := MIGRATIONS.get(number):
            stored = step(stored)
    return stored


def _rebuilt(op: FormerOp, operands: list[Node], layer: str, name: Callable[[], str]) -> list[Node]:
    """Returns the nodes that compute what a former op did."""
    nodes: list[Node] = []

    def add(op: ops.Op, *operands: Node) -> Node:
        nodes.append(make_node(name(), op, operands, layer))
        return nodes[-1]

    op.rebuild(add, *operands, **op.attributes)
    return nodes


def _load_nodes(rows: Sequence[tuple[str, ops.Op | FormerOp, Any, Any, str]]) -> tuple[Node, ...]:
    """Makes nodes from their names, ops, operands, layers and algorithms."""
    nodes: dict[str, Node] = {}
    taken = {name for name, *_ in rows}
    namer = Namer(taken)

    def part_name(stem: str) -> str:
        taken.add(name := namer(f"{stem}.part"))
        return name

    for name, op, inputs, (layer, *folded), algorithm in rows:
        if name in nodes:
            raise GraphError(f"{name!r} is defined twice")
        operands = [nodes[x] for x in inputs]
        if isinstance(op, FormerOp):
            *parts, node = _rebuilt(op, operands, layer, partial(part_name, name))
            nodes.update((part.name, part) for part in parts)
        else:
            node = make_node(name, op, operands, layer)
        nodes[name] = replace(node, name=name, folded=tuple(folded), algorithm=algorithm)
    return tuple(nodes.values())


def load_network(stored: Stored) -> Network:
    """Rebuilds a network from data in the current format."""
    algorithms = stored.get("algorithms", {})
    rows = []
    for name, kind, attributes, inputs, layers in load_value(stored["nodes"]):
        op = former_op(kind, attributes) or _load_op(kind, attributes)
        rows.append((name, op, inputs, layers, algorithms.get(name, "")))
    nodes = _load_nodes(rows)
    outputs = (Output(name, value, Layout(order)) for name, value, order in stored["outputs"])
    return Network(nodes, tuple(outputs))
