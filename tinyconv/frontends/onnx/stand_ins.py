"""Makes inputs that stand for the outputs of a refused node, so that later nodes can be checked.

Their types come from onnx's shape inference, or else from what the model declares.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from tinyconv.errors import Error
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.bodies import type_of
from tinyconv.frontends.onnx.protos import ModelProto, NodeProto, TypeProto, dtype_of
from tinyconv.frontends.onnx.size_arithmetic import has_sizes

MOST_ELEMENTS_READ = 64  # Inference reads the elements only of short operands, such as axes.


class StandIns:
    """Adds stand-ins to a graph. Each size that is not known becomes a new dynamic one."""

    def __init__(self, graph: Graph, model: ModelProto, fixed_sizes: Mapping[str, int]) -> None:
        self._graph = graph
        self._model = model
        self._numbers = count()
        # Holds sizes by the names that onnx sees. A later node may have fixed one of the new ones.
        self._sizes: dict[str, int] = dict(fixed_sizes)

    def for_outputs(self, node: NodeProto, tensors: Mapping[str, Any]) -> dict[str, Value]:
        """Returns a stand-in for each output whose rank and dtype can be found, by its name."""
        inferred = self._inferred(node, tensors)
        found = {}
        for name in filter(None, node.output):
            for types in (inferred, self._declared):
                tensor = types.get(name, TypeProto()).tensor_type
                if name not in found and tensor.HasField("shape"):
                    with suppress(Error, KeyError):  # Graphs lack some dtypes.
                        found[name] = self._stand_in(tensor)
        return found

    @cached_property
    def _declared(self) -> dict[str, TypeProto]:
        graph = self._model.graph
        return {value.name: value.type for value in (*graph.output, *graph.value_info)}

    def _stand_in(self, tensor: TypeProto.Tensor) -> Value:
        name = f"stand-in {next(self._numbers)}"
        shape: list[int | str] = []
        for axis, dim in enumerate(tensor.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            else:
                size = dim.dim_param if dim.dim_param in self._sizes else f"{name}, axis {axis}"
                shape.append(self._sizes.get(size, size))
        return self._graph.input(name, shape, dtype_of(tensor.elem_type))

    def _inferred(self, node: NodeProto, tensors: Mapping[str, Any]) -> dict[str, TypeProto]:
        """Asks onnx for the types of a node's outputs. There are none if it cannot tell."""
        operands = {name: tensors[name] for name in models.reads(node)}
        if not all(isinstance(x, Value | np.ndarray) for x in operands.values()):
            return {}
        from onnx import defs, numpy_helper, shape_inference

        opsets = {entry.domain: entry.version for entry in self._model.opset_import}
        domain = "" if node.domain in models.STANDARD_DOMAINS else node.domain
        version = opsets.get(domain, 1) if domain else models.opset(self._model)
        try:
            types = {name: self._type_of(x) for name, x in operands.items()}
            elements = {
                name: numpy_helper.from_array(x)
                for name, x in operands.items()
                if isinstance(x, np.ndarray) and x.size <= MOST_ELEMENTS_READ and not has_sizes(x)
            }
            schema = defs.get_schema(node.op_type, version, domain)
            imports = list(self._model.opset_import)
            return shape_inference.infer_node_outputs(schema, node, types, elements, None, imports)
        except Exception:  # onnx's errors share no narrower base class.
            return {}

    def _type_of(self, operand: Any) -> TypeProto:
        dynamic = {str(size): size for size in operand.shape if type(size) is not int}
        self._sizes.update(dynamic)
        return type_of(operand)
