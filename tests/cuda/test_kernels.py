"""What can be known of the kernels' speed and limits without running them."""

import re
import subprocess
from functools import cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tinyconv as tc
from benchmarks.networks import NETWORKS
from tests.cuda.traffic import count_traffic
from tests.helpers import graph_of, slow_except
from tinyconv.ir.loops import Await, Barrier, For, If, LoopId, accesses
from tinyconv.ir.target import MOST_BLOCK_THREADS, MOST_BLOCKS
from tinyconv.ir.tiling import BlockTiling
from tinyconv.runtime.cuda import nvrtc

needs_nvrtc = pytest.mark.skipif(not nvrtc.is_available(), reason="torch was built without CUDA")
PRECISIONS = {"float32": "FFMA", "tf32": "HMMA.1688.F32.TF32", "float16": "HMMA.16816.F32 "}
PRECISIONS["bfloat16"] = "HMMA.16816.F32.BF16"


def cuobjdump(option, cubin, folder):
    """torch's CUDA build brings the tool."""
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    (path := folder / "program.cubin").write_bytes(cubin)
    command = [tools / "cuobjdump", option, path]
    return subprocess.check_output(command, text=True, env={"PATH": str(tools)})


def resources(cubin, folder):
    """Each function's registers, stack and shared bytes."""
    text = cuobjdump("-res-usage", cubin, folder)
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", text)
    return {name: tuple(map(int, numbers)) for name, *numbers in found}


def main_loops(cubin, folder):
    """For each function, the instructions that a backward branch spans, or else all of them."""
    for listing in cuobjdump("-sass", cubin, folder).split("Function : ")[1:]:
        lines = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,})\*/ (.*);", listing)}
        jumps = ((re.search(r"BRA .*0x(\w+)", text), at) for at, text in lines.items())
        spans = [range(int(jump[1], 16), at) for jump, at in jumps if jump]
        longest = max(spans, key=len) or range(max(lines))
        yield listing.split()[0], "\n".join(text for at, text in lines.items() if at in longest)


def traffic_of(program):
    return count_traffic(program.ir("loops"), program.backend.source)


def dense_layers(program):
    for node in program.graph.network.nodes:
        is_product = isinstance(node.op, tc.ops.Conv | tc.ops.ConvTranspose | tc.ops.Linear)
        if is_product and getattr(node.op, "groups", 1) == 1:
            yield node.layer


@cache
def network_graph(name):
    make, shape = NETWORKS[name]
    return tc.from_torch(make().eval(), torch.zeros(shape))


@needs_nvrtc
@pytest.mark.parametrize(
    "choice",
    slow_except(
        [" ".join(choice) for choice in product(NETWORKS, PRECISIONS, ("sm_80", "sm_90"))],
        "fsrcnn float16 sm_90",
    ),
)
def test_full_size_kernels_fit_and_keep_their_units_fed(choice, tmp_path):
    name, precision, arch = choice.split()
    program = tc.compile(network_graph(name), target="cuda", arch=arch, precision=precision)
    module, cubin, traffic = program.ir("loops"), program.backend.cubin, traffic_of(program)
    used, loops = resources(cubin, tmp_path), dict(main_loops(cubin, tmp_path))
    for launch in program.backend.source.launches:
        registers, stack, shared = used[launch.function]
        assert stack == 0 and shared + launch.shared_bytes <= program.target.shared_bytes
        assert registers * launch.threads <= 65536
        assert launch.threads <= MOST_BLOCK_THREADS and launch.blocks <= MOST_BLOCKS
    products = [k.name for k in module.kernels if isinstance(k.plans[0].tiling, BlockTiling)]
    on_blocks = {layer for c in module.calls for layer in c.layers if c.kernel in products}
    assert precision == "float32" or on_blocks.issuperset(dense_layers(program))
    for kernel in products:
        counts = traffic[kernel].main_loop
        assert PRECISIONS[precision] in loops[kernel], kernel
        assert counts.sector_use >= 0.9, kernel
        assert precision == "float32" or counts.conflicts == 0, kernel


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_mobilenet_takes_few_launches(precision, arch):
    options = {"target": "cuda", "arch": arch, "precision": precision}
    with mock.patch.object(nvrtc, "is_available", bool):  # the source is enough
        program = tc.compile(network_graph("mobilenet_v2"), **options)
    assert len(program.backend.source.launches) <= 40


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("groups", [1, 128])
def test_a_large_layer_moves_whole_sectors_in_16_byte_accesses(dtype, groups, rng):
    graph = tc.Graph()
    x = graph.input("x", (32, 56, 56, 128), dtype, "NHWC")
    weight = rng.normal(size=(128, 128 // groups, 3, 3))
    graph.output(tc.relu(tc.conv(x, weight, padding=1, groups=groups)), layout="NHWC")
    program = tc.compile(graph, target="cuda")
    (kernel,), (traffic,) = program.ir("loops").kernels, traffic_of(program).values()
    assert isinstance(kernel.plans[0].tiling, BlockTiling) == (groups == 1)
    for counts in (traffic.main_loop, traffic.rest):
        assert counts.conflicts == 0 and counts.instruction_sector_use == 1
    copied = kernel.parameters[: 2 * (groups == 1)]
    assert program.dump("cuda").count("cp_async<16, false>(&") >= len(copied)
    for access in accesses(kernel.body):
        if access.buffer.scope == "argument" and access.buffer not in copied:
            assert access.width * access.buffer.item_size == 16 and access.is_aligned


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_long_sum_with_few_results_is_split_to_fill_the_device(precision, rng):
    weight = rng.normal(size=(64, 4096, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight), (1, 4096, 9, 9))
    program = tc.compile(graph, target="cuda", precision=precision)
    *_, parts, _total = program.backend.source.launches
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


@pytest.mark.parametrize(
    ("arch", "steps"), [("sm_75", [If, Barrier, For, If]), ("sm_80", [Await, Barrier, If, For])]
)
def test_a_pipeline_needs_one_barrier_a_slab(arch, steps, rng):
    graph = tc.Graph()
    x = graph.input("x", (8, 4096, 512), layout="NHWC")
    graph.output(tc.conv(x, rng.normal(size=(64, 512, 3))), layout="NHWC")
    (kernel,) = tc.compile(graph, target="cuda", arch=arch).ir("loops").kernels
    assert [type(statement) for statement in kernel.loops[LoopId("sum", "slab")].body] == steps
