"""Lets `tc.compare` run the imported part of a model in ONNX Runtime, as a second reference."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.origin import Origin
from tinyconv.frontends.builder.ports import Port
from tinyconv.frontends.onnx.model import ModelPart, model_of
from tinyconv.ir.dtypes import DType

LOG_ONLY_FATAL_ERRORS = 4  # one of ONNX Runtime's levels of severity


def onnxruntime_origin(
    model: onnx.ModelProto, part: ModelPart, graph: Graph, tensors: Mapping[str, Any]
) -> Origin:
    """Returns the origin of a `graph` that was imported from `part` of `model`.

    `tensors` holds what each of the model's tensors became, by its name in the model.
    """
    inputs = [_value_info(port.name, port) for port in graph.inputs]
    outputs = list(map(_value_info, part.outputs, graph.outputs))
    initializers = list(part.initializers(model).values())
    cut_graph = helper.make_graph(part.nodes, "part", inputs, outputs, initializers)
    cut_model = model_of(cut_graph, model.opset_import)

    produced = [name for node in part.nodes for name in node.output if name]
    onnx_names = {tensors[name].name: name for name in produced if type(tensors[name]) is Value}
    return Origin(
        "ONNX Runtime",
        run=partial(_run, cut_model),
        is_exact=False,
        trace=partial(_trace, cut_model, onnx_names),
    )


def _value_info(name: str, port: Port) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return helper.make_tensor_value_info(name, element_type, port.shape)


def _trace(
    model: onnx.ModelProto, onnx_names: Mapping[str, str], inputs: Sequence[Any]
) -> dict[str, Any]:
    """Returns ONNX Runtime's result for each value that `onnx_names` maps to a model's tensor."""
    exposed = copy.deepcopy(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, onnx_names.values()))
    return dict(zip(onnx_names, _run(exposed, inputs, "float32"), strict=True))


def _run(model: onnx.ModelProto, inputs: Sequence[Any], dtype: DType) -> Any:
    """Runs the model. It computes in the model's own dtypes, whatever `dtype` is."""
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
