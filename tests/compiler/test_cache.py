"""The disk cache: it spares work, and no state of it changes a result."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import assert_matches_torch, graph_of
from tinyconv import cache
from tinyconv.runtime.cpu import jit
from tinyconv.runtime.cpu.host import resolve_cpu

# Prints how many modules LLVM compiled, and how far the result is from NumPy's.
SCRIPT = """
import numpy as np, tinyconv as tc
from tinyconv.runtime.cpu import jit
compiled, real = [], jit.object_code
jit.object_code = lambda *arguments: compiled.append(1) or real(*arguments)
{sabotage}
rng, graph = np.random.default_rng(0), tc.Graph()
x, weight = (rng.integers(-4, 5, shape) for shape in [(1, 24, 4000), (24, 24, 1)])
graph.output(tc.relu(tc.conv(tc.conv(graph.input("x", x.shape), weight), weight)))
got = tc.compile(graph, threads=2)(x)
print(len(compiled), abs(got - np.maximum(weight[..., 0] @ weight[..., 0] @ x, 0)).max())
"""
KILLED_WHILE_WRITING = """
import io, os, tinyconv.files
class Half(io.FileIO):
    def write(self, content):
        super().write(content[: len(content) // 2])
        os.kill(os.getpid(), 9)
tinyconv.files.open = Half
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TINYCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The text of each kernel that LLVM is given."""
    texts, real = [], jit.object_code

    def spy(text, cpu):
        texts.extend([text] * ("@tinyconv_" not in text))
        return real(text, cpu)

    monkeypatch.setattr(jit, "object_code", spy)
    return texts


def start(sabotage="", **options):
    command = [sys.executable, "-c", SCRIPT.format(sabotage=sabotage)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def modules_compiled(process):
    count, error = process.communicate(timeout=300)[0].split()
    assert process.returncode == 0 and float(error) == 0
    return int(count)


def entries(folder):
    return sorted(folder.glob("*/*"))


def layer(seed=0, name="x", then=lambda y: y):
    graph, weight = tc.Graph(), np.random.default_rng(seed).normal(size=(8, 5, 3, 3))
    y = tc.conv(graph.input(name, (1, 5, 9, 9)), weight, algorithm="direct", name=f"{name}.conv")
    graph.output(then(y))
    return graph


def test_a_second_process_compiles_nothing():
    assert modules_compiled(start()) > 0
    assert modules_compiled(start()) == 0


def test_processes_fill_one_cache_at_once():
    assert sum(map(modules_compiled, [start() for _ in range(4)])) > 0
    assert modules_compiled(start()) == 0


def test_a_killed_writer_leaves_nothing_that_is_read(folder):
    with start(KILLED_WHILE_WRITING) as writer:
        assert writer.wait() == -9 and entries(folder)
    assert modules_compiled(start()) > 0


def test_an_edit_to_the_compiler_misses(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(Path(tc.__file__).parent, copy / "tinyconv")
    cold = modules_compiled(start())
    assert modules_compiled(start(cwd=copy)) == 0
    with (copy / "tinyconv" / "codegen" / "llvm" / "kernel.py").open("a") as source:
        source.write("# edited\n")
    assert modules_compiled(start(cwd=copy)) == cold


def test_programs_share_a_kernel_whatever_its_weights_and_names(compiled):
    assert_matches_torch(layer(0, "x"))
    assert len(compiled) == 1
    assert_matches_torch(layer(1, "other"))
    assert len(compiled) == 1
    assert_matches_torch(layer(2, then=lambda y: tc.softmax(y, 1)))
    assert len(set(compiled)) == len(compiled)


@pytest.mark.parametrize("batch", [2, "n"])
def test_kernels_that_differ_in_their_epilogues_share_their_other_stages(batch, compiled, rng):
    def nests_of(finish):
        weight = rng.normal(size=(32, 32, 3, 3))
        graph = graph_of(lambda x: finish(tc.conv(x, weight, algorithm="winograd")), shape)
        program = tc.compile(graph, threads=1)
        assert tc.compare(program, rng.normal(size=(2, *shape[1:])).astype("f4")).ok
        (kernel,) = (text for text in compiled if "define external void @k" in text)
        return set(re.findall(r"call void (@nest_\w+)", kernel))

    shape = batch, 32, 10, 10
    first = nests_of(tc.relu)
    compiled.clear()
    second = nests_of(tc.tanh)
    assert len(first & second) >= 3 and len(second - first) == 1
    assert len(compiled) == 2  # the kernel's own function, and its last stage


def test_kernels_that_differ_in_one_number_are_told_apart(rng):
    for slope in (0.0, -0.0, 0.1, np.nextafter(np.float32(0.1), 1)):
        program = tc.compile(graph_of(lambda x, slope=slope: x * float(slope), (64,)))
        x = rng.normal(size=64).astype("f4")
        assert program(x).tobytes() == (x * np.float32(slope)).tobytes()


def test_the_key_has_the_features_and_llvms_version(compiled, monkeypatch):
    def ask(cpu):
        jit.cached_object_code("define void @f() { ret void }", cpu)
        return len(compiled)

    cpu = resolve_cpu("x86-64-v3", 1)
    assert [ask(cpu), ask(cpu), ask(replace(cpu, features=f"{cpu.features},-fma"))] == [1, 1, 2]
    monkeypatch.setattr(jit.llvm, "llvm_version_info", (99, 0, 0))
    assert ask(cpu) == 3


DAMAGE = {
    "empty": lambda own, other: b"",
    "cut": lambda own, other: own[:-7],
    "flipped": lambda own, other: own[:-1] + bytes([own[-1] ^ 1]),
    "swapped": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_corrupt_entry_is_made_again(damage, folder, compiled):
    tc.compile(layer())
    contents = {path: path.read_bytes() for path in entries(folder)}
    for path, other in zip(contents, np.roll(list(contents), 1), strict=True):
        path.write_bytes(damage(contents[path], contents[other]))
    for _ in range(2):
        assert_matches_torch(layer())
        assert len(compiled) == 2


def test_a_read_only_folder_is_still_read(folder):
    # Root may write anywhere, so it gives up that right.
    lowly = "import ctypes; ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522, 0), bytes(24))"
    folder.mkdir(0o500)
    assert modules_compiled(start(lowly)) > 0 and not entries(folder)
    folder.chmod(0o700)
    modules_compiled(start())
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    assert modules_compiled(start(lowly)) == 0


def test_a_file_or_a_folder_in_the_way_is_only_a_miss(folder):
    folder.write_text("mine")
    assert_matches_torch(layer())
    assert folder.read_text() == "mine"
    folder.unlink()
    tc.compile(layer())
    for path in entries(folder):
        path.unlink()
        path.mkdir()
    assert_matches_torch(layer())


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch, rng):
    monkeypatch.setenv("TINYCONV_CACHE_MB", "2")
    favourite, made = cache.key_of("favourite"), []
    for number in range(1000):
        cache.fetch(favourite, lambda: made.append(1) or b"kept")
        cache.fetch(cache.key_of(number), lambda: rng.bytes(rng.integers(6000)))
    for number in range(10):  # These are too large for a shard.
        cache.fetch(cache.key_of("large", number), lambda: rng.bytes(200_000))
    assert cache.recall(cache.key_of("large", 9)) and not cache.recall(cache.key_of("large", 0))
    cache.fetch(cache.key_of("too large"), lambda: bytes(2 << 20))
    assert 1 << 20 < sum(path.stat().st_size for path in entries(folder)) <= 2 << 20
    assert len(made) == 1


def test_a_bound_of_zero_switches_it_off(folder, monkeypatch):
    monkeypatch.setenv("TINYCONV_CACHE_MB", "0")
    assert_matches_torch(layer())
    assert not folder.exists()
    monkeypatch.setenv("TINYCONV_CACHE_MB", "lots")
    with pytest.raises(tc.Error, match="TINYCONV_CACHE_MB is 'lots'"):
        tc.compile(layer())


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TINYCONV_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))
    tc.compile(layer())
    assert entries(tmp_path / "tinyconv")
