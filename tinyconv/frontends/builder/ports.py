"""Describes a graph's inputs and outputs as a caller sees them, with dynamic sizes as names."""

from __future__ import annotations

from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends.signature import Port
from tinyconv.ir.graph import Node
from tinyconv.ir.sizes import Size, Symbol
from tinyconv.ir.types import Layout


def port_of(name: str, node: Node, layout: Layout) -> Port:
    """Describes a node's value as an array in the caller's layout."""
    sizes = layout.shape(node.type.shape)
    return Port(name, tuple(map(shown_size, sizes)), node.type.dtype, layout.order, sizes)


def shown_size(size: int) -> int | str:
    """Returns a fixed size as it is, and a dynamic one as text."""
    if not isinstance(size, Size):
        return size
    return size.symbol.name if size.symbol else str(size)


def named_size(size: Any) -> Any:
    """Turns a name into a dynamic size, and leaves anything else alone."""
    if not isinstance(size, str):
        return size
    if not size.strip() or size.strip().lstrip("+-").isdecimal():
        raise GraphError(f"a size is the text {size!r}; give an integer, or a name such as 'n'")
    return Symbol(size).size
