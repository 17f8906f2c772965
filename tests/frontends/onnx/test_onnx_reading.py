"""Reading a model: without `import onnx`, and with one copy of its weights."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tinyconv as tc
from tests.frontends.onnx.test_onnx import model_of, node, normal
from tests.helpers import with_peak_bytes
from tinyconv.frontends.onnx.protos import COMMON_TYPES, array_of

FRESH_PROCESS = """
import sys
import tinyconv as tc
from tinyconv.frontends.onnx import protos

graph = tc.from_onnx(sys.argv[1])
assert graph.outputs[0].shape == ("n", 300), graph.outputs
assert not {"onnx", "ml_dtypes", "onnxruntime"} & set(sys.modules)

import onnx

assert onnx.ModelProto is protos.ModelProto
assert tc.from_onnx(onnx.load(sys.argv[1])).outputs == graph.outputs
"""


def test_a_plain_model_does_not_import_onnx(tmp_path, rng):
    nodes = [
        node("Identity", "w", "same"),
        node("Mul", "x same", "scaled"),
        node("Shape", "x", "batch", end=1),
        node("Constant", "", "rest", value_ints=[-1]),
        node("Concat", "batch rest", "shape", axis=0),
        node("Reshape", "scaled shape", "y"),
    ]
    model = model_of(nodes, {"x": ["n", 3, 100]}, w=normal(rng, 3, 100))
    onnx.save_model(model, tmp_path / "model.onnx", save_as_external_data=True)
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, tmp_path / "model.onnx"], check=True)


@pytest.mark.parametrize("element_type", COMMON_TYPES)
def test_tensors_are_read_as_onnx_reads_them(element_type, rng):
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    for shape in [(), (0, 2), (2, 3)]:
        array = np.asarray(rng.integers(-99, 99, shape) / 8 if dtype.kind == "f" else
                           rng.integers(-(2**62), 2**62, shape)).astype(dtype)  # fmt: skip
        listed = helper.make_tensor("t", element_type, shape, array.ravel().tolist())
        for tensor in (listed, numpy_helper.from_array(array)):
            np.testing.assert_array_equal(array_of(tensor), array, strict=True)


@pytest.mark.parametrize("place", ["initializer", "node", "external"])
def test_a_graph_and_its_origin_share_one_copy_of_the_weights(place, tmp_path, rng):
    w = normal(rng, 256, 256, 3, 3)
    nodes, arrays = [node("Conv", "x w", "y")], {"w": w}
    if place == "node":
        nodes.insert(0, node("Constant", "", "w", value=numpy_helper.from_array(arrays.pop("w"))))
    model, path = model_of(nodes, {"x": [1, 256, 3, 3]}, **arrays), tmp_path / "model.onnx"
    onnx.save_model(model, path, save_as_external_data=place == "external")
    tc.from_onnx(path)  # The first call imports modules.
    graph, peak = with_peak_bytes(tc.from_onnx, path)
    assert peak < 1.2 * w.nbytes
    x = normal(rng, 1, 256, 3, 3)
    (y,) = graph.origin.run([x], "float32")
    np.testing.assert_allclose(y.ravel(), (w * x).sum((1, 2, 3)), atol=1e-3)


@pytest.mark.parametrize(("key", "value"), [("offset", "4"), ("offset", "-4"), ("length", "1204")])
def test_external_data_must_lie_within_its_file(key, value, tmp_path, rng):
    model = model_of([node("Mul", "x w", "y")], {"x": [300]}, w=normal(rng, 300))
    onnx.save_model(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    model = onnx.load_model(path, load_external_data=False)
    next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value
    path.write_bytes(model.SerializeToString())
    with pytest.raises(tc.GraphError, match="does not lie within the 1200 bytes"):
        tc.from_onnx(path)


def test_only_arrays_that_cannot_change_are_shared(rng):
    data = normal(rng, 1000).tobytes()
    read_only = np.frombuffer(bytearray(data), "f4")
    read_only.flags.writeable = False
    # An unpickled array lies in bytes too, but can be written.
    unpickled = pickle.loads(pickle.dumps(np.frombuffer(data, "f4").copy(), 4))
    for array, is_shared in [
        (np.frombuffer(data, "f4").reshape(10, 100), True),
        (np.frombuffer(data, "f4")[::2], False),
        (read_only, False),
        (unpickled, False),
        (np.broadcast_to(unpickled, (1, 1000)), False),
    ]:
        held = tc.Graph().constant(array).node.op.array
        assert np.shares_memory(held, array) == is_shared
