"""Exported object files, linked into C programs and run: natively, and for Arm under qemu."""

import platform
import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tinyconv as tc
from tests.helpers import as_tensors, assert_close, fewer_examples, graph_of, layers, slow_except
from tests.test_random_networks import random_network
from tinyconv.runtime.cpu.host import is_runnable, resolve_cpu
from tinyconv.tools.reference.graphs import run_with_torch

# For each `arch`: a C compiler, and what runs its programs.
TOOLS = {None: ("cc", []), "aarch64": ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])}
TOOLS["aarch64-dotprod"] = TOOLS["aarch64"]
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings"]
HAS_ARM_TOOLS = shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")
ARM = pytest.param("aarch64", marks=pytest.mark.skipif(not HAS_ARM_TOOLS, reason="see .ci/run"))


def run_c(folder, source, arch=None, stdin=b"", compiler=None, flags=STRICT):
    default, emulator = TOOLS[arch]
    (folder / "main.c").write_text(f"#include <stdio.h>\n#include <stdlib.h>\n{source}")
    objects = [path.name for path in folder.glob("*.o")]
    link = [*objects, "-lm", "-pthread", *["-static"] * bool(emulator), "-o", "main"]
    subprocess.run([compiler or default, *flags, "main.c", *link], cwd=folder, check=True)
    command = [*emulator, folder / "main"]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def run_exported(program, folder, arrays, arch=None, threads=0):
    """Calls it twice from C, on arrays that are as poorly aligned as their type allows."""
    program.export(folder)
    ports = {f"INPUT{n}": port for n, port in enumerate(program.inputs)}
    ports |= {f"OUTPUT{n}": port for n, port in enumerate(program.outputs)}
    lines = []
    for name, port in ports.items():
        kind = "float" if port.dtype == "float32" else "double"
        lines += [f"{kind} *{name} = ({kind} *)malloc(8 * (MODEL_{name}_SIZE + 1)) + 1;"]
    moves = [f"({name}, sizeof *{name}, MODEL_{name}_SIZE, " for name in ports]
    lines += [f"fread{move}stdin);" for move in moves[: len(arrays)]]
    lines += [f"model_context *context = model_create({threads});"]
    lines += [f"model_run(context, {', '.join(ports)});"] * 2
    lines += ["model_destroy(context);"]
    lines += [f"fwrite{move}stdout);" for move in moves[len(arrays) :]]
    source = '#include "model.h"\nint main(void) {\n' + "\n".join(lines) + "\n}\n"
    written = run_c(folder, source, arch, b"".join(array.tobytes() for array in arrays))
    record = [(f"f{n}", port.dtype, port.shape) for n, port in enumerate(program.outputs)]
    return list(np.frombuffer(written, record, 1)[0])


def assert_exported_matches_torch(graph, folder, arch, threads=0, **options):
    program = tc.compile(graph, arch=arch, **options)
    arrays = program.sample_inputs()
    wanted = run_with_torch(graph.network, as_tensors(*arrays), "float64")
    results = run_exported(program, folder, arrays, arch, threads)
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want, 1e-4 if got.dtype == np.float32 else 1e-12)


@cache
def upsampler():
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1), nn.GELU()),
        *(nn.Conv2d(32, 32, 5, 2, groups=32), nn.ConvTranspose2d(32, 5, 4, 2), nn.Softmax(1)),
    )
    return tc.from_torch(module.eval(), torch.randn(2, 3, 40, 44))


@cache
def compiled_upsampler(arch, threads):
    return tc.compile(upsampler(), arch=arch, threads=threads)


@pytest.mark.parametrize("arch", [None, ARM])
@pytest.mark.parametrize("threads", slow_except([(1, 4), (2, 0), (2, 1), (2, 7)], (2, 7)), ids=str)
def test_a_c_program_gets_what_torch_does(arch, threads, tmp_path):
    planned, used = threads
    program = compiled_upsampler(arch, planned)
    (x,) = program.sample_inputs()
    (got,) = run_exported(program, tmp_path, [x], arch, used)
    assert_close(got, program.origin.run(as_tensors(x), "float64")[0], 1e-4)


