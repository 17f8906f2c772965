"""The instructions emitted for each target, and what checked code catches."""

import re

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import assert_matches_torch, graph_of
from tests.passes.nests import axes, nest, run_kernel, run_module
from tinyconv.codegen.llvm.families import ARCHITECTURES
from tinyconv.codegen.llvm.outlining import uses_if_outlined
from tinyconv.ir.expr import Buffer
from tinyconv.ir.loops import Allocate, For, Kernel, Store
from tinyconv.runtime.cpu import host


def dense_layer(rng, algorithm="direct"):
    weight = rng.normal(size=(64, 32, 3, 3))
    return graph_of(
        lambda x: tc.tanh(tc.conv(x, weight, padding=1, algorithm=algorithm)), (1, 32, 12, 12)
    )


@pytest.mark.parametrize(
    ("arch", "multiply"),
    [
        ("x86-64-v4", r"vfmadd\d+ps.*%zmm"),
        ("x86-64-v3", r"vfmadd\d+ps.*%ymm"),
        ("x86-64-v2", r"\bmulps.*%xmm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_the_inner_loop_is_full_width_and_spills_no_accumulator(arch, multiply, rng):
    assembly = tc.compile(dense_layer(rng), arch=arch, threads=1).dump("asm")
    blocks = re.split(r"^\.LBB\d+_\d+:", assembly, flags=re.MULTILINE)
    loops = [
        b[: match.end()] for b in blocks if (match := re.search(r"\t(j\w+|b\.\w+|cbn?z)\t", b))
    ]
    inner = max(loops, key=lambda block: len(re.findall(multiply, block)) * ("div" not in block))
    assert len(re.findall(multiply, inner)) >= 8
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|\bst[rp]\tq", inner)
    assert not re.search(r"\b(tanhf?|expf?)\b", assembly), "nothing calls libm"


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_targets_schedule_is_right(arch, algorithm, rng):
    """LLVM can run any vector width on any processor, so each target's loops are checked here."""
    program = tc.compile(dense_layer(rng, algorithm), arch=arch)
    x = rng.normal(size=(1, 32, 12, 12)).astype("f4")
    if not host.is_runnable(program.target):
        with pytest.raises(tc.TargetError, match="lacks"):
            program(x)
    want = assert_matches_torch(dense_layer(np.random.default_rng(0), algorithm))(x)
    np.testing.assert_allclose(run_module(program.ir("parallelize"), x), want, atol=2e-3)


@pytest.mark.parametrize("shift", [-1, 1])
def test_checked_code_catches_a_stray_access(shift, rng):
    x, y, (i,) = Buffer("x", (8,), "float32"), Buffer("y", (8,), "float32"), axes(i=8)
    for target, source in [(y[i + shift], x[i]), (y[i], x[i + shift])]:
        with pytest.raises(tc.CompilerError, match="stray reached outside"):
            run_kernel(Kernel("stray", (x, y), nest([i], [], target, source)), np.zeros(8, "f4"))


def test_checked_code_fills_scratch_with_nan():
    unset, y = Buffer("unset", (8,), "float32", "scratch"), Buffer("y", (8,), "float32")
    (i,) = axes(i=8)
    kernel = Kernel("unset", (y,), (Allocate(unset), *nest([i], [], y[i], unset[i])))
    assert np.isnan(run_kernel(kernel)).all()


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_an_outlined_nest_keeps_the_sign_of_a_zero(zero, rng):
    """The second case meets the nest that the first has emitted, which differs only in that."""
    x, y = (Buffer(name, (64, 16), "float32") for name in "xy")
    staged, (i, j) = Buffer("staged", (64, 16), "float32", "scratch"), axes(i=64, j=16)
    fill = For(i, (For(j, (Store(staged[i, j], x[i, j] * zero),), "unrolled"),))
    kernel = Kernel("k", (x, y), (Allocate(staged), fill, *nest([i, j], [], y[i, j], staged[i, j])))
    assert uses_if_outlined(fill)
    data = rng.normal(size=(64, 16)).astype("f4")
    assert run_kernel(kernel, data).tobytes() == (data * np.float32(zero)).tobytes()
