"""Hosts that are not this one, as far as mocks can show them."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

import tinyconv as tc
from tests.helpers import graph_of
from tinyconv import cache
from tinyconv.runtime.cpu import host


@pytest.mark.parametrize(
    ("system", "processor", "named"),
    [("win32", "AMD64", "Windows on AMD64, where it needs WSL"), ("linux", "ppc64le", "ppc64le")],
)
def test_anywhere_else_gets_one_clear_message(system, processor, named):
    code = f"""import os, platform, sys
sys.platform, platform.machine = {system!r}, lambda: {processor!r}
if sys.platform == "win32":
    del os.register_at_fork, os.sysconf
try:
    import tinyconv
except ImportError as error:
    print(error)"""
    message = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert message.startswith("tinyconv runs on Linux and macOS") and named in message


@pytest.fixture
def pretend(monkeypatch):
    def to_be(triple, model, features):
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: model)
        monkeypatch.setattr(llvm, "get_host_cpu_features", features)
        monkeypatch.setattr(host, "host_cpu", host.host_cpu.__wrapped__)

    return to_be


def test_a_models_name_brings_no_sve_that_the_system_hides(pretend):
    pretend("aarch64-unknown-linux-gnu", "neoverse-v1", lambda: {"neon": True})
    assert "-sve" in host.host_cpu().features.split(",")
    from tinyconv.runtime.cpu.jit import assembly

    # With SVE, LLVM would make one predicated instruction of this.
    code = """define <2 x i64> @f(<2 x i64> %a, <2 x i64> %b) {
        %c = mul <2 x i64> %a, %b
        ret <2 x i64> %c }"""
    assert "z0" not in assembly(code, host.host_cpu())


def test_an_arm_mac(pretend, monkeypatch, tmp_path):
    def no_features():
        raise RuntimeError("failed to get host cpu features.")

    pretend("arm64-apple-darwin24.0.0", "apple-m2", no_features)
    sizes = {b"hw.l1dcachesize": 128 << 10, b"hw.l2cachesize": 4 << 20}
    monkeypatch.setattr(host, "_sysctl", lambda name: sizes.get(name, 0))
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        assert (host.host_cpu().l1, host.host_cpu().l2) == (128 << 10, 4 << 20)
    assert host.is_runnable(host.resolve_cpu("aarch64", 1))

    program = tc.compile(graph_of(tc.relu, (4,)), arch="aarch64-linux")
    assert program.export(tmp_path)[0].read_bytes().startswith(b"\x7fELF")
    with pytest.raises(tc.TargetError, match="needs Linux"):
        program([1, 2, 3, 4])


def test_the_default_cache_folder(monkeypatch):
    monkeypatch.delenv("TINYCONV_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert str(cache.folder()) == "/somewhere/tinyconv"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert str(cache.folder()) == os.path.expanduser("~/Library/Caches/tinyconv")
