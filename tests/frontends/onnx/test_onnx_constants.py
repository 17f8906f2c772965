"""A node means the same on constants as on inputs, and damaged files get clear errors."""

import random
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, external_data_helper, helper, numpy_helper
from torch import nn

import tinyconv as tc
from tests.frontends.onnx.test_onnx import model_of, node, normal
from tests.helpers import Lambda, assert_close, export_onnx
from tinyconv.cli import main

SCALES = {"s": np.float32([1, 1, 2, 1.5])}
STATISTICS = {name: np.linspace(0.5, 2, 4, dtype="f4") ** n for n, name in enumerate("abde", 1)}
KERNEL = {"w": np.linspace(-1, 1, 32, dtype="f4").reshape(4, 2, 2, 2), "a": STATISTICS["a"]}
REGIONS = np.float32([[0, 0, 0, 7, 5], [1, 1, 3, 4.5, 3], [1, -3, 2, 12, 9]])
CASES = [
    *((opset, "BatchNormalization", STATISTICS, {"momentum": 0.9}) for opset in (9, 13)),
    (17, "ConvTranspose", KERNEL, {"group": 2}),
    *((11, kind, {}, {"axis": 1}) for kind in ("Softmax", "LogSoftmax", "Hardmax")),
    (13, "Hardmax", {}, {"axis": 1}),
    (11, "Unsqueeze", {}, {"axes": [3, 0]}),
    (10, "Resize", SCALES, {"mode": "linear"}),
    (9, "Upsample", SCALES, {"mode": "linear"}),
    (12, "Celu", {}, {"alpha": -0.5}),
    (13, "LRN", {}, {"size": 3, "alpha": 0.5}),
    (11, "MaxPool", {}, {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}),
    (11, "ReduceProd", {}, {"axes": [1]}),
    (
        9,
        "Scatter",
        {"at": np.ones((1, 2, 3, 4), int), "new": KERNEL["w"].reshape(-1)[:24].reshape(1, 2, 3, 4)},
        {},
    ),
    (9, "MaxRoiPool", {"r": REGIONS}, {"pooled_shape": [2, 3], "spatial_scale": 0.5}),
    (10, "RoiAlign", {"r": REGIONS[:, 1:], "n": np.array([0, 1, 1])}, {"spatial_scale": 0.5}),
]


def in_onnxruntime(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("opset", "kind", "arrays", "attributes"), CASES, ids=lambda c: str(c)[:12]
)
def test_a_constant_branch(opset, kind, arrays, attributes, rng):
    nodes = [node(kind, " ".join(["k", *arrays]), "c", **attributes), node("Add", "x c", "y")]
    model = model_of(nodes, {"x": [1]}, opset=opset, k=normal(rng, 2, 4, 3, 4) + 1, **arrays)
    x = normal(rng, 1)
    assert_close(tc.compile(tc.from_onnx(model))(x), in_onnxruntime(model, x))


def test_integers_stay_exact_and_branches_use_the_same_definitions(rng):
    def branch(kind):
        output = helper.make_tensor_value_info(kind, TensorProto.FLOAT, None)
        return helper.make_graph([node(kind, "k", kind, axis=1)], kind, [], [output])

    nodes = [
        node("Unsqueeze", "most", "end", axes=[0]),
        node("Div", "seven two", "start"),
        node("Slice", "x start end", "tail"),
        node("If", "yes", "c", then_branch=branch("Softmax"), else_branch=branch("LogSoftmax")),
        node("Add", "tail c", "y"),
    ]
    integers = {"most": np.array(2**63 - 1), "seven": np.array([-7]), "two": np.array([2])}
    model = model_of(
        nodes, {"x": [9]}, opset=11, k=normal(rng, 2, 2, 3), yes=np.array(True), **integers
    )
    assert_close(tc.compile(tc.from_onnx(model))(x := normal(rng, 9)), in_onnxruntime(model, x))


def test_integers_that_float64_would_round(rng):
    nodes = [node("Add", "a b", "n"), node("Gather", "x n", "y")]
    model = model_of(nodes, {"x": [3]}, a=np.array([1 - 2**53]), b=np.array([1 + 2**53]))
    assert tc.compile(tc.from_onnx(model))(x := normal(rng, 3)) == x[2]


def scan_of(kind, **attributes):
    """A body that adds an op of each slice to its state, and gives every state."""
    nodes = [node(kind, "item", "t", **attributes), node("Add", "old t", "new")]
    old, item, new, each = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [3, 4])
        for name in ("old", "item", "new", "each")
    )
    nodes.append(node("Identity", "new", "each"))
    return helper.make_graph(nodes, "body", [old, item], [new, each])


