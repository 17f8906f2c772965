"""The emulator's PTX instructions. With --gpu, the device must give the same results."""

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.cuda.handwritten import program_of, run_kernel
from tinyconv.runtime.cuda import nvrtc

MMA = {"tf32": "mma_m16n8k8_tf32", "f16": "mma_m16n8k16_f16", "bf16": "mma_m16n8k16_bf16"}


@pytest.fixture
def run(on_gpu):
    """Without a device, it still holds that NVRTC takes the kernel."""

    def run(kernel, *arguments, **launch):
        if not on_gpu and nvrtc.is_available():
            assert nvrtc.compile_cubin(program_of(kernel, [])[1].text, "kernel", 90)
        return run_kernel(kernel, *arguments, on_gpu=on_gpu, **launch)

    return run


def narrowed(values, kind):
    """The elements of an operand, and the numbers that the instruction takes them for."""
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    if kind == "tf32":
        return values, (bits >> 13 << 13).view(np.float32)
    if kind == "bf16":
        return (bits >> 16).astype(np.uint16), (bits >> 16 << 16).view(np.float32)
    return values.astype(np.float16), values.astype(np.float16).astype(np.float32)


def operands(rng, shape, kind):
    """Sixteenths, whose sums are exact in any order. TF32's ignored bits are set at random."""
    values = (rng.integers(1, 64, shape) * rng.choice([-1, 1], shape) / 16).astype(np.float32)
    noise = rng.integers(0, 1 << 13, shape, np.uint32) * (kind == "tf32")
    return narrowed((values.view(np.uint32) | noise).view(np.float32), kind)


def positions(*modes):
    """A CuTe layout, as (extent, stride) with the fastest first, tabulated by lane and value."""
    table = np.zeros(1, int)
    for extent, stride in modes:
        table = np.add.outer(np.arange(extent) * stride, table).ravel()
    return table.reshape(-1, 32).T


# The emulator follows the PTX manual. These are the layouts of CUTLASS's mma_traits_sm80.hpp,
# which number the elements of A (m, k), B (n, k) and C (m, n) with the first axis fastest.
A_AND_B = {
    8: [positions((4, 16), (8, 1), (2, 8), (2, 64)), positions((4, 8), (8, 1), (2, 32))],
    16: [
        positions((4, 32), (8, 1), (2, 16), (2, 8), (2, 128)),
        positions((4, 16), (8, 1), (2, 8), (2, 64)),
    ],
}
C = positions((4, 32), (8, 1), (2, 16), (2, 8))

ONE_MMA = """(const unsigned *a, const unsigned *b, const float *c, float *d) {
  const int t = threadIdx.x;
  const unsigned own[4] = {a[4 * t], a[4 * t + 1], a[4 * t + 2], a[4 * t + 3]};
  float sums[4] = {c[4 * t], c[4 * t + 1], c[4 * t + 2], c[4 * t + 3]};
  MMA(sums, own, b[2 * t], b[2 * t + 1]);
  for (int i = 0; i < 4; ++i) d[4 * t + i] = sums[i];
}"""


@pytest.mark.parametrize("kind", MMA)
def test_mma_takes_its_fragments_as_cutlass_lays_them_out(kind, run, rng):
    k = 8 if kind == "tf32" else 16
    (a_cells, a), (b_cells, b) = operands(rng, (16, k), kind), operands(rng, (8, k), kind)
    c = rng.integers(-99, 99, (16, 8)).astype(np.float32)
    layouts = zip([a_cells, b_cells, c], [*A_AND_B[k], C], strict=True)
    fragments = [matrix.ravel("F")[layout] for matrix, layout in layouts]
    d = run(ONE_MMA.replace("MMA", MMA[kind]), fragments, fragments[-1])
    np.testing.assert_array_equal(d, (a @ b.T + c).ravel("F")[C])


LDMATRIX = """(const unsigned *x, const int *rows, unsigned *y) {
  unsigned *tile = (unsigned *)shared_memory(), d[4];
  for (int i = threadIdx.x; i < 256; i += 32) tile[i] = x[i];
  __syncthreads();
  ldmatrix_x4(d, &tile[4 * rows[threadIdx.x]]);
  for (int i = 0; i < 4; ++i) y[4 * threadIdx.x + i] = d[i];
}"""


