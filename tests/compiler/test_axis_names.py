"""A user's op may call its reduction axes anything, even what the compiler calls its own loops."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import assert_close, graph_of

TARGETS = {"cpu": {"threads": 2}, "cuda": {"target": "cuda", "emulate": True}}


@dataclass(frozen=True)
class RowFilter(tc.Op):
    """Correlates each row of an image with three taps."""

    names: tuple[str, str]

    def shape(self, x, weight):
        return x[0], weight[0], *x[2:]

    def formula(self, axes, x, weight):
        (n, o, h, w), (c, k) = axes, map(tc.Axis, self.names, weight.shape[1:])
        at = w + k - 1
        term = tc.formula.select([at >= 0, at < x.shape[3]], x[n, c, h, at] * weight[o, c, k], 0.0)
        return tc.Formula(axes, term, (c, k), "add")


@dataclass(frozen=True)
class Total(tc.Op):
    """Adds up the last axes, one for each name."""

    names: tuple[str, ...]

    def shape(self, x):
        return x[: -len(self.names)]

    def formula(self, axes, x):
        over = tuple(map(tc.Axis, self.names, x.shape[len(axes) :]))
        return tc.Formula(axes, x[*axes, *over], over, "add")


def row_filter(shape, outputs):
    def case(names, x, rng):
        weight = rng.normal(size=(outputs, shape[1], 3)) / np.sqrt(3 * shape[1])
        graph = graph_of(lambda x: tc.apply(RowFilter(names), x, x.graph.constant(weight)), shape)
        return graph, torch.conv2d(x, torch.from_numpy(weight)[:, :, None], padding=(0, 1))

    return shape, case


def total(shape):
    def case(names, x, rng):
        terms = shape[-2] * shape[-1]
        graph = graph_of(lambda x: tc.apply(Total(names), x) / terms**0.5, shape)
        return graph, x.sum((-2, -1)) / terms**0.5

    return shape, case


CASES = {
    "small image": row_filter((2, 32, 7, 7), 32),
    "three channels": row_filter((1, 3, 8, 64), 64),
    "three slabs": row_filter((1, 48, 32, 32), 64),
    "long sum": row_filter((1, 2048, 2, 16), 16),
    "total": total((3, 8, 16, 512)),
    "long total": total((2, 512, 1024)),
}


def compiled(case, names, target, rng):
    """Returns a case's program, once its result has been checked against torch."""
    shape, build = CASES[case]
    x = torch.from_numpy(rng.normal(size=shape))
    graph, expected = build(names, x, rng)
    program = tc.compile(graph, **TARGETS[target])
    assert_close(program(x.float()), expected.float())
    return program


@pytest.mark.parametrize(
    ("case", "names", "target"),
    [
        ("small image", ("hw", "hw_tile"), "cpu"),
        ("three channels", ("w_vector", "c_vector"), "cpu"),
        ("long sum", ("a", "a_block"), "cpu"),
        ("total", ("lane_vector", "lane"), "cpu"),
        ("long total", ("k", "k"), "cpu"),
        ("total", ("a", "a_part"), "cuda"),
    ],
)
def test_an_axis_may_have_the_name_of_a_planned_loop(case, names, target, rng):
    compiled(case, names, target, rng)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_an_axis_may_have_the_name_of_any_loop_in_its_own_program(case, target, rng):
    program = compiled(case, ("a", "b"), target, rng)
    loops = {loop.name for kernel in program.ir("tile").kernels for loop in kernel.loops}
    for name in sorted(loops - {"a", "b"}):
        compiled(case, (name, "b"), target, rng)
        compiled(case, ("a", name), target, rng)


def on_tensor_cores(s):
    s = s.implicit_gemm((32, 32), slab=16, slides=True, precision="float16")
    s = s.split("y.m", 32, outer="rows").split("y.o", 32, outer="columns")
    s = s.reorder("y.rows", "y.columns", "y.m").bind("block", "y.rows", "y.columns")
    s = s.compute_at("sum", "y.columns", "shared").split("k", 16, outer="slab")
    s = s.split("m", 16, outer="m_warp").split("o", 16, outer="o_warp")
    s = s.reorder("slab", "m_warp", "o_warp", "tap", "m", "o", "k").bind("warp", "m_warp", "o_warp")
    s = s.tensorize("mma", "m", "o", "k").cache_write("slab", "own", "fragment")
    for operand, rows in (("patches", "patches.m"), ("filters", "filters.o")):
        s = s.cache_read(operand, "m", operand, "fragment").narrow(f"sum_{operand}", "float16")
        s = s.compute_at(operand, "slab", "shared").narrow(operand, "float16").bind("thread", rows)
    return s.bind("thread", "y.m")


def test_a_sliding_product_keeps_its_taps_apart_from_as_many_channels(rng):
    shape, build = CASES["three channels"]
    graph, _ = build(("tap", "k"), torch.from_numpy(rng.normal(size=shape)), rng)
    options = TARGETS["cuda"] | {"precision": "float16"}
    assert tc.compare(tc.compile(graph, schedules={"row_filter": on_tensor_cores}, **options)).ok


def test_a_product_keeps_its_slabs_apart_from_as_many_taps(rng):
    program = compiled("three slabs", ("c", "slab"), "cuda", rng)
    assert "implicit_gemm" in str(program.schedule("row_filter"))


@pytest.mark.parametrize("target", TARGETS)
def test_nested_sums_keep_their_axes_apart(target, rng):
    def build(x):
        return tc.apply(Total(("k_1",)), tc.apply(Total(("k",)), x))

    x = rng.normal(size=(5, 8, 8))
    assert_close(tc.compile(graph_of(build, x.shape), **TARGETS[target])(x), x.sum((1, 2)))


def test_an_axis_keeps_any_other_name(rng):
    program = compiled("small image", ("c_in", "tap"), "cpu", rng)
    assert {"c_in", "tap"} <= set(re.findall(r"\w+", str(program.dump("lower_to_loops"))))