@pytest.mark.parametrize("case", ["scan 8", "softmax in a scan", "weights of 16 bits"])
def test_what_onnx_reference_lacks_needs_no_onnxruntime(case, rng, monkeypatch):
    arrays = {"k": normal(rng, 2, 5, 3, 4), "start": normal(rng, 2, 3, 4)}
    if case == "scan 8":
        attributes = {"body": scan_of("Tanh"), "num_scan_inputs": 1, "directions": [1]}
        opset, first = 8, helper.make_node("Scan", ["n", "start", "k"], ["s", "c"], **attributes)
        arrays["n"] = np.array([5, 3])
    elif case == "softmax in a scan":
        attributes = {"body": scan_of("Softmax", axis=0), "num_scan_inputs": 1}
        opset, first = 11, helper.make_node("Scan", ["start", "k"], ["s", "c"], **attributes)
        arrays = {name: array[0] for name, array in arrays.items()}
    else:
        opset, first = 13, node("DequantizeLinear", "k scale", "c", domain="com.microsoft")
        arrays = {"k": rng.integers(0, 60000, (3, 4), np.uint16), "scale": np.array(0.1, "f4")}
    model = model_of([first, node("Add", "x c", "y")], {"x": [1]}, opset=opset, **arrays)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    want = in_onnxruntime(model, x := normal(rng, 1))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert_close(tc.compile(tc.from_onnx(model))(x), want)


@pytest.mark.parametrize("source", ["x", "k"])
def test_training_is_refused_on_inputs_and_on_constants(source, rng):
    norm = helper.make_node("BatchNormalization", [source, *STATISTICS], ["t", "m", "v", "p", "q"])
    arrays = {"k": normal(rng, 2, 4), **STATISTICS}
    model = model_of([norm, node("Add", "x t", "y")], {"x": [2, 4]}, opset=13, **arrays)
    with pytest.raises(tc.UnsupportedError, match="training mode"):
        tc.from_onnx(model)


def test_celu_with_a_negative_alpha():
    model = model_of([node("Celu", "x", "y", alpha=-0.5)], {"x": [2]})
    assert_close(tc.compile(tc.from_onnx(model))([-1, 1]), [-3.194528, 1])


def test_one_tensor_as_two_outputs():
    x = torch.randn(5)
    program = tc.compile(tc.from_onnx(export_onnx(Lambda(lambda x: (y := x.sin(), y, x)), (x,))))
    for got, want in zip(program(x), (x.sin(), x.sin(), x), strict=True):
        assert_close(got, want)
    assert tc.compare(program).ok


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_absurd_scale_is_refused_at_once(mode):
    resize = helper.make_node("Resize", ["x", "", "s"], ["y"], mode=mode)
    model = model_of([resize], {"x": [1, 1, 400]}, s=np.float32([1, 1, 8.6e9]))
    with pytest.raises(tc.LimitError):
        tc.compile(tc.from_onnx(model))


def test_a_link_out_of_the_folder_is_refused_whatever_onnx_does(tmp_path, rng, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    constant = node("Constant", "", "w", value=numpy_helper.from_array(normal(rng, 300), "w"))
    model, path = model_of([constant, node("Mul", "x w", "y")], {"x": [300]}), folder / "m.onnx"
    onnx.save_model(model, path, save_as_external_data=True, location="w", convert_attribute=True)
    assert tc.compare(tc.compile(tc.from_onnx(path))).ok
    (folder / "w").symlink_to((folder / "w").rename(tmp_path / "outside"))
    monkeypatch.delattr(external_data_helper, "load_external_data_for_tensor")
    with pytest.raises(tc.GraphError, match="outside the model's folder"):
        tc.from_onnx(path)


def test_a_file_with_any_byte_changed_imports_or_gets_one_of_our_errors():
    layers = nn.Conv1d(1, 1, 2), nn.Upsample(scale_factor=2), nn.MaxPool1d(2), nn.Flatten()
    whole = export_onnx(nn.Sequential(*layers), (torch.randn(1, 1, 4),))
    rng, refused = random.Random(0), 0
    for position in [*range(len(whole))] * 2:
        damaged = bytearray(whole)
        damaged[position] = rng.choice([0, 0x7F, 0xFF, rng.randrange(256)])
        try:
            tc.from_onnx(bytes(damaged))
        except tc.Error:
            refused += 1
    assert 0 < refused < 2 * len(whole)


def test_the_command_gives_one_line_and_status_2(tmp_path, capsys):
    def npy(header):
        return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header

    good = model_of([node("Relu", "x", "y")], {"x": [3]})
    untyped = model_of([node("Relu", "x", "y")], {"x": [3]})
    untyped.graph.input[0].type.tensor_type.elem_type = 99
    fine = b"{'descr': '<f4', 'fortran_order': False, 'shape': (3,)}"
    cases = [
        (good.SerializeToString(), npy(fine.replace(b"(3,)", b"((3,)"))),
        (good.SerializeToString(), npy(fine.replace(b"3", b"3" + b"0" * 14))),
        (good.SerializeToString().replace(b"Relu", b"R\xfflu"), npy(fine) + bytes(12)),
        (untyped.SerializeToString(), npy(fine) + bytes(12)),
    ]
    for model, array in cases:
        (tmp_path / "m.onnx").write_bytes(model)
        (tmp_path / "x.npy").write_bytes(array)
        assert main(["compare", str(tmp_path / "m.onnx"), str(tmp_path / "x.npy")]) == 2
        assert capsys.readouterr().err.count("\n") == 1
