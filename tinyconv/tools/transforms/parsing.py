"""`tc.parse`: reads a graph or a module of loops from text, and puts its weights back.

The readers in `ir/text` do the parsing. Text gives a large constant only a name and a type, so this
module looks up the arrays in whatever the user passes as `constants`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError, ParseError
from tinyconv.frontends.builder.effects import Carried
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.arrays import exactly, real_array
from tinyconv.ir.dtypes import DType
from tinyconv.ir.graph import Control, Network, Node
from tinyconv.ir.lazy_arrays import Data, LazyArray
from tinyconv.ir.module import Module
from tinyconv.ir.ops.base import Absent, constant_of
from tinyconv.ir.text.graphs import GraphReader
from tinyconv.ir.text.modules import read_module
from tinyconv.ir.text.syntax import statements
from tinyconv.ir.types import Shape

BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"

Path = tuple[str | int, ...]  # leads to a region, by names of nodes and numbers of their regions
Key = str | Path


def parse(text: str, constants: Any = None) -> Graph | Module:
    """Returns the `Graph` or the `Module` that prints as `text`. `compile` takes either.

    `constants` is a dict from names to arrays, or the graph, the program or the IR that has them.
    """
    if not isinstance(text, str):
        raise GraphError(f"got {type(text).__name__}; give text, such as str(graph)")
    lines = statements(text.removeprefix(BYTE_ORDER_MARK))
    if not lines:
        raise ParseError("the text is empty", 1, 1)
    if any(line.sees("def") for line in lines):  # Only loops define functions.
        module = read_module(lines)
        return _module_with_weights(module, _arrays_in(constants, module))
    reader = GraphReader()
    network = reader.read(lines)
    graph = Graph().with_network(_network_with_constants(network, _arrays_in(constants, network)))
    graph.assumptions = reader.assumptions
    graph.writes = reader.writes
    graph.state = [Carried(before, after) for before, after in reader.state.items()]
    graph.against_gradients = reader.against_gradients
    return graph


def _arrays_in(source: Any, parsed: Network | Module) -> Mapping[Key, Any]:
    """Returns the arrays that the user's `constants` hold, by name."""
    if source is None:
        return {}
    if isinstance(source, Compiled):
        source = _stage_like(source, parsed)
    source = getattr(source, "network", source)
    if isinstance(source, Network):
        return dict(_constants_of(source))
    if isinstance(source, Module):
        return {name: slot.data for name, slot in source.slots.items() if slot.data is not None}
    if not isinstance(source, Mapping):
        raise GraphError("constants must be a dict of arrays, or a graph, a program or its IR")
    # A key may have the "%" that the text puts before a name.
    return {str(name).removeprefix("%"): array for name, array in source.items()} | dict(source)


def _constants_of(network: Network, path: Path = ()) -> Iterator[tuple[Key, Data]]:
    """Yields each array under its name, and under its path too, since two regions may share one."""
    for node in network.nodes:
        for number, region in enumerate(node.regions):
            yield from _constants_of(region.network, (*path, node.name, number))
        if isinstance(node.op, ops.Constant) and not isinstance(node.op, Absent):
            yield node.name, node.op.data
            yield (*path, node.name), node.op.data


def _stage_like(program: Compiled, parsed: Network | Module) -> Network | Module:
    """Returns the program's stage that is most like the text, since passes change the weights."""
    if isinstance(parsed, Module):
        return program.module

    def fingerprint(network: Network) -> set[tuple[str, str, DType]]:
        return {(node.name, node.op.label, node.type.dtype) for node in network.all_nodes()}

    of_text = fingerprint(parsed)
    networks = [ir for ir in map(program.ir, program.stages) if isinstance(ir, Network)]
    return min(networks, key=lambda network: len(fingerprint(network) ^ of_text))


def _module_with_weights(module: Module, arrays: Mapping[Key, Any]) -> Module:
    slots = dict(module.slots)
    for name, slot in module.slots.items():
        if slot.space == "weights" and name in arrays:
            data = _checked_data(name, arrays[name], slot.buffer.shape, slot.buffer.dtype)
            slots[name] = replace(slot, data=data)
    return replace(module, slots=slots)


def _network_with_constants(
    network: Network, arrays: Mapping[Key, Any], path: Path = ()
) -> Network:
    def filled(node: Node) -> Node:
        if isinstance(node.op, Control) and node.regions:
            regions = [
                replace(
                    r, network=_network_with_constants(r.network, arrays, (*path, node.name, n))
                )
                for n, r in enumerate(node.regions)
            ]
            return replace(node, op=node.op.with_regions(regions))
        if not isinstance(node.op, Absent) or node.name not in arrays:
            return node
        array = arrays.get((*path, node.name), arrays[node.name])
        data = _checked_data(node.name, array, node.type.shape, node.type.dtype)
        return replace(node, op=constant_of(data, node.op.is_parameter))

    return replace(network, nodes=tuple(map(filled, network.nodes)))


def _checked_data(name: str, array: Any, shape: Shape, dtype: DType) -> Data:
    """Converts an array to the dtype in the text, and checks its shape. A lazy one stays lazy."""
    if isinstance(array, LazyArray) and array.formula.value.dtype == dtype:
        data: Data = array
    else:
        try:
            data = exactly(real_array(array), dtype)
        except ValueError as error:
            raise GraphError(f"the constant {name!r}: {error}") from None
    actual = data.formula.shape if isinstance(data, LazyArray) else data.shape
    if actual != shape:
        raise GraphError(f"the constant {name!r} has shape {actual}, but the text says {shape}")
    return data
