"""`from_onnx`: an ONNX model, or a part of one, as a `Graph`."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tinyconv.errors import Error, GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import BuildStep, Graph, Value
from tinyconv.frontends.builder.lookups import DATA_DEPENDENT
from tinyconv.frontends.builder.origin import Origin
from tinyconv.frontends.builder.own import own_converter
from tinyconv.frontends.builder.ports import Port
from tinyconv.frontends.dynamic_sizes import build_until_sizes_settle
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx import (  # noqa: F401 (they fill CONVERTERS)
    movement,
    operators,
    quantized,
    sequences,
    windows,
)
from tinyconv.frontends.onnx.branches import either_branch, with_values
from tinyconv.frontends.onnx.call import CONVERTERS, OnnxCall, convert
from tinyconv.frontends.onnx.constants import evaluate_constant
from tinyconv.frontends.onnx.size_arithmetic import (
    TAKERS,
    as_tensor,
    as_value,
    evaluate_sizes,
    has_sizes,
)
from tinyconv.ir.dtypes import DType
from tinyconv.ir.names import Namer

SHAPE_READERS = ("Shape", "Size")
SIZED_BY_DATA = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
NO_NAMES = ("", "?", "None", "none", "unk", "unknown")  # of sizes that have nothing in common


def _cut(
    whole: onnx.GraphProto, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> tuple[list[str], list[onnx.NodeProto], list[str]]:
    """The inputs, nodes and outputs to import. An input that has an initializer is a constant."""
    stored = {tensor.name for tensor in whole.initializer}
    declared = [value.name for value in whole.input if value.name not in stored]
    known = {*stored, *declared, *(name for node in whole.node for name in node.output)}
    starts = declared if inputs is None else _names("inputs", inputs, known)
    ends = [o.name for o in whole.output] if outputs is None else _names("outputs", outputs, known)
    nodes = models.nodes_between(whole, starts, ends)
    if inputs is None and outputs is not None:
        starts = [name for name in starts if name in _used(nodes, ends)]
    return starts, nodes, ends


def _used(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> set[str]:
    return {*outputs, *(name for node in nodes for name in models.reads(node))}


def input_names(
    source: Any, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> list[str]:
    """The inputs that `from_onnx` would give the graph."""
    return _cut(models.load(source).graph, inputs, outputs)[0]


def data_files(path: Path) -> set[Path]:
    """Lists the files that `from_onnx` reads beside the model."""
    return models.data_files(path)


def from_onnx(
    source: Any,
    shapes: Mapping[str, Sequence[int | str]],
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    values: Mapping[str, Any] | None = None,
) -> Graph:
    model = with_values(models.load(source), values or {})
    starts, nodes, ends = _cut(model.graph, inputs, outputs)
    if not isinstance(shapes, Mapping):
        raise GraphError(
            f"shapes is {shapes!r}; give a dict with the keys {', '.join(map(repr, starts))}"
        )
    models.check_names("shapes", list(shapes), starts)
    used = _used(nodes, ends).difference(starts)
    stored = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in used}
    declared = [value.name for value in model.graph.input]
    if lacking := sorted(used.difference(stored, *(node.output for node in nodes))):
        remedy = "add it to inputs" if lacking[0] in declared else "the model is incomplete"
        raise GraphError(f"the outputs need {lacking[0]!r}, which nothing provides; {remedy}")
    _refuse_unsupported(nodes, starts)

    importer, types = _Importer(model, starts, ends), _declared_types(model, starts)
    forms = {name: _form(name, types.get(name), shapes.get(name)) for name in starts}

    def build(fixed: dict[str, int]) -> Graph:
        nonlocal importer
        importer = _Importer(model, starts, ends)
        for name, tensor in stored.items():
            importer.store(name, tensor)
        for name, (shape, dtype) in forms.items():
            sizes = [fixed.get(size, size) for size in shape]
            importer.values[name] = importer.graph.input(name, sizes, dtype)
        for node in nodes:
            importer.run(node)
        for name in ends:
            importer.output(name)
        return importer.graph

    build_until_sizes_settle(build)
    is_foreign = any(_own(node) and node.domain not in models.STANDARD_DOMAINS for node in nodes)
    if find_spec("onnxruntime") and not is_foreign:
        part = _part(model, nodes, list(stored.values()), importer.graph, ends)
        made = ((name, importer.values[name]) for node in nodes for name in node.output if name)
        tensors = {value.name: name for name, value in made if type(value) is Value}
        run, trace = partial(_run_with_onnxruntime, part), partial(_trace, part, tensors)
        importer.graph.origin = Origin("ONNX Runtime", run, False, trace=trace)
    return importer.graph


def _own(node: onnx.NodeProto, is_used: bool = False) -> Any:
    """The user's converter, which may leave out the op's domain."""
    return own_converter(models.op_type(node), is_used) or own_converter(node.op_type, is_used)


def _names(what: str, names: Sequence[str], known: set[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    models.check_names(what, names, known)
    return names


def _refuse_unsupported(nodes: Sequence[onnx.NodeProto], inputs: Sequence[str]) -> None:
    """Only nodes that depend on an input need a converter; the others are evaluated now."""
    varying = set(inputs)
    missing: dict[str, str] = {}
    for node in nodes:
        kind = models.op_type(node)
        if kind.startswith(models.RANDOM) or (
            kind not in SHAPE_READERS and varying.intersection(models.reads(node))
        ):
            if kind in SIZED_BY_DATA:
                raise UnsupportedError(
                    f"{kind} {node.name or node.output[0]!r}: {DATA_DEPENDENT}; cut the model "
                    f"before it, with outputs={[name for name in node.input if name in varying]}"
                )
            if kind not in (*CONVERTERS, "If") and not _own(node):
                missing.setdefault(kind, node.name or node.output[0])
            varying.update(node.output)
    if missing:
        listed = ", ".join(f"{kind} (node {name!r})" for kind, name in missing.items())
        raise UnsupportedError(
            f"these ONNX ops are not supported: {listed}; inputs= and outputs= can cut them out"
        )


def _declared_types(model: onnx.ModelProto, names: Sequence[str]) -> dict[str, onnx.TypeProto]:
    types = {value.name: value.type for value in (*model.graph.value_info, *model.graph.input)}
    if not types.keys() >= set(names):
        try:
            inferred = onnx.shape_inference.infer_shapes(model).graph
        except (onnx.shape_inference.InferenceError, ValueError) as error:
            raise GraphError(f"onnx cannot infer the model's types: {error}") from None
        types |= {value.name: value.type for value in (*inferred.value_info, *inferred.output)}
    return types


def _form(name: str, declared: onnx.TypeProto | None, given: Any) -> tuple[list[Any], Any]:
    """An input's shape, with names for its open sizes, and its dtype."""
    tensor = (
        declared.tensor_type
        if declared
        else helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None).tensor_type
    )
    if not tensor.elem_type:
        raise UnsupportedError(f"input {name!r} is not a tensor")
    dims = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
        for d in tensor.shape.dim
    ]
    if given is None and not tensor.HasField("shape"):
        raise GraphError(
            f"input {name!r} has no stated rank; "
            f"give shapes={{{name!r}: (...)}}, or --shape on the command line"
        )
    if given is None:
        is_named = (
            isinstance(d, int) or not (d in NO_NAMES or d.lstrip("-").isdecimal()) for d in dims
        )
        given = [
            d if named else f"{name}_{n}"
            for n, (d, named) in enumerate(zip(dims, is_named, strict=True))
        ]
    given = tuple(
        size if isinstance(size, str) else arguments.integer(f"a size of {name!r}", size, 0)
        for size in (given if arguments.is_sequence(given) else [given])
    )
    fits = len(given) == len(dims) and all(
        isinstance(d, str) or d == n for d, n in zip(dims, given, strict=True)
    )
    if tensor.HasField("shape") and not fits:
        raise GraphError(
            f"input {name!r} is given the shape {given}, "
            f"but the model fixes [{', '.join(map(str, dims))}]"
        )
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        raise GraphError(f"input {name!r} has the unknown element type {tensor.elem_type}")
    return list(given), helper.tensor_dtype_to_np_dtype(tensor.elem_type)


