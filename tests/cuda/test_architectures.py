"""Every dtype, op and precision compiles for every generation, and waits before it touches data."""

import re
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import pytest

import tinyconv as tc
from tests.cuda.handwritten import PRELUDE
from tests.cuda.test_kernels import cuobjdump, needs_nvrtc
from tests.helpers import slow_except
from tinyconv.codegen.cuda.kernel import FunctionWriter
from tinyconv.frontends.arguments import PRECISIONS
from tinyconv.ir.dtypes import DTYPES
from tinyconv.ir.expr import Buffer, IndirectLoad
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Allocate, For, Kernel, Store
from tinyconv.ir.ops.elementwise import DEFINITIONS, QUANTIZING
from tinyconv.ir.target import GPUS
from tinyconv.runtime.cuda import nvrtc

ARCHES = [f"sm_{capability}" for capability in GPUS if capability > 70]  # CUDA 13 dropped Volta
ELEMENTWISE = [getattr(tc, n) for n in DEFINITIONS if hasattr(tc, n) and n not in QUANTIZING]
WAIT = "griddepcontrol_wait();"


def some_of_each_kind(graph, dtype, rng):
    """Adds conversions in vectors and in single elements, a product, and a fused reduction."""
    x = graph.input(f"x_{dtype}", (2, 32, 12), dtype)
    graph.output(tc.cast(tc.tanh(tc.cast(x, "float32")), dtype))
    graph.output(tc.cast(tc.cast(x[:, :, 1:4], "float64") / 3, dtype))
    if dtype == "float16":
        graph.output(tc.conv(x, rng.normal(size=(32, 32, 3)).astype(dtype)))
        graph.output(tc.softmax(x))


def every_op(dtype, rng):
    """Builds a graph of each op that takes this dtype."""
    graph = tc.Graph()
    x, y = (graph.input(name, (2, 8, 12), dtype) for name in "xy")
    index, weight = graph.input("index", (2, 8, 5), "int64"), rng.normal(size=(8, 8, 3))
    calls = [(f, operands) for f in ELEMENTWISE for operands in [(x,), (x, y)]]
    calls += [(tc.cast, (x, other)) for other in DTYPES]
    calls += [(f, (x, -1)) for f in (tc.sum, tc.amax, tc.argmin, tc.cumsum, tc.softmax, tc.var)]
    calls += [(f, (x, 2)) for f in (tc.max_pool, tc.avg_pool, tc.topk, tc.group_norm, tc.flip)]
    calls += [(f, (x, weight)) for f in (tc.conv, tc.conv_transpose)]
    calls += [
        (tc.where, (tc.eq(x, y), x, y)),
        (tc.gather, (x, 2, index)),
        (tc.scatter_reduce, (x, 2, index, y, "amax")),
        (tc.topk, (tc.flatten(x), 20)),
        (tc.searchsorted, (x, y)),
        (tc.nms, (x[0, :, :4], y[0, :, 0], 0.5)),
        (tc.pad, (x, (1, 2))),
        (tc.concat, ([x, y], 1)),
        (tc.matmul, (x, tc.transpose(y, 1, 2))),
        (tc.interpolate, (x, 17)),
        (tc.gru, (x, rng.normal(size=(12, 12)), rng.normal(size=(12, 4)))),
        (tc.quantize_linear, (x, 0.1)),
        (tc.dequantize_linear, (x, 0.1)),
    ]
    for function, operands in calls:
        with suppress(tc.GraphError, TypeError):  # it takes other dtypes, or other operands
            results = function(*operands)
            graph.output(results[0] if isinstance(results, tuple) else results)
    assert len(graph.outputs) > 25
    return graph


@cache
def every_dtype():
    graph, rng = tc.Graph(), np.random.default_rng(0)
    for dtype in DTYPES:
        some_of_each_kind(graph, dtype, rng)
    return graph


