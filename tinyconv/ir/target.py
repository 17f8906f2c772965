"""What the planner and the back ends know about a processor: a `Cpu` or a `Gpu`.

Passes read these properties, and never ask for an instruction set by name. The table of CPU
families in `codegen/llvm/families` fills in a `Cpu`, and `GPUS` below lists the GPUs.
"""

from __future__ import annotations

from tinyconv.ir.dtypes import DotProduct, DType, Narrow, lane_bytes, promoted
from tinyconv.ir.frozen import cached_property, frozen


@frozen
class Prices:
    """The coefficients of the CPU's cost model. `benchmarks/refit.py` fits them.

    Each is in cycles, unless its comment calls it a factor or a share.
    """

    # For each byte:
    l2_byte: float = 0.008  # read from the L2 cache
    l3_byte: float = 0.04  # read from the L3 cache
    memory_byte: float = 0.15  # read from memory
    foreign_byte: float = 0.01  # in addition, if another core had it last
    written_byte: float = 0.005  # of a result, whose place in the arena another value had before

    # Data of up to half a cache's size hits. With this share of the cache more, it all misses.
    cache_edge: float = 0.01
    read_again: float = 2.0  # the extra share for weights that a second task reads, unprefetched
    new_lines: float = 4.0  # the factor on a task's traffic if each term reads a new cache line
    broken_run: float = 1.0  # the lines charged for each run that the prefetcher cannot follow
    # Arithmetic and the prefetching of weights overlap, but for this share of the shorter one.
    not_overlapped: float = 0.4
    uneven: float = 0.1  # the share of a task for which one thread waits for another

    # For each:
    instruction: float = 1 / 64  # instruction of an inner loop, beside its use of a port
    tile: float = 12  # register tile that is started and finished
    new_row: float = 200  # row of a fused tile, which is a stream of its own to and from memory
    task: float = 150  # task of a parallel loop
    fork: float = 3000  # parallel loop that is handed to the thread pool

    # For each vector:
    copy: float = 1.5  # that is copied
    transpose: float = 3.0  # that is transposed
    linear_map: float = 2.5  # that goes through a small matrix, as in Winograd's transforms
    epilogue: float = 0.5  # and each instruction of an activation

    load_delay: float = 0.0  # by which each load holds up the multiply-adds around it
    folded_load: float = 0.5  # the share of that delay for a load that is part of a multiply-add
    sliding_load: float = 1.3  # the factor on a load that may straddle two cache lines
    far_copy: float = 1.0  # the factor on a copy within the L3 cache, which is 1 for a Xeon


@frozen
class Cpu:
    """A CPU's vector registers and the throughput of one core. Sizes are in bytes."""

    # Only the LLVM back end and the runtime interpret these three.
    triple: str
    model: str  # LLVM's name for the processor
    features: str  # LLVM's feature list: "+avx2,-avx512f"

    vector_bytes: int
    registers: int  # how many vector registers there are
    multiply_adds: float  # of whole vectors, in a cycle
    fused: bool = True  # Without a fused multiply-add, a product needs a register of its own.
    latency: int = 5  # of a multiply-add, in cycles
    loads: float = 2.0  # of whole vectors, in a cycle
    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20
    threads: int = 1  # how many the program is planned for
    broadcast: float = 1.0  # the cost of filling a vector with one element, in aligned loads
    folds_broadcasts: bool = False  # whether a multiply-add can broadcast an operand from memory
    has_masks: bool = False  # whether it can load and store only some lanes of a vector
    prices: Prices = Prices()
    dots: tuple[DotProduct, ...] = ()  # its dot-product instructions, the fastest first
    precision: Narrow | None = None  # the format to which products may round their operands

    @cached_property
    def caches(self) -> tuple[tuple[int, float], ...]:
        """Gives each cache's size, with the price of a byte from the level beyond it."""
        prices = self.prices
        return (self.l1, prices.l2_byte), (self.l2, prices.l3_byte), (self.l3, prices.memory_byte)

    def dot_for(self, x: DType, weight: DType) -> DotProduct | None:
        """Returns the fastest instruction that takes `x` as it is and can hold `weight`, if any."""
        for dot in self.dots:
            if dot.x == x and promoted([weight, dot.weight]) == dot.weight:
                return dot
        return None

    def lanes(self, dtype: DType) -> int:
        """Returns how many elements a kernel puts in a vector."""
        return self.vector_bytes // lane_bytes(dtype)


@frozen
class Gpu:
    """An NVIDIA device. Rates are per cycle, and sizes in bytes."""

    capability: int  # 90 for sm_90
    processors: int  # streaming multiprocessors (SMs)
    multiply_adds: int  # in float32, for one SM
    double_multiply_adds: int  # in float64, for one SM
    memory_bytes: int  # the bandwidth of device memory, for all SMs together
    shared_bytes: int  # the shared memory of one SM
    matrix_multiply_adds: int = 0  # in TF32, for one SM; 16-bit types do twice as many
    precision: Narrow | None = None  # the format to which products may round their operands

    @property
    def has_tensor_cores(self) -> bool:
        """Tells whether it has the tensor cores of sm_80, and so `cp.async` too."""
        return self.matrix_multiply_adds > 0

    def lanes(self, dtype: DType) -> int:
        """Returns how many elements a thread moves in its widest access."""
        return ACCESS_BYTES // lane_bytes(dtype)


Target = Cpu | Gpu

MOST_THREADS = 1024  # on a CPU

# These hold for every GPU.
WARP = 32  # threads
ACCESS_BYTES = 16  # a thread's widest load or store
SECTOR_BYTES = 32  # Global memory is fetched in sectors,
LINE_BYTES = 128  # and looked up in lines.
BANKS_BYTES = 128  # Shared memory serves one word from each of its 32 banks at a time.
# The fragment of an operand of `mma.sync` has this shape. A fragment of sums is square.
MATRIX_ROWS = 16
MATRIX_ROW_BYTES = 32
MOST_BLOCK_THREADS = 1024
MOST_BLOCKS = 2**31 - 1

# The flagship of each generation. A device that is present gives its own count of SMs.
GPUS = {
    gpu.capability: gpu
    for gpu in (
        # capability, SMs, float32, float64, bandwidth, shared memory, TF32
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
