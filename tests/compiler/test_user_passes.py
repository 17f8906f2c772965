"""A user's passes and ops get a clear error where they would get a wrong result."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinyconv as tc
from tests.helpers import assert_close, graph_of, labels
from tests.test_random_networks import random_network
from tinyconv.frontends.builder.operands import building
from tinyconv.ir.bounds import check_formula
from tinyconv.ir.expr import Buffer, select
from tinyconv.ir.formula import Formula
from tinyconv.ir.index import Var
from tinyconv.ir.tiling import ThreadTiling
from tinyconv.ir.verify import verify
from tinyconv.passes.loop.nests import mark


@dataclass(frozen=True, eq=False)
class Own(tc.ops.Op):
    value: object

    def formula(self, axes, x):
        return Formula(axes, self.value(x, *axes))


def applied(op, x):
    with building("own", None, x=x) as (step, _):
        return step.add(op, x)


def replacing(change):
    """A pass that gives `change(rewriter, node)` for the node named "layer"."""
    rule = lambda rewriter, node: change(rewriter, node) if node.name == "layer" else None  # noqa: E731
    return partial(tc.rewrite, rule=rule)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda x, n, c, w: x[n, c, w + 1], r"x\[0, c, w \+ 1\] outside .* at w = 7"),
        (lambda x, n, c, w: select([w < 7], x[n, c, w + 1], x[n, c - 1, w]), "at c = 0"),
        (lambda x, n, c, w: select([w + c < 8], x[n, c, w + 1], 0), "c = 0, w = 7"),
        (lambda x, n, c, w: x[n, c, (w + 9) // 2], "w = 7"),
        (lambda x, n, c, w: x[n, c, Var("k", 2)], "none of its axes"),
        (lambda x, n, c, w: replace(x, shape=(1, 2, 9))[n, c, w + 1], "none of its operands"),
    ],
)
def test_a_formula_that_reads_outside_is_refused(value, message):
    with pytest.raises(tc.GraphError, match=message):
        tc.compile(graph_of(partial(applied, Own(value)), (1, 2, 8)))
    swap = replacing(lambda rewriter, node: replace(node, op=Own(value)))
    with pytest.raises(tc.CompilerError, match=message):
        tc.compile(graph_of(partial(tc.relu, name="layer"), (1, 2, 8)), passes=[swap])


def test_guarded_reads_are_accepted(rng):
    def rolled(x, n, c, w):
        return select([2 * w < 13], x[n, c, w + 1], x[n, c, w - 7])

    x = rng.normal(size=(1, 2, 8))
    assert_close(tc.compile(graph_of(partial(applied, Own(rolled)), x.shape))(x), np.roll(x, -1, 2))


def test_guards_that_only_suffice_together_need_no_search():
    x, (i, j) = Buffer("x", (10**5, 10**5), "float32"), (Var(name, 10**5) for name in "ij")
    check_formula(Formula((i, j), select([i >= 50, j <= 50], x[i - j, j], 0)), [x], x.shape)
    with pytest.raises(tc.GraphError, match="nothing shows"):
        check_formula(Formula((i, j), select([i >= 49, j <= 50], x[i - j, j], 0)), [x], x.shape)


@given(st.data(), st.integers(0, 2**16))
def test_every_built_in_formula_passes(data, seed):
    network = random_network(data.draw, np.random.default_rng(seed)).network
    for node in (node for node in network.nodes if node.inputs and node.type.size):
        names = node.op.operand_names(len(node.inputs))
        operands = [x.type.logical(n) for x, n in zip(network.operands(node), names, strict=True)]
        check_formula(network.formula(node), operands, node.type.shape)


@pytest.mark.parametrize(
    "op", [tc.ops.Slice((range(2), range(1, 9))), tc.ops.Take((2, 8), ((1, 0), np.full((1, 1), 8)))]
)
def test_a_built_in_op_with_bad_attributes_cannot_read_outside_either(op):
    swap = replacing(lambda rewriter, node: replace(node, op=op))
    with pytest.raises(tc.CompilerError, match="an axis of size 8 lacks"):
        tc.compile(graph_of(partial(tc.relu, name="layer"), (2, 8)), passes=[swap])


@pytest.fixture
def graph(rng):
    return graph_of(lambda x: tc.conv(x, rng.normal(size=(8, 8, 3)), name="layer"), (1, 8, 9))


def rebuilt(rewriter, node, **options):
    return rewriter.add(tc.ops.Conv((1,), (0,), (1,), **options), *rewriter.operands(node))


def test_an_algorithm_outlasts_a_pass_or_is_refused(graph):
    compile_with = partial(tc.compile, graph, algorithms={"layer": "IM2COL"})
    assert "im2col" in labels(compile_with(passes=[replacing(rebuilt)]), "lower_conv")
    with pytest.raises(tc.GraphError, match="chooses another"):
        compile_with(passes=[replacing(partial(rebuilt, algorithm="direct"))])
    cropped = tc.ops.Slice((range(1), range(8), range(7)))
    with pytest.raises(tc.GraphError, match="leaves no convolution"):
        compile_with(passes=[replacing(lambda r, node: r.add(cropped, r.operands(node)[0]))])
    with pytest.raises(tc.UnsupportedError, match="'winograd' is for the CPU"):
        tc.compile(graph, target="cuda", passes=[replacing(partial(rebuilt, algorithm="winograd"))])


def test_the_planners_choices_are_not_dropped_silently(graph):
    with pytest.raises(tc.UnsupportedError, match="sets the tiling of 'layer'"):
        tc.compile(graph, passes=[replacing(lambda _, node: replace(node, tiling=ThreadTiling()))])
    with pytest.warns(match="sets the tile of 'layer'"):
        tc.compile(graph, passes=[replacing(partial(rebuilt, algorithm="winograd", tile=(2,)))])


def test_an_unknown_loop_kind_is_invalid(graph):
    module = tc.compile(graph).ir("lower_to_loops")
    with pytest.raises(tc.CompilerError, match="unknown kind 'paralel'"):
        verify(module.map_kernels(lambda k: mark(k, list(k.loops)[:1], "paralel")))


def test_bad_attributes_are_named(graph):
    with pytest.raises(tc.GraphError, match=r"Conv: stride is 1; it must be tuple\[int, \.\.\.\]"):
        tc.ops.Conv(stride=1, padding=(0,), dilation=(1,))
    with pytest.raises(tc.GraphError, match="mode is 'edge'"):
        tc.ops.Pad(((1, 1),), "edge")
    for op in (tc.ops.Conv((1, 1), (0,), (1,)), tc.ops.Conv((0,), (0,), (1,))):
        swap = replacing(lambda rewriter, node, op=op: rewriter.add(op, *rewriter.operands(node)))
        with pytest.raises(tc.GraphError, match=r"stride=.* does not apply to \(1, 8, 9\)"):
            tc.compile(graph, passes=[swap])
