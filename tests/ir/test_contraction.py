"""Roles follow from what indexes what, and from when a value is known."""

import re
from dataclasses import dataclass, replace

import pytest

import tinyconv as tc
from tests.helpers import assert_matches_torch, graph_of, labels
from tinyconv.frontends.builder.operands import building
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Buffer, Convert, map_loads, select, substitute
from tinyconv.ir.formula import Formula
from tinyconv.ir.index import Var, within
from tinyconv.passes import pipeline

a, b, c, d, e, f = (Var(name, size) for name, size in zip("abcdef", range(2, 8), strict=True))
signal, taps = Buffer("weight", (2, 3, 6, 5), "float32"), Buffer("x", (3, 4, 6, 7), "float64")


@pytest.mark.parametrize("order", [1, -1])
def test_roles_follow_from_indices_and_through_casts(order):
    x, weight = signal[a, b, e, d + f - 3], taps[b, c, e, f]
    first, second = (x, Convert(weight, "float32"))[::order]
    term = select(within(x.indices, signal.shape), first * second, 0.0)
    parts = Contraction(Formula((a, b, c, d), term, (e, f), "add"))
    assert (parts.input, parts.weight) == (x, weight)
    assert (parts.pixels, parts.groups, parts.channels, parts.taps) == ((a, d), (b,), (c,), (f,))


def test_a_square_has_no_weight():
    x = signal[a, b, e, d]
    parts = Contraction(Formula((a, b, e), x * x, (d,), "add"))
    assert parts.weight is None and parts.groups == (b,) and parts.is_over_rows


def _disguised(network):
    """Every spelled-out formula with other names for its kind, its operands and its axes."""

    def disguise(node):
        if not isinstance(op := node.op, tc.ops.Compute):
            return node
        old = op.definition
        axes = {axis: Var(f"q{axis.name}", axis.extent) for axis in old.axes + old.over}
        buffers = {buffer: replace(buffer, name=f"q{buffer.name}") for buffer in op.operands}
        value = map_loads(
            substitute(old.value, axes), lambda x: replace(x, buffer=buffers[x.buffer])
        )
        own, over = (tuple(map(axes.get, some)) for some in (old.axes, old.over))
        new = replace(
            op,
            kind=f"q{op.kind}",
            definition=Formula(own, value, over, old.combine),
            operands=tuple(buffers.values()),
            unrolled=tuple(f"q{name}" for name in op.unrolled),
        )
        return replace(node, op=new)

    return replace(network, nodes=tuple(map(disguise, network.nodes)))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_no_choice_depends_on_a_name(target, rng, monkeypatch):
    def network(x):
        y = tc.relu(tc.conv(x, rng.normal(size=(32, 16, 3, 3)), padding=1))
        y = tc.conv(y, rng.normal(size=(32, 1, 3, 3)), padding=1, groups=32)
        y = tc.conv_transpose(
            tc.conv(y, rng.normal(size=(24, 32, 1, 1))), rng.normal(size=(24, 1, 4, 4)), stride=2
        )
        rows = tc.linear(tc.max_pool(y, 2), rng.normal(size=(20, 21)))
        return tc.layer_norm(tc.softmax(rows) @ tc.transpose(rows, 2, 3), 21), tc.mean(y, (2, 3))

    def choices(program):
        nodes = program.last_graph.nodes
        return [(re.sub(r"\bq", "", str(n.tiling)), n.type.layout) for n in nodes if n.kernel]

    graph, real = graph_of(network, (2, 16, 20, 20)), pipeline.fold_weights
    plain = choices(tc.compile(graph, target=target))
    monkeypatch.setenv("TINYCONV_CACHE_MB", "0")
    monkeypatch.setattr(pipeline, "fold_weights", lambda network: _disguised(real(network)))
    program = assert_matches_torch(graph, target=target, emulate=target == "cuda")
    assert "qweight" in program.dump("fold_weights") and choices(program) == plain


@pytest.mark.parametrize("options", [{}, {"target": "cuda", "emulate": True, "precision": "tf32"}])
@pytest.mark.parametrize("shape", [(48, 50), (2, 48, 50), (2, 3, 48, 50), (48,)])
def test_a_constant_on_the_left_is_packed_ahead(shape, options, rng):
    weight = rng.normal(size=(40, 48))
    program = assert_matches_torch(graph_of(lambda x: tc.matmul(weight, x), shape), **options)
    assert "packed" not in labels(program, "fuse_gathers")


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_product_with_no_pixels_on_a_gpu(precision, rng):
    graph = graph_of(lambda x: tc.linear(x, rng.normal(size=(300, 2000))), (2000,))
    assert_matches_torch(graph, target="cuda", emulate=True, precision=precision)


@dataclass(frozen=True)
class Correlate(tc.ops.Op):
    """Each element times its neighbours in the second operand, which may be the first."""

    roles = ("x", "other")

    def formula(self, axes, x, *other):
        k, (n, c, w) = Var("k", 5), axes
        near = (*other, x)[0][n, c, w + k - 2]
        term = select(within(near.indices, x.shape), near * x[n, c, w], 0.0)
        return Formula(axes, term, (k,), "add")


@pytest.mark.parametrize("options", [{}, {"target": "cuda", "emulate": True}])
@pytest.mark.parametrize("count", [1, 2])
def test_an_own_product_may_read_an_operand_at_two_places(count, options, rng):
    def network(x):
        y = tc.tanh(x)
        with building("correlate", None, x=y) as (step, _):
            return step.add(Correlate(), *[y, x][:count])

    program = tc.compile(graph_of(network, (2, 8, 70)), checked=True, **options)
    x = rng.normal(size=(2, 8, 70))
    assert abs(program(x) - program.run_stage("graph", x)).max() < 1e-5


def test_a_weight_that_comes_with_each_call_is_priced(rng):
    shapes = (1, 512, 7, 7), (512, 512, 3, 3)
    passed = tc.compile(graph_of(lambda x, w: tc.conv(x, w, padding=1), *shapes), threads=2)
    # Transformed ahead, its weights would be four times as many, and be read from memory.
    op = passed.ir("plan_conv")["conv"].op
    assert op.algorithm == "direct" or op.staged_weights
    large = graph_of(lambda x, w: tc.conv(x, w, padding=1), (8, 64, 56, 56), (64, 64, 3, 3))
    assert "algorithm='winograd'" in tc.compile(large, threads=2).dump("plan_conv")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_phases_that_ride_on_the_channels_leave_the_result_channels_last(target, rng):
    def network(x):
        y = tc.conv_transpose(
            x, rng.normal(size=(32, 32, 8)), stride=4, algorithm="subpixel", name="up"
        )
        return tc.max_pool(y, 2)

    program = tc.compile(graph_of(network, (1, 32, 200)), target=target)
    assert str(program.last_graph["up"].type.layout) == "NWC"
