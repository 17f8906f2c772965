"""The counters, on accesses whose cost can be worked out by hand."""

import re
from dataclasses import astuple, replace

import pytest

import tinyconv as tc
from tests.cuda.handwritten import PRELUDE, program_of
from tests.cuda.traffic import count_traffic

KERNEL = """(const float *__restrict__ x, float *__restrict__ y) {
  const int t = threadIdx.x;
  float *s = (float *)shared_memory(), c[4] = {};
  unsigned d[4] = {};
  auto mma = [&] { mma_m16n8k8_tf32(c, d, 0, 0); };
  auto get = [&](int i) { return s[i]; };
  BODY
}"""

# One warp's wavefronts, and the conflicts among them.
SHARED = {
    "y[t] = s[t];": (1, 0),
    "y[t] = s[2 * t];": (2, 1),
    "s[32 * t] = 1;": (32, 31),
    "s[33 * t] = 1;": (1, 0),
    "s[2 * t] = 1; y[t] = s[2 * t];": (4, 2),
    "y[t] = s[7];": (1, 0),
    "y[t] = s[t % 2 * 32];": (2, 1),
    "((short *)s)[t] = 1;": (1, 0),
    "((short *)s)[4 * t] = 1;": (2, 1),
    "((double *)s)[t] = 1;": (2, 0),
    "at<2>(s[2 * t]) = splat<2>(1.f);": (2, 0),
    "at<3>(s[4 * t]) = splat<3>(1.f);": (12, 9),
    "((double *)s)[t / 2 + t % 2 * 16] = 1;": (4, 2),
    "at<4>(s[4 * t]) = splat<4>(1.f);": (4, 0),
    "at<4>(y[4 * t]) = at<4>(s[8 * t]);": (8, 4),
    "at<4>(y[4 * t]) = at<4>(s[36 * t]) * splat<4>(2.f);": (4, 0),
    "at<4>(s[32 * t]) += splat<4>(1.f);": (64, 56),
    "at<4>(s[t / 8 * 4 + t % 8 / 4 * 32]) = splat<4>(1.f);": (8, 4),
    "at<4>(((double *)s)[4 * t]) = splat<4>(1.);": (16, 8),
    "at<4>(y[4 * t]) = unaligned<4>(s[4 * t]);": (16, 12),
    "ldmatrix_x4(d, &s[32 * t]);": (32, 28),
    "ldmatrix_x4(d, &s[32 * t + t % 8 * 4]);": (4, 0),
    "ldmatrix_x4(d, &s[16 * t + t % 4 * 4]);": (8, 4),
    "cp_async<16, false>(&s[4 * t], x, true);": (4, 0),
    "cp_async<16, false>(&s[8 * t], x, false);": (8, 4),
    "cp_async<4, true>(&s[4 * t], x, true);": (4, 3),
    # Lanes that sit a step out must not be matched with the others' next step.
    "if (t < 8) at<4>(s[4 * t]) = splat<4>(1.f);": (1, 0),
    "for (int i = 0; i < 2; ++i) if (i == t % 2) s[t / 2 + 32 * i] = 1;": (2, 0),
    "for (int i = 0; i < 2; ++i) if (i || t % 2) s[t % 2 * 32 * i + t / 2] = 1;": (3, 1),
    "if (t % 2) y[t] = get(t / 2); else y[t] = get(32 + t / 2);": (2, 0),
    "int i = 0; while (i < 3) s[2 * t + i++] = 1;": (6, 3),
}

# Bytes and sectors of the block, and then of its instructions one by one.
GLOBAL = {
    "y[t] = x[t];": (128, 4, 128, 4),
    "y[t] = x[t + 1];": (128, 5, 128, 5),
    "y[t] = x[8 * t];": (128, 32, 128, 32),
    "y[t] = x[0];": (4, 1, 4, 1),
    "y[t] = x[t] + x[31 - t];": (128, 4, 256, 8),
    "y[t] = x[2 * t] + x[2 * t + 1];": (256, 8, 256, 16),
    "y[t] = ((const short *)x)[2 * t];": (64, 4, 64, 4),
    "at<4>(y[4 * t]) = at<4>(x[4 * t]);": (512, 16, 512, 16),
    "at<4>(y[4 * t]) = t < 4 ? at<4>(x[8 * t]) : splat<4>(0.f);": (64, 4, 64, 4),
    "at<4>(y[4 * t]) = unaligned<4>(x[4 * t]);": (512, 16, 512, 64),
    "cp_async<16, false>(&s[4 * t], &x[8 * t], true);": (512, 32, 512, 32),
    "cp_async<8, true>(&s[2 * t], &x[2 * t], t < 6);": (48, 2, 48, 2),
}

