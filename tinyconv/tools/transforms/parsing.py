"""`parse`: a graph or a program of loops from its text, with the arrays that it only names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError, ParseError
from tinyconv.frontends.arguments import real_array
from tinyconv.frontends.builder.effects import Carried
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.arrays import exactly
from tinyconv.ir.dtypes import DType
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.lazy_arrays import Data, LazyArray
from tinyconv.ir.loops import Module, Slot
from tinyconv.ir.ops.base import Absent, LazyConstant
from tinyconv.ir.text.graphs import GraphReader
from tinyconv.ir.text.modules import read_module
from tinyconv.ir.text.syntax import statements
from tinyconv.ir.types import Shape


def _likeness(one: Network, other: Network) -> int:
    first, second = ({(n.name, n.op.label, n.type.dtype) for n in x.nodes} for x in (one, other))
    return -len(first ^ second)


def _arrays(source: Any, parsed: Network | Module) -> Mapping[str, Any]:
    """A program has them at each stage. The nearest to the text is taken."""
    if isinstance(source, Compiled) and isinstance(parsed, Network):
        networks = (ir for ir in map(source.ir, source.stages) if isinstance(ir, Network))
        source = max(networks, key=lambda network: _likeness(network, parsed))
    source = source.module if isinstance(source, Compiled) else getattr(source, "network", source)
    if isinstance(source, Network):
        known = ((n.name, n.op) for n in source.nodes if not isinstance(n.op, Absent))
        return {name: op.data for name, op in known if isinstance(op, ops.Constant)}
    if isinstance(source, Module):
        return {name: slot.data for name, slot in source.slots.items() if slot.data is not None}
    if not isinstance(source, Mapping):
        raise GraphError("constants must be a dict of arrays, or a graph, a program or its IR")
    return {str(name).removeprefix("%"): array for name, array in source.items()} | dict(source)


def _fitted(name: str, given: Any, shape: Shape, dtype: DType) -> Data:
    try:
        if isinstance(given, LazyArray) and given.formula.value.dtype == dtype:
            data: Data = given
        else:
            data = exactly(real_array(given), dtype)
    except ValueError as error:
        raise GraphError(f"the constant {name!r}: {error}") from None
    if (own := data.formula.shape if isinstance(data, LazyArray) else data.shape) != shape:
        raise GraphError(f"the constant {name!r} has shape {own}, but the text says {shape}")
    return data


def parse(text: str, constants: Any = None) -> Graph | Module:
    """The `Graph` or the `Module` that prints as `text`. `compile` takes either.

    `constants` is a dict from names to arrays, or the graph, the program or the IR that has them.
    """
    if not isinstance(text, str):
        raise GraphError(f"got {type(text).__name__}; give text, such as str(graph)")
    if not (lines := statements(text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}"))):
        raise ParseError("the text is empty", 1, 1)
    reader = GraphReader()
    parsed = read_module(lines) if any(x.sees("def") for x in lines) else reader.read(lines)
    arrays = _arrays({} if constants is None else constants, parsed)

    def with_data(name: str, slot: Slot) -> Slot:
        if slot.space != "weights" or name not in arrays:
            return slot
        return replace(slot, data=_fitted(name, arrays[name], slot.buffer.shape, slot.buffer.dtype))

    def with_array(node: Node) -> Node:
        if not isinstance(node.op, Absent) or node.name not in arrays:
            return node
        data, flag = (
            _fitted(node.name, arrays[node.name], node.type.shape, node.type.dtype),
            node.op.is_parameter,
        )
        return replace(
            node, op=LazyConstant(data) if isinstance(data, LazyArray) else ops.Constant(data, flag)
        )

    if isinstance(parsed, Module):
        return replace(parsed, slots={n: with_data(n, slot) for n, slot in parsed.slots.items()})
    graph = Graph().with_network(replace(parsed, nodes=tuple(map(with_array, parsed.nodes))))
    graph.assumptions, graph.writes = reader.assumptions, reader.writes
    graph.state = [Carried(*names) for names in reader.state.items()]
    graph.against_gradients = reader.against_gradients
    return graph
