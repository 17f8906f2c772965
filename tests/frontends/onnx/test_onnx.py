import itertools

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import tinyconv as tc
from tests.helpers import assert_close, export_onnx


def model_of(nodes, inputs, outputs=("y",), opset=17, **arrays):
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in inputs.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs.split(), [output], **attributes)


def normal(rng, *shape):
    return rng.normal(size=shape).astype("f4")


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 18, 20])
def test_each_opset(opset, rng):
    module = nn.Sequential(
        nn.ReflectionPad2d(1), nn.Conv2d(3, 4, 3), nn.PReLU(4), nn.ReLU6(), nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 4, 3, 2), nn.InstanceNorm2d(4),
        nn.Upsample(scale_factor=2) if opset > 7 else nn.ZeroPad2d((4, 5, 5, 4)),
        nn.AvgPool2d(3, 2, 1), nn.Softmax(1), nn.Flatten(), nn.Linear(324, 5),
    ).eval()  # fmt: skip
    x = torch.randn(2, 3, 8, 8)
    model = export_onnx(module, (x,), opset_version=opset, keep_initializers_as_inputs=True)
    program = tc.compile(tc.from_onnx(model))
    assert_close(program(x), module(x).detach())
    result = tc.compare(program)
    assert result.ok and result.reference.endswith("and ONNX Runtime")


def test_opset_6_broadcasts_by_attribute(rng):
    nodes = [node("Add", "x b", "sum", broadcast=1, axis=1), node("PRelu", "sum b", "y")]
    x, b = normal(rng, 2, 3, 4, 3), normal(rng, 3)
    got = tc.compile(tc.from_onnx(model_of(nodes, {"x": x.shape}, opset=6, b=b)))(x)
    total = x + b[:, None, None]
    assert_close(got, np.where(total > 0, total, total * b[:, None, None]))


@pytest.mark.parametrize(("stride", "extra"), [(1, 0), (2, 1), (3, 0), (5, 2)])
def test_conv_transpose_crops_by_the_specification(stride, extra, rng):
    x, w, b = normal(rng, 1, 4, 6), normal(rng, 4, 3, 4), normal(rng, 6)
    full = torch.conv_transpose1d(torch.tensor(x), torch.tensor(w), None, stride, groups=2).numpy()
    length = full.shape[-1] + extra
    for auto_pad, size in itertools.product(
        ["SAME_UPPER", "SAME_LOWER", "NOTSET"], [None, length - 3, length + 2]
    ):
        shape = {"output_shape": [size]} if size else {}
        conv = node(
            "ConvTranspose",
            "x w b",
            "y",
            strides=[stride],
            output_padding=[extra],
            group=2,
            auto_pad=auto_pad,
            **shape,
        )
        size = size or (length if auto_pad == "NOTSET" else 6 * stride)
        total = max(length - size, 0)
        start = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        want = np.pad(full, [(0, 0), (0, 0), (0, 9)])[..., start : start + size] + b[:, None]
        assert_close(tc.compile(tc.from_onnx(model_of([conv], {"x": x.shape}, w=w, b=b)))(x), want)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_auto_pad_with_dilation(auto_pad, rng):
    x, w = normal(rng, 1, 2, 10, 9), normal(rng, 3, 2, 2, 4)
    conv = node("Conv", "x w", "y", auto_pad=auto_pad, strides=[1, 2], dilations=[3, 1])
    pads = {"SAME_UPPER": (1, 2, 1, 2), "SAME_LOWER": (2, 1, 2, 1), "VALID": (0,) * 4}[auto_pad]
    want = torch.conv2d(
        nn.functional.pad(torch.tensor(x), pads), torch.tensor(w), None, (1, 2), 0, (3, 1)
    )
    program = tc.compile(tc.from_onnx(model_of([conv], {"x": x.shape}, w=w)))
    assert_close(program(x), want)
    assert tc.compare(program).ok


@pytest.fixture
def chain(rng):
    """x -> scaled -> positive -> y, with its nodes out of order and an open batch size."""
    nodes = [
        node("Relu", "scaled", "positive"),
        node("Mul", "x w", "scaled"),
        node("Sinh", "positive", "y"),
    ]
    return model_of(nodes, {"x": ["batch", 300]}, w=normal(rng, 300))


def test_open_dimensions_and_cutting(chain, rng):
    x, w = normal(rng, 2, 300), numpy_helper.to_array(chain.graph.initializer[0])
    graph = tc.from_onnx(chain, {"x": (2, 300)}, outputs=["positive", "scaled"])
    assert [port.name for port in graph.outputs] == ["positive", "scaled"]
    assert_close(tc.compile(graph)(x=x)[0], np.maximum(x * w, 0))
    middle = tc.compile(
        tc.from_onnx(chain, {"scaled": (2, 300)}, inputs=["scaled"], outputs=["positive"])
    )
    assert_close(middle(scaled=x), np.maximum(x, 0))
    assert tc.compare(middle).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"x": (2, 4)}}, r"the model fixes \[batch, 300\]"),
        ({"shapes": {"X": (2, 300)}}, "did you mean 'x'"),
        ({"outputs": ["scale"]}, "did you mean 'scaled'"),
        ({"inputs": ["w"]}, "need 'x'.*add it to inputs"),
    ],
)
def test_bad_cuts_and_shapes(chain, options, message):
    with pytest.raises(tc.GraphError, match=message):
        tc.from_onnx(chain, **{"outputs": ["positive"], **options})


