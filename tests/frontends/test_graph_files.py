"""Graphs, saved to `.tinyconv` files and loaded again."""

import enum
import pickle
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tinyconv as tc
from tests.helpers import assert_close, graph_of
from tests.test_random_networks import random_network
from tinyconv.archive import Archive, ArrayTable, write_archive
from tinyconv.frontends.builder.graph import decode_graph, load_graph
from tinyconv.frontends.graph_files import encode_graph
from tinyconv.ir import storage
from tinyconv.ir.former_recurrences import RecurrentStep
from tinyconv.ir.interpreter import values_with_numpy
from tinyconv.ir.ops.base import Absent, LazyConstant
from tinyconv.ir.sizes import SizeFunction, Symbol

CASES = Path(__file__).parents[1] / "cases"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs") / "graph.tinyconv"


def sent(graph, path):
    """Saves and loads a graph, and checks that its twin prints and saves as it does."""
    graph.save(path)
    written = path.read_bytes()
    twin = load_graph(path)
    assert (str(twin), twin.outputs, twin.name) == (str(graph), graph.outputs, graph.name)
    assert (twin.kinds, twin.typical) == (graph.kinds, graph.typical)
    twin.save(path)
    assert path.read_bytes() == written
    return twin


def assert_same_values(twin, graph, *arrays):
    """Evaluates both graphs with NumPy, which is quicker than compiling them."""
    inputs = {port.name: x for port, x in zip(graph.inputs, arrays, strict=True)}
    got, want = (
        values_with_numpy(g.network.fitted([x.shape for x in arrays]), inputs)
        for g in (twin, graph)
    )
    np.testing.assert_equal(got, want)


def small_graph(rng, shape=(1, 3, 8, 8), dtype="float32"):
    graph = tc.Graph()
    y = tc.conv(graph.input("x", shape, dtype), rng.normal(size=(4, 3, 3, 3)), padding=1)
    graph.output(tc.max_pool(tc.relu(y), 2), layout="NHWC")
    return graph


@given(st.data(), st.integers(0, 2**16))
def test_a_random_graph_comes_back_whole(path, data, seed):
    graph = random_network(data.draw, np.random.default_rng(seed))
    for ours, theirs in zip(sent(graph, path).network.nodes, graph.network.nodes, strict=True):
        np.testing.assert_equal(asdict(ours.op), asdict(theirs.op))


