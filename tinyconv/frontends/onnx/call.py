"""Defines what an ONNX converter is given, and the table of converters.

A converter adds one node's computation to the graph, by calling the builder's functions:

    @converts("LeakyRelu")
    def _leaky_relu(call: OnnxCall) -> Value:
        return functions.leaky_relu(call.x, call.get("alpha", 0.01))
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.elements import MOST_ELEMENTS, elements
from tinyconv.frontends.builder.functions import soft_cast
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.builder.sizes import DEFAULT_HINT, as_sizes
from tinyconv.frontends.onnx.guesses import Guesses
from tinyconv.frontends.onnx.model import op_type
from tinyconv.frontends.onnx.protos import NodeProto, attribute_value
from tinyconv.ir.dtypes import promoted


class TrainingError(UnsupportedError):
    """Says that a node is random or keeps state, so that it is no constant on constants either."""


class NeedsBodyError(UnsupportedError):
    """Says that a converter leaves this form of its op to ONNX's own definition; see bodies.py."""


SubgraphTranslator = Callable[..., list[Any]]
"""Takes a subgraph and its inputs, adds its nodes, and returns its outputs or others by name."""


def _no_subgraphs(*_: Any) -> list[Any]:
    raise UnsupportedError("it has a subgraph")


@dataclass(frozen=True)
class OnnxCall:
    """Holds one node with its operands, as a converter sees it.

    `call[n]` is input n: a `Value`, a NumPy array if it is constant, or None if it is left out.
    """

    graph: Graph
    node: NodeProto
    inputs: list[Any]
    opset: int  # the model's version of the standard ops
    layer: str = ""  # the name that the node has in errors and profiles
    subgraph: SubgraphTranslator = _no_subgraphs
    guesses: Guesses = field(default_factory=Guesses)

    def __getitem__(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def x(self) -> Value:
        """Returns the first input, as a value even where it is a constant."""
        return self.value(0)

    def value(self, position: int) -> Value:
        """Returns an input as a value. A constant keeps its dtype."""
        return as_value(self.graph, self[position])

    def promoted_values(self) -> list[Value]:
        """Returns all the inputs as values, in the widest of their dtypes."""
        values = [self.value(position) for position in range(len(self.inputs))]
        dtype = promoted(value.dtype for value in values)
        return [soft_cast(value, dtype) for value in values]

    def get(self, name: str, default: Any = None, position: int | None = None) -> Any:
        """Returns the attribute `name`, or else the input at `position`, or else `default`.

        Later opsets turned many attributes into inputs. Such an input must be known on import, and
        is returned as a Python number or list, which may hold dynamic sizes.
        """
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        if position is None or self[position] is None:
            return default
        if isinstance(self[position], Value):
            return self._known(name, position)
        return np.asarray(self[position]).tolist()

    def _known(self, name: str, position: int) -> Any:
        """Returns the elements of a value, which must follow from constants and sizes alone."""
        x = self[position]
        is_small = not x.node.type.is_dynamic and x.node.type.size <= MOST_ELEMENTS
        items = elements(x) if is_small else [x]
        if any(isinstance(item, Value) for item in items):
            raise UnsupportedError(
                f"{name} is computed at run time; it must be a constant. If an input decides "
                f"{self.node.input[position]!r}, fix that with values={{name: value}}"
            )
        return np.array(items, object).reshape(x.shape).tolist()

    def items(self, name: str, position: int) -> list[Any]:
        """Returns an attribute or an input as a flat list, which is empty if the node has neither.

        Each item is a number, a dynamic size, or a value with no axes.
        """
        if isinstance(self[position], Value):
            return elements(self[position])
        return list(np.array(self.get(name, [], position), object).ravel())

    def sizes(
        self, name: str, position: int, least: int | None, hint: int = DEFAULT_HINT
    ) -> tuple[int, ...]:
        """Returns those items as sizes. Only if `least` is None may a measured one be negative."""
        return as_sizes(self.graph, name, self.items(name, position), least, hint)

    def need(self, name: str, position: int | None = None) -> Any:
        """Returns what `get` does, but raises if the node has no such attribute or input."""
        value = self.get(name, position=position)
        if value is None:
            raise GraphError(f"it lacks {name}")
        return value


OnnxConverter = Callable[[OnnxCall], Any]
"""Returns a value, or a sequence with those of the node's first outputs that it can compute."""

CONVERTERS: dict[str, OnnxConverter] = {}


def converts(*op_types: str) -> Callable[[OnnxConverter], OnnxConverter]:
    """Returns a decorator that registers a converter for these ops."""

    def register(converter: OnnxConverter) -> OnnxConverter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def convert(call: OnnxCall) -> list[Any]:
    """Runs the node's converter, and returns its results as a list."""
    result = CONVERTERS[op_type(call.node)](call)
    return [result] if isinstance(result, Value) else list(result)