def test_all_unsupported_ops_are_listed_but_constant_ones_run(rng, fewer_onnx_ops):
    nodes = [
        node("Floor", "w", "floor"),
        node("Sinh", "x", "a"),
        node("Tan", "a", "b"),
        node("Add", "b floor", "y"),
    ]
    with pytest.raises(
        tc.UnsupportedError, match=r"supported: Sinh \(node 'a'\), Tan \(node 'b'\);"
    ):
        tc.from_onnx(model := model_of(nodes, {"x": [3]}, w=(w := 5 * normal(rng, 3))))
    assert_close(tc.compile(tc.from_onnx(model, inputs=["b"]))(w), w + np.floor(w))


def test_sign_keeps_a_nan():
    program = tc.compile(tc.from_onnx(model_of([node("Sign", "x", "y")], {"x": [4]})))
    np.testing.assert_array_equal(program([np.nan, -2.5, 0, 3]), [np.nan, -1, 0, 1])


def test_damaged_files(chain, tmp_path):
    cyclic = model_of([node("Add", "x y", "a"), node("Relu", "a", "y")], {"x": [3]})
    whole = chain.SerializeToString()
    for source, message in [
        (cyclic, "cycle through"),
        (whole[: len(whole) // 2], "cut short"),
        (b"", "not an ONNX model"),
        (b"name,age\nAda,36\n", "not an ONNX model"),
        (tmp_path / "missing.onnx", "cannot read"),
        (model_of([node("Relu", "ghost", "y")], {"x": [3]}), "need 'ghost'"),
        (model_of([node("Conv", "x", "y")], {"x": [1, 1, 3]}), "Conv 'y'.*invalid"),
        (3, "give a path"),
    ]:
        with pytest.raises(tc.GraphError, match=message):
            tc.from_onnx(source)


def test_external_data_stays_inside_the_models_folder(chain, tmp_path, rng):
    (folder := tmp_path / "model").mkdir()
    w, path = numpy_helper.to_array(chain.graph.initializer[0]), folder / "model.onnx"
    onnx.save_model(chain, path, save_as_external_data=True, location="weights.bin")
    options = {"shapes": {"x": (1, 300)}, "outputs": ["scaled"]}
    assert_close(tc.compile(tc.from_onnx(path, **options))(w[None]), w[None] ** 2)
    with pytest.raises(tc.GraphError, match="give the model's path"):
        tc.from_onnx(path.read_bytes(), **options)

    outside = (folder / "weights.bin").rename(tmp_path / "outside.bin")
    (folder / "link.bin").symlink_to(outside)
    for location in ["../outside.bin", str(outside), "link.bin"]:
        model = onnx.load_model(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(tc.GraphError, match="cannot read"):
            tc.from_onnx(path, **options)


def test_external_data_in_a_download_cache(chain, tmp_path):
    """There the model and its data are links into one folder of blobs."""
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    w, path = numpy_helper.to_array(chain.graph.initializer[0]), snapshot / "model.onnx"
    onnx.save_model(chain, path, save_as_external_data=True, location="data")
    for name, blob in [("model.onnx", "1"), ("data", "2")]:
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    options = {"shapes": {"x": (1, 300)}, "outputs": ["scaled"]}
    assert_close(tc.compile(tc.from_onnx(path, **options))(w[None]), w[None] ** 2)

    (tmp_path / "outside").write_bytes((blobs / "2").read_bytes())
    (snapshot / "link").symlink_to(tmp_path / "outside")
    for location in ["../../blobs/2", str(blobs / "2"), "link"]:
        model = onnx.load_model(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(tc.GraphError, match="outside the model's folder"):
            tc.from_onnx(path, **options)


@pytest.mark.parametrize("pads", [(-1, 1), (2, -2)])
def test_a_reflection_may_reach_what_the_other_end_crops(pads, rng):
    """torch exports such a Pad, although ONNX Runtime refuses it on a short axis."""
    amounts = np.array([1, pads[0], 0, pads[1]])
    model = model_of([node("Pad", "x p", "y", mode="reflect")], {"x": (3, "w")}, p=amounts)
    dynamic = tc.compile(tc.from_onnx(model), checked=True)
    shortest = max(pads) + 1
    fixed = tc.compile(tc.from_onnx(model, shapes={"x": (3, shortest)}), checked=True)
    for program, width in [(fixed, shortest), (dynamic, shortest), (dynamic, 9)]:
        x = normal(rng, 3, width)
        expected = nn.functional.pad(torch.tensor(x)[None], (*pads, 1, 0), "reflect")[0]
        np.testing.assert_array_equal(program(x), expected.numpy())
