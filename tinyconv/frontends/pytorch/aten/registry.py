"""Holds the table of ATen converters, and the functions that fill it.

A converter takes the op's own arguments, in the order and with the names of torch's schema, and
serves all of its overloads. A tensor that depends on an input arrives as a `Value`, and a constant
one as it is. A converter of an op with several results may return a tuple of only the first. A
later one that is seldom read may be a `partial` that builds it from the first.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.ir.arrays import is_tensor

AtenConverter = Callable[..., Any]
"""Builds an op's result. It takes the op's own arguments, with values for the tensors that vary."""

CONVERTERS: dict[str, AtenConverter] = {}


def converts(*names: str) -> Callable[[AtenConverter], AtenConverter]:
    """Registers a converter. "{}" in a name stands for each of 1, 2 and 3."""

    def register(converter: AtenConverter) -> AtenConverter:
        CONVERTERS.update({name.format(rank): converter for name in names for rank in (1, 2, 3)})
        return converter

    return register


def as_values(*operands: Any) -> list[Any]:
    """Makes a constant of each tensor, in its own dtype and in the graph of the other operands."""
    graph = next(x.graph for x in operands if isinstance(x, Value))
    return [as_value(graph, x) if is_tensor(x) else x for x in operands]


def converts_as_named(module: ModuleType, names: str) -> None:
    """Registers builder functions that have the names and the arguments of ATen ops.

    `names` lists them, with spaces between.
    """
    CONVERTERS.update({name: getattr(module, name) for name in names.split()})