# For two warps: the mma instructions, and the conflicts in the main loop and after it.
PARTS = {
    "s[2 * t] = 1; mma(); s[4 * t] = 1; mma(); s[8 * t] = 1; __syncthreads();": (4, 8, 14),
    "s[2 * t] = 1; __syncthreads(); s[4 * t] = 1; __syncthreads(); s[8 * t] = 1;": (0, 8, 14),
    "s[2 * t] = 1; __syncthreads(); if (t < 32) mma(); s[8 * t] = 1;": (1, 2, 14),
    "s[2 * t] = 1;": (0, 0, 2),
}
BY_BLOCK = "y[t] = x[8 * t]; for (int i = 0; i < blockIdx.x; ++i) mma(); y[t] = x[t];"


def traffic_of(shapes):
    """`shapes` gives the threads and the blocks of each body. They are built together."""
    text, launches = PRELUDE, []
    for number, (body, (threads, blocks)) in enumerate(shapes.items()):
        module, source = program_of(KERNEL.replace("BODY", body), [512, 512], threads, blocks)
        text += source.text.removeprefix(PRELUDE).replace("kernel(", f"kernel{number}(")
        launches.append(replace(source.launches[0], function=f"kernel{number}"))
    counted = count_traffic(module, replace(source, text=text, launches=tuple(launches)))
    return dict(zip(shapes, counted.values(), strict=True))


@pytest.fixture(scope="module")
def traffic():
    shapes = dict.fromkeys([*SHARED, *GLOBAL], (32, 1)) | dict.fromkeys(PARTS, (64, 1))
    return traffic_of(shapes | {BY_BLOCK: (32, 1001)})


def test_wavefronts_and_conflicts(traffic):
    assert {body: astuple(traffic[body].rest)[:2] for body in SHARED} == SHARED


def test_bytes_and_sectors(traffic):
    assert {body: astuple(traffic[body].rest)[2:] for body in GLOBAL} == GLOBAL
    halves = traffic["y[t] = x[2 * t] + x[2 * t + 1];"].rest
    assert (halves.sector_use, halves.instruction_sector_use) == (1, 0.5)


def test_the_main_loop_ends_at_the_last_mma_or_else_the_last_barrier(traffic):
    found = {body: (t.mmas, t.main_loop.conflicts, t.rest.conflicts) for body, t in traffic.items()}
    assert {body: found[body] for body in PARTS} == PARTS


def test_the_first_block_and_a_middle_one_are_counted(traffic):
    counted = traffic[BY_BLOCK]
    assert (counted.blocks, counted.mmas, counted.main_loop.sector_use) == (2, 500, 1 / 8)
    assert counted.rest.sectors == 32 + 4


def test_a_kernel_that_crashes_is_named():
    with pytest.raises(tc.CompilerError, match="kernel1 ended the count"):
        traffic_of({"y[t] = 1;": (32, 1), "__builtin_trap();": (32, 1)})


def test_faults_planted_in_a_generated_kernel_are_counted(rng):
    graph = tc.Graph()
    x = graph.input("x", (8, 32, 32, 64), layout="NHWC")
    graph.output(tc.conv(x, rng.normal(size=(64, 64, 1, 1))), layout="NHWC")
    program = tc.compile(graph, target="cuda", arch="sm_80", precision="tf32")
    module, source = program.ir("loops"), program.backend.source
    (whole,) = count_traffic(module, source, blocks=source.launches[0].blocks).values()
    assert whole.mmas * 16 * 8 * 8 == 8 * 32 * 32 * 64 * 64
    assert (whole.main_loop.conflicts, whole.main_loop.sector_use) == (0, 1)

    unswizzled = source.text.replace(") ^ (", ") ^ 0 * (")
    gapped = re.sub(r"&(x|weight)\[(.*?)\]", r"&\1[2 * (\2)]", unswizzled)
    (faulty,) = count_traffic(module, replace(source, text=gapped)).values()
    assert faulty.main_loop.conflicts > 0 and faulty.main_loop.sector_use == 0.5