@pytest.mark.slow
@pytest.mark.parametrize("sample", sorted(CASES.glob("format*.pickle")), ids=lambda x: x.stem)
def test_the_graph_of_every_pickle_format_saves(sample, path):
    program, x, wanted = pickle.loads(sample.read_bytes())
    twin = sent(program.graph, path)
    results = tc.compile(twin, precision=program.options.precision)({"image": x})
    for name, want in wanted.items():
        assert_close(results[name], want, 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_weights_keep_their_dtype(dtype, rng, path):
    graph = small_graph(rng, dtype=dtype)
    assert_same_values(sent(graph, path), graph, rng.normal(size=(1, 3, 8, 8)).astype(dtype))


def test_dynamic_sizes_and_gradients(rng, path):
    graph = small_graph(rng, ("n", 3, "h", 8))
    graph.name = "small"
    x = rng.normal(size=(2, 3, 6, 8)).astype("float32")
    assert_same_values(sent(graph, path), graph, x)
    backward = tc.grad(graph)
    twin, cotangent = sent(backward, path), rng.normal(size=(2, 3, 4, 4))
    np.testing.assert_equal(tc.compile(twin)(x, cotangent), tc.compile(backward)(x, cotangent))


def test_a_quantized_graph(rng, path):
    x = rng.normal(size=(1, 3, 8, 8)).astype("float32")
    graph = tc.quantize(small_graph(rng), [x])
    assert_same_values(sent(graph, path), graph, x)


def test_a_lowered_graph_with_dynamic_sizes(rng, path):
    program = tc.compile(small_graph(rng, ("n", 3, "h", 8)), algorithms={"conv": "winograd"})
    text = program.dump("lower_conv")
    graph, x = tc.parse(text, constants=program), rng.normal(size=(2, 3, 6, 8))
    assert str(pickle.loads(pickle.dumps(graph))) == str(graph)
    assert_close(tc.compile(sent(graph, path))(x), program(x))


def test_a_parsed_graph_whose_constants_are_only_named(rng, path):
    twin = sent(tc.parse(str(small_graph(rng))), path)
    assert isinstance(twin.network["conv.weight"].op, Absent)


def test_a_size_through_many_layers(path):
    size = Symbol("h").size
    for layer in range(300):
        size = SizeFunction("float64", (size + 1, 1.0001 + layer / 1e6)).size
        hash(size)
    graph = graph_of(tc.relu, ("h",))
    graph.assumptions.append((size, "too small"))
    graph.save(path)
    ((got, _),) = load_graph(path).assumptions
    assert hash(got) == hash(size)


def test_a_layer_that_is_too_large_to_check_point_by_point(path):
    sent(graph_of(lambda x: tc.adaptive_avg_pool(x, (1001,)), (1, 1, 211_680_000)), path)


def test_every_built_in_op_is_stored_by_its_name():
    def leaves(kind):
        return [x for sub in kind.__subclasses__() for x in leaves(sub)] or [kind]

    for kind in leaves(tc.Op):
        # The test of the contributors' guide leaves a class behind that is in no module.
        is_defined = kind.__name__ in vars(sys.modules.get(kind.__module__, tc))
        if (
            is_defined
            and kind.__module__.startswith("tinyconv.")
            and kind not in (Absent, LazyConstant, RecurrentStep)  # Only older files hold the last.
        ):
            assert getattr(tc.ops, kind.__name__) is kind


def test_a_programs_keys_are_ignored_and_its_constants_shared(rng, path):
    graph, arrays = small_graph(rng), ArrayTable()
    number = arrays.add(graph.network["conv.weight"].op.array)
    content = {"graph": encode_graph(graph, arrays), "code": arrays.add_bytes(b"\xcc" * 9)}
    assert len(arrays.items) == 3
    with open(path, "wb") as file:
        write_archive(file, content, arrays)
    assert str(load_graph(path)) == str(graph)
    archive = Archive(path)
    assert decode_graph(archive).network["conv.weight"].op.array is archive.array(number)


def test_an_older_format_is_migrated_and_a_later_one_refused(rng, path, monkeypatch):
    small_graph(rng).save(path)
    now = storage.FORMAT
    monkeypatch.setattr(storage, "MIGRATIONS", {now: lambda stored: stored | {"name": "migrated"}})
    monkeypatch.setattr(storage, "FORMAT", now + 1)
    assert load_graph(path).name == "migrated"
    monkeypatch.setattr(storage, "FORMAT", now - 1)
    with pytest.raises(tc.UnsupportedError, match="upgrade tinyconv"):
        load_graph(path)


# A user's ops


@dataclass(frozen=True)
class Scale(tc.Op):
    by: float
    note: Any = None

    def formula(self, axes, x):
        return x[axes] * self.by


class Shift(tc.Op):
    """Its state is in no field."""

    def __init__(self, by, note=None):
        self.__dict__.update(by=by, note=note)

    def formula(self, axes, x):
        return x[axes] + self.by


def test_a_users_ops_are_saved_by_name(rng, path):
    graph = graph_of(
        lambda x: tc.apply(Shift(1.5, x.shape), tc.apply(Scale(3.0, x.shape), x)), ("n",)
    )
    x = rng.normal(size=5).astype("float32")
    assert_close(tc.compile(sent(graph, path))(x), 3 * x + 1.5)
    backward = tc.grad(graph_of(lambda x: tc.apply(Scale(3.0), x), (5,)))
    assert_same_values(sent(backward, path), backward, x, x)


def test_a_users_op_must_be_imported_and_must_be_an_op(path, monkeypatch):
    graph_of(lambda x: tc.apply(Scale(3.0), x), (5,)).save(path)
    monkeypatch.setitem(globals(), "Scale", subprocess.Popen)
    with pytest.raises(tc.GraphError, match=r"Scale is no user's subclass of tc\.Op"):
        load_graph(path)
    monkeypatch.delitem(sys.modules, __name__)
    with pytest.raises(tc.UnsupportedError, match=f"Scale; import {__name__} first"):
        load_graph(path)
    assert __name__ not in sys.modules


def test_what_cannot_be_saved_is_named_and_the_earlier_file_stays(rng, tmp_path):
    class Local(Scale):
        pass

    path = tmp_path / "graph.tinyconv"
    small_graph(rng).save(path)
    earlier = path.read_bytes()
    color = enum.Enum("Color", "RED").RED
    for name, op in {
        "Local": Local(2),
        "lambda": Shift(2, lambda: 0),
        "Color": Scale(2, color),
    }.items():
        with pytest.raises(tc.UnsupportedError, match=f"cannot save .*{name}"):
            graph_of(lambda x, op=op: tc.apply(op, x), (5,)).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == earlier


# Imported modules

Pair = namedtuple("Pair", "left right")


@dataclass
class Boxes:
    scores: Any
    masks: Any = None


@dataclass
class Outputs(OrderedDict):
    """A dataclass that is a dict too, as Hugging Face's `ModelOutput` is."""

    logits: Any = None

    def __post_init__(self):
        self["logits"] = self.logits


torch.export.register_dataclass(Boxes, serialized_type_name=f"{__name__}.Boxes")
torch.utils._pytree.register_pytree_node(
    Outputs,
    lambda outputs: (list(outputs.values()), list(outputs)),
    lambda values, keys: Outputs(**dict(zip(keys, values, strict=True))),
    serialized_type_name=f"{__name__}.Outputs",
)


class Nested(nn.Module):
    def forward(self, pair, named, factor):
        total = pair.left * factor + named["a"][0]
        return OrderedDict(z=[total, (pair.right + 1,)], a=Pair(total * 2, {3: named["b"] + 1}))


def test_standard_containers_need_neither_torch_nor_a_namedtuples_class(path):
    a, b, c, d = torch.randn(4, 3)
    sent(tc.from_torch(Nested(), Pair(a, b), {"a": [c], "b": d}, 2.5), path)
    script = """import collections, sys
import numpy as np
from tinyconv.frontends.builder.graph import load_graph
structure = load_graph(sys.argv[1]).structure
pair = collections.namedtuple("Pair", "left right")(1, 2)
print(structure.flatten([pair, collections.OrderedDict(b=4, a=[3]), 2.5]))
print(dict(structure.restructure("wxyz")))
assert "torch" not in sys.modules"""
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed.splitlines() == [
        "[1, 2, 3, 4]",
        "{'z': ['w', ('x',)], 'a': Pair(left='y', right={3: 'z'})}",
    ]
    structure = load_graph(path).structure
    results = structure.restructure("wxyz")
    assert (type(results), type(results["a"])) == (OrderedDict, Pair)
    for other in ([(1, 2), {"a": [3], "b": 4}, 2.5], [Pair(1, 2), {"a": [3]}, 2.5], [Pair(1, 2)]):
        assert structure.flatten(other) is other
    with pytest.raises(tc.InputError, match=r"was 2\.5 on import"):
        structure.flatten([Pair(1, 2), {"a": [3], "b": 4}, 3])


class Registered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, boxes):
        self.total += boxes.scores
        boxes.scores.mul_(2)
        return Outputs(self.total + 1), Boxes(boxes.scores + 1)


def test_registered_containers_state_and_writes(path, monkeypatch):
    module = Registered()
    stream = tc.compile(sent(tc.from_torch(module, Boxes(torch.ones(3))), path)).stream()
    for x in torch.randn(2, 3):
        ours, theirs = Boxes(x.clone()), Boxes(x.clone())
        (outputs, boxes), want = stream.push(ours), module(theirs)
        assert (type(outputs), type(boxes), boxes.masks) == (Outputs, Boxes, None)
        assert_close(outputs["logits"], want[0].logits)
        assert_close(boxes.scores, want[1].scores)
        assert_close(ours.scores, theirs.scores)

    monkeypatch.setitem(globals(), "Boxes", subprocess.Popen)
    with pytest.raises(tc.UnsupportedError, match="Boxes as a container; register it"):
        load_graph(path)
    monkeypatch.delitem(sys.modules, __name__)
    with pytest.raises(tc.UnsupportedError, match=f"Boxes; import {__name__} first"):
        load_graph(path)
