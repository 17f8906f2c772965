"""A program comes from the cache whatever its weights, and only if its structure is the same."""

import gc
import io
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinyconv as tc
from tests.compiler.test_user_passes import Own, applied
from tests.helpers import assert_matches_torch, graph_of
from tests.test_random_networks import random_network
from tinyconv.compiler import compiling, progress
from tinyconv.passes import pipeline, running
from tinyconv.passes.running import verify_last
from tinyconv.runtime.cpu import building, jit, object_compiler


@pytest.fixture
def built(monkeypatch):
    """An item for each program that did not come from the cache."""
    found, real = [], compiling._build
    monkeypatch.setattr(compiling, "_build", lambda *given: found.append(1) or real(*given))
    return found


def with_other_weights(graph, rng):
    def scaled(node):
        if not (isinstance(op := node.op, tc.ops.Constant) and op.is_parameter):
            return node
        array = (op.array * rng.uniform(0.5, 1.5, op.array.shape)).astype(op.array.dtype)
        return replace(node, op=replace(op, array=array))

    return graph.with_network(replace(graph.network, nodes=tuple(map(scaled, graph.network.nodes))))


def normalised(rng, gain=1.0, slope=0.1, shape=(1, 24, 12, 12)):
    def network(x):
        y = tc.conv(x, rng.normal(size=(24, 24, 3, 3)), padding=1)
        y = tc.batch_norm(y, *rng.uniform(0.5, 2, (2, 24)), np.full(24, gain))
        return tc.conv_transpose(tc.leaky_relu(y, slope), rng.normal(size=(24, 20, 4, 4)), stride=2)

    return graph_of(network, shape)


@pytest.mark.parametrize(
    "options", [{}, {"target": "cuda", "emulate": True, "precision": "float16"}]
)
def test_other_weights_need_no_pass_and_every_stage_is_still_there(options, built, rng):
    first = assert_matches_torch(normalised(rng), **options)
    second = assert_matches_torch(normalised(rng), **options)
    assert len(built) == 1 and second.arena_bytes == first.arena_bytes
    assert second.stages == first.stages and second.dump("tile") == first.dump("tile")
    (x,) = second.sample_inputs()
    assert (
        abs(second.run_stage("tile", x) - second(x)).max() < 0.01 * abs(first(x) - second(x)).max()
    )


@given(st.data(), st.integers(0, 2**16))
def test_a_random_network_from_the_cache_uses_its_own_weights(built, data, seed):
    graph = random_network(data.draw, rng := np.random.default_rng(seed))
    tc.compile(graph)
    built.clear()
    assert_matches_torch(with_other_weights(graph, rng))
    assert not built


def test_whatever_changes_the_code_misses(built, rng):
    changes = [{}, {"slope": 0.2}, {"shape": (1, 24, 12, 13)}, {"gain": np.inf}]
    for change in changes:
        assert_matches_torch(normalised(rng, **change))
    for options in ({"threads": 5}, {"checked": True}, {"winograd": False}, {"layout": "NCHW"}):
        assert_matches_torch(normalised(rng), **options)
    assert len(built) == 8


def test_tables_of_indices_are_structure(rng):
    for _ in range(2):
        indices = np.arange(3000)
        indices[1500:1510] = rng.integers(0, 3000, 10)
        assert_matches_torch(graph_of(lambda x, i=indices: tc.index_select(x, 0, i), (3000,)))


def test_a_program_with_an_op_of_the_users_own_is_never_cached(built):
    for factor in (2.0, 3.0):
        op = Own(lambda x, c, factor=factor: x[c] * factor)
        assert tc.compile(graph_of(lambda x, op=op: applied(op, x), (4,)))(np.ones(4))[0] == factor
    assert len(built) == 2


@pytest.mark.parametrize("helper", ["works", "dies", "is missing"])
def test_helpers_compile_kernels_and_their_failure_costs_only_time(
    helper, monkeypatch, tmp_path, rng
):
    def network(x):
        for width in range(9, 14):
            x = tc.conv(x, rng.normal(size=(width, x.shape[1], 3)))
        return x

    (dying := tmp_path / "python").write_text('#!/bin/sh\nread name\nrm -- "$6/$name"\n')
    dying.chmod(0o755)
    others = {"dies": dying, "is missing": tmp_path / "python3"}
    monkeypatch.setattr(sys, "executable", str(others.get(helper, sys.executable)))
    monkeypatch.setattr(object_compiler, "usable_cores", lambda: 2)
    monkeypatch.setattr(
        object_compiler.machine_code, "claim", lambda job: None
    )  # leaves it all to them
    monkeypatch.setenv("TINYCONV_CACHE_MB", "0")
    here, real = [], jit.object_code
    monkeypatch.setattr(jit, "object_code", lambda text, cpu: here.append(text) or real(text, cpu))
    assert_matches_torch(graph_of(network, (1, 8, 40)), threads=2)
    kernels = [text for text in here if "define external void @k" in text]
    assert len(kernels) == (0 if helper == "works" else 5)


def test_a_pass_that_breaks_the_ir_is_named_though_only_the_last_is_verified(monkeypatch, rng):
    monkeypatch.setattr(running, "verify_last", verify_last)
    monkeypatch.setattr(
        pipeline, "unroll", lambda kernel, cpu: replace(kernel, parameters=kernel.parameters[1:])
    )
    with pytest.raises(tc.CompilerError, match="the pass unroll made invalid IR"):
        tc.compile(normalised(rng))
    assert gc.isenabled()


def test_a_crash_on_invalid_ir_is_blamed_on_the_pass_that_made_it(monkeypatch, rng):
    def crash(kernel, **_):
        raise KeyError("a parameter")

    monkeypatch.setattr(pipeline, "vectorize", crash)
    with pytest.raises(KeyError):
        tc.compile(normalised(rng))
    monkeypatch.setattr(pipeline, "peel", lambda k: replace(k, parameters=k.parameters[1:]))
    with pytest.raises(tc.CompilerError, match="the pass peel made invalid IR"):
        tc.compile(normalised(rng))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_its_progress_on_a_terminal(is_terminal, monkeypatch, rng):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    def slow(network, real=pipeline.pack_weights):
        deadline = time.monotonic() + (20 if is_terminal else 0.3)
        while "pack_weights" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return real(network)

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(progress, "PATIENCE", 600)
    tc.compile(graph_of(tc.relu, (3,)))
    assert not stream.getvalue()
    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    monkeypatch.setattr(pipeline, "pack_weights", slow)
    tc.compile(normalised(rng))
    assert (" s, pack_weights" in stream.getvalue()) == is_terminal
    assert stream.getvalue().endswith(progress.CLEAR * is_terminal)


@pytest.mark.parametrize("stream", [None, SimpleNamespace(write=print)])
def test_compiling_needs_no_real_stream_for_errors(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    assert tc.compile(graph_of(tc.neg, (3,)))(np.ones(3))[0] == -1


def test_a_machine_that_cannot_run_a_program_leaves_no_entry_for_one_that_can(monkeypatch, rng):
    with monkeypatch.context() as elsewhere:
        for module in (compiling, building):
            elsewhere.setattr(module, "is_runnable", lambda cpu: False)
        assert not tc.compile(normalised(rng)).backend.is_runnable
    assert_matches_torch(normalised(rng))
