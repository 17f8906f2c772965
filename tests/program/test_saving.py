"""Programs that are saved to a file, and loaded here or in another process."""

import os
import pickle
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import Lambda, assert_close, graph_of, saved_and_loaded
from tinyconv import archive
from tinyconv.program import loading
from tinyconv.runtime.cpu.host import is_runnable, resolve_cpu

# Each holds a program, beside its input and torch's results. Never rewrite one.
STORED = sorted((Path(__file__).parents[1] / "cases").glob("format*.tinyconv"))
FOREIGN = "x86-64" if platform.machine().lower() in ("aarch64", "arm64") else "aarch64"


def convolutions(channels=8):
    torch.manual_seed(0)
    first, norm = nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels)
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(first, norm, nn.ReLU(), nn.Conv2d(channels, channels, 3)).eval()


def causal():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 8, 5), nn.Tanh(), nn.Conv1d(8, 3, 3, dilation=2)).eval()


@pytest.fixture(scope="module")
def dynamic():
    """A module with dynamic sizes, and its program."""
    module = convolutions()
    graph = tc.from_torch(module, torch.randn(2, 3, 9, 9), shapes=[("n", 3, "h", "w")])
    return module, tc.compile(graph, threads=2)


@pytest.fixture(scope="module")
def signal():
    module = causal()
    return module, tc.compile(tc.from_torch(module, torch.randn(1, 2, 30), shapes=[(1, 2, "t")]))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def in_a_new_process(script, folder, **environment):
    command = [sys.executable, "-W", "error", "-c", script]
    paths = {"PYTHONPATH": str(Path(tc.__file__).parents[1])}
    environment = os.environ | paths | environment
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def test_a_loaded_program_is_a_program(dynamic):
    module, program = dynamic
    loaded = saved_and_loaded(program)
    assert type(loaded) is tc.Program and repr(loaded) == repr(program)
    assert (loaded.inputs, loaded.outputs) == (program.inputs, program.outputs)
    for shape in [(1, 3, 5, 7), (3, 3, 12, 4)]:
        x = torch.randn(shape)
        assert_close(loaded(x), module(x))
        assert torch.equal(loaded({loaded.inputs[0].name: x}), program(x))
        assert_close(loaded(x, out=torch.empty_like(module(x))), module(x))
    with pytest.raises(tc.InputError, match="nearest sizes that work are n=1, h=3"):
        loaded(torch.randn(1, 3, 2, 7))


def test_every_tool_works_on_it_and_shows_the_code_that_runs(dynamic, tmp_path, monkeypatch):
    module, program = dynamic
    loaded, x = saved_and_loaded(program), torch.randn(1, 3, 6, 7)
    assert loaded.stages == program.stages and loaded.dump("llvm") == program.dump("llvm")
    assert tc.compare(loaded, x).ok and loaded.arena_bytes == program.arena_bytes
    assert loaded.profile(x, seconds=0.01).kernels
    assert_close(loaded.run_stage("tile", x), module(x))
    assert_close(pickle.loads(pickle.dumps(loaded))(x), module(x))
    assert_close(saved_and_loaded(loaded)(x), module(x))


def test_it_calls_and_streams_with_no_compiler_and_no_cache(signal, tmp_path):
    module, program = signal
    program.save(tmp_path / "signal.tinyconv")
    np.save(tmp_path / "x.npy", x := torch.randn(1, 2, 50))
    script = """
import sys, numpy as np, llvmlite.binding
llvmlite.binding.parse_assembly = None
before = set(sys.modules)
import tinyconv as tc
program, x = tc.load("signal.tinyconv"), np.load("x.npy")
stream = program.stream()
chunks = [stream.push(x[..., :7]), stream.push(x[..., 7:]), stream.flush()]
np.save("y.npy", [program(x), np.concatenate(chunks, -1)])
assert stream.latency == program.stream("t").latency == 8
print(*set(sys.modules) - before)
"""
    imported = in_a_new_process(script, tmp_path, TINYCONV_CACHE_MB="0").split()
    for y in np.load(tmp_path / "y.npy"):
        assert_close(y, module(x))
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages <= {"numpy", "llvmlite", "tinyconv"}
    assert not [name for name in imported if name.startswith(("tinyconv.passes", "tinyconv.tools"))]


