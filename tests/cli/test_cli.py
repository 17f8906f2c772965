import time

import numpy as np
import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import Lambda, assert_close, export_onnx
from tinyconv import cli
from tinyconv.cli import progress
from tinyconv.frontends.onnx.call import CONVERTERS

DOUBLING = """
import dataclasses, tinyconv as tc

def double(network):
    def rule(rewriter, node):
        if isinstance(node.op, tc.ops.Constant):
            return dataclasses.replace(node, op=tc.ops.Constant(2 * node.op.array))
    return tc.rewrite(network, rule)
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    folder, x = tmp_path_factory.mktemp("files"), torch.randn(2, 3, 8, 9)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 3: "width"}}}
    (folder / "net.onnx").write_bytes(export_onnx(module, (x,), **options))
    names = {"input_names": ["a", "b"], "output_names": ["sum", "difference"]}
    (folder / "two.onnx").write_bytes(
        export_onnx(Lambda(lambda a, b: (a + b, a - b)), (x, -x), **names)
    )
    torch.export.save(torch.export.export(module, (x,)), folder / "net.pt2")
    free = [dict.fromkeys([0, 3], torch.export.Dim.AUTO)]
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=free), folder / "open.pt2")
    np.save(folder / "x.npy", x.double().numpy())
    np.save(folder / "want.npy", module(x).detach().numpy())
    (folder / "mine.py").write_text(DOUBLING)
    (folder / "text.onnx").write_text("hello")
    return folder


@pytest.fixture
def run(files, monkeypatch, capsys):
    monkeypatch.chdir(files)
    monkeypatch.setattr(progress, "PROGRESS_SECONDS", 600)

    def run(line):
        try:
            status = cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "line", ["net.onnx x.npy -o y.npy", "net.pt2 -o y.npy x.npy", "net.onnx -i x=x.npy -o y.npy"]
)
def test_run(run, line):
    assert run(f"run {line}")[0] == 0
    assert_close(np.load("y.npy"), np.load("want.npy"))


@pytest.mark.parametrize("model", ["net.onnx", "open.pt2"])
def test_dynamic_sizes(run, model, files):
    assert "f32[n, 4, 6, x_len - 2]" in run(f"dump {model} --shape n,3,8,x_len --stage graph")[1]
    assert "f32[5, 4, 6, w - 2]" in run(f"dump {model} --shape 5x3x8xw --stage graph")[1]
    assert "2, 4, 6, 38" in run(f"summary {model} --shape n,3,8,w --typical n=2,w=40")[1].replace(
        "\N{MULTIPLICATION SIGN}", ", "
    )
    for options in ("", "--shape n,3,8,w --typical w=100"):
        assert run(f"run {model} x.npy -o y.npy {options}")[0] == 0
        assert_close(np.load("y.npy"), np.load("want.npy"))
    assert run(f"compare {model}")[0] == 0
    assert run(f"export {model} -o chunked --stream")[0] == 0
    assert "model_push(" in (files / "chunked/model.h").read_text()


def test_precision(run):
    status, out, _ = run("compare net.pt2 --precision BF16")
    assert status == 0 and "The precision bfloat16 was ignored" in out
    status, _, error = run("compare net.pt2 --precision int8")
    assert status == 2 and "choose from 'float32', 'tf32'" in error


def test_export(run, files):
    status, out, _ = run("export net.pt2 -o arm --name net --arch aarch64")
    assert status == 0 and out.split() == ["arm/net.o", "arm/net.h"]
    assert (files / "arm/net.o").read_bytes()[18] == 183, "ELF's number for AArch64"
    assert "NET_OUTPUT0_SHAPE {2, 4, 6, 7}" in (files / "arm/net.h").read_text()


def test_several_inputs_and_outputs(run):
    assert run("run two.onnx b=x.npy a=x.npy -o difference=d.npy -o sum=s.npy")[0] == 0
    assert_close(np.load("s.npy"), 2 * np.load("x.npy"))
    assert not np.load("d.npy").any()


@pytest.mark.parametrize("shape", ["x=1,3,8,20", "1x3x8x20", "x=1X3X8X20", "[1,3,8,20]"])
def test_dump(run, shape):
    status, out, _ = run(f"dump net.onnx --shape {shape} --stage assign_layout")
    assert status == 0 and out.startswith("%") and "f32[1, 3, 8, 20] = input()" in out


def test_compare_and_its_exit_status(run, monkeypatch):
    status, out, _ = run("compare net.onnx x.npy")
    assert status == 0 and out.startswith("matches") and "ONNX Runtime" in out
    monkeypatch.setitem(CONVERTERS, "Relu", CONVERTERS["Tanh"])
    status, out, _ = run("compare net.onnx x.npy")
    assert status == 1 and out.startswith("DIFFERS")


def test_a_users_pass_is_loaded_and_blamed(run):
    status, out, _ = run("compare net.pt2 --pass mine.py:double")
    assert status == 1 and "first wrong pass: double" in out


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("summary net.pt2", "9,072"),
        ("profile net.pt2 x.npy --algorithm 0=im2col", "im2col was asked for"),
        ("dump net.pt2 --kernel 1", "# for %0, %1"),
        ("dump net.pt2 --diff tile", "+++ tile: layer_0_direct_0"),
        ("dump net.pt2 --legend", "a kernel, named for its layer"),
        ("tune net.pt2 --seconds 0.1 -o choices.json", "times as fast on"),
        ("dump net.pt2 --all stages", "00-graph.txt"),
        ("value net.pt2 --algorithm 0=im2col --name 0.im2col", "float32[2, 3, 3, 3, 6, 7]"),
        ("report net.onnx x.npy -o page.html", "page.html"),
    ],
)
def test_inspecting(run, line, shown):
    status, out, _ = run(line)
    assert status == 0 and shown in out and "\x1b" not in out


def test_a_terminal_gets_colour(run, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    assert all("\x1b[" in run(f"{command} net.pt2")[1] for command in ("dump", "summary"))


def test_a_value_is_saved(run):
    assert run("value net.pt2 x.npy --name 1 -o v.npy")[0] == 0
    assert_close(np.load("v.npy"), np.load("want.npy"))


def test_bench(run):
    status, out, _ = run("bench net.pt2 --threads 1")
    assert status == 0 and "median" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dump net.onnx --shape 1,3,8.5", "is not like"),
        ("dump net.onnx --typical 512", "write it as h=512"),
        ("dump net.onnx --typical height=512", "the dynamic sizes are 'batch', 'width'"),
        ("dump open.pt2 --shape 1,3,8,2", "the nearest sizes that work"),
        ("dump net.onnx --shape y=1,3,8,9", "names none of 'x'"),
        ("dump net.pt2 --shape 1,3,8,9", "export it again"),
        ("dump net.pt2 --stage parse", "choose from"),
        ("dump missing.onnx", "No such file"),
        ("dump text.onnx", "not an ONNX model"),
        ("dump x.npy", "neither"),
        ("run net.onnx text.onnx -o y.npy", "not a whole .npy or .npz"),
        ("run net.pt2 want.npy -o y.npy", "has shape"),
        ("run two.onnx a=x.npy -o sum=y.npy", "'b' is missing"),
        ("run net.onnx x.npy", "required"),
        ("run net.onnx x.npy -o nowhere/y.npy", "No such file"),
        ("dump net.pt2 --kernel stem", "the nearest are"),
        ("dump net.pt2 --diff asm", "choose from"),
        ("dump net.pt2 --algorithm direct", "LAYER=ALGORITHM"),
        ("dump net.pt2 --pass mine.py:triple", "cannot load the pass"),
        ("summary net.pt2 x.npy", "unrecognized"),
        ("fly net.onnx", "invalid choice"),
    ],
)
def test_errors_are_one_line(run, line, message):
    status, out, err = run(line)
    assert status == 2 and not out
    assert message in err and err.count("\n") == 1


def test_long_work_reports_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PROGRESS_SECONDS", 0.01)
    deadline, err = time.monotonic() + 60, ""
    with progress.show_progress("compiling"):
        while not err and time.monotonic() < deadline:
            err = capsys.readouterr().err
    assert err.startswith("compiling... ")


def test_the_cuda_target(run):
    status, source, _ = run("dump net.pt2 --target cuda --arch sm_80 --stage cuda")
    assert status == 0 and "__global__" in source
    status, verdict, _ = run("compare net.pt2 --target cuda --emulate")
    assert status == 0 and "matches" in verdict


def test_compile_writes_a_file_that_loads_and_that_other_commands_take(run, monkeypatch):
    monkeypatch.setattr(cli.commands, "BENCH_SECONDS", 0)
    archs = "--arch aarch64 --arch x86-64"
    assert run(f"compile net.onnx -o net.tinyconv {archs} --threads 3")[:2] == (0, "net.tinyconv\n")
    assert_close(tc.load("net.tinyconv")(np.load("x.npy")), np.load("want.npy"))
    assert "Conv" in run("summary net.tinyconv")[1]
    assert "for 3 threads" in run("bench net.tinyconv x.npy")[1]
    assert "f32[1, 3, 8, 9]" in run("dump net.tinyconv --shape 1,3,8,9")[1]
    monkeypatch.delattr("tinyconv.compiler.compiling.compile_prepared")
    assert run("run net.tinyconv x.npy -o saved.npy")[0] == 0
    assert_close(np.load("saved.npy"), np.load("want.npy"))
    assert "only compile takes" in run(f"dump net.onnx {archs}")[2]
    assert run("compile net.onnx -o net.onnx")[0] == 2
