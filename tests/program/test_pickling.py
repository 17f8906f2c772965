"""Graphs and programs, sent to other processes and kept between releases."""

import copy
import io
import json
import pickle
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tinyconv as tc
from tests.helpers import assert_close, export_onnx, graph_of
from tests.test_random_networks import random_network
from tinyconv.compiler import options
from tinyconv.ir import storage
from tinyconv.runtime.cpu import host

# Each holds a program with its new ops, its input, and torch's results. Never rewrite one.
STORED = sorted((Path(__file__).parents[1] / "cases").glob("format*.pickle"))


class OnlyPublicClasses(pickle.Unpickler):
    """A class that a pickle names can never be renamed or moved, so there must be few."""

    def find_class(self, module, name):
        assert module.partition(".")[0] in ("numpy", "builtins") or name in ("Graph", "Program")
        return super().find_class(module, name)


def sent(thing):
    return OnlyPublicClasses(io.BytesIO(pickle.dumps(thing))).load()


def small_graph(rng):
    weight = rng.normal(size=(20, 3, 3, 3))
    return graph_of(lambda x: tc.relu(tc.conv(x, weight, name="first")), (1, 3, 12, 12))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_every_released_format_loads(path):
    program, x, wanted = pickle.loads(path.read_bytes())
    results = program({"image": x})
    assert list(results) == list(wanted)
    for name, want in wanted.items():
        assert_close(results[name], want, 1e-4)


def test_graphs_and_programs_of_the_first_release_load_and_run():
    """Written by commit f1ec95f, with their inputs and torch's results."""
    cases = pickle.loads(STORED[0].with_name("f1ec95f.pickle").read_bytes())
    for graph, program, inputs, wanted in cases:
        for results in (program(*inputs), tc.compile(graph)(*inputs)):
            for got, want in zip(results, wanted, strict=True):
                assert_close(got, want, 1e-4)
    assert (cases[0][1].setting.layout, cases[1][1].checked) == ("NHWC", True)
    assert "algorithm='winograd'" in cases[0][1].dump("graph")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are for x86-64-v3")
@pytest.mark.filterwarnings("error")
def test_stored_schedules_and_choices_still_steer_the_planner():
    """Commit 58fe0b8 wrote both files. The pickle has the same choices, and a schedule."""
    cases = STORED[0].parent
    program, x, want = pickle.loads((cases / "schedules7.pickle").read_bytes())
    assert_close(program(x), want)
    assert "sum = register(f32[4, 8]" in program.dump("tile", "written")
    layer = json.loads((cases / "choices1.json").read_text())["layers"]["tuned"]
    tuned = tc.compile(program.graph, choices=cases / "choices1.json", arch="x86-64-v3", threads=2)
    for own in (program, tuned):
        (total,) = (node for node in own.last_graph.nodes if node.tiling and node.layer == "tuned")
        assert {"tuned": total.algorithm} == layer["algorithm"]
        assert {total.name: str(total.tiling)} == layer["tiling"]


def test_an_older_format_passes_through_each_later_migration(rng, monkeypatch):
    def renaming(stored):
        return stored | {"outputs": [(f"{name}+", *rest) for name, *rest in stored["outputs"]]}

    stored, now = pickle.dumps(small_graph(rng)), storage.FORMAT
    monkeypatch.setattr(storage, "MIGRATIONS", dict.fromkeys(range(1, now + 2), renaming))
    monkeypatch.setattr(storage, "FORMAT", now + 2)
    assert pickle.loads(stored).outputs[0].name == "output++"


def test_a_graph_from_a_later_stage_travels_with_its_derived_weights(rng):
    def network(x):
        y = tc.conv(x, rng.normal(size=(4, 3, 3)))
        return tc.batch_norm(y, *rng.uniform(0.5, 2, (4, 4)))

    program = tc.compile(graph_of(network, (1, 3, 9)))
    folded = sent(program.graph.with_network(program.ir("fold_batch_norm")))
    (x,) = program.sample_inputs()
    assert_close(tc.compile(folded)(x), program(x))


def test_stored_programs_keep_their_precision():
    found = {path.stem: pickle.loads(path.read_bytes())[0].options.precision for path in STORED}
    assert [found[f"format{n}"] for n in (1, 2, 3)] == ["float32", "float32", "bfloat16"]


def test_stored_programs_keep_their_sizes_and_state():
    programs = {path.stem: pickle.loads(path.read_bytes())[0] for path in STORED}
    old, new = programs["format1"].graph, programs["format4"]
    assert (old.typical, old.assumptions, old.state) == ({}, [], [])
    assert new.shape_function.typical == {"n": 1, "h": 12, "w": 8}
    with pytest.raises(tc.InputError, match="w=4"):
        new({"image": np.zeros((1, 3, 8, 3))})
    stream, x = new.stream(), {"image": np.ones((1, 3, 5, 5))}
    assert_close(stream.push(x)["flat"], first := new(x)["flat"])
    assert not np.allclose(stream.push(x)["flat"], first)


