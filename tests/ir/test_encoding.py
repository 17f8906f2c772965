"""Values and records, written to a file as JSON data and read again."""

import json
import math
import sys
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import graph_of
from tinyconv.archive import Archive, ArrayTable, write_archive
from tinyconv.codegen import cuda
from tinyconv.errors import FormatError
from tinyconv.ir.encoding import IR, decode, encode
from tinyconv.ir.lazy_arrays import LazyArray, computed
from tinyconv.ir.sizes import SizeFunction, Symbol


def opened(path, data, arrays=None):
    with open(path, "wb") as file:
        write_archive(file, {"data": data}, arrays or ArrayTable())
    return Archive(path)


@pytest.fixture
def sent(tmp_path):
    def send(value, modules=IR):
        arrays = ArrayTable()
        archive = opened(tmp_path / "value", encode(value, arrays), arrays)
        return decode(archive.content["data"], archive, modules)

    return send


def test_values_keep_their_types(sent):
    values = [
        *(None, True, 1, 1.0, 0.0, -0.0, 1e300, math.inf, -math.inf, math.nan, -(2**53), 3**200),
        *("", "naïve \0", "\ud800", "\ud83d" + "\ude00", "\U0001f600", b"", b"\xff"),
        *((), (1,), (1.0,), (True,), (0.0,), (-0.0,), [[0]], {(1, "a"): {2: None}, None: 3}),
        *(range(5, -3, -2), frozenset([3]), np.dtype("int8"), np.dtype(ml_dtypes.bfloat16)),
        *(np.float64(0.1), np.float16(2), np.int64(-7), np.True_, ml_dtypes.bfloat16(1.5)),
        *(np.arange(6).reshape(2, 3).T, np.zeros((0, 2), "float32"), np.array(True)),
    ]
    for got, want in zip(sent(values), values, strict=True):
        assert (type(got), repr(got)) == (type(want), repr(want))
    assert sent(10**10_000) == 10**10_000


def test_what_was_one_object_still_is_and_no_lists_merge(sent):
    array, row = np.ones(3), [1]
    first, second, third, *rows = sent([array, array, array.copy(), row, row, [1]])
    assert first is second and first is not third
    assert rows[0] is rows[1] and rows[0] is not rows[2]


def test_a_deep_size_with_shared_parts_stays_small(sent):
    size = Symbol("h").size
    for _ in range(1000):
        size = SizeFunction("max", (size, size)).size
    assert len(json.dumps(encode(size, ArrayTable()))) < 300_000
    got = sent(size)
    hash(got)
    for _ in range(1000):
        (((function,), _),) = got.terms
        got, same = function.parts
        assert got is same
    assert got == Symbol("h").size


def dynamic_graph(rng):
    weight = rng.normal(size=(8, 3, 3, 3))
    return graph_of(lambda x: tc.max_pool(tc.conv(x, weight), 2), ("n", 3, "h", 12))


def test_a_signature(sent, rng):
    graph = dynamic_graph(rng)
    ports = graph.inputs + graph.outputs
    got = sent(ports, (*IR, type(ports[0]).__module__))
    assert got == ports and [port.sizes for port in got] == [port.sizes for port in ports]


def test_the_outline_and_the_source_of_a_cuda_program(sent, rng):
    program = tc.compile(dynamic_graph(rng), target="cuda", arch="sm_80")
    module = program.ir(program.stages[-2])
    source = cuda.emit_source(module)
    outline, got = sent((module.outline, source), (*IR, "tinyconv.codegen.cuda"))
    assert got == source and repr(outline) == repr(module.outline)
    lazy = [name for name, slot in outline.slots.items() if isinstance(slot.data, LazyArray)]
    assert lazy
    for name in lazy:
        want = computed(module.slots[name].data)
        np.testing.assert_array_equal(computed(outline.slots[name].data), want)


@dataclass
class Foreign:
    pass


def test_other_objects_are_refused_by_name():
    circle = []
    circle.append(circle)
    cases = {
        "Foreign": Foreign(),
        "lambda": lambda: 0,
        "object": np.array([None]),
        "itself": circle,
    }
    for name, value in cases.items():
        with pytest.raises(tc.UnsupportedError, match=name):
            encode([value], ArrayTable())


@pytest.mark.parametrize(
    "parts",
    [
        [["record", "this", "s"]],
        [["record", "tinyconv.irregular", "Size", 1]],
        [["record", "tinyconv.compiler.options", "Options"]],
        [["record", "tinyconv.ir.sizes", "partial", 1]],
        [["record", "tinyconv.ir.names", "Namer", 1]],
        [["record", "tinyconv.ir.sizes", "Symbol", "n"]],
        [["tuple", [0]]],
        [["tuple"], ["tuple", [-1]]],
        [["array", 0]],
        [["dtype", "O"]],
        [["object", 1]],
        [["tuple"], *(["tuple", [n], [n]] for n in range(80)), ["dict", [80], 0]],
    ],
)
def test_wrong_parts_are_refused_and_import_nothing(parts, tmp_path):
    archive = opened(tmp_path / "wrong", {"value": [0], "parts": parts})
    before = set(sys.modules)
    with pytest.raises(FormatError, match="not a valid"):
        decode(archive.content["data"], archive)
    assert set(sys.modules) == before
