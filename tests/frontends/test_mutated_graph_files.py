"""Files whose checksums are right, and whose graphs are not."""

import json
import random
from collections import OrderedDict, namedtuple
from copy import deepcopy

import numpy as np
import pytest

import tinyconv as tc
from tests.frontends.test_graph_files import Scale, Shift
from tests.helpers import graph_of
from tinyconv.archive import ArrayTable, write_archive
from tinyconv.errors import FormatError
from tinyconv.frontends.builder.graph import load_graph
from tinyconv.frontends.graph_files import encode_graph
from tinyconv.frontends.structure import Structure
from tinyconv.ir.graph import TOKEN, make_node
from tinyconv.ir.verify import verify

WRONG_ITEMS = [
    *(None, True, -1, 0, 1, 2, 7, 10**6, 2**40, 2**62, -(2**62), 10**30, 0.5, 1e300),
    *("", "x", "Op", "base", "NoSuchOp", "tinyconv.sum", "object", "int8", "complex64"),
    *([], [-1], [10**6], [[0]], {}, {"a": 1}),
]


def layers(rng, shape):
    graph = tc.Graph()
    x = graph.input("x", shape, layout="NHWC")
    y = tc.conv(x, rng.normal(size=(4, 3, 3, 3)), rng.normal(size=4), stride=2)
    y = tc.interpolate(tc.max_pool(tc.pad(y, (1, 1)), 2), scale_factor=1.7, mode="bilinear")
    graph.output(tc.concat([y[:, [2, 0, 3], 1:], tc.relu(y[:, :1, 1:])], 1))
    graph.output(tc.apply(Shift(1.0), tc.apply(Scale(2.0), tc.flatten(y, 1))))
    pair = namedtuple("Pair", "first second")
    graph.structure = Structure((([0], 1), {}), OrderedDict(a=pair(0, 1)), {1: "fixed"})
    return graph


def lowered(rng):
    graph = tc.Graph()
    x = graph.input("x", (1, 2, 5))
    graph.output(tc.conv(x, rng.normal(size=(2, 2, 3)), padding=1, algorithm="im2col"))
    program = tc.compile(graph)
    return graph.with_network(program.ir("lower_conv"))


def regions(rng):
    def model(x):
        kept = x[: tc.measure(tc.sum(x[:, 0] > 0))]
        y = tc.cond(x[0, 0] > 0, lambda: kept, lambda: x[1:])
        longer = lambda y: tc.concat([y, y])  # noqa: E731
        y = tc.while_loop(lambda y: tc.sum(y) > 1e9, longer, y)
        return tc.scan(lambda total, row: (total + row, total), x[0], y)

    return graph_of(model, ("n", 3))


GRAPHS = {
    "regions": regions,
    "fixed": lambda rng: layers(rng, (1, 12, 12, 3)),
    "dynamic": lambda rng: layers(rng, ("n", "h", 12, 3)),
    "lowered": lowered,
}


class Sample:
    """Holds the JSON of a graph, and writes files in which other JSON takes its place."""

    def __init__(self, graph, path):
        self.arrays, self.path = ArrayTable(), path
        self.number = encode_graph(graph, self.arrays)
        self.data = json.loads(self.arrays.items[self.number])

    def load(self, data, content=None):
        text = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.arrays.items[self.number] = text
        self.path.unlink(missing_ok=True)
        with open(self.path, "wb") as file:
            write_archive(file, {"graph": self.number} if content is None else content, self.arrays)
        return load_graph(self.path)


def mutated(data, chance):
    """Replaces, drops or adds one item of one part."""
    data = deepcopy(data)
    number = chance.randrange(len(data["parts"]))
    part = data["parts"][number]
    choices = (WRONG_ITEMS, [[chance.randrange(number + 1)]], chance.choice(data["parts"]))
    start = chance.randrange(len(part))
    removed, added = chance.choice([(1, 1)] * 6 + [(1, 0), (0, 1)])
    part[start : start + removed] = [chance.choice(chance.choice(choices))] * added
    return data


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_mutated_graph_is_refused_or_valid(name, count, rng, tmp_path):
    sample, chance = Sample(GRAPHS[name](rng), tmp_path / "graph"), random.Random(count)
    sample.load(sample.data)
    refused = 0
    for _ in range(count):
        try:
            graph = sample.load(mutated(sample.data, chance))
        except tc.Error:
            refused += 1
        else:
            verify(graph.network)
            assert str(graph) and None not in (graph.inputs, graph.outputs)
            graph.save(tmp_path / "again")
    assert count // 2 < refused < count


