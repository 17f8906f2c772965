"""Every tool, on a program with a size from the data, a branch and a loop."""

import pickle
from dataclasses import replace

import networkx as nx
import numpy as np
import onnx
import pytest

import tinyconv as tc
from tests.helpers import assert_close, graph_of
from tinyconv import cli
from tinyconv.ir.loops import Store, map_bodies
from tinyconv.ir.module import Copy, walk_steps
from tinyconv.program import tuning
from tinyconv.runtime.peak import Roofs
from tinyconv.tools.analysis import profiling
from tinyconv.tools.runs import workload

rng = np.random.default_rng(0)
STEM, WIDE, MATRIX = (rng.normal(size=s) / 5 for s in [(8, 4, 3, 3), (8, 8, 3, 3), (8, 8)])
X = rng.normal(size=(5, 4, 6, 6)).astype("float32")
THREE, ONE, NONE = (np.float32([1] * n + [-1] * (5 - n)) for n in (3, 1, 0))


def detector():
    def model(x, scores):
        count = tc.measure(tc.sum(scores > 0), hint=4, name="count")
        y = tc.relu(tc.conv(x[:count], STEM, padding=1, name="stem"))
        y = tc.cond(
            count >= 2,
            lambda y: tc.conv(y, WIDE, padding=1, name="many"),
            lambda y: tc.conv(y, WIDE[:, :, :1, :1], name="few"),
            y,
            name="branch",
        )

        def step(state, row):
            state = tc.tanh(tc.linear(state + row, MATRIX, name="recur"), name="state")
            return state, state

        first = np.zeros((2, 8), "float32")
        return y, tc.scan(step, first, tc.mean(y, (2, 3)), name="loop")[1]

    return graph_of(model, X.shape, (5,))


@pytest.fixture(scope="module")
def program():
    return tc.compile(detector(), threads=1)


@pytest.fixture(autouse=True)
def known_roofs(monkeypatch):
    monkeypatch.setattr(profiling, "measure_roofs", lambda *_: Roofs(1e11, 1e10))


def test_dumps_pick_a_layer_from_its_region(program):
    for stage in ("graph", "plan_tiles", "tile", "loops", "llvm"):
        text = program.dump(stage, kernel="recur")
        assert "recur" in text and "stem" not in text
    assert "%few" in program.dump("graph", kernel="branch")
    assert "+" in program.diff("lower_conv", kernel="many")
    assert "recur" in program._repr_html_()
    edges = program.graph.to_networkx()
    assert nx.is_directed_acyclic_graph(edges)
    assert {"stem", "many", "few", "x1"} <= nx.ancestors(edges, "recur")


def test_a_value_in_a_region_is_that_of_its_last_run(program):
    y, states = program(X, THREE)
    values = program.run_stage("lower_conv", X, THREE, values=True)
    assert "few" not in values
    assert_close(values["many"], y)
    assert_close(program.intermediate("state", X, THREE), states[-1])
    with pytest.raises(tc.InputError, match="do not enter"):
        program.intermediate("few", X, THREE)
    with pytest.raises(tc.GraphError, match=r"its results are 'branch\.result'"):
        program.intermediate("branch", X, THREE)


def test_the_summary_and_the_memory_count_at_the_hints(program):
    summary = tc.summary(program.graph, {"count": 3})
    assert summary["many"].shape == (3, 8, 6, 6) and summary.sizes == {"count": 3}
    assert summary["recur"].multiply_adds == 3 * 2 * 64 and summary["recur"].parameters == 64
    assert summary["many"].receptive_field == summary["branch"].receptive_field == (5, 5)
    assert program.arena_bytes > 2 * 4 * 8 * 6 * 6 * 4


@pytest.mark.parametrize(("scores", "count"), [(THREE, 3), (NONE, 0)])
def test_the_profile_has_the_runs_and_the_sizes_of_the_call(program, scores, count):
    profile = program.profile(X, scores, seconds=0)
    few, recur = (
        next(k for k in profile.kernels if name in k.layers and k.schedules)
        for name in ("few", "recur")
    )
    assert (recur.runs, recur.multiply_adds) == (count, count * 2 * 64)
    assert (few.runs, few.multiply_adds) == (int(count < 2), 0) and (count < 2 or not few.seconds)
    assert "runs" in str(profile)


