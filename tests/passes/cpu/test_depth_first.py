"""Depth-first fusion: chains of layers that run tile by tile."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st

import tinyconv as tc
from tests.helpers import (
    CHANNELS,
    LAYOUTS,
    assert_close,
    assert_matches_torch,
    graph_of,
    slow_except,
)
from tests.helpers import relu_conv as conv
from tests.test_random_networks import Grower
from tinyconv.compiler import options as compile_options
from tinyconv.ir.loops import stores
from tinyconv.passes.cpu import depth_first
from tinyconv.runtime.cpu.host import resolve_cpu


@contextlib.contextmanager
def caches(l2, l3, l1=32 << 10):
    """The same caches on every host, so that small graphs overflow them."""

    def resolve(arch, threads):
        return replace(resolve_cpu(arch, threads), l1=l1, l2=l2, l3=l3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile_options, "resolve_cpu", resolve)
        yield patch


@contextlib.contextmanager
def every_chain_fused(l2=250 << 10):
    """Layers cost so much apart that any legal chain wins."""
    with caches(l2, 2 * l2, l1=2 << 10) as patch:
        alone = depth_first._alone
        patch.setattr(depth_first, "_alone", lambda *given: alone(*given)._replace(cycles=1e12))
        patch.setattr(depth_first, "_most_saved", lambda *_: 1e12)
        yield


def inverted_residual(rng, x, stride=1):
    wide = conv(rng, x, 96)
    return wide, conv(rng, conv(rng, wide, 96, 3, groups=96, stride=stride), 16)


def fused_layers(program):
    return [node.layer for node in program.ir("fuse_bands").nodes if node.is_fused_tile]


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 2])
def test_a_wide_intermediate_never_exists_whole(stride, rng):
    graph = graph_of(lambda x: inverted_residual(rng, x, stride)[1], (1, 16, 61, 59))
    with caches(256 << 10, 1 << 20):
        program = assert_matches_torch(graph, threads=2, checked=True)
    assert fused_layers(program)
    assert program.ir().arena_bytes(2) < 96 * 61 * 59 * 4
    x = rng.normal(size=graph.inputs[0].shape)
    for stage in program.stages[program.stages.index("fuse_bands") :]:
        assert_close(program.run_stage(stage, x), program(x))


def test_dense_layers_whose_values_fit_the_cache_stay_apart(rng):
    graph = graph_of(lambda x: conv(rng, conv(rng, x, 128, 3), 128, 3), (1, 128, 14, 14))
    assert not fused_layers(tc.compile(graph, arch="x86-64-v4", threads=2))


def test_boxes_that_overlap_never_write_an_output(rng):
    graph = graph_of(lambda x: (y := conv(rng, x, 32), conv(rng, y, 32, 3)), (1, 16, 61, 59))
    with every_chain_fused():
        assert not fused_layers(assert_matches_torch(graph, threads=2))


def residual(rng, x):
    y = conv(rng, x, 32)
    return conv(rng, conv(rng, y, 48), 32) + y


def shared(rng, x):
    y = conv(rng, x, 32)
    return conv(rng, y, 16), y


def inception(rng, x):
    """The first branch is built before the chain ends, but runs after it."""
    y = tc.max_pool(x, 2)
    return tc.concat([conv(rng, y, 16), conv(rng, conv(rng, y, 16), 16, 3)], 1)


def squeeze_excite(rng, x):
    y = conv(rng, conv(rng, x, 32), 32, 3, groups=32)
    return conv(rng, y * tc.sigmoid(conv(rng, conv(rng, tc.global_avg_pool(y), 8), 32)), 16)


def normalised_mlp(rng, x):
    y = tc.permute(conv(rng, x, 24, 7, groups=24), (0, 2, 3, 1))
    y = tc.layer_norm(y, 24, *rng.normal(size=(2, 24)))
    return tc.linear(tc.gelu(tc.linear(y, rng.normal(size=(96, 24)))), rng.normal(size=(24, 96)))


def attention(rng, x):
    tokens = tc.transpose(tc.reshape(x, (1, 2, 32, -1)), 2, 3)
    return tc.scaled_dot_product_attention(tokens, tc.tanh(tokens), tokens * 2)


CHAINS = {
    "residual": residual,
    "shared": shared,
    "inception": inception,
    "squeeze-excite": squeeze_excite,
    "layer norm": normalised_mlp,
    "attention": attention,
    "pool": lambda rng, x: tc.max_pool(conv(rng, x, 32, 5, stride=2), 3, 2, 1),
    "winograd": lambda rng, x: conv(rng, conv(rng, x, 32, 3, algorithm="winograd"), 16),
    "groups": lambda rng, x: conv(rng, conv(rng, x, 48, 3, groups=3), 16),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("threads", slow_except([2, 3], 2))
def test_each_kind_of_chain_is_one_kernel(name, threads, rng):
    graph = graph_of(lambda x: CHAINS[name](rng, x), (1, 24, 12 * threads, 20))
    with every_chain_fused():
        program = assert_matches_torch(graph, threads=threads, checked=True)
    assert fused_layers(program)


def test_a_depthwise_layer_on_a_small_image_divides_the_channels(rng):
    graph = graph_of(lambda x: conv(rng, conv(rng, x, 960), 960, 5, groups=960), (1, 32, 7, 7))
    with every_chain_fused():
        program = assert_matches_torch(graph, threads=2, checked=True)
    task = dict(program.ir().kernels[-1].plans[-1].tiling.task)
    assert fused_layers(program) and task["h"] == 7 and program.ir().value_bytes < 960 * 49 * 4


@settings(max_examples=2 * settings().max_examples)
@given(st.data(), st.integers(0, 2**16), st.sampled_from(["auto", *LAYOUTS]), st.integers(1, 3))
def test_random_chains_run_tile_by_tile(data, seed, layout, threads):
    rank = data.draw(st.sampled_from([1, 2, 2, 3]))
    low, high = [(100, 600), (8, 32), (5, 10)][rank - 1]
    size = [data.draw(st.integers(low, high)) for _ in range(rank)]
    graph = tc.Graph()
    values = [graph.input("x", (data.draw(st.integers(1, 2)), data.draw(CHANNELS), *size))]
    grower = Grower(data.draw, np.random.default_rng(seed), values, "winograd")
    between = ["activation", "arithmetic", "pool", "pad", "conv_transpose", "movement"]
    between += ["conv", "reduction", "rows", "linear"]
    for _ in range(2):
        for step in (grower.pick("conv", "conv", "linear"), grower.pick(*between)):
            with contextlib.suppress(tc.GraphError, tc.UnsupportedError):
                values.append(getattr(grower, f"add_{step}")(values[-1]))
    if data.draw(st.booleans()):  # a branch, which reads a value from within the chain
        with contextlib.suppress(tc.GraphError, tc.UnsupportedError):
            values.append(tc.concat([grower.add_conv(grower.pick(*values)), values[-1]], 1))
    graph.output(values[-1], layout=grower.pick(*LAYOUTS))
    if data.draw(st.booleans()):
        graph.output(grower.pick(*values))
    with every_chain_fused(grower.pick(62 << 10, 250 << 10)):
        program = assert_matches_torch(graph, layout=layout, threads=threads, checked=True)
    event(f"{len(fused_layers(program))} fused layers")


@pytest.mark.parametrize("name", ["pool", "dense"])
def test_a_padded_layer_in_a_fused_tile_keeps_no_test_in_its_inner_loop(name, rng):
    chain = CHAINS.get(name, lambda rng, x: conv(rng, conv(rng, x, 32, 3), 32, 3))
    graph = graph_of(lambda x: chain(rng, x), (1, 3, 904, 760))
    with every_chain_fused(1 << 20):
        program = tc.compile(graph, arch="x86-64-v4", threads=2)
    assert fused_layers(program)
    sums = [s for kernel in program.ir().kernels for s in stores(kernel.body) if s.combine]
    assert not any(store.conditions for store in sums)


@pytest.mark.parametrize("shape", [(3, 19, 403), (1, 16, 60, 70)])
def test_a_fused_tile_pads_no_input_whose_term_needs_its_guard(shape, rng):
    """The search for a window's first maximum would find one in padding that equals it."""
    graph = tc.grad(graph_of(lambda x: tc.max_pool(x, 3, stride=1, padding=1), shape))
    with every_chain_fused(32 << 10):
        program = tc.compile(graph, threads=2, checked=True)
    assert "max_pool.grad_x" in [n.name for n in program.ir("fuse_bands").nodes if n.is_fused_tile]

    x, dy = torch.from_numpy(rng.normal(size=(2, *shape)).astype(np.float32))
    x[..., 0], x[..., -1] = np.inf, -np.inf
    pool = getattr(torch, f"max_pool{len(shape) - 2}d")
    _, backward = torch.func.vjp(lambda x: pool(x, 3, 1, 1), x)
    assert_close(program(x, dy), backward(dy)[0])
