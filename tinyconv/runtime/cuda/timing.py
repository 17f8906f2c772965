"""Times work on a GPU, and measures the device's roofs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from tinyconv.codegen.cuda.expressions import TYPES
from tinyconv.ir.expr import DType
from tinyconv.ir.target import Gpu
from tinyconv.runtime.cuda import nvrtc

QUEUEING_CYCLES = 500_000  # on the device, while Python launches a kernel or two
BLOCKS_EACH, THREADS, CHAINS, STEPS = 16, 256, 8, 8192
COPIED_BYTES = 1 << 28

# A product in torch would depend on its TF32 settings, which are the user's and not ours to change.
PROBE = """
extern "C" __global__ void probe({type} *cells) {{
    {type} *own = cells + blockIdx.x * blockDim.x + threadIdx.x, factor = *own, sums[{chains}];
    for (int chain = 0; chain < {chains}; chain++) sums[chain] = factor + chain;
    #pragma unroll 32
    for (int step = 0; step < {steps}; step++)
        for (int chain = 0; chain < {chains}; chain++) sums[chain] += sums[chain] * factor;
    for (int chain = 0; chain < {chains}; chain++) *own += sums[chain] * factor;
}}
"""


def time_on_device(steps: Sequence[Callable[[], object]]) -> list[float]:
    """The seconds that the work queued by each step takes."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1)]  # type: ignore[no-untyped-call]
    # The device waits until all is queued, so that Python's pace does not show.
    torch.cuda._sleep(QUEUEING_CYCLES * len(events))  # type: ignore[no-untyped-call]
    events[0].record()
    for step, event in zip(steps, events[1:], strict=True):
        step()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def device_rates(gpu: Gpu, dtype: DType, device: str = "cuda") -> tuple[float, float]:
    """Floating-point operations a second in plain multiply-adds, and bytes a second in a copy."""
    blocks = BLOCKS_EACH * gpu.processors
    cells = torch.zeros(blocks * THREADS, dtype=getattr(torch, dtype), device=device)
    large = torch.zeros(COPIED_BYTES, dtype=torch.uint8, device=device)
    source = PROBE.format(type=TYPES[dtype], chains=CHAINS, steps=STEPS)
    probe = nvrtc.load_kernels(nvrtc.compile_cubin(source, "probe", gpu.capability), ["probe"])
    seconds = time_on_device(
        [lambda: probe["probe"]((blocks, 1, 1), (THREADS, 1, 1), [cells]), large.clone] * 4
    )
    operations = 2 * cells.numel() * CHAINS * STEPS
    return operations / min(seconds[::2]), 2 * COPIED_BYTES / min(seconds[1::2])
