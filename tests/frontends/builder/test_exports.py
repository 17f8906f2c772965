"""What `tinyconv` exports, and what an op gets from its formula alone."""

import torch

import tinyconv as tc
from docs.generate_ops import SECTIONS
from tests.helpers import assert_close, graph_of
from tinyconv.ir.ops.elementwise import DEFINITIONS


def test_a_star_import_gives_only_the_public_names():
    names = {}
    exec("from tinyconv import *", names)
    assert {"conv", "cat", "Axis", "Graph", "from_onnx", "formula", "ops"} <= names.keys()
    assert names.keys().isdisjoint({"Any", "ir", "platforms", "building", "as_dtype", "np"})


def test_the_exported_builder_functions_are_those_that_the_manual_lists():
    exported = {
        name
        for name in tc.__all__
        if getattr(getattr(tc, name), "__module__", "").startswith("tinyconv.frontends.builder.")
    }
    listed = {name for modules in SECTIONS.values() for m in modules for name in m.__all__}
    assert exported == listed | {"Value", "apply", "load_graph"}


def test_a_new_built_in_op_has_a_reference_and_a_gradient(monkeypatch):
    monkeypatch.setitem(DEFINITIONS, "bump", lambda x: x / (1.0 + x * x))
    graph = graph_of(lambda x: tc.apply(tc.ops.Elementwise("bump"), x), (4, 9))
    x, dy = torch.randn(2, 4, 9)
    assert tc.compare(tc.compile(graph), x).ok
    backward = tc.compile(tc.grad(graph))
    assert tc.compare(backward, x, dy).ok
    got = backward(x, dy)
    assert_close(got[-1] if isinstance(got, tuple) else got, dy * (1 - x * x) / (1 + x * x) ** 2)