def test_a_loaded_stream_refuses_and_dumps_as_the_first_does(signal):
    _, program = signal
    stream = saved_and_loaded(program).stream()
    with pytest.raises(tc.InputError, match=r"has shape \(1, 3, 4\)"):
        stream.push(torch.randn(1, 3, 4))
    assert stream.dump("llvm") == program.stream().dump("llvm")


def test_state_writes_and_containers_are_kept():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(5))

        def forward(self, batch):
            self.total += batch["x"].relu_()
            return {"total": self.total * 2, "pair": (batch["x"] + 1, batch["x"] - 1)}

    module = Counting()
    loaded = saved_and_loaded(tc.compile(tc.from_torch(module, {"x": torch.randn(5)})))
    stream = loaded.stream()
    for x in torch.randn(3, 5):
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close(stream.push({"x": ours}), module({"x": theirs}))
        assert torch.equal(ours, theirs)
    loaded({"x": x})
    with pytest.raises(tc.UnsupportedError, match="keeps state in"):
        loaded({"x": x})


def test_gradients_save_and_a_loaded_program_has_a_backward_pass(rng):
    weight = rng.normal(size=(4, 2, 3)).astype("f4")
    graph = graph_of(lambda x: tc.tanh(tc.conv(x, weight)), (1, 2, 9))
    x, dy = torch.randn(1, 2, 9, requires_grad=True), torch.randn(1, 4, 7)
    with torch.enable_grad():
        (want,) = torch.autograd.grad(torch.conv1d(x, torch.tensor(weight)).tanh(), x, dy)
        (got,) = torch.autograd.grad(saved_and_loaded(tc.compile(graph))(x), x, dy)
    assert_close(got, want)
    assert_close(saved_and_loaded(tc.compile(tc.grad(graph)))(x, dy), want)


def test_an_index_out_of_range_names_its_layer(rng):
    graph, table = tc.Graph(), rng.normal(size=(5, 3))
    rows = tc.index_select(graph.constant(table), 0, graph.input("i", (2,), "int64"), name="rows")
    graph.output(rows)
    loaded = saved_and_loaded(tc.compile(graph))
    assert_close(loaded([4, 0]), table[[4, 0]])
    with pytest.raises(tc.InputError, match="in the layer 'rows'"):
        loaded([5, 0])


def test_a_users_schedule_is_kept(rng):
    weight = rng.normal(size=(16, 4, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, name="layer"), (1, 4, 10, 10))
    program = tc.compile(graph, schedules={"layer": lambda schedule: schedule.unroll("kw")})
    loaded = saved_and_loaded(program)
    assert loaded.schedules == program.schedules and loaded.dump() == program.dump()
    assert loaded.dump() != tc.compile(graph).dump() and tc.compare(loaded).ok


def test_a_cuda_program_is_kept_and_generates_nothing_again(signal, monkeypatch):
    module, program = signal
    emulated = tc.compile(program.graph, target="cuda", emulate=True)
    emulated.stream()
    monkeypatch.delattr("tinyconv.compiler.compiling.compile_prepared")
    loaded, x = saved_and_loaded(emulated), torch.randn(1, 2, 21)
    assert_close(loaded(x), module(x))
    stream = loaded.stream()
    assert_close(torch.cat([stream.push(x), stream.flush()], -1), module(x))


@dataclass(frozen=True)
class Triple(tc.Op):
    roles = ("x",)

    def shape(self, shape):
        return shape

    def formula(self, axes, x):
        return tc.Formula(axes, x[axes] * 3.0)


