"""What the planner and the back ends know about a processor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tinyconv.ir.dtypes import DotProduct, DType, Narrow, lane_bytes, promoted
from tinyconv.ir.frozen import frozen


@frozen
class Prices:
    """What the CPU's cost model charges, in cycles. `benchmarks/refit.py` fits them."""

    l2_byte: float = 0.008  # the delay for each byte from the second cache,
    l3_byte: float = 0.04  # from the third,
    memory_byte: float = 0.15  # from memory,
    foreign_byte: float = 0.01  # and besides, if another core had it last
    written_byte: float = 0.005  # of any result, whose place in the arena another value had
    cache_edge: float = 0.01  # data fits half a cache, and misses it when this much larger again
    read_again: float = 2.0  # more for weights that a second task reads, which nothing prefetches
    new_lines: float = 4.0  # times a task's traffic, if each term reads a new line
    broken_run: float = 1.0  # lines, for each run that the prefetcher cannot follow
    not_overlapped: float = 0.4  # of arithmetic and prefetching weights, whichever is shorter
    uneven: float = 0.1  # of a task, for which one thread waits for another
    instruction: float = 1 / 64
    tile: float = 12
    new_row: float = 200  # each row of a band is a stream of its own to and from memory
    task: float = 150
    fork: float = 3000
    copy: float = 1.5  # for each vector, as are the next two
    transpose: float = 3.0
    linear_map: float = 2.5
    epilogue: float = 0.5  # for each instruction of an activation
    load_delay: float = 0.0  # by which each load holds up the multiply-adds around it
    folded_load: float = 0.5  # of that delay, for one that is part of a multiply-add
    sliding_load: float = 1.3  # in aligned loads, one that may straddle two lines
    far_copy: float = 1.0  # a copy within the third cache, over that on a Xeon


# A Zen's cores may have no cache in common, and then a line from another costs as much as memory.
ZEN_PRICES = Prices(
    foreign_byte=0.4, written_byte=0.1, uneven=0.04, fork=6000, load_delay=0.12, far_copy=0.6
)
XEON_PRICES = Prices(
    memory_byte=0.14, foreign_byte=0.11, written_byte=0.06, cache_edge=0.2, read_again=1.3,
    new_lines=2.1, broken_run=0.76, not_overlapped=0.9, uneven=0.14, instruction=0.024, tile=80,
    task=120, copy=5.5, transpose=4.1, linear_map=2.0, epilogue=0.4, load_delay=0.19,
    sliding_load=3.0,
)  # fmt: skip


@frozen
class Cpu:
    """Vector registers and per-core throughput. Rates are per cycle, and sizes in bytes."""

    triple: str
    model: str  # LLVM's name for the processor
    features: str  # LLVM's feature list: "+avx2,-avx512f"
    vector_bytes: int
    registers: int
    multiply_adds: float  # whole vectors
    fused: bool = True  # without a fused multiply-add, a product needs a register of its own
    latency: int = 5
    loads: float = 2.0
    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20
    threads: int = 1
    broadcast: float = 1.0  # in aligned loads, the cost of filling a vector with one element
    prices: Prices = Prices()
    dots: tuple[DotProduct, ...] = ()  # the fastest first
    precision: Narrow | None = None  # to which products may round their operands, if any

    def dot_for(self, x: DType, weight: DType) -> DotProduct | None:
        fitting = (dot for dot in self.dots if promoted([weight, dot.weight]) == dot.weight)
        return next((dot for dot in fitting if dot.x == x), None)

    @property
    def has_masks(self) -> bool:
        """Whether it can load and store some lanes of a vector, as AVX can and NEON cannot."""
        return self.vector_bytes > 16

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // lane_bytes(dtype)


def _dots(cpu: Cpu, enabled: set[str]) -> Iterator[DotProduct]:
    lanes, is_zen = cpu.lanes("int32"), cpu.model.startswith("znver")
    if not cpu.triple.startswith("x86"):
        yield from [DotProduct("sdot", "int8", "int8", lanes)] * ("dotprod" in enabled)
    elif ("avx512vnni" if lanes == 16 else "avxvnni") in enabled:
        yield DotProduct("vpdpbusd", "uint8", "int8", lanes)
        yield DotProduct("vpdpwssd", "int16", "int16", lanes)
    elif {4: "sse2", 8: "avx2", 16: "avx512bw"}[lanes] in enabled:
        # `pmaddubsw` takes bytes, but it saturates.
        yield DotProduct("pmaddwd", "int16", "int16", lanes, 1.5, accumulates=False)
    if "avx512bf16" in enabled and lanes == 16 and is_zen:  # Intel's is slower than float32
        yield DotProduct("vdpbf16ps", "bfloat16", "bfloat16", lanes)


