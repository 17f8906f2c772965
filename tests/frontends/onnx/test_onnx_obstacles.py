"""A refusal names everything that keeps a model from being imported."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tinyconv as tc
from tests.frontends.onnx.test_onnx import model_of, node, normal

pytestmark = pytest.mark.usefixtures("fewer_onnx_ops")
DILATED = {"kernel_shape": [2, 2], "dilations": [2, 2]}


def refusal(model, **options):
    with pytest.raises(tc.UnsupportedError) as caught:
        tc.from_onnx(model, **options)
    return str(caught.value)


def subgraph(nodes, inputs, outputs):
    inputs, outputs = (
        map(helper.make_empty_tensor_value_info, x.split()) for x in (inputs, outputs)
    )
    return helper.make_graph(nodes, "subgraph", list(inputs), list(outputs))


@pytest.mark.parametrize("shape", [[1, 2, 16, 16], ["n", "c", "h", "w"]])
def test_obstacles_of_every_kind_are_named_together(shape, rng):
    nodes = [
        node("Sinh", "x", "a"),
        node("AveragePool", "a", "pool", **DILATED),
        node("Conv", "pool w", "conv"),
        node("AveragePool", "conv", "again", **DILATED),
        node("NonZero", "again", "found"),
        node("Cast", "found", "real", to=TensorProto.FLOAT),
        node("Tan", "real", "y"),
        node("Identity", "text", "z"),
        node("SequenceLength", "items", "count"),
    ]
    model = model_of(nodes, {"x": shape}, ["y", "z", "count"], 19, w=normal(rng, 3, 2, 3, 3))
    model.graph.input.append(helper.make_tensor_value_info("text", TensorProto.STRING, [1]))
    model.graph.input.append(helper.make_tensor_sequence_value_info("items", 1, [1]))
    heading, lacking, *lines = refusal(model).split("\n- ")
    assert heading == "the model has 6 obstacles:"
    assert "Sinh (node 'a'), Tan (node 'y');" in lacking
    assert [line.partition(": ")[0] for line in lines] == [
        "input 'text'",
        "input 'items'",
        "AveragePool (nodes 'pool', 'again')",
    ]
    assert "dilat" in lines[2]


def test_a_custom_op_hides_only_the_attributes_of_nodes_with_unknown_operands():
    nodes = [
        node("Mystery", "x", "a", domain="org.example"),
        node("AveragePool", "a", "hidden", **DILATED),
        node("Sinh", "hidden", "y"),
        node("AveragePool", "x", "z", **DILATED),
    ]
    model = model_of(nodes, {"x": [1, 2, 8, 8]}, ["y", "z"], 19)
    message = refusal(model)
    assert "org.example.Mystery (node 'a'), Sinh (node 'y');" in message
    assert "AveragePool (node 'z')" in message
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, [1, 2, "h", None]))
    assert "AveragePool (nodes 'hidden', 'z')" in refusal(model)


def test_nodes_in_subgraphs_are_blamed_themselves():
    then = subgraph([node("Sinh", "x", "a"), node("AveragePool", "a", "b", **DILATED)], "", "b")
    otherwise = subgraph([node("Tan", "x", "c")], "", "c")
    # This Sinh reads only a constant, so it is no obstacle.
    steps = [node("Sinh", "one", "k"), node("Cosh", "v", "d"), node("Add", "d k", "e")]
    nodes = [
        node("Cast", "flag", "test", to=TensorProto.BOOL),
        node("If", "test", "pick", then_branch=then, else_branch=otherwise),
        node("Loop", "times test x", "y", body=subgraph(steps, "i go v", "go e")),
    ]
    constants = {"times": np.array(3), "one": np.ones(1, "f4")}
    model = model_of(nodes, {"x": [1, 2, 8, 8], "flag": []}, ["pick", "y"], 19, **constants)
    message = refusal(model)
    assert message.startswith("the model has 4 obstacles:") and "values=" in message
    for named in [
        "Sinh (node 'a' in If 'pick')",
        "Tan (node 'c' in If 'pick')",
        "AveragePool (node 'b' in If 'pick')",
        "Cosh (node 'd' in Loop 'y')",
    ]:
        assert named in message
    assert "Sinh" not in refusal(model, values={"flag": 0})


def test_hundreds_of_nodes_take_a_few_lines():
    nodes = []
    for n in range(100):
        nodes.append(node("Sinh", f"x{n}", f"x{n + 1}"))
        nodes.append(node("Tan", f"x{n + 1}", f"found{n}"))
    message = refusal(model_of(nodes, {"x0": [4]}, [f"found{n}" for n in range(100)]))
    assert "Sinh (nodes 'x1', 'x2', 'x3' and 97 more)" in message
    assert "Tan (nodes 'found0', 'found1', 'found2' and 97 more)" in message
    assert len(message) < 500


def test_an_input_without_a_rank_and_an_output_that_is_no_tensor(rng):
    nodes = [node("Sinh", "x", "y"), node("SplitToSequence", "w", "parts")]
    message = refusal(model_of(nodes, {"x": None}, ["y", "parts"], w=normal(rng, 2, 3)))
    assert "input 'x': it has no stated rank" in message and "Sinh" in message
    assert "output 'parts': it is not a tensor" in message
    with pytest.raises(tc.GraphError, match="no stated rank"):
        tc.from_onnx(model_of([node("Relu", "x", "y")], {"x": None}))
