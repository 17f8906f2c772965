"""The wide unsigned integers and the shifts, against NumPy, since torch has few ops for them."""

import ctypes
import math
import subprocess

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import Lambda, saved_and_loaded
from tinyconv.runtime.cuda import nvrtc

CUDA = {"target": "cuda", "emulate": True}
TARGETS = pytest.mark.parametrize(
    "options", [{}, pytest.param(CUDA, marks=pytest.mark.slow)], ids=str
)
SLOW = pytest.mark.slow


def drawn(rng, dtype, shape):
    """Numbers of every length in bits, and the extremes."""
    info = np.iinfo(dtype)
    x = rng.integers(info.min, info.max, shape, dtype) >> rng.integers(0, 2, shape, dtype) * (
        rng.integers(0, info.bits, shape, dtype)
    )
    x.flat[rng.choice(x.size, 5, replace=False)] = info.min, info.max, info.max, 0, 1
    return x


def check(function, wanted, *arrays, **options):
    graph = tc.Graph()
    for result in function(*(graph.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays))):
        graph.output(result)
    program = tc.compile(graph, checked=True, **options)
    if options and nvrtc.is_available():
        assert program.backend.cubin
    for results in (program(*arrays), program.run_stage("fold_constants", *arrays)):
        for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
            np.testing.assert_array_equal(got, want, f"result {number}", strict=True)
    return program


@TARGETS
@pytest.mark.parametrize(
    "dtype", [pytest.param("uint16", marks=SLOW), pytest.param("uint32", marks=SLOW), "uint64"]
)
def test_every_integer_op(dtype, options, rng):
    x, y = drawn(rng, dtype, (5, 19)), drawn(rng, dtype, (5, 19))
    high = int(np.iinfo(dtype).max)

    def shared(x, y, ops):
        sums = x + y, x - y, x * y, -x, ~x, x ^ y, x * (high - 6) + high, x[:, :5] @ y
        quotients = x // y, x % y, ops.fmod(x, y), x // high, x // 10, x**y
        orders = x < y, x >= high - 9, ops.maximum(x, y), ops.clip(x, 3, high - 3), ops.sign(x)
        extremes = ops.amax(x, 1), ops.amin(x, 0), ops.argmax(x, 1), ops.argmin(x, 1)
        return *sums, *quotients, *orders, *extremes, x << (y & 127), x >> (y & 127), x >> y

    def function(x, y):
        pooled = tc.max_pool(x[None], 19)[0]
        others = tc.sum(x, 1), tc.topk(x, 2)[0], pooled, tc.pad(x, (0, 1), value=high)
        return *shared(x, y, tc), *others, tc.cast(x, "float32"), tc.cast(x, "float64")

    with np.errstate(all="ignore"):
        wanted = [*shared(x, y, np), x.sum(1, "uint64" if dtype == "uint64" else "int64")]
    wanted += [np.sort(x)[:, :-3:-1], x.max(1, keepdims=True)]
    wanted += [np.hstack([x, np.full((5, 1), high, dtype)]), x.astype("f4"), x.astype("f8")]
    program = check(function, wanted, x, y, **options)
    assert (comparison := tc.compare(program, x, y)).ok, comparison


@TARGETS
def test_shifts_of_signed_integers_follow_torch(options, rng):
    def function(x, y, small):
        return x << y, x >> y, small << 3, small >> 9, 1 << y, torch.bitwise_right_shift(small, y)

    x, y, small = drawn(rng, "int32", 90), np.arange(-9, 81, dtype="int32"), drawn(rng, "int8", 90)
    tensors = tuple(map(torch.tensor, (x, y, small)))
    program = tc.compile(tc.from_torch(Lambda(function), *tensors), **options)
    torch.testing.assert_close(program(*tensors), function(*tensors), rtol=0, atol=0)


@TARGETS
def test_floats_saturate_and_then_wrap_round(options):
    x = np.array([math.nan, math.inf, -math.inf, -2.5, 3e9, 2.0**63, 1.5 * 2**63, 2.0**64], "f4")
    wide = np.array([0, 2**64 - 1, 2**63, 2**64 - 2, 3 * 10**9, 2**63, 3 * 2**62, 2**64 - 1], "u8")
    narrow = np.array([0, 2**32 - 1, 0, 2**32 - 2, 3 * 10**9, *[2**32 - 1] * 3], "u4")
    program = check(lambda x: [tc.cast(x, t) for t in ("u8", "u4")], [wide, narrow], x, **options)
    assert tc.compare(program, x).ok


def test_promotion_takes_the_smallest_dtype_that_holds_both():
    graph = tc.Graph()
    u8, u16, u32, u64, i8 = (graph.input(t, 3, t) for t in ("u1", "u2", "u4", "u8", "i1"))
    results = u8 + u16, u16 + i8, u32 * i8, u64 - u32, u64 + np.arange(3), u64 / 2, u32 - 2**40
    assert " ".join(x.dtype for x in results) == "uint16 int32 int64 uint64 uint64 float32 uint32"
    with pytest.raises(tc.GraphError, match="no dtype holds both uint64 and int8"):
        tc.lt(u64, i8)
    with pytest.raises(tc.GraphError, match="uint64 cannot hold -1"):
        tc.lt(u64, -1)
    with pytest.raises(tc.GraphError, match="it takes integers"):
        tc.bitwise_left_shift(u8 / 2, 1)


def test_a_huge_index_does_not_count_from_the_end():
    graph = tc.Graph()
    graph.output(graph.input("x", 3)[graph.input("i", 1, "uint64")])
    with pytest.raises(tc.InputError):
        tc.compile(graph)(np.arange(3), np.array([2**64 - 1], "uint64"))


def test_through_text_files_and_the_export(tmp_path, rng):
    x, table = drawn(rng, "uint32", 70), drawn(rng, "uint64", 70)
    graph = tc.Graph()
    wide = tc.cast(graph.input("x", 70, "uint32"), "uint64")
    graph.output((wide * 0xD2B74407B1CE6E93 >> 7) ^ table)
    want = (x.astype("uint64") * np.uint64(0xD2B74407B1CE6E93) >> np.uint64(7)) ^ table
    assert str(tc.parse(str(graph))) == str(graph)
    program = saved_and_loaded(tc.compile(graph))
    np.testing.assert_array_equal(program(x), want, strict=True)
    assert program(torch.tensor(x)).dtype == torch.uint64
    assert tc.compare(program).ok and program.profile()
    with pytest.raises(tc.InputError, match="uint32 cannot hold -1"):
        program(np.full(70, -1))

    code, header = program.export(tmp_path)
    (source := tmp_path / "main.c").write_text(f"""#include "{header}"
        void mix(const uint32_t *x, uint64_t *y) {{ model_run(model_create(1), x, y); }}""")
    command = ["cc", "-Werror", "-shared", "-fPIC", source, code, "-o", tmp_path / "mix.so"]
    subprocess.run(command, check=True)
    result = np.zeros_like(want)
    ctypes.CDLL(tmp_path / "mix.so").mix(*(ctypes.c_void_p(a.ctypes.data) for a in (x, result)))
    np.testing.assert_array_equal(result, want)
