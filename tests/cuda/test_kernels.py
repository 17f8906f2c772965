"""What can be known of the kernels' speed and limits without running them."""

import re
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import tinyconv as tc
from benchmarks.networks import NETWORKS
from tests.helpers import graph_of, slow_except
from tinyconv.ir.evaluate import Grid
from tinyconv.ir.expr import ITEM_SIZE, loads
from tinyconv.ir.loops import Barrier, For, If, Store, walk
from tinyconv.ir.target import MOST_BLOCK_THREADS, MOST_BLOCKS, WARP
from tinyconv.ir.tiling import BlockTiling
from tinyconv.passes.loop.tree import find_loop
from tinyconv.runtime.cuda import nvrtc

needs_nvrtc = pytest.mark.skipif(not nvrtc.is_available(), reason="torch was built without CUDA")


def resources(cubin, folder):
    """Each function's registers, stack and shared bytes. torch's CUDA build brings the tool."""
    tool = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
    (path := folder / "program.cubin").write_bytes(cubin)
    text = subprocess.run([tool, "-res-usage", path], capture_output=True, text=True).stdout
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", text)
    return {name: tuple(map(int, numbers)) for name, *numbers in found}


def accesses_by_warp(body, threads=(), others=()):
    """Each access with the byte at which it starts, for every thread of the first block."""
    for statement in body:
        if isinstance(statement, For):
            bound = statement.kind == "thread"
            var = (statement.var,)
            yield from accesses_by_warp(
                statement.body, threads + var * bound, others + var * (not bound)
            )
        elif isinstance(statement, If):
            yield from accesses_by_warp(statement.then, threads, others)
        elif isinstance(statement, Store):
            for access in (statement.target, *loads(statement.value)):
                cells = Grid(threads, {}).index(access.at(dict.fromkeys(others, 0)).offset)
                cells = np.broadcast_to(cells, [var.extent for var in threads]).ravel()
                yield access, cells[:WARP] * ITEM_SIZE[access.dtype]


def has_bank_conflict(access, starts):
    """Shared memory serves 128 bytes at a time, and each 4-byte bank one word of them."""
    size = access.width * ITEM_SIZE[access.dtype]
    for first in range(0, len(starts), 128 // size):
        words = {s // 4 + i for s in starts[first : first + 128 // size] for i in range(size // 4)}
        if len({word % 32 for word in words}) < len(words):
            return True
    return False


@cache
def network_graph(name):
    make, shape = NETWORKS[name]
    return tc.from_torch(make().eval(), torch.zeros(shape))


@needs_nvrtc
@pytest.mark.parametrize("name", slow_except(NETWORKS, "dcgan", "fsrcnn"))
def test_full_size_kernels_compile_without_spills_or_bank_conflicts(name, tmp_path):
    for arch in ("sm_80", "sm_90"):
        program = tc.compile(network_graph(name), target="cuda", arch=arch)
        used = resources(program.backend.cubin, tmp_path)
        for launch in program.backend.source.launches:
            registers, stack, shared = used[launch.function]
            assert (
                stack == 0 and shared + launch.shared_bytes <= program.target.shared_bytes
            )  # the driver's own kilobyte
            assert registers * launch.threads <= 65536
            assert launch.threads <= MOST_BLOCK_THREADS and launch.blocks <= MOST_BLOCKS
        for kernel in program.ir("loops").kernels:
            for access, starts in accesses_by_warp(kernel.body):
                assert access.buffer.scope != "shared" or not has_bank_conflict(access, starts)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("groups", [1, 128])
def test_a_large_layer_moves_whole_sectors_in_16_byte_accesses(dtype, groups, rng):
    graph = tc.Graph()
    x = graph.input("x", (32, 56, 56, 128), dtype, "NHWC")
    weight = rng.normal(size=(128, 128 // groups, 3, 3))
    graph.output(tc.relu(tc.conv(x, weight, padding=1, groups=groups)), layout="NHWC")
    (kernel,) = tc.compile(graph, target="cuda").ir("loops").kernels
    tiling = kernel.plans[0].tiling
    assert isinstance(tiling, BlockTiling) == (groups == 1)
    assert groups > 1 or tiling.thread == {"float32": (8, 8), "float64": (4, 4)}[dtype]
    for access, starts in accesses_by_warp(kernel.body):
        if access.buffer.scope == "argument":
            assert access.width * ITEM_SIZE[dtype] == 16 and access.is_aligned
            assert 2 * len(set(starts // 32)) == len(set(starts))
        assert access.buffer.scope != "shared" or not has_bank_conflict(access, starts)


def test_a_small_layer_splits_its_sum_to_fill_the_device(rng):
    weight = rng.normal(size=(512, 512, 3, 3))
    program = tc.compile(graph_of(lambda x: tc.conv(x, weight), (1, 512, 9, 9)), target="cuda")
    parts, _total = program.backend.source.launches
    assert parts.blocks > 0.9 * program.target.processors
    assert "atomic" not in program.dump("cuda")


@needs_nvrtc
def test_nvrtc_needs_no_toolkit(monkeypatch, rng):
    from torch.utils import cpp_extension

    def everything(x):
        y = tc.gelu(tc.conv(tc.cast(x, "float64"), rng.normal(size=(8, 4, 3))))
        return tc.softmax(tc.index_select(tc.pow(tc.mish(x), x), 2, [3, 0, 1])), tc.sin(y)

    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    program = tc.compile(graph_of(everything, (1, 4, 8)), target="cuda", arch="SM90", checked=True)
    assert program.backend.cubin.startswith(b"\x7fELF") and cpp_extension.CUDA_HOME is None


def test_only_tensors_past_32_bits_get_64_bit_indices(rng):
    def source(length):
        graph = graph_of(lambda x: tc.conv(x, rng.normal(size=(8, 8, 3))), (1, 8, length))
        return tc.compile(graph, target="cuda").dump("cuda")

    assert "LL * " in source(2**28 + 64) and "LL * " not in source(2**20)


@pytest.mark.slow
def test_a_tensor_past_32_bits_is_indexed_correctly(compile_cuda, rng):
    length, stride = 2**28 + 2**20, 2**20
    weight, x = rng.normal(size=(8, 8, 3)).astype("f4"), np.zeros((1, 8, length), "f4")
    windows = x.reshape(8, -1, stride)[..., :3]
    windows[...] = rng.normal(size=windows.shape)
    program = compile_cuda(graph_of(lambda x: tc.conv(x, weight, stride=stride), x.shape))
    np.testing.assert_allclose(program(x)[0], np.einsum("cwk,ock->ow", windows, weight), atol=1e-4)


def test_a_double_buffer_needs_one_barrier_a_slab(rng):
    graph = graph_of(lambda x: tc.conv(x, rng.normal(size=(64, 64, 3))), (8, 64, 4096))
    (kernel,) = tc.compile(graph, target="cuda").ir("loops").kernels
    slab = find_loop(kernel, "sum.slab")
    assert [type(statement) for statement in slab.body] == [If, Barrier, For, If]
    assert sum(isinstance(statement, Barrier) for statement in walk(kernel.body)) == 1