def test_a_stored_program_keeps_its_writes_and_its_objection_to_gradients():
    program, x, _ = pickle.loads(STORED[0].with_name("format7.pickle").read_bytes())
    want = np.maximum(x, 0)
    program({"image": x})
    assert_close(x, want)
    with pytest.raises(tc.UnsupportedError, match="backward hook"):
        tc.grad(program.graph)


def test_the_current_format_is_among_them():
    assert f"format{storage.FORMAT}" in [path.stem for path in STORED]


def test_a_later_format_is_refused(rng, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(storage, "FORMAT", storage.FORMAT + 1)
        stored = pickle.dumps(small_graph(rng))
    with pytest.raises(tc.UnsupportedError, match="upgrade tinyconv"):
        pickle.loads(stored)


@given(st.data(), st.integers(0, 2**16))
def test_a_random_graph_comes_back_whole(data, seed):
    graph = random_network(data.draw, np.random.default_rng(seed))
    twin = sent(graph)
    assert (str(twin), twin.outputs) == (str(graph), graph.outputs)
    assert tc.summary(twin) == tc.summary(graph)
    for ours, theirs in zip(twin.network.nodes, graph.network.nodes, strict=True):
        np.testing.assert_equal(vars(ours.op), vars(theirs.op))


def test_a_loaded_graph_can_grow(rng):
    graph = sent(small_graph(rng))
    graph.output(tc.relu(graph.input("more", (5,)), name="second"))
    assert tc.compare(tc.compile(graph)).ok


def test_another_process_needs_neither_the_module_nor_torch(rng):
    class Local(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).relu()

    module, x = Local(3, 8, 3).eval(), torch.randn(1, 3, 9, 9)
    script = """import pickle, sys
*programs, x = pickle.load(sys.stdin.buffer)
pickle.dump([program(x) for program in programs], sys.stdout.buffer)
assert not {"torch", "onnx"} & set(sys.modules)"""
    graphs = tc.from_torch(module, x), tc.from_onnx(export_onnx(module, (x,)))
    stored = pickle.dumps([*map(tc.compile, graphs), x.numpy()])
    written = subprocess.check_output([sys.executable, "-c", script], input=stored)
    assert_close(pickle.loads(written), [module(x).detach().numpy()] * 2)


def test_the_options_travel_and_the_machine_does_not(rng, monkeypatch):
    graph = small_graph(rng)
    open_ended = pickle.dumps(tc.compile(graph, algorithms={"first": "im2col"}))
    fixed = pickle.dumps(tc.compile(graph, threads=5, arch="aarch64", layout="NHWC"))
    older = host.resolve_cpu("x86-64-v2", 1)
    monkeypatch.setattr(host, "host_cpu", lambda: older)
    monkeypatch.setattr(options, "usable_cores", lambda: 3)

    program = pickle.loads(open_ended)
    assert program.target == replace(older, threads=3) and tc.compare(program).ok
    assert "im2col" in program.dump("lower_conv") and "mm" in program.dump("asm")
    assert "ymm" not in program.dump("asm") and "zmm" not in program.dump("asm")
    program = pickle.loads(fixed)
    assert (program.target.threads, program.setting.layout) == (5, "NHWC")
    assert program.target.triple.startswith("aarch64")


def test_features_that_the_host_lacks(rng, monkeypatch):
    stored = pickle.dumps(tc.compile(small_graph(rng), arch="x86-64-v3"))
    older = host.resolve_cpu("x86-64-v2", 1)
    monkeypatch.setattr(host, "host_cpu", lambda: older)
    for program in (pickle.loads(stored), tc.compile(small_graph(rng), arch="x86-64-v4")):
        for use in (program, program.profile, lambda x, p=program: p.run_stage("llvm", x)):
            with pytest.raises(tc.TargetError, match=r"needs avx, avx2, .*this processor lacks"):
                use(np.zeros((1, 3, 12, 12)))


def test_a_users_pass_is_applied_once_and_need_not_pickle(rng):
    def double(rewriter, node):
        if isinstance(node.op, tc.ops.Constant):
            return replace(node, op=tc.ops.Constant(2 * node.op.array))

    graph, x = small_graph(rng), rng.normal(size=(1, 3, 12, 12))
    program = tc.compile(graph, passes=[lambda network: tc.rewrite(network, double)])
    arrived = sent(program)
    for twin in (copy.deepcopy(program), sent(arrived), arrived, sent(arrived)):
        assert_close(twin(x), 2 * tc.compile(graph)(x))


def test_a_cuda_program_travels(rng):
    program = tc.compile(small_graph(rng), target="cuda", arch="sm_80")
    assert sent(program).dump("cuda") == program.dump("cuda")
    program = tc.compile(small_graph(rng), target="cuda", arch="sm_80", precision=torch.half)
    assert sent(program).target.precision == "float16"