def test_a_program_that_cannot_run_here_counts_at_the_hints(program, monkeypatch):
    monkeypatch.setattr(program.backend, "is_runnable", False)
    runs = zip(program.module.calls, workload(program, [X, ONE]).runs, strict=True)
    totals = {layer: counts.total() for call, counts in runs for layer in call.layers}
    assert (totals["many"], totals["few"], totals["recur"]) == (1, 1, 4)


def test_compare_blames_a_layer_in_a_loop(program):
    assert all(tc.compare(program, X, scores) for scores in (THREE, ONE, NONE))

    def halve(network):
        def rule(rewriter, node):
            if node.name == "recur":
                x, weight = rewriter.operands(node)
                return rewriter.add(node.op, x, rewriter.constant(weight.op.array / 2, "half"))

        return tc.rewrite(network, rule)

    halved = tc.compile(program.graph, threads=1, passes=[halve])
    blame = tc.compare(halved, X, THREE).blame
    assert (blame.stage, blame.node, blame.run) == ("halve", "recur", 0)
    assert_close(pickle.loads(pickle.dumps(halved))(X, THREE)[1], halved(X, THREE)[1])


@pytest.mark.slow
def test_compare_blames_a_kernel_and_a_late_step():
    def drop_tanh(statement):
        if isinstance(statement, Store) and getattr(statement.value, "function", "") == "tanh":
            return replace(statement, value=statement.value.arguments[0])
        return map_bodies(statement, lambda body: tuple(map(drop_tanh, body)))

    def spoil(module):
        return module.map_kernels(lambda k: replace(k, body=tuple(map(drop_tanh, k.body))))

    def first_row_always(module):
        copy = next(s for s in walk_steps(module.steps) if isinstance(s, Copy) and s.start != 0)
        return tc.parse(str(module).replace(f"[{copy.start}] to", " to"), module)

    blame = tc.compare(tc.compile(detector(), passes={"tile": spoil}), X, THREE).blame
    assert (blame.stage, blame.node) == ("spoil", "state") and blame.kernel
    result = tc.compare(tc.compile(detector(), passes={"loops": first_row_always}), X, THREE)
    assert result.blame.run == 1 and "in its run 2" in str(result)


def above(x):
    return x[: tc.measure(tc.sum(tc.gt(x + 1e-9, 1.0, name="test")))] * 2


def test_rounding_may_tip_a_close_call_but_a_fault_may_not():
    graph = graph_of(above, (4,))
    result = tc.compare(tc.compile(graph), [3, 1, 0, 0])  # In float32, 1 + 1e-9 is not above 1.
    assert result.ok and "tips a close call in test" in str(result)

    def or_equal(network):
        return tc.parse(str(network).replace("gt(", "ge("), network)

    faulty = tc.compile(graph_of(lambda x: above(x - 1e-9), (4,)), passes=[or_equal])
    result = tc.compare(faulty, [3, 1, 0, 0])
    assert not result.ok and "shape (2,), not (1,)" in str(result)
    assert (result.blame.stage, result.blame.node) == ("or_equal", "test")


def test_onnx_runtime_may_tip_a_close_call_too():
    text = """<ir_version: 8, opset_import: ["": 17]> above (float[4] x) => (int64[1, n] at)
        <float tiny = {1e-9}, float one = {1.0}>
        { sum = Add(x, tiny)  mask = Greater(sum, one)  at = NonZero(mask) }"""
    program = tc.compile(tc.from_onnx(onnx.parser.parse_model(text)))
    result = tc.compare(program, [3, 1, 0, 0])
    assert result.ok and "against ONNX Runtime" in str(result) and "tips" in str(result)


@pytest.mark.slow
def test_algorithms_and_schedules_reach_into_regions(program):
    def mine(schedule):
        return schedule.split("o", 4).unroll("o.i")

    other = tc.compile(program.graph, algorithms={"many": "im2col"}, schedules={"recur": mine})
    assert "im2col" in other.dump(kernel="many") and ("split", "o", 4) in other.schedules["recur"]
    assert tc.compare(other, X, THREE)
    for layer in ("stem", "many", "recur"):
        again = tc.compile(program.graph, threads=1, schedules={layer: program.schedule(layer)})
        assert tc.compare(again, X, THREE)
    with pytest.raises(tc.ScheduleError, match="has 0"):
        tc.compile(program.graph, schedules={"branch": mine})


