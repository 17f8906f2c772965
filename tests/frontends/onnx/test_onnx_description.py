"""What the importer gives a session: ONNX Runtime's description of a model, and a lenient graph."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import tinyconv as tc
from tests.frontends.onnx.test_onnx import model_of, node, normal
from tests.helpers import assert_close
from tinyconv.frontends.onnx.importer import describe, from_onnx_described

META = (
    "producer_name", "graph_name", "domain", "description", "graph_description", "version",
    "custom_metadata_map",
)  # fmt: skip


def session_of(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def described_by_onnxruntime(source):
    session = session_of(source)
    kinds = ("inputs", "outputs", "overridable_initializers")
    lists = {kind: getattr(session, f"get_{kind}")() for kind in kinds}
    return {
        **{
            kind: [{"name": x.name, "type": x.type, "shape": x.shape} for x in entries]
            for kind, entries in lists.items()
        },
        "meta": {key: getattr(session.get_modelmeta(), key) for key in META},
        "data_files": [],
    }


@pytest.mark.parametrize("x", [["n", 3, 8, 8], [None, 3, "h", "?"], [-1, 3, 8, "w"]])
@pytest.mark.parametrize("y", [None, ["a", "b", None, None], ["a", 5, "c", 8], ["a", 4]])
def test_shapes_are_onnxruntimes(x, y, rng):
    model = model_of([node("Conv", "x w", "y")], {"x": x}, w=normal(rng, 4, 3, 1, 1))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, y))
    source = model.SerializeToString()
    got, want = describe(source), described_by_onnxruntime(source)
    assert got["inputs"] == want["inputs"]
    # ONNX Runtime's inference loses the name of a size that passes through a window.
    for size, wanted in zip(got["outputs"][0]["shape"], want["outputs"][0]["shape"], strict=True):
        assert size == wanted or (wanted is None and size in x)


@pytest.mark.parametrize("ir_version", [3, 8])
def test_metadata_defaults_and_order(ir_version, rng):
    nodes = [node("Add", "b w", "y"), node("ArgMax", "a", "best")]
    inputs = {"b": [3], "w": [3], "unused": [], "a": ["n", 2]}
    model = model_of(nodes, inputs, ["y", "a"], opset=8, w=normal(rng, 3))
    model.graph.output.append(helper.make_tensor_value_info("best", TensorProto.INT64, [1, 2]))
    model.graph.output[1].CopyFrom(model.graph.input[3])
    model.ir_version = ir_version
    if ir_version > 3:
        model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
        model.doc_string, model.graph.doc_string = "A model.", "A graph."
        helper.set_model_props(model, {"character": "a\nb\n字"})
    graph, description = from_onnx_described(source := model.SerializeToString())
    assert json.loads(json.dumps(description)) == described_by_onnxruntime(source)
    assert description == describe(source) and graph.origin is None
    assert [port.name for port in graph.inputs] == ["b", "unused", "a"]
    assert [port.name for port in graph.outputs] == ["y", "a", "best"]


def test_a_model_that_does_not_import_is_described_as_declared():
    model = model_of([node("SequenceLength", "x", "y")], {})
    model.graph.input.append(helper.make_tensor_sequence_value_info("x", TensorProto.DOUBLE, [2]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.INT64, []))
    assert describe(model) == described_by_onnxruntime(model.SerializeToString())


def test_data_files_are_relative_to_the_model(tmp_path, rng):
    model = model_of([node("Mul", "x w", "y")], {"x": [300]}, w=normal(rng, 300))
    (tmp_path / "data").mkdir()
    onnx.save_model(model, tmp_path / "m.onnx", save_as_external_data=True, location="data/w.bin")
    assert describe(tmp_path / "m.onnx")["data_files"] == ["data/w.bin"]


def test_axes_that_share_a_name_may_differ(rng):
    nodes = [node("Relu", "x", "y"), node("Add", "x other", "z")]
    model = model_of(nodes, {"x": ["d", "d"], "other": ["d", "d"]}, ["y", "z"])
    program = tc.compile(from_onnx_described(model)[0])
    feed = {"x": normal(rng, 2, 5), "other": normal(rng, 2, 5)}
    wanted = session_of(model.SerializeToString()).run(None, feed)
    for got, want in zip(program(**feed), wanted, strict=True):
        assert_close(got, want)
    with pytest.raises(tc.Error):
        program(feed["x"], np.zeros((2, 4), "f4"))
