"""Times work on a GPU, and measures the device's peak rates for the profiler's roofline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch

from tinyconv import torch_internals
from tinyconv.ir.dtypes import FORMATS, DType
from tinyconv.ir.target import MATRIX_ROW_BYTES, WARP, Gpu
from tinyconv.runtime.cuda import nvrtc

QUEUEING_CYCLES = 500_000  # So many pass on the device while Python launches a kernel or two.

# The shape of a probe: each thread takes so many steps on each of `CHAINS` independent sums.
BLOCKS_PER_SM = 16
THREADS = 256
CHAINS = 8
STEPS = 8192
TENSOR_STEPS = 1024

COPIED_BYTES = 1 << 28  # by the probe of memory bandwidth
REPEATS = 4  # The fastest of these counts.

# Timing a matrix product in torch would depend on its TF32 settings, which are the user's.
PROBE = """
extern "C" __global__ void probe({type} *data) {{
    {type} *mine = data + blockIdx.x * blockDim.x + threadIdx.x, factor = *mine, sums[{chains}];
    for (int chain = 0; chain < {chains}; chain++) sums[chain] = factor + chain;
    #pragma unroll 32
    for (int step = 0; step < {steps}; step++)
        for (int chain = 0; chain < {chains}; chain++) sums[chain] += sums[chain] * factor;
    for (int chain = 0; chain < {chains}; chain++) *mine += sums[chain] * factor;
}}
"""

# One instruction of a warp multiplies a matrix of 16 x `terms` by one of `terms` x 8.
TENSOR_PROBE = """
extern "C" __global__ void probe(float *data) {{
    float *mine = data + blockIdx.x * blockDim.x + threadIdx.x, sums[{chains}][4];
    unsigned operand = __float_as_uint(*mine);
    for (int i = 0; i < 4 * {chains}; i++) sums[i / 4][i % 4] = *mine + i;
    #pragma unroll 4
    for (int step = 0; step < {steps}; step++)
        #pragma unroll
        for (int chain = 0; chain < {chains}; chain++) {{
            float *s = sums[chain];
            asm volatile(
                "mma.sync.aligned.m16n8k{terms}.row.col.f32.{type}.{type}.f32 "
                "{{%0, %1, %2, %3}}, {{%4, %4, %4, %4}}, {{%4, %4}}, {{%0, %1, %2, %3}};"
                : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]) : "r"(operand));
        }}
    float total = 0;
    for (int i = 0; i < 4 * {chains}; i++) total += sums[i / 4][i % 4];
    *mine *= total;
}}
"""


def time_on_device(steps: Sequence[Callable[[], object]]) -> list[float]:
    """Calls each step, and returns the seconds that the device takes for the work it queued."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1)]  # type: ignore[no-untyped-call]
    # The device waits until all is queued, so that Python's pace does not show.
    torch_internals.cuda_sleep(QUEUEING_CYCLES * len(events))
    events[0].record()
    for step, event in zip(steps, events[1:], strict=True):
        step()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def _probe(source: str, gpu: Gpu, dtype: DType, device: str) -> tuple[Callable[[], object], int]:
    """Compiles a probe. Returns a launch of it that fills the device, and its number of threads."""
    blocks = BLOCKS_PER_SM * gpu.processors
    data = torch.zeros(blocks * THREADS, dtype=getattr(torch, dtype), device=device)
    probe = nvrtc.load_kernels(nvrtc.compile_cubin(source, "probe", gpu.capability), ["probe"])
    return lambda: probe["probe"]((blocks, 1, 1), (THREADS, 1, 1), [data]), data.numel()


def device_rates(gpu: Gpu, dtype: DType, device: str = "cuda") -> tuple[float, float]:
    """Measures the flops per second of plain multiply-adds, and the bytes per second of a copy."""
    large = torch.zeros(COPIED_BYTES, dtype=torch.uint8, device=device)
    source = PROBE.format(type=FORMATS[dtype].c_name, chains=CHAINS, steps=STEPS)
    launch, threads = _probe(source, gpu, dtype, device)
    seconds = time_on_device([launch, large.clone] * REPEATS)
    flops = 2 * threads * CHAINS * STEPS
    moved_bytes = 2 * COPIED_BYTES  # Each is read and written.
    return flops / min(seconds[::2]), moved_bytes / min(seconds[1::2])


@cache
def tensor_core_rate(gpu: Gpu, device: str = "cuda") -> float:
    """Measures the flops per second of `mma.sync`, on operands of the target's precision."""
    assert gpu.precision
    operand = FORMATS[gpu.precision]
    terms = MATRIX_ROW_BYTES // operand.bytes
    source = TENSOR_PROBE.format(
        type=operand.c_name, terms=terms, chains=CHAINS, steps=TENSOR_STEPS
    )
    launch, threads = _probe(source, gpu, "float32", device)
    instructions = threads // WARP * CHAINS * TENSOR_STEPS
    return 2 * 16 * 8 * terms * instructions / min(time_on_device([launch] * REPEATS))