@needs_nvrtc
@pytest.mark.parametrize(
    "choice", slow_except([" ".join(c) for c in product(ARCHES, PRECISIONS)], "sm_75 float16")
)
def test_every_dtype_compiles(choice):
    arch, precision = choice.split()
    program = tc.compile(every_dtype(), target="cuda", arch=arch, precision=precision)
    assert program.backend.cubin.startswith(b"\x7fELF")


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_compiles(dtype, arch, rng):
    program = tc.compile(every_op(dtype, rng), target="cuda", arch=arch)
    assert program.backend.cubin.startswith(b"\x7fELF")


@pytest.mark.sanitize
def test_every_dtype_matches_torch(compile_cuda):
    assert (result := tc.compare(compile_cuda(every_dtype()))).ok, result


@needs_nvrtc
def test_an_instruction_that_a_generation_lacks_is_refused_by_name():
    kernel = """extern "C" __global__ void copy(const float *x) {
      cp_async<16, false>(shared_memory(), x, true);
    }"""
    with pytest.raises(tc.TargetError, match=r"(?s)sm_75.*cp\.async"):
        nvrtc.compile_cubin(PRELUDE + kernel, "copy", 75)


@pytest.fixture(scope="module")
def dependent_kernels():
    """Each reads what another wrote: with weights or none, and through every kind of access."""
    rng, graph = np.random.default_rng(0), tc.Graph()
    x, index = graph.input("x", (1, 32, 16, 16)), graph.input("index", (6,), "int64")
    y = tc.conv(x, rng.normal(size=(32, 32, 1, 1)))
    for result in (y, tc.flip(y, 3), tc.softmax(y), tc.index_select(y, 1, index), tc.cumsum(y, 1)):
        graph.output(result)
    return tc.compile(graph, target="cuda", precision="tf32")


def used_before_the_wait(text):
    """Gives each function's name, and the positions of the parameters that it uses that early."""
    for name, declared, body in re.findall(
        r"(?s)__global__ .*?\) (\w+)\((.*?)\) \{(.*?)\n\}", text
    ):
        early, wait, _ = body.partition(WAIT)
        assert wait and early.count("{") == early.count("}"), "every thread must wait"
        pointers = re.findall(r"\*(\w+)", declared)
        yield name, [n for n, p in enumerate(pointers) if re.search(rf"(?<!\.)\b{p}\b", early)]


def test_only_weights_are_touched_before_the_wait(dependent_kernels):
    source, slots = dependent_kernels.backend.source, dependent_kernels.module.slots
    early = dict(used_before_the_wait(source.text))
    used = [launch.arguments[n] for launch in source.launches for n in early[launch.function]]
    assert {slots[name].space for name in used} == {"weights"}


@pytest.mark.parametrize("checked", [False, True])
def test_a_gather_and_a_report_wait_too(checked):
    """The first statement loads only weights, but gathers from x and may write the status."""
    x, y, at = (
        Buffer("x", (32,), "float32"),
        Buffer("y", (32,), "float32"),
        Buffer("at", (32,), "int64"),
    )
    held, t = Buffer("held", (32,), "float32", "private"), Var("thread", 32)
    steps = Store(held[t], IndirectLoad(x, (at[t],), checked)), Store(y[t], held[t])
    body = Allocate(held), *(For(t, (step,), "thread") for step in steps)
    blocks = For(Var("block", 1), body, "block")
    kernel, weights = Kernel("pick", (x, at, y), (blocks,)), {at, x} if checked else {at}
    text = FunctionWriter({}, None, checked).function("pick", kernel, weights, blocks)
    assert list(used_before_the_wait(text)) == [("pick", [])]


@needs_nvrtc
def test_no_operand_is_read_as_a_constant(dependent_kernels, tmp_path):
    """The compiler may move such a load above the wait."""
    listing = cuobjdump("-sass", dependent_kernels.backend.cubin, tmp_path)
    assert "LDG" in listing and not re.findall(r"LDG\S*CONSTANT", listing)