def test_a_users_op_runs_where_its_class_is_missing_but_has_no_graph_there(tmp_path, monkeypatch):
    path, x = tmp_path / "triple.tinyconv", np.arange(4.0)
    tc.compile(graph_of(lambda x: tc.apply(Triple(), x), (4,))).save(path)
    assert "triple" in str(tc.load(path).graph).lower()
    monkeypatch.delitem(globals(), "Triple")
    loaded = tc.load(path)
    assert_close(loaded(x), 3 * x)
    with pytest.raises(tc.InputError, match=r"\(5,\)"):
        loaded(np.arange(5.0))
    with pytest.raises(tc.UnsupportedError, match="Triple"):
        loaded.dump()


def test_what_cannot_be_saved_is_refused_and_the_earlier_file_stays(tmp_path):
    class Local(Triple):
        pass

    (path := tmp_path / "model.tinyconv").write_text("earlier")
    with pytest.raises(tc.UnsupportedError, match="Local"):
        tc.compile(graph_of(lambda x: tc.apply(Local(), x), (4,))).save(path)
    with pytest.raises(tc.UnsupportedError, match="passes after a built-in stage"):
        tc.compile(graph_of(tc.relu, (4,)), passes={"peel": lambda module: module}).save(path)
    with pytest.raises(tc.TargetError, match="choose from"):
        tc.compile(graph_of(tc.relu, (4,))).save(path, arch="vax")
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


# Other processors and other releases.


def test_the_best_code_that_suits_the_processor_is_taken(rng):
    weight = rng.normal(size=(16, 4, 3))
    graph = graph_of(lambda x: tc.conv(x, weight), (1, 4, 40))
    archs = ["x86-64", "x86-64-v3", "aarch64"]
    best = [arch for arch in archs if is_runnable(resolve_cpu(arch, 1))][-1]
    loaded = saved_and_loaded(tc.compile(graph, arch=FOREIGN), arch=archs)
    assert loaded.target.features == resolve_cpu(best, 1).features
    assert tc.compare(loaded).ok
    assert set(saved_and_loaded(loaded).saved_archs) == set(archs)


def test_options_in_any_form_are_saved():
    options = {"target": np.str_("CPU"), "threads": torch.tensor(2), "typical": {"n": np.int8(9)}}
    loaded = saved_and_loaded(tc.compile(graph_of(tc.neg, ("n",)), **options))
    assert (loaded.options.threads, loaded.options.typical) == (2, {"n": 9})


def test_torchs_tuples_need_no_torch_and_a_missing_package_is_named(tmp_path):
    x = torch.randn(3, 4)
    tc.compile(tc.from_torch(Lambda(lambda x: x.max(0)), x)).save(tmp_path / "max.tinyconv")
    assert type(tc.load(tmp_path / "max.tinyconv")(x)) is type(x.max(0))
    tc.compile(graph_of(tc.neg, (3,), dtype="bfloat16")).save(tmp_path / "half.tinyconv")
    script = """
import sys, numpy as np, tinyconv as tc
sys.modules["torch"] = sys.modules["ml_dtypes"] = None
try:
    tc.load("half.tinyconv")
except tc.UnsupportedError as error:
    print(error)
del sys.modules["torch"]
print(tc.load("max.tinyconv")(np.eye(3, 4)).indices, "torch" in sys.modules)
"""
    refusal, result = in_a_new_process(script, tmp_path).splitlines()
    assert "needs ml_dtypes; install it" in refusal and result == "[0 1 2 0] False"


def test_code_for_another_processor_is_compiled_again_with_one_warning(tmp_path):
    module, x = convolutions(), torch.randn(1, 3, 6, 6)
    tc.compile(tc.from_torch(module, x), arch=FOREIGN).save(path := tmp_path / "model.tinyconv")
    with pytest.warns(UserWarning, match="for another processor") as caught:
        assert_close(tc.load(path)(x), module(x))
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_every_released_format_loads(path, monkeypatch):
    monkeypatch.setattr(loading, "compiler_digest", lambda: "a later release")
    with pytest.warns(UserWarning, match="from another release") as caught:
        program = tc.load(path)
    assert len(caught) == 1
    wanted = dict(np.load(path.with_suffix(".npz")))
    x = wanted.pop("x")
    for results in program({"signal": x}), tc.compile(tc.load_graph(path))({"signal": x}):
        assert list(results) == list(wanted)
        for name, want in wanted.items():
            assert_close(results[name], want, 1e-4)
    assert (program.options.layout, program.shape_function.typical) == ("NHWC", {"t": 48})
    assert list(program.schedules) == ["first"]