@pytest.mark.parametrize("arch", [None, ARM])
def test_several_arrays_of_both_dtypes_and_no_weights(arch, tmp_path):
    graph = tc.Graph()
    a, b = graph.input("a", (3, 50)), graph.input("b", (50,), "float64")
    for result in (tc.tanh(a + b), a, tc.exp(a), tc.sum(b)):
        graph.output(result)
    assert_exported_matches_torch(graph, tmp_path, arch)


@pytest.mark.parametrize("rows", [3, "n"])
def test_an_output_whose_size_depends_on_the_data_stays_in_the_context(rows, tmp_path):
    graph = tc.Graph()
    x, copies = graph.input("x", (rows,), "int32"), graph.input("copies", (), "int64")
    graph.output(tc.expand(x, (tc.measure(copies), x.shape[0])) * 2)
    graph.output(tc.scan(lambda total, row: (total + row, total), x[0], x)[1])
    tc.compile(graph).export(tmp_path)
    sizes = "3, " if rows == "n" else ""
    source = f"""#include "model.h"
    int main(void) {{
        model_context *context = model_create(0);
        int32_t x[] = {{5, 7, 11}}, sums[3];
        int64_t counts[] = {{2, 0, -1, 100000, (int64_t)1 << 60}}, shape[2];
        for (int n = 0; n < 5; ++n) {{
            const int32_t *y;
            int error = model_run(context, {sizes}x, counts + n, &y, shape, sums);
            if (error) printf("%d %d\\n", error == MODEL_MISFIT, error == MODEL_TOO_LARGE);
            else printf("%d %d %d %d\\n", (int)shape[0], (int)shape[1], sums[2],
                        shape[0] ? y[3 * shape[0] - 1] : 0);
        }}
        model_destroy(context);
    }}
    """
    lines = run_c(tmp_path, source).decode().splitlines()
    assert lines == ["2 3 17 22", "0 3 17 0", "1 0", "100000 3 17 22", "0 1"]


@pytest.mark.parametrize("batch", [0, 1])
def test_weights_few_enough_to_fold_are_kept(batch, tmp_path, rng):
    graph = graph_of(lambda x: tc.conv(x, rng.normal(size=(1, 1, 2))), (batch, 1, 3))
    assert_exported_matches_torch(graph, tmp_path, None, threads=1)


@pytest.mark.parametrize("arch", [ARM])
@fewer_examples(2)
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_random_layers_and_networks_on_arm(arch, tmp_path_factory, data, seed):
    rng = np.random.default_rng(seed)
    layer = data.draw(layers(data.draw(st.sampled_from(["conv", "conv_transpose"]))))
    weight = rng.normal(size=layer.weight)
    alone = graph_of(lambda x: layer.build(x, weight, None), layer.x)
    for graph in (alone, random_network(data.draw, rng)):
        assert_exported_matches_torch(graph, tmp_path_factory.mktemp("arm"), arch, threads=2)


@pytest.mark.parametrize("arch", [None, "aarch64"])
def test_it_needs_only_the_c_library_and_shows_four_functions(arch, tmp_path):
    code, _ = compiled_upsampler(arch, 2).export(tmp_path / "new" / "folder", name="net")
    table = subprocess.run(["readelf", "-sW", code], capture_output=True, text=True).stdout
    symbols = re.findall(r"(?:GLOBAL|WEAK) +\w+ +(\w+) (\S+)", table)
    defined = {name for section, name in symbols if section != "UND"}
    assert defined == {"net_supported", "net_create", "net_run", "net_destroy"}
    for name in {name for _, name in symbols} - defined:
        assert re.fullmatch(r"pthread_\w+|sched_yield|calloc|free|madvise|mem(set|cpy|move)", name)