@pytest.mark.parametrize("function", [b'"unknown"', b'"exp"'])
def test_a_formula_calls_only_known_functions(function, rng, tmp_path):
    sample = Sample(lowered(rng), tmp_path / "graph")
    with pytest.raises(FormatError, match="there is no function"):
        sample.load(json.dumps(sample.data).encode().replace(b'"mul"', function))


@pytest.mark.parametrize(("depth", "is_shared"), [(40, False), (25, True)])
def test_regions_cannot_be_too_deep_or_stand_for_too_many(depth, is_shared, tmp_path):
    flag = make_node("flag", tc.ops.Input(TOKEN), ())
    inner = plain = tc.ops.Region.of([flag], ["flag"])
    for _ in range(depth):
        op = tc.ops.Cond(inner, inner if is_shared else plain, ((),))
        node = make_node("cond", op, [flag, flag])
        result = make_node("y", tc.ops.Result(0, (), "bool"), [node])
        inner = tc.ops.Region.of([flag, node, result], ["y"])
    graph = tc.Graph()  # Building on these nodes would visit each region again and again.
    graph._nodes.update(inner.network.by_name)
    with pytest.raises(FormatError, match="regions are too many or deep"):
        sample = Sample(graph, tmp_path / "graph")
        sample.load(sample.data)


def with_size(data, *parts):
    """Returns the JSON of a graph whose size 12345 is the last of some more parts."""
    more = len(parts)

    def moved(item):
        return [more - 1] if item == 12345 else [item[0] + more] if type(item) is list else item

    rest = [list(map(moved, part)) for part in data["parts"]]
    return {"value": moved(data["value"]), "parts": [*parts, *rest]}


def test_huge_deep_and_unknown_things_are_refused(tmp_path):
    graph = tc.Graph()
    graph.output(tc.relu(graph.input("x", (12345,))) + np.ones(1))
    sample = Sample(graph, tmp_path / "graph")
    text = json.dumps(sample.data).encode()
    assert sample.load(with_size(sample.data, ["int", "0x7"])).inputs[0].shape == (7,)

    doubling = [["tuple"], *(["tuple", [n], [n]] for n in range(100))]
    nesting = [["tuple"], *(["tuple", [n]] for n in range(1000))]
    repeated = [["tuple", "text"], ["tuple", [0], 2**40], ["tuple", [1]]]
    problems = [
        ("too large or too deep", with_size(sample.data, *doubling)),
        ("too large or too deep", with_size(sample.data, *nesting)),
        ("sum is not valid", with_size(sample.data, *repeated, ["dict", "tinyconv.sum", [2]])),
        ("impossible size", with_size(sample.data, ["int", "-0x7"])),
        ("impossible size", with_size(sample.data, ["int", hex(2**64)])),
        ("does not belong", with_size(sample.data, ["record", "tinyconv.ir.sizes", "Size", 0])),
        ("nested too deeply", b"[" * 100_000),
        ("no op 'Unknown'", text.replace(b'"Elementwise"', b'"Unknown"')),
        ("no op 'SliceMap'", text.replace(b'"Elementwise"', b'"SliceMap"')),
        ("format is no number", text.replace(b'"format", ', b'"format", -99999999999')),
    ]
    for problem, data in problems:
        with pytest.raises(FormatError, match=problem):
            sample.load(data)
    for content in ({}, {"graph": 0}, {"graph": 99}, {"graph": "1"}):
        with pytest.raises(FormatError, match="not a valid"):
            sample.load(sample.data, content)