def test_ldmatrix_deals_its_rows_as_cutlass_lays_them_out(run, rng):
    x, rows = rng.integers(0, 1 << 16, (64, 8), np.uint16), rng.permutation(64)[:32]
    # SM75_U32x4_LDSM_N in copy_traits_sm75.hpp, in elements of 16 bits where that counts bits.
    source, destination = positions((32, 8), (8, 1)), positions((32, 2), (2, 1), (4, 64))
    elements = np.empty(256, np.uint16)
    elements[source] = x[rows]
    y = run(LDMATRIX, [x, rows.astype(np.int32)], elements[destination], shared_bytes=1024)
    np.testing.assert_array_equal(y, elements[destination])


# Two warps multiply 32 rows by 8 columns, over 6 slabs of 32 bytes that pass through 3 stages.
# Only the first 29 rows exist. The sums leave through the memory of the stages.
PIPELINE = """(const char *a, const char *b, float *c) {
  char (*stages)[40][32] = (char (*)[40][32])shared_memory();
  const int t = threadIdx.x, lane = t % 32, warp = t / 32;
  auto fetch = [&](int slab) {
    if (slab < 6) {
      const char *from = a + t / 2 * 192 + slab * 32 + t % 2 * 16;
      cp_async<16, false>(&stages[slab % 3][t / 2][t % 2 * 16], from, t / 2 < 29);
      from = b + t / 8 * 192 + slab * 32 + t % 8 * 4;
      cp_async<4, true>(&stages[slab % 3][32 + t / 8][t % 8 * 4], from, true);
    }
    cp_async_commit_group();
  };
  float sums[4] = {};
  griddepcontrol_wait();
  fetch(0), fetch(1);
  for (int slab = 0; slab < 6; ++slab) {
    cp_async_wait_group<1>();
    __syncthreads(); /* landed */
    fetch(slab + 2);
    unsigned rows[4], columns[4];
    ldmatrix_x4(rows, &stages[slab % 3][16 * warp + lane % 16][lane / 16 * 16]);
    ldmatrix_x4(columns, &stages[slab % 3][32 + lane % 8][lane / 8 % 2 * 16]);
    MMA(sums, rows, columns[0], columns[1]);
  }
  griddepcontrol_launch_dependents();
  float *out = (float *)stages;
  for (int i = 0; i < 4; ++i) out[(16 * warp + lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[i];
  __syncthreads(); /* staged */
  for (int i = t; i < 256; i += 64) c[i] = out[i];
}"""  # noqa: E501


def pipeline_is_right(run, rng, kind="f16", text=PIPELINE):
    k = 48 if kind == "tf32" else 96
    (a_cells, a), (b_cells, b) = operands(rng, (29, k), kind), operands(rng, (8, k), kind)
    expected = np.pad(a @ b.T, [(0, 3), (0, 0)])
    kernel = text.replace("MMA", MMA[kind])
    c = run(kernel, [a_cells, b_cells], expected, threads=64, shared_bytes=3840)
    return np.array_equal(c, expected)


@pytest.mark.parametrize("kind", MMA)
def test_a_pipelined_product_is_exact(kind, run, rng):
    assert pipeline_is_right(run, rng, kind)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("__syncthreads(); /* landed */", "", "barrier may be missing"),
        ("__syncthreads(); /* staged */", "", "barrier may be missing"),
        ("wait_group<1>", "wait_group<2>", "a wait or a barrier"),
        (
            "cp_async_commit_group();",
            "if (slab < 6) cp_async_commit_group();",
            "a wait or a barrier",
        ),
        ("cp_async_commit_group();", "", "copy is still in flight"),
        (
            "fetch(slab + 2);",
            "fetch(slab + 2); if (slab == 5) fetch(0);",
            "copy is still in flight",
        ),
        ("fetch(slab + 2);", "fetch(slab + 2); if (slab == 5) fetch(2);", "a wait or a barrier"),
        ("t / 2 < 29", "true", "outside a buffer"),
        ("stages[slab % 3][t / 2]", "stages[slab % 4][t / 2]", "outside a buffer"),
        ("&stages[slab % 3][32 + lane % 8][lane / 8 % 2 * 16]", "b", "outside a buffer"),
        ("c[i] = out[i]", "c[i] = out[i + 705]", "outside a buffer"),
        ("lane / 16 * 16]", "lane / 16 * 8]", "misaligned"),
        ("[t % 2 * 16]", "[t % 2 * 8]", "misaligned"),
        ("32 + t % 2 * 16", "32 + t % 2 * 8", "misaligned"),
        ("MMA(", "if (lane) MMA(", "only some lanes"),
        ("MMA(", "if (lane) MMA(sums, rows, 0, 0);\nelse MMA(", "only some lanes"),
    ],
)
def test_a_planted_fault_is_reported(right, wrong, message, rng):
    assert PIPELINE.count(right) == 1
    with pytest.raises(tc.CompilerError, match=message):
        pipeline_is_right(run_kernel, rng, text=PIPELINE.replace(right, wrong))


