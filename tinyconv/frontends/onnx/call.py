"""An ONNX node as converters see it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.functions import like
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.onnx.model import op_type
from tinyconv.ir.dtypes import promoted


class TrainingError(UnsupportedError):
    """A node is random or keeps state, so it cannot be evaluated on constants either."""


@dataclass(frozen=True)
class OnnxCall:
    """`inputs` are values, arrays for constants, and None for those left out."""

    graph: Graph
    node: onnx.NodeProto
    inputs: list[Any]
    opset: int

    def __getitem__(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def x(self) -> Value:
        """The first input, as a value even where it is a constant."""
        return self.value(0)

    def value(self, position: int) -> Value:
        """Gives an input as a value. A constant keeps its dtype."""
        return as_value(self.graph, self[position])

    def promoted_values(self) -> list[Value]:
        """Gives all the inputs as values, in the widest of their dtypes."""
        values = [self.value(position) for position in range(len(self.inputs))]
        dtype = promoted(value.dtype for value in values)
        return [like(value, dtype) for value in values]

    def get(self, name: str, default: Any = None, position: int | None = None) -> Any:
        """An attribute, or the constant input at `position` that later opsets made of it."""
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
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
        if (value := self.get(name, None, position)) is None:
            raise GraphError(f"it lacks {name}")
        return value


OnnxConverter = Callable[[OnnxCall], Any]
"""Gives a value, or a sequence with those of the node's first outputs that it can compute."""

CONVERTERS: dict[str, OnnxConverter] = {}


def converts(*op_types: str) -> Callable[[OnnxConverter], OnnxConverter]:
    def register(converter: OnnxConverter) -> OnnxConverter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def convert(call: OnnxCall) -> list[Any]:
    result = CONVERTERS[op_type(call.node)](call)
    return [result] if isinstance(result, Value) else list(result)
