"""Ops that have no converter run from the function bodies that ONNX defines."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tinyconv as tc
from tests.frontends.onnx.test_onnx import model_of, node, normal
from tinyconv.frontends.onnx.importer import CONVERTERS


def check(model, *feeds):
    program = tc.compile(graph := tc.from_onnx(model))
    for feed in feeds:
        for got, want in zip(program(feed), ReferenceEvaluator(model).run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
    return graph


def test_bodies_with_defaults_contexts_and_dynamic_sizes(rng):
    nodes = [
        node("Softsign", "x", "soft"),
        node("Shrink", "x", "shrunk", bias=0.25),  # `lambd` has its default
        node("ThresholdedRelu", "x", "high"),
        node("RMSNormalization", "x scale", "normal"),
        node("CenterCropPad", "x size", "cropped", axes=[2]),
    ]
    outputs = [n.output[0] for n in nodes]
    constants = {"scale": normal(rng, 8), "size": np.array([5])}
    model = model_of(nodes, {"x": ["n", 3, 8]}, outputs, 23, **constants)
    graph = check(model, {"x": normal(rng, 2, 3, 8)}, {"x": normal(rng, 1, 3, 8)})
    assert set(graph.kinds.values()) == {"input", *(n.op_type for n in nodes)}


def attention(opset):
    options = {"is_causal": 1, "softcap": 2.0, "left_window_size": 3}
    layer = node("Attention", "q k v", "y", **options)
    layer.input.extend(["", "past", "past"])
    layer.output.extend(["keys", "values"])
    shapes = {"q": [1, 4, "t", 4], "k": [1, 2, "t", 4], "v": [1, 2, "t", 4], "past": [1, 2, 2, 4]}
    return model_of([layer], shapes, ["y", "keys"], opset), shapes


def test_attention_with_groups_a_cache_and_a_window(rng):
    model, shapes = attention(25)
    check(model, {n: normal(rng, *(5 if s == "t" else s for s in x)) for n, x in shapes.items()})
    with pytest.raises(tc.UnsupportedError, match=r"disagree .* groups of query heads in opset 24"):
        tc.from_onnx(attention(24)[0])


def test_an_error_in_a_body_names_the_users_op(monkeypatch):
    monkeypatch.delitem(CONVERTERS, "Abs")
    nodes = [node("Softsign", "x", "a"), node("Mystery", "a", "b", domain="org.example")]
    with pytest.raises(tc.UnsupportedError, match=r"^Softsign 'a': the Abs in ONNX's definition"):
        tc.from_onnx(model_of(nodes[:1], {"x": [3]}, ["a"]))
    # The operand of Shrink is unknown, so the survey only asks whether the op has a definition.
    with pytest.raises(tc.UnsupportedError, match="2 obstacles") as caught:
        tc.from_onnx(model_of([*nodes, node("Shrink", "b", "y")], {"x": [3]}))
    assert "Softsign (node 'a')" in str(caught.value) and "Shrink" not in str(caught.value)
