"""A helper process gives the result that this one would, and its failure costs only time."""

import os
import sys
import time
import warnings
from functools import partial

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import assert_close, graph_of
from tinyconv import processes
from tinyconv.compiler import compiling
from tinyconv.compiler.options import Options
from tinyconv.compiler.repacking import Repackable
from tinyconv.processes import in_helper
from tinyconv.runtime.cpu import object_compiler


def test_a_helper_does_the_work():
    with in_helper(os.getppid) as result:
        assert result() == os.getpid()


@pytest.mark.parametrize("fault", ["is missing", "has another release", "gets no pickle"])
def test_the_work_is_done_here_if_the_helper(fault, monkeypatch, tmp_path):
    if fault == "is missing":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python3"))
    if fault == "has another release":
        monkeypatch.setattr(processes, "compiler_digest", lambda: "another")
    with in_helper((lambda: os.getpid()) if fault == "gets no pickle" else os.getpid) as result:
        assert result() == os.getpid()


def test_a_helpers_warning_is_given_here():
    with in_helper(partial(warnings.warn, "mind")) as result, pytest.warns(match="mind"):
        result()


def test_an_error_here_ends_the_helper_and_leaves_no_file(monkeypatch, tmp_path):
    monkeypatch.setattr(processes.tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt), in_helper(partial(time.sleep, 3600)):
        assert list(tmp_path.iterdir())
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_program_from_a_helper_has_the_same_code(monkeypatch, rng):
    monkeypatch.setenv("TINYCONV_CACHE_MB", "0")
    monkeypatch.setattr(compiling, "KERNELS_FOR_A_PROCESS", 1)
    monkeypatch.setattr(object_compiler, "usable_cores", lambda: 2)
    bias = rng.normal(size=(6, 1))
    graph = graph_of(lambda x, weight: tc.conv(x, weight) + bias, ("n", 5, 20), (6, 5, 3))
    here, apart = (Repackable(graph, (), Options(threads=2)) for _ in range(2))
    want = here.load(()).executable.code.objects

    monkeypatch.setattr(compiling, "_build", None)  # It cannot be compiled here any more.
    with apart.compiling():
        pass
    backend = apart.load(())
    assert backend.executable.code.objects == want and apart.compilations == 1
    x, weight = (rng.normal(size=shape).astype("f4") for shape in [(3, 5, 20), (6, 5, 3)])
    backend.run([x, weight], [y := np.empty((3, 6, 18), "f4")])
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, axis=2)
    assert_close(y, np.einsum("ncwk,ock->now", windows, weight) + bias)
