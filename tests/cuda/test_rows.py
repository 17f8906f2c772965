"""Reductions over rows, with what surrounds them, are one launch and give torch's results."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tinyconv as tc
from tests.cuda.test_kernels import needs_nvrtc, resources, traffic_of
from tests.cuda.test_transposes import new_input
from tests.helpers import assert_close, export_onnx, graph_of
from tinyconv.ir.loops import accesses


def channels_first_norm(x):
    centered = x - tc.mean(x, 1, True)
    return centered / tc.sqrt(tc.mean(centered**2, 1, True) + 1e-6)


def affine_layer_norm(x):
    weight, bias = np.random.default_rng(0).normal(size=(2, x.shape[-1]))
    return tc.gelu(tc.layer_norm(x, x.shape[-1], weight, bias))


FUNCTIONS = {
    "softmax": tc.softmax,
    "log_softmax over channels": lambda x: tc.log_softmax(x * 3, 1),
    "softmax over the batch": lambda x: tc.softmax(x, 0),
    "layer norm": affine_layer_norm,
    "layer norm of a permuted value": lambda x: affine_layer_norm(tc.transpose(x, 1, -1)),
    "channels-first layer norm": channels_first_norm,
    "instance norm": lambda x: tc.relu(tc.instance_norm(x)),
    "group norm": lambda x: tc.silu(tc.group_norm(x, 2 - x.shape[1] % 2)),
    "rms norm": lambda x: x * tc.rsqrt(tc.mean(x * x, -1, True) + 1e-6),
    "var": lambda x: tc.var(x, (0, 2), correction=0),
    "range": lambda x: tc.amax(x, -1) - tc.amin(x, -1),
    "pooling": lambda x: tc.flatten(tc.global_avg_pool(tc.tanh(x)), 1),
    "sum": lambda x: tc.sum(x * x),
}
SHAPES = [(2, 6, 7, 9), (3, 8, 64), (1, 3, 1001), (5, 132, 20), (2, 4, 4100)]


def several_results(x):
    """A softmax whose maximum is returned too, and whose exponentials a later layer reads."""
    weights = tc.exp(x - (top := tc.amax(x, -1, True)))
    y = weights / tc.sum(weights, -1, True)
    return top, y, tc.max_pool(weights, 3)


def _and(first, second):
    return lambda x: (y := first(x), second(y))


def _crops(x):
    y = tc.softmax(x)
    return y[:3], tc.pad(y[:3], (0, 0, 0, 1)) + y


# Of an input of 4 by 32: rows that repeat, vanish, or differ from result to result.
ODD_ROWS = {
    "broadcast row": lambda x: tc.softmax(tc.expand(x[:, :1], (4, 8))),
    "broadcast axis": lambda x: tc.layer_norm(tc.expand(x[:, None], (4, 3, 32)), (3, 32)),
    "broadcast variance": lambda x: tc.var(tc.expand(x[None], (3, 4, 32)), (0, 2)),
    "resized": lambda x: tc.instance_norm(tc.interpolate(x[None, :, None], scale_factor=2)),
    "one column": lambda x: tc.softmax(tc.index_select(x, 1, [2, 2, 2])),
    "only padding": lambda x: tc.softmax(tc.pad(x, (4, -32), value=1.0)),
    "more rows": _and(
        lambda x: tc.pad(tc.softmax(x), (0, 0, 0, 2), value=5.0), lambda y: y[:4] * 2
    ),
    "picked rows": _and(tc.softmax, lambda y: tc.index_select(y, 0, [3, 0, 0, 2])),
    "repeated rows": _and(tc.softmax, lambda y: tc.index_select(y, 0, [1, 1, 0, 0])),
    "fewer rows": _crops,
    "stacked": _and(lambda x: tc.stack([tc.softmax(x), tc.softmax(-x)]), lambda y: y[0] * 2),
    "joined": _and(lambda x: tc.concat([x[:1], tc.layer_norm(x, 32)]), lambda y: y[0]),
}


def launches(graph, **options):
    return tc.compile(graph, target="cuda", **options).backend.source.launches


def graph_in(layout, function, shape, dtype="float32"):
    graph = tc.Graph()
    y = function(new_input(graph, shape, dtype, layout))
    graph.output(y, layout=layout if y.ndim > 2 else "NCHW")
    return graph


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sanitize
def test_one_launch_matches_torch(name, compile_cuda):
    graph = tc.Graph()
    for number, shape in enumerate(SHAPES * 2):
        dtype, layout = ("float64" if number % 3 == 2 else "float32"), ("NCHW", "NHWC")[number % 2]
        graph.output(FUNCTIONS[name](new_input(graph, shape, dtype, layout)))
    program = compile_cuda(graph, checked=len(name) % 2)
    assert len(program.backend.source.launches) == len(graph.network.outputs)
    result = tc.compare(program)
    assert result.ok and result.error < 2e-5, result


def test_float64_keeps_its_digits(compile_cuda):
    graph = graph_of(
        lambda x: tuple(f(x) for f in FUNCTIONS.values()), (3, 6, 130), dtype="float64"
    )
    assert tc.compare(compile_cuda(graph)).error < 1e-12


@pytest.mark.parametrize("checked", [False, True])
def test_rows_of_every_size(checked, compile_cuda):
    shapes = [(1, 1), (70, 1), (1, 2), (300, 3), (33, 31), (5, 128), (2, 16384), (2, 33001), (0, 9)]

    def both_ways(*xs):
        return tuple(tc.log_softmax(x, dim) for x in xs for dim in (0, 1) if x.shape[dim])

    program = compile_cuda(graph_of(both_ways, *shapes), checked=checked)
    assert len(program.backend.source.launches) == 2 * (len(shapes) - 1)
    result = tc.compare(program)
    assert result.ok and result.error < 2e-5, result


def test_imported_norms_are_one_launch_each(compile_cuda):
    layers = [
        nn.GroupNorm(2, 8),
        nn.LayerNorm(12),
        nn.InstanceNorm2d(8, affine=True),
        nn.Softmax(1),
    ]
    model, x = nn.Sequential(*layers, nn.LogSoftmax(2)).eval(), torch.randn(2, 8, 5, 12)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    for graph in (tc.from_torch(model, x), tc.from_onnx(export_onnx(model, (x,)))):
        program = compile_cuda(graph)
        assert len(program.backend.source.launches) == len(model)
        assert_close(program(x), model(x).detach())


def test_weights_that_are_inputs_need_no_launch():
    graph = graph_of(lambda x, w, b: tc.group_norm(x, 4, w, b), (2, 16, 9, 9), (16,), (16,))
    assert len(launches(graph)) == 1


def test_a_chain_of_norms_is_cut_between_them(compile_cuda):
    def chain(x):
        for _ in range(5):
            x = tc.gelu(tc.layer_norm(x, 40))
        return x

    program = compile_cuda(graph_of(chain, (6, 40)))
    assert len(program.backend.source.launches) <= 5 and tc.compare(program).ok


@pytest.mark.parametrize("checked", [False, True])
def test_a_kernel_has_several_results(checked, compile_cuda):
    program = compile_cuda(graph_of(several_results, (3, 20, 37)), checked=checked)
    assert [len(call.results) for call in program.module.calls] == [3, 1]
    assert (result := tc.compare(program)).ok, result


@pytest.mark.parametrize("name", ODD_ROWS)
def test_odd_rows(name, compile_cuda):
    result = tc.compare(compile_cuda(graph_of(ODD_ROWS[name], (4, 32)), checked=True))
    assert result.ok, result


def test_values_with_other_readers(compile_cuda, rng):
    def network(x):
        y = tc.relu(tc.conv(x, rng.normal(size=(8, 8, 3)), rng.normal(size=8), padding=1))
        top = tc.amax(y, -1, True)
        weights = tc.exp(y - top)
        mixed = tc.softmax(y, 1) + tc.softmax(y, 2) + tc.conv(x, rng.normal(size=(8, 8, 1)))
        padded = tc.pad(tc.softmax(x), [1, 2, 1, 0])
        attended = tc.scaled_dot_product_attention(x, y, y)
        return top, weights, weights / tc.sum(weights, -1, True), mixed, padded, attended

    program = compile_cuda(graph_of(network, (2, 8, 36)), checked=True)
    assert (result := tc.compare(program)).ok, result
    x = rng.normal(size=(2, 8, 36))
    for stage in ("fuse_rows", "lower_to_loops", "tile", "insert_barriers"):
        for got, want in zip(program.run_stage(stage, x), program(x), strict=True):
            assert_close(got, want)
    assert "RowTiling(rows=16, terms=36)" in program.dump("fuse_rows")
    assert "RowTiling(rows=16, terms=36)" in program.dump("tile")


def test_a_layer_keeps_its_epilogue(rng):
    def network(x):
        y = tc.relu(tc.conv(x, rng.normal(size=(64, 64, 1)), rng.normal(size=64)))
        return tc.instance_norm(y)

    layer, norm = tc.compile(graph_of(network, (32, 64, 512)), target="cuda").ir().calls
    assert (layer.layers, norm.layers) == (("conv", "relu"), ("instance_norm",))


def test_nan_and_infinity_stay_in_their_rows(compile_cuda, rng):
    x = rng.normal(size=(8, 700)).astype("f4")
    x[0, 699], x[2, 3], x[4, 100:], x[6] = np.nan, np.inf, -np.inf, -np.inf
    functions = [(tc.softmax, F.softmax), (tc.amax, torch.amax), (tc.sum, torch.sum)]
    graph = graph_of(lambda x: tuple(f(x, dim) for f, _ in functions for dim in (0, 1)), x.shape)
    wanted = (f(torch.tensor(x), dim) for _, f in functions for dim in (0, 1))
    for got, want in zip(compile_cuda(graph)(x), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)


def test_huge_scaled_scores_do_not_overflow(compile_cuda, rng):
    x = (1e12 * rng.normal(size=(64, 40))).astype("f4")
    program = compile_cuda(graph_of(lambda x: tc.softmax(x * 0.3), x.shape))
    for got in (program(x), program.run_stage("insert_barriers", x)):
        np.testing.assert_array_equal(got, x == x.max(1, keepdims=True))


def test_long_rows_hold_the_bound_on_flat_and_offset_data(compile_cuda, rng):
    x = np.stack([np.full(40_000, 0.1), 1000 + rng.normal(size=40_000)]).astype("f4")
    graph = graph_of(lambda x: (tc.mean(x[:1], 1), tc.var(x, 1), tc.layer_norm(x, 40_000)), x.shape)
    program = compile_cuda(graph)
    assert len(program.backend.source.launches) == 3
    assert tc.compare(program, x).error < 2e-5


def test_a_few_huge_rows_are_split_to_fill_the_device():
    first, *_ = launches(graph_of(lambda x: tc.sum(x, 1), (2, 2**22)))
    assert first.blocks >= 128
    assert len(launches(graph_of(lambda x: tc.sum(x, 1), (512, 2**17)))) == 1


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("function", [tc.instance_norm, channels_first_norm, tc.softmax])
def test_rows_move_whole_sectors_in_16_byte_accesses(function, layout):
    program = tc.compile(graph_in(layout, function, (32, 64, 32, 32)), target="cuda")
    (kernel,) = program.ir("loops").kernels
    for access in accesses(kernel.body):
        if access.buffer.scope == "argument" and access.buffer.shape:
            assert access.width * access.buffer.item_size == 16 and access.is_aligned
    (traffic,) = traffic_of(program).values()
    counts = max(traffic.main_loop, traffic.rest, key=lambda counts: counts.sectors)
    assert counts.sectors and counts.instruction_sector_use > 0.9  # a scalar takes a sector too
    assert traffic.main_loop.conflicts == traffic.rest.conflicts == 0


@needs_nvrtc
def test_held_rows_do_not_spill(tmp_path):
    shapes = [(4096, 1024), (512, 16384), (512, 32768), (512, 50257)]

    def each(*xs):
        return tuple(f(x) for x in xs for f in (tc.softmax, affine_layer_norm))

    program = tc.compile(graph_of(each, *shapes), target="cuda", arch="sm_90")
    assert [stack for _, stack, _ in resources(program.backend.cubin, tmp_path).values()] == [0] * 8