@pytest.mark.slow
def test_the_tuner_finds_layers_in_regions(program, monkeypatch):
    assert {"stem", "many", "recur"} <= dict(tuning._tilings(program)).keys()
    monkeypatch.setattr(tuning, "ROUNDS", {"algorithm": 1, "tiling": 1})
    monkeypatch.setattr(tuning, "ROUND_SECONDS", 0)
    monkeypatch.setattr(tuning, "MOST_CONFIRMING_SECONDS", 0)
    monkeypatch.setattr(tuning, "_gain", lambda old, new: 2.0)
    choices = tc.tune(program.graph, 1000, threads=1)
    assert "many" in choices.layers
    assert tc.compare(tc.compile(program.graph, threads=1, choices=choices), X, THREE)


@pytest.mark.slow
def test_quantize_calibrates_what_the_samples_reach(program):
    with pytest.warns(UserWarning, match="stays in float, since no sample"):
        assert "i8[" not in str(tc.quantize(program.graph, [(X, NONE)]))
    graph = tc.quantize(program.graph, [(X, THREE)], skip="few")
    codes = {node.layer for node in graph.network.all_nodes() if node.type.dtype == "int8"}
    assert codes == {"stem", "many", "recur"}
    quantized = tc.compile(pickle.loads(pickle.dumps(graph)))
    for scores in (THREE, ONE, NONE):
        assert (result := tc.compare(quantized, X, scores)), result
        assert_close(quantized(X, scores)[1], program(X, scores)[1], 0.1)


@pytest.mark.slow
def test_a_gpu_keeps_what_enters_and_leaves_a_region_plain(tmp_path):
    def model(x, scores):
        y = tc.relu(tc.conv(x, rng.normal(size=(64, 32, 3, 3)) / 17, padding=1))
        weight = rng.normal(size=(64, 64, 3, 3)) / 24
        layer = lambda y: tc.relu(tc.conv(y, weight, padding=1))  # noqa: E731
        y = tc.cond(scores[0] > 0, lambda y: layer(layer(y)), lambda y: y, y)
        y, _ = tc.scan(lambda y, _: (layer(y), None), y, scores[:1])
        pooled = tc.amax(layer(y), (0, 2, 3))
        return y, pooled[: tc.measure(tc.sum(pooled > tc.mean(pooled)))]

    graph = graph_of(model, (1, 32, 12, 12), (5,))
    program = tc.compile(graph, target="cuda", emulate=True, precision="float16", layout="nhwc")
    assert "as float16" in program.dump("narrow_values")
    for scope in program.last_graph.all_networks():
        passed = [x for node in scope.nodes if node.regions for x in scope.operands(node)]
        passed += [node for node in scope.nodes if node.op.is_control]
        if scope is not program.last_graph:
            passed += [*scope.inputs, *(scope[name] for name in scope.results)]
        assert all(x.type == x.type.plain(x.type.shape, x.type.dtype) for x in passed)
    assert (result := tc.compare(program, rng.normal(size=(1, 32, 12, 12)), ONE)), result


@pytest.mark.slow
def test_every_command_takes_such_a_model(program, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program.graph.save("model.tinyconv")
    np.savez("inputs.npz", x0=X, x1=THREE)
    (tmp_path / "model.txt").write_text(str(program.graph))
    for command in [
        "run model.tinyconv inputs.npz -o y.npy -o states.npy",
        "compare model.tinyconv inputs.npz",
        "dump model.tinyconv --all stages --kernel many",
        "value model.tinyconv inputs.npz --name state",
        "summary model.tinyconv --typical count=2",
        "profile model.tinyconv inputs.npz",
        "report model.tinyconv inputs.npz -o page.html",
        "report model.tinyconv -o gpu.html --target cuda",
        "compile model.tinyconv -o program.tinyconv",
        "bench program.tinyconv inputs.npz",
        "export model.tinyconv -o .",
        "opt model.txt --passes fold_constants,canonicalize_padding,plan_conv,lower_conv",
    ]:
        assert cli.main(command.split()) == 0, (command, capsys.readouterr().err)
    assert_close(np.load("states.npy"), program(X, THREE)[1])
    assert "Matches" in (tmp_path / "page.html").read_text()