def test_the_current_format_is_among_them():
    assert f"format{archive.VERSION}" in [path.stem for path in STORED]


# Bad files.


def test_a_graphs_file_is_no_program_but_a_programs_file_has_a_graph(dynamic, tmp_path):
    _, program = dynamic
    program.graph.save(path := tmp_path / "model.tinyconv")
    with pytest.raises(tc.FormatError, match=r"no code; use tc\.compile\(tc\.load_graph"):
        tc.load(path)
    program.save(path)
    assert str(tc.load_graph(path)) == str(program.graph)


def test_2000_cut_or_damaged_files_each_get_a_named_error(signal, tmp_path, rng):
    signal[1].save(path := tmp_path / "model.tinyconv")
    whole = path.read_bytes()
    for number, place in enumerate(rng.integers(len(whole), size=2000)):
        changed = bytes([whole[place] ^ 1 << number % 8])
        endings = b"", changed + whole[place + 1 :], whole[place + 1 :], rng.bytes(40)
        path.write_bytes(whole[:place] + endings[number % 4])
        with pytest.raises(tc.FormatError, match=r"model\.tinyconv"):
            tc.load(path)


def test_a_program_outlives_its_file(signal, tmp_path):
    module, program = signal
    program.save(path := tmp_path / "model.tinyconv")
    loaded, x = tc.load(path), torch.randn(1, 2, 20)
    stream = loaded.stream()
    path.write_bytes(b"overwritten in place")
    assert_close(loaded(x), module(x))
    assert_close(stream.push(x), module(x))
    with pytest.raises(tc.FormatError, match="has changed since it was opened"):
        loaded.dump()


# Weights.


@pytest.fixture(scope="module")
def heavy():
    """A layer of 2.4 MB that takes Winograd's algorithm, and an input."""
    torch.manual_seed(0)
    module, x = nn.Conv2d(256, 256, 3, padding=1).eval(), torch.randn(1, 256, 28, 28)
    return module, x, tc.compile(tc.from_torch(module, x))


@pytest.mark.parametrize("form", ["float32", "int8", "float16"])
def test_files_and_exports_hold_weights_at_their_own_size(form, heavy, tmp_path):
    module, x, program = heavy
    if form == "int8":
        program = tc.compile(tc.quantize(program.graph, [x]))
    if form == "float16":
        weight = module.weight.half()
        halved = Lambda(lambda x: torch.conv2d(x, weight, padding=1))
        program = tc.compile(tc.from_torch(halved, x.half()))
    own_size = module.weight.numel() * np.dtype(form).itemsize
    assert program.module.weight_bytes > 1.9 * own_size or form == "int8"
    program.save(path := tmp_path / "model.tinyconv")
    for file in path, program.export(tmp_path)[0]:
        assert own_size < file.stat().st_size < own_size + 200_000
    assert torch.equal(tc.load(path)(x), program(x))


def test_processes_share_prepacked_weights_through_the_cache(heavy, tmp_path, monkeypatch):
    module, x, program = heavy
    monkeypatch.setenv("TINYCONV_CACHE_DIR", str(tmp_path / "cache"))
    program.save(path := tmp_path / "model.tinyconv")
    want = program(x)
    assert_close(want, module(x))

    def check(is_shared):
        loaded = tc.load(path)
        assert torch.equal(loaded(x), want)
        assert loaded.backend.executable.weights.flags.writeable != is_shared

    check(is_shared=True)
    (entry,) = (tmp_path / "cache" / "large").iterdir()
    assert entry.stat().st_size > program.module.weight_bytes
    with monkeypatch.context() as patch:
        patch.delattr(loading, "Artefact")  # It would prepack.
        check(is_shared=True)
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    check(is_shared=True)
    monkeypatch.setenv("TINYCONV_CACHE_MB", "0")
    check(is_shared=False)
