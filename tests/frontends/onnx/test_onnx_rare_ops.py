"""The forms of the rarer ops that the table of dtypes does not try, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tinyconv as tc
from tests.frontends.onnx.test_onnx import normal
from tests.frontends.onnx.test_onnx_dtypes import ints, typed_model

ML = "ai.onnx.ml"


def model_with(cases, opset=24):
    """Each case is an op, its attributes and its operands, of which only the first is an input."""
    nodes, feed, constants = [], {}, {}
    for number, (op, attributes, x, *others) in enumerate(cases):
        names = [f"k{number}_{n}" * (array is not None) for n, array in enumerate(others)]
        feed[f"x{number}"] = x
        constants |= {name: array for name, array in zip(names, others, strict=True) if name}
        nodes.append(helper.make_node(op, [f"x{number}", *names], [f"y{number}"], **attributes))
    model = typed_model(nodes, feed, constants, [node.output[0] for node in nodes], opset)
    model.opset_import.append(helper.make_opsetid(ML, 5))
    return model, feed


def check(cases, opset=24):
    model, feed = model_with(cases, opset)
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    results = tc.compile(tc.from_onnx(model), checked=True).run_flat(*feed.values())
    for case, got, want in zip(cases, results, wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5, err_msg=str(case[:2]), strict=True)


def test_windows_crops_blocks_and_empty_sets(rng):
    image, codes = normal(rng, 2, 3, 7, 9), rng.integers(0, 255, (4, 7), "uint8")
    window = {"kernel_shape": [2, 3], "dilations": [3, 2], "strides": [2, 3], "ceil_mode": 1}
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    region = np.array([0, 0, -0.2, 0.3, 1, 1, 1, 1.3], "f4")
    scales, zeros = rng.uniform(0.01, 0.1, (4, 3)).astype("f4"), codes[:, :3]
    singular = np.stack([normal(rng, 5, 5), np.eye(5, dtype="f4")[::-1], np.ones((5, 5), "f4")])
    empty = normal(rng, 2, 0, 3)
    check(
        [
            ("AveragePool", window | {"pads": [1, 0, 1, 2]}, image),
            ("AveragePool", window | {"pads": [1, 1, 1, 1], "count_include_pad": 1}, image),
            ("LpPool", window | {"p": 3}, image),
            ("Resize", crop | {"mode": "linear"}, image, region, None, ints(2, 3, 5, 11)),
            ("QuantizeLinear", {"block_size": 3}, normal(rng, 4, 7), scales, zeros),
            ("DequantizeLinear", {"block_size": 3}, codes, scales, zeros),
            ("QuantizeLinear", {}, image, np.float32(2**-14), np.uint16(30000)),
            ("Det", {}, singular),
            ("IsInf", {"detect_positive": 0}, np.array([np.inf, -np.inf, np.nan, 1], "f4")),
            ("OneHot", {"axis": 0}, ints(-4, -1, 2, 3), np.array(3), np.array([2, 5], "f4")),
            ("TensorScatter", {"mode": "circular"}, image, image[:, :, :3] * 2, ints(6, 9)),
            ("Binarizer", {"domain": ML, "threshold": 0.3}, image),
            ("ArrayFeatureExtractor", {"domain": ML}, image, ints(8, 0)),
            *((f"Reduce{kind}", {}, empty, ints(1)) for kind in ("Max", "Min", "Prod", "L2")),
        ]
    )


def test_a_forest(rng):
    def tensor(values, dtype="f4"):
        return numpy_helper.from_array(np.array(values, dtype))

    forest = {"domain": ML, "n_targets": 2, "tree_roots": [0, 3]}
    forest |= {"nodes_modes": tensor([0, 6, 3, 1, 2], "u1"), "nodes_featureids": [0, 1, 2, 2, 0]}
    forest |= {"nodes_splits": tensor([1, 0, 2, 1, 2]), "membership_values": tensor([0, 3, np.nan])}
    forest |= {"nodes_truenodeids": [1, 0, 2, 4, 5], "nodes_trueleafs": [0, 1, 1, 0, 1]}
    forest |= {"nodes_falsenodeids": [2, 1, 3, 4, 6], "nodes_falseleafs": [0, 1, 1, 1, 1]}
    forest |= {"leaf_targetids": [0, 1, 0, 1, 0, 1, 0], "leaf_weights": tensor(normal(rng, 7))}
    forest |= {"nodes_missing_value_tracks_true": [1, 0, 0, 1, 0]}
    x = rng.choice([0, 1, 2, 3, np.nan], (60, 3)).astype("f4")
    check([("TreeEnsemble", forest | {"aggregate_function": n}, x) for n in (0, 3)])


def test_positions_from_the_data_are_checked(rng):
    x = normal(rng, 2, 4, 3)
    for op, operands in [("ReverseSequence", [x.swapaxes(0, 1)]), ("TensorScatter", [x, x[:, :2]])]:
        feed = {f"x{n}": array for n, array in enumerate([*operands, ints(1, 2)])}
        model = typed_model([helper.make_node(op, list(feed), ["y"])], feed, {}, ["y"])
        program = tc.compile(tc.from_onnx(model))
        for bad in (ints(-1, 2), ints(0, 5)):
            with pytest.raises(tc.InputError):
                program(*operands, bad)


def test_an_old_opset_imports_if_its_ops_have_not_changed():
    x = np.array([True, False])
    model = typed_model([helper.make_node("Not", ["x"], ["y"])], {"x": x}, {}, ["y"], opset=1)
    assert tc.compile(tc.from_onnx(model))(x).tolist() == [False, True]
    model.graph.node[0].op_type = "Relu"
    with pytest.raises(tc.UnsupportedError, match="has opset 1"):
        tc.from_onnx(model)


def test_a_weight_in_blocks_beside_a_quantised_input(rng):
    x, codes = rng.integers(0, 255, (2, 8, 5), "uint8"), rng.integers(-99, 99, (4, 8, 1), "int8")
    scales = rng.uniform(0.01, 0.1, (4, 2, 1)).astype("f4")
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "step"], ["real"]),
        helper.make_node("DequantizeLinear", ["codes", "scales"], ["w"], block_size=4),
        helper.make_node("Conv", ["real", "w"], ["y"]),
    ]
    constants = {"step": np.float32(0.5), "codes": codes, "scales": scales}
    y = tc.compile(tc.from_onnx(typed_model(nodes, {"x": x}, constants, ["y"])))(x)
    np.testing.assert_allclose(y, (codes * scales.repeat(4, 1))[..., 0] @ (x / 2), 1e-4, 1e-3)