class _Importer:
    """Each tensor becomes a graph value or, if no input affects it, an array."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self.graph, self.opset = Graph(), models.opset(model)
        self.opsets = {entry.domain: entry.version for entry in model.opset_import} | {
            "": self.opset
        }
        self.values: dict[str, Any] = {}
        self.new_name = Namer(self.graph.names, inputs)
        self.listed: set[str] = set()
        self.new_output_name = Namer(set(outputs))

    def store(self, name: str, tensor: onnx.TensorProto) -> None:
        try:
            self.values[name] = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise GraphError(f"the initializer {name!r} is damaged: {error}") from None

    def run(self, node: onnx.NodeProto) -> None:
        name = self.new_name(node.name or "".join(node.output[:1]) or node.op_type)
        with BuildStep(self.graph, node.op_type, name).atomically() as step:
            try:
                results = self.results(node)
            except GraphError as error:
                if any(0 in getattr(self.values.get(name), "shape", ()) for name in node.input):
                    raise UnsupportedError(f"an operand is empty: {error}") from None
                raise
            except Error:
                raise
            except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
                raise GraphError(f"its inputs or attributes are invalid: {error}") from error
            if len(results) == 1 and type(results[0]) is Value and node.op_type != "If":
                results[0] = step.finish(results[0])
        for position, output in enumerate(node.output):
            if output:
                self.values[output] = (
                    results[position] if position < len(results) else _Missing(node, output)
                )

    def read(self, name: str) -> Any:
        if isinstance(value := self.values[name], _Missing):
            raise UnsupportedError(value.problem)
        return value

    def branch(self, branch: onnx.GraphProto) -> list[Any]:
        """Imports a subgraph in a scope of its own, whose names may hide those around it."""
        outer = self.values
        self.values = {name: outer[name] for name in models.free_names(branch)}
        try:
            for tensor in branch.initializer:
                self.store(tensor.name, tensor)
            for inner in branch.node:
                self.run(inner)
            return [self.read(value.name) for value in branch.output]
        finally:
            self.values = outer

    def results(self, node: onnx.NodeProto) -> list[Any]:
        kind, operands = (
            models.op_type(node),
            {name: self.read(name) for name in models.reads(node)},
        )
        call = OnnxCall(self.graph, node, [operands.get(name) for name in node.input], self.opset)
        if own := _own(node, is_used=True):
            attributes = {attribute.name: call.get(attribute.name) for attribute in node.attribute}
            is_constant = operands and not any(isinstance(x, Value) for x in call.inputs)
            result = own(
                *([call.x, *call.inputs[1:]] if is_constant else call.inputs), **attributes
            )
            return [result] if isinstance(result, Value) else list(result)
        if kind == "If":
            if has_sizes(call[0]):
                raise UnsupportedError(
                    "its condition depends on an open size; fix that with shapes="
                )
            if isinstance(call[0], Value):
                return either_branch(call, self.branch)
            return self.branch(call.need("then_branch" if np.all(call[0]) else "else_branch"))
        if kind in SHAPE_READERS:
            shape = call[0].shape[call.get("start", 0) : call.get("end")]
            return [as_tensor(shape if kind == "Shape" else math.prod(shape), "int64")]
        is_weight = kind.endswith("DequantizeLinear") and quantized.is_weight(call[0])
        if not (is_weight or any(isinstance(operand, Value) for operand in operands.values())):
            if not any(map(has_sizes, operands.values())):
                return evaluate_constant(node, operands, self.opsets)
            if (found := evaluate_sizes(call, operands, self.opsets)) is not None:
                return list(found)
        for position, operand in enumerate(call.inputs[: 1 if kind in TAKERS.split() else None]):
            if has_sizes(operand):
                call.inputs[position] = as_value(self.graph, operand)
        if kind not in CONVERTERS:
            raise UnsupportedError("tinyconv has no such op")
        return convert(call)

    def output(self, name: str) -> None:
        """A tensor that is listed again gets a new name."""
        if has_sizes(value := self.read(name)):
            value = as_value(self.graph, value)
        if not isinstance(value, Value):
            value = self.graph.constant(value, np.asarray(value).dtype)
        self.graph.output(value, name if name not in self.listed else self.new_output_name(name))
        self.listed.add(name)


class _Missing:
    """An optional output that a converter does not compute. It is only a problem if it is read."""

    def __init__(self, node: onnx.NodeProto, name: str) -> None:
        self.problem = f"the output {name!r} of {node.op_type} is not supported; only its first is"


def _part(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    stored: Sequence[onnx.TensorProto],
    graph: Graph,
    ends: Sequence[str],
) -> onnx.ModelProto:
    """What was imported, as a model of its own."""

    def described(name: str, port: Port) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
        return helper.make_tensor_value_info(name, kind, port.shape)

    inputs = [described(port.name, port) for port in graph.inputs]
    outputs = list(map(described, ends, graph.outputs))
    part = helper.make_graph(nodes, "part", inputs, outputs, stored)
    return models.model_of(part, model.opset_import)


def _trace(
    model: onnx.ModelProto, tensors: Mapping[str, str], inputs: Sequence[Any]
) -> dict[str, Any]:
    """`tensors` gives the model's name for each of some values."""
    exposed = copy.deepcopy(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, tensors.values()))
    return dict(zip(tensors, _run_with_onnxruntime(exposed, inputs, "float32"), strict=True))


def _run_with_onnxruntime(model: onnx.ModelProto, inputs: Sequence[Any], dtype: DType) -> Any:
    """Runs the model for `compare`. It computes in the model's own dtypes, whatever `dtype` is."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        feed = {v.name: np.asarray(x) for v, x in zip(model.graph.input, inputs, strict=True)}
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(None, feed)
    except Exception as error:  # its errors share no narrower base
        raise UnsupportedError(str(error).partition("\n")[0]) from error