def test_two_networks_link_into_one_cpp_program_and_leave_no_threads(tmp_path, rng):
    x, wanted = rng.normal(size=(1, 8, 64, 64)).astype("f4"), []
    for name in ("first", "second"):
        weight = rng.normal(size=(8, 8, 3, 3))
        graph = graph_of(lambda x, weight=weight: tc.conv(x, weight, padding=1), x.shape)
        tc.compile(graph, threads=3).export(tmp_path, name)
        wanted += run_with_torch(graph.network, as_tensors(x), "float64")
    source = """
        #include "first.h"
        #include "second.h"
        static float x[FIRST_INPUT0_SIZE], y[2][SECOND_OUTPUT0_SIZE];
        int main() {
            if (!fread(x, sizeof x, 1, stdin) || first_create(-1) || first_create(1025)) return 1;
            first_destroy(NULL);
            for (int round = 0; round < 50; round++) {
                first_context *first = first_create(0);
                second_context *second = second_create(4);
                if (round % 2) first_run(first, x, y[0]);
                second_run(second, x, y[1]);
                first_destroy(first), second_destroy(second);
            }
            fwrite(y, sizeof y, 1, stdout);
            return system("grep -qx 'Threads:.1' /proc/$PPID/status") != 0;
        }"""
    written = run_c(tmp_path, source, stdin=x.tobytes(), compiler="c++", flags=["-Wall"])
    assert_close(np.frombuffer(written, "f4").reshape(2, *x.shape), np.stack(wanted))


def test_contexts_share_weights_that_outlive_all_but_the_last(tmp_path, rng):
    weight, x = rng.normal(size=(64, 64, 3)), rng.normal(size=(1, 64, 20)).astype("f4")
    tc.compile(graph_of(lambda x: tc.conv(x, weight), x.shape), threads=2).export(tmp_path)
    source = """
#include <pthread.h>
#include <string.h>
#include "model.h"
static float x[MODEL_INPUT0_SIZE], y[4][MODEL_OUTPUT0_SIZE];
static void *serve(void *result) {
    for (int turn = 0; turn < 50; turn++) {
        model_context *first = model_create(1), *second = model_create(2);
        model_destroy(first);
        model_run(second, x, result);
        model_destroy(second);
    }
    return NULL;
}
int main(void) {
    pthread_t threads[4];
    if (!fread(x, sizeof x, 1, stdin)) return 1;
    for (int n = 0; n < 4; n++) pthread_create(threads + n, NULL, serve, y[n]);
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
    return !fwrite(y, sizeof y, 1, stdout);
}
"""
    want = torch.conv1d(torch.tensor(x).double(), torch.tensor(weight))
    written = run_c(tmp_path, source, stdin=x.tobytes())
    for got in np.frombuffer(written, "f4").reshape(4, *want.shape):
        assert_close(got, want)


def test_names_stay_text(tmp_path):
    name, graph = '"; */ ??/ \\\n#error é\x001', tc.Graph()
    graph.output(tc.relu(graph.input(name, (2, 5))))
    tc.compile(graph).export(tmp_path)
    source = """#include "model.h"
        int main(void) {
            const int shape[MODEL_INPUT0_RANK] = MODEL_INPUT0_SHAPE;
            fwrite(MODEL_INPUT0_NAME, sizeof MODEL_INPUT0_NAME - 1, 1, stdout);
            printf(" %dx%d", shape[0], shape[1]);
        }"""
    assert run_c(tmp_path, source).decode() == f"{name} 2x5"


@pytest.mark.parametrize("name", ["", "../up", "my-model", "1st", "né", "a\n", "pthread", None])
def test_a_bad_name_is_refused_and_nothing_is_written(name, tmp_path):
    with pytest.raises(tc.GraphError, match="C identifier"):
        tc.compile(graph_of(tc.relu, (4,))).export(tmp_path / "out", name)
    assert not list(tmp_path.iterdir())


def test_a_cuda_program_is_refused(tmp_path):
    with pytest.raises(tc.UnsupportedError, match="target='cpu'"):
        tc.compile(graph_of(tc.relu, (4,)), target="cuda").export(tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs another instruction set")
def test_code_for_another_processor_is_exported_but_not_called():
    program = tc.compile(graph_of(tc.relu, (4,)), arch="aarch64")
    with pytest.raises(tc.TargetError, match="needs aarch64"):
        program(np.zeros(4))


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="see .ci/run")
@pytest.mark.skipif(not is_runnable(resolve_cpu("x86-64-v3", 1)), reason="needs AVX2")
@pytest.mark.parametrize(
    ("arch", "supported"), [("x86-64", "1111"), ("x86-64-v2", "0111"), ("x86-64-v3", "0001")]
)
def test_an_older_processor_gets_no_context(arch, supported, tmp_path):
    tc.compile(graph_of(tc.tanh, (64,)), arch=arch).export(tmp_path)
    source = """#include "model.h"
        int main(void) {
            static float x[64], y[64];
            model_context *context = model_create(1);
            if (context) model_run(context, x, y);
            model_destroy(context);
            printf("%d", model_supported());
            return !context != !model_supported();
        }"""
    assert run_c(tmp_path, source) == b"1"
    processors = ["core2duo", "Nehalem", "Haswell,-xsave", "Haswell"]
    for processor, answer in zip(processors, supported, strict=True):
        command = ["qemu-x86_64", "-cpu", processor, tmp_path / "main"]
        assert subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL) == answer


