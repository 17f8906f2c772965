"""Defines what an ONNX converter is given, and the table of converters.

A converter adds one node's computation to the graph, by calling the builder's functions:

    @converts("LeakyRelu")
    def _leaky_relu(call: OnnxCall) -> Value:
        return functions.leaky_relu(call.x, call.get("alpha", 0.01))
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.functions import soft_cast
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.onnx.model import op_type
from tinyconv.frontends.onnx.protos import NodeProto, attribute_value
from tinyconv.ir.dtypes import promoted


class TrainingError(UnsupportedError):
    """Says that a node is random or keeps state, so that it is no constant on constants either."""


class NeedsBodyError(UnsupportedError):
    """Says that a converter leaves this form of its op to ONNX's own definition; see bodies.py."""


@dataclass(frozen=True)
class OnnxCall:
    """Holds one node with its operands, as a converter sees it.

    `call[n]` is input n: a `Value`, a NumPy array if it is constant, or None if it is left out.
    """

    graph: Graph
    node: NodeProto
    inputs: list[Any]
    opset: int  # the model's version of the standard ops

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
            raise UnsupportedError(
                f"{name} is computed at run time; it must be a constant. Sizes cannot depend on "
                f"the data, so cut the model there with outputs={[self.node.input[position]]}"
            )
        return np.asarray(self[position]).tolist()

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