@pytest.mark.parametrize(("type_", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_a_shuffle_reads_a_lane_of_its_own_warp(type_, dtype, run, rng):
    kernel = """(const T *x, const int *lanes, T *y) {
      const T once = __shfl_sync(~0u, x[threadIdx.x], lanes[threadIdx.x]);
      y[threadIdx.x] = __shfl_sync(~0u, once, lanes[threadIdx.x]);
    }""".replace("T ", f"{type_} ")
    x, lanes = rng.normal(size=(3, 32)).astype(dtype), rng.integers(0, 64, (3, 32), np.int32)
    expected = np.take_along_axis(np.take_along_axis(x, lanes % 32, 1), lanes % 32, 1)
    np.testing.assert_array_equal(run(kernel, [x, lanes], x, threads=96), expected)


def test_a_warp_instruction_is_no_barrier():
    kernel = """(float *y) {
      float *elements = (float *)shared_memory();
      elements[threadIdx.x] = threadIdx.x;
      __shfl_sync(~0u, 0.f, 0);
      y[threadIdx.x] = elements[threadIdx.x ^ 32];
    }"""
    with pytest.raises(tc.CompilerError, match="barrier may be missing"):
        run_kernel(kernel, [], np.empty(64, np.float32), threads=64, shared_bytes=256)


def test_each_block_finds_its_shared_memory_aligned_and_wiped():
    kernel = """(int *y) {
      int *last = (int *)(shared_memory() + 227 * 1024) - 1;
      y[blockIdx.x] = (*last == 5) + (long)shared_memory() % 128;
      *last = 5;
    }"""
    y = run_kernel(kernel, [], np.empty(2, np.int32), threads=1, blocks=2, shared_bytes=227 << 10)
    assert y.tolist() == [0, 0]


CONVERSIONS = """(const float *x, float *y) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  const unsigned f16 = cvt_rn_f16x2_f32(x[i], -x[i]), bf16 = cvt_rn_bf16x2_f32(x[i], -x[i]);
  y[5 * i] = cvt_f32_f16(f16 >> 16), y[5 * i + 1] = -cvt_f32_f16(f16);
  y[5 * i + 2] = __uint_as_float(bf16 >> 16 << 16), y[5 * i + 3] = -__uint_as_float(bf16 << 16);
  y[5 * i + 4] = __uint_as_float(cvt_rna_tf32_f32(x[i]));
}"""


def test_conversions_round_at_and_around_every_tie(run):
    ties = np.arange(1 << 20, dtype=np.uint32) << 12  # of all three formats, and their values
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    x[np.isnan(x)] = np.uint32(0x7FFFFFFF).view(np.float32)  # rounding up would carry it away
    f16, bf16 = (torch.from_numpy(x).to(t).float().numpy() for t in (torch.half, torch.bfloat16))
    with np.errstate(all="ignore"):
        step = np.ldexp(1.0, np.maximum(np.frexp(x)[1], -125) - 11)
        tf32 = np.copysign(np.floor(np.abs(x) / step + 0.5) * step, x).astype(np.float32)
    expected = np.stack([f16, f16, bf16, bf16, tf32], 1)
    y = run(CONVERSIONS, [x], expected, threads=256, blocks=x.size // 256)
    nan = np.isnan(expected)
    assert np.array_equal(np.isnan(y), nan)
    assert np.array_equal(y[~nan].view(np.uint32), expected[~nan].view(np.uint32))
