"""Lets `tc.compare` run the imported part of a model in ONNX Runtime, as a second reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.origin import Origin
from tinyconv.frontends.onnx.model import ModelPart, model_of, op_type
from tinyconv.frontends.onnx.protos import ModelProto, ValueInfoProto
from tinyconv.frontends.signature import Port
from tinyconv.ir.dtypes import DType
from tinyconv.ir.evaluate import Array

LOG_ONLY_FATAL_ERRORS = 4  # one of ONNX Runtime's levels of severity


class _Source(NamedTuple):
    """Holds what it takes to write the imported part as a model again.

    It shares its arrays with the graph. It has no message of the model itself, since any one of
    those would keep all the model's memory alive.
    """

    skeleton: ModelProto  # the opsets, and the nodes other than the constants
    arrays: dict[str, Array]
    inputs: dict[str, Port]
    outputs: list[tuple[str, Port]]

    def model(self) -> ModelProto:
        from onnx import helper, numpy_helper

        graph = helper.make_graph(
            self.skeleton.graph.node,
            "part",
            [_value_info(name, port) for name, port in self.inputs.items()],
            [_value_info(name, port) for name, port in self.outputs],
            [numpy_helper.from_array(array, name) for name, array in self.arrays.items()],
        )
        return model_of(graph, self.skeleton.opset_import)


def onnxruntime_origin(
    model: ModelProto, part: ModelPart, graph: Graph, tensors: Mapping[str, Any]
) -> Origin:
    """Returns the origin of a `graph` that was imported from `part` of `model`.

    `tensors` holds what each of the model's tensors became, by its name in the model.
    """
    arrays = {name: tensors[name] for name in part.initializers(model)}
    skeleton = ModelProto(opset_import=model.opset_import)
    for node in part.nodes:
        if op_type(node) == "Constant" and isinstance(tensors[node.output[0]], np.ndarray):
            arrays[node.output[0]] = tensors[node.output[0]]
        else:
            skeleton.graph.node.append(node)
    inputs = {port.name: port for port in graph.inputs}
    source = _Source(skeleton, arrays, inputs, list(zip(part.outputs, graph.outputs, strict=True)))

    produced = [name for node in part.nodes for name in node.output if name]
    onnx_names = {tensors[name].name: name for name in produced if type(tensors[name]) is Value}
    return Origin(
        "ONNX Runtime",
        run=partial(_run, source),
        is_exact=False,
        trace=partial(_trace, source, onnx_names),
    )


def _value_info(name: str, port: Port) -> ValueInfoProto:
    from onnx import helper

    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return helper.make_tensor_value_info(name, element_type, port.shape)


def _trace(source: _Source, onnx_names: Mapping[str, str], inputs: Sequence[Any]) -> dict[str, Any]:
    """Returns ONNX Runtime's result for each value that `onnx_names` maps to a model's tensor."""
    exposed = source.model()
    del exposed.graph.output[:]
    exposed.graph.output.extend(ValueInfoProto(name=name) for name in onnx_names.values())
    return dict(zip(onnx_names, _run_model(exposed, inputs), strict=True))


def _run(source: _Source, inputs: Sequence[Any], dtype: DType) -> Any:
    """Runs the model. It computes in the model's own dtypes, whatever `dtype` is."""
    return _run_model(source.model(), inputs)


def _run_model(model: ModelProto, inputs: Sequence[Any]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_ONLY_FATAL_ERRORS
    try:
        pairs = zip(model.graph.input, inputs, strict=True)
        feed = {declared.name: np.asarray(x) for declared, x in pairs}
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(None, feed)
    except Exception as error:  # Its errors share no narrower base class.
        raise UnsupportedError(str(error).partition("\n")[0]) from error