def describe_cpu(triple: str, model: str, features: str) -> Cpu:
    """Feature flags decide, not the model: hypervisors switch features off."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    cpu = _describe_core(triple, model, features, enabled)
    return replace(cpu, dots=tuple(_dots(cpu, enabled)))


def _describe_core(triple: str, model: str, features: str, enabled: set[str]) -> Cpu:
    # AMD's first cores of each vector width take two cycles over a vector on each port.
    rate = 1.0 if model == ("znver4" if "avx512f" in enabled else "znver1") else 2.0
    if triple.startswith(("aarch64", "arm64")):
        return Cpu(triple, model, features, 16, 32, 2.0, latency=4, l1=64 << 10)
    if "avx512f" in enabled:
        cpu = Cpu(triple, model, features, 64, 32, rate, latency=4, loads=rate, l2=1 << 20)
    else:
        width, fused = 32 if "avx" in enabled else 16, "fma" in enabled
        cpu = Cpu(triple, model, features, width, 16, rate if fused else 1.0, fused, loads=rate)
    if "avx" not in enabled:  # SSE loads an element and then shuffles it
        return replace(cpu, broadcast=2.0)
    if not cpu.fused:
        return cpu
    return replace(cpu, prices=ZEN_PRICES if model.startswith("znver") else XEON_PRICES)


_SSE4 = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt"
_AVX2 = f"{_SSE4},+avx,+avx2,+fma,+bmi,+bmi2,+f16c,+lzcnt,+movbe"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"

# For each `arch`: its instruction set, and LLVM's model and features.
ARCHITECTURES = {
    "x86-64": ("x86_64", "x86-64", "+sse2"),
    "x86-64-v2": ("x86_64", "x86-64-v2", _SSE4),
    "x86-64-v3": ("x86_64", "x86-64-v3", _AVX2),
    "x86-64-v4": ("x86_64", "x86-64-v4", _AVX512),
    "x86-64-v4-vnni": ("x86_64", "x86-64-v4", f"{_AVX512},+avx512vnni"),
    "aarch64": ("aarch64", "generic", "+neon"),
    "aarch64-dotprod": ("aarch64", "generic", "+neon,+dotprod"),
}


@frozen
class Gpu:
    """An NVIDIA device. Rates are per cycle, and sizes in bytes."""

    capability: int  # 90 for sm_90
    processors: int
    multiply_adds: int  # in float32, for one processor
    double_multiply_adds: int
    memory_bytes: int  # from device memory, for all processors together
    shared_bytes: int  # of one processor
    matrix_multiply_adds: int = 0  # in TF32, for one processor; 16-bit types do twice as many
    precision: Narrow | None = None  # to which products may round their operands, if any

    @property
    def has_tensor_cores(self) -> bool:
        """Of the kind that tinyconv uses. Asynchronous copies came with them."""
        return self.matrix_multiply_adds > 0

    def lanes(self, dtype: DType) -> int:
        return ACCESS_BYTES // lane_bytes(dtype)


Target = Cpu | Gpu

MOST_THREADS = 1024  # on a CPU

WARP, ACCESS_BYTES = 32, 16
SECTOR_BYTES, LINE_BYTES = 32, 128  # memory is fetched in sectors, and looked up in lines
BANKS_BYTES = 128  # shared memory serves one word from each of its banks at a time
MATRIX_ROWS, MATRIX_ROW_BYTES = 16, 32  # of an operand's fragment; one of sums is square
MOST_BLOCK_THREADS, MOST_BLOCKS = 1024, 2**31 - 1

# The flagship of each generation. A device that is present gives its own processor count.
GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu(70, 80, 64, 32, 600, 96 << 10),
        Gpu(75, 40, 64, 2, 200, 64 << 10),
        Gpu(80, 108, 64, 32, 1100, 164 << 10, 512),
        Gpu(86, 84, 128, 2, 450, 100 << 10, 256),
        Gpu(89, 128, 128, 2, 400, 100 << 10, 256),
        Gpu(90, 132, 128, 64, 1700, 228 << 10, 640),
        Gpu(100, 148, 128, 64, 4000, 228 << 10, 640),
        Gpu(120, 170, 128, 2, 700, 100 << 10, 128),
    )
}