def vocoder(arch):
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 32, 7, padding=3), nn.ELU(), nn.ConvTranspose1d(32, 2, 8, 4, 2)
    module = nn.Sequential(*layers, nn.Conv1d(2, 2, 9)).requires_grad_(False)
    graph = tc.from_torch(module, torch.randn(1, 4, 50), shapes=[("n", 4, "t")])
    return module, tc.compile(graph, arch=arch)


@pytest.mark.parametrize("arch", [None, ARM])
def test_sizes_are_arguments(arch, tmp_path):
    (module, program), x = vocoder(arch), torch.randn(24000)
    program.export(tmp_path)
    source = """#include "model.h"
static float x[24000], y[48000];
int main(void) {
  int64_t sizes[3][2] = {{1, 5}, {3, 2000}, {2, 31}}, shape[MODEL_OUTPUT0_RANK];
  model_context *context = model_create(2);
  if (fread(x, sizeof x, 1, stdin) != 1) return 1;
  for (int i = 0; i < 3; ++i) {
    if (model_run(context, 1, 2, x, y) != MODEL_MISFIT) return 2;
    if (model_run(context, -1, 9, x, y) != MODEL_MISFIT) return 3;
    if (model_run(context, 1 << 30, 1 << 30, x, y) != MODEL_TOO_LARGE) return 4;
    if (model_shapes(context, sizes[i][0], sizes[i][1], shape)) return 5;
    if (model_run(context, sizes[i][0], sizes[i][1], x, y)) return 6;
    fwrite(y, sizeof *y, shape[0] * shape[1] * shape[2], stdout);
  }
  model_destroy(context);
}
"""
    got = np.frombuffer(run_c(tmp_path, source, arch, x.numpy().tobytes()), "f4")
    calls = (x[: n * 4 * t].view(n, 4, t) for n, t in [(1, 5), (3, 2000), (2, 31)])
    assert_close(got, torch.cat([module(given).flatten() for given in calls]))


@pytest.mark.parametrize("arch", [None, ARM])
def test_a_stream_is_a_handle(arch, tmp_path):
    (module, program), x = vocoder(arch), torch.randn(1, 4, 21)
    program.stream().export(tmp_path, "voice")
    program.export(tmp_path)  # both link into one program
    source = """#include "model.h"
#include "voice.h"
static float x[3][4 * 7], y[200];
int main(void) {
  int64_t shape[3];
  voice_context *stream = voice_create(0);
  if (fread(x, sizeof x, 1, stdin) != 1) return 1;
  if (voice_push(stream, 1, 7, 0, x[1], y)) return 2;
  if (voice_push(stream, 2, 1, 0, x[1], y) != VOICE_MISFIT) return 3;
  voice_reset(stream);
  for (int i = 0; i < 8; ++i) {
    const int last = i % 4 == 3, length = last ? 0 : 7;
    if (voice_shapes(stream, 1, length, last, shape)) return 4;
    if (voice_push(stream, 1, length, last, x[i % 4 % 3], y)) return 5;
    for (int t = 0; t < shape[2]; ++t)
      for (int c = 0; c < 2; ++c) fwrite(y + c * shape[2] + t, sizeof *y, 1, stdout);
  }
  voice_destroy(stream);
}
"""
    written = run_c(tmp_path, source, arch, torch.stack(x.split(7, 2)).numpy().tobytes())
    assert_close(np.frombuffer(written, "f4").reshape(2, -1, 2), module(x).mT.expand(2, -1, -1))
