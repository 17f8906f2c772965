"""The option `precision`, and what `compare` and the profile make of it."""

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import graph_of
from tinyconv.tools.reference.rounding import round_to


@pytest.fixture
def graph(rng):
    return graph_of(lambda x: tc.conv(x, rng.normal(size=(64, 64, 3))), (2, 64, 40))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("float32", ["FP32", "float", None, torch.float32, np.float32]),
        ("tf32", ["TF32", " tensorfloat32"]),
        ("float16", ["Half", "fp16", torch.half, np.float16, np.dtype("f2")]),
        ("bfloat16", ["BF16", "torch.bfloat16", torch.bfloat16]),
    ],
)
def test_spellings(name, spellings):
    for spelling in (name, *spellings):
        program = tc.compile(graph_of(tc.relu, (3,)), target="cuda", precision=spelling)
        assert program.options.precision == name
        assert program.target.precision == (None if name == "float32" else name)


@pytest.mark.parametrize("wrong", ["fp8", "", 16, True, float, torch.float64, np.int8, ["tf32"]])
def test_any_other_precision_is_refused(wrong, graph):
    with pytest.raises(tc.GraphError, match="choose from 'float32', 'tf32', 'float16', 'bfloat16'"):
        tc.compile(graph, precision=wrong)


def test_the_cpu_ignores_float16_and_says_so(graph):
    program, plain = tc.compile(graph, precision="float16"), tc.compile(graph)
    assert program.dump() == plain.dump()
    result = tc.compare(program)
    assert result.ok and (result.outputs[0].bound, result.outputs[0].precision) == (2e-5, None)
    for shown in (result, program.profile(seconds=0)):
        assert "The precision float16 was ignored: this processor has no instruction" in str(shown)
    assert "precision" not in f"{tc.compare(plain)} {plain.profile(seconds=0)}"


@pytest.mark.parametrize(
    ("arch", "dtype", "reason"),
    [("sm_75", "float32", "this is sm_75"), ("sm_90", "float64", "no float32 convolution")],
)
def test_a_gpu_may_ignore_it_too(arch, dtype, reason, rng, tmp_path):
    graph = graph_of(lambda x: tc.conv(x, rng.normal(size=(64, 64, 1))), (64, 400), dtype=dtype)
    program = tc.compile(graph, target="cuda", arch=arch, emulate=True, precision="float16")
    assert reason in program.report(tmp_path / "page.html").path.read_text(encoding="utf-8")
    result = tc.compare(program)
    assert result.ok and result.outputs[0].bound <= 2e-5 and reason in str(result)


@pytest.mark.parametrize(
    ("precision", "pairs"),
    [
        ("tf32", [(2049, 2050), (-2049, -2050), (2051, 2052), (2048.9, 2048), (70001, 70016)]),
        ("tf32", [(2.0**-137, 2.0**-136), (2.0**-138, 0), (3.4028e38, np.inf), (0, 0)]),
        ("float16", [(2049, 2048), (-2051, -2052), (65519, 65504), (65520, np.inf), (2e-8, 0)]),
        ("bfloat16", [(257, 256), (-259, -260), (257.01, 258), (70001, 70144)]),
    ],
)
def test_how_the_reference_rounds(precision, pairs):
    x, want = np.array([*pairs, (np.nan, np.nan), (-np.inf, -np.inf)]).T
    np.testing.assert_array_equal(round_to(torch.tensor(x), precision), want)


def test_a_layer_that_is_merged_with_its_twin_gets_the_bound_for_rounding(rng):
    weight = rng.normal(size=(64, 64, 3))
    twins = graph_of(lambda x: tuple(tc.conv(x, weight, name=n) for n in "ab"), (2, 64, 40))
    program = tc.compile(twins, target="cuda", emulate=True, precision="bfloat16")
    comparison = tc.compare(program)
    assert comparison.ok and [output.precision for output in comparison.outputs] == ["bfloat16"] * 2
