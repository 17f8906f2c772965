"""Calls on a device, against a stub of the driver."""

import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import tinyconv as tc
from benchmarks import networks
from benchmarks.gpu.racing import with_batch_norm_folded
from tests.cuda.stub import Driver, Stream
from tests.helpers import assert_close, graph_of
from tinyconv.compiler.options import Options
from tinyconv.dynamo import choosing, partitioning, planning, plans, tracing
from tinyconv.runtime.cuda import nvrtc, timing
from tinyconv.runtime.garbage import without_collections

ROOT = Path(__file__).parent.parent.parent


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.delenv("PYTORCH_NO_CUDA_MEMORY_CACHING", raising=False)
    return Driver(monkeypatch)


@pytest.fixture(scope="module")
def program():
    weight = np.random.default_rng(0).normal(size=(64, 64, 3))
    graph = graph_of(
        lambda x, y: (tc.relu(tc.conv(tc.conv(x, weight), weight)) + y, y), (1, 64, 9), ()
    )
    return tc.compile(graph, target="cuda")


def new_inputs():
    return [torch.randn(1, 64, 9), torch.randn(())]


def assert_right(program, inputs, results):
    for got, want in zip(results, program.run_stage("graph", *inputs), strict=True):
        assert_close(got, want)


def test_weights_load_once_and_each_stream_replays_a_graph(driver, program):
    resident, side, calls = driver.resident(program), Stream(), []
    for stream, inference in [(driver.default, True), (driver.default, False), (side, False)]:
        inputs = [torch.randn(1, 9, 64, dtype=torch.float64).mT, torch.randn(())]
        with driver.on(stream), torch.inference_mode(inference):
            calls.append((inputs, resident.run(inputs)))
    assert (driver.loads, driver.captures) == (1, 2)
    for inputs, results in calls:
        assert_right(program, inputs, results)


def test_open_sizes_are_captured_once_they_come_again(driver, rng):
    weight = rng.normal(size=(16, 8, 3))
    graph = graph_of(lambda x: tc.relu(tc.conv(x, weight)), ("n", 8, "t"))
    program, captures = tc.compile(graph, target="cuda"), []
    resident = driver.resident(program)
    for n, t in [(1, 9), (2, 30), (1, 9), (0, 5), (0, 5), (1, 9), *((1, t) for t in range(10, 20))]:
        x = torch.randn(n, 8, t)
        (y,) = resident.run([x], (), program.backend.admit(tuple(x.shape)))
        assert_close(y, torch.conv1d(x.double(), torch.from_numpy(weight)).relu())
        captures.append(driver.captures)
    assert captures == [0, 0, *[1] * 14]


def test_each_kernel_is_timed_between_events(driver, program):
    kernels, whole = driver.resident(program).time_kernels(new_inputs())
    assert kernels == pytest.approx([1e-3] * len(program.ir().calls))
    assert whole == pytest.approx(sum(kernels))


def test_another_threads_work_is_not_captured(driver, program):
    runs = []

    def queue_on_a_stream_of_torchs():
        with driver.on(torch.cuda.Stream()):
            driver.queue(lambda: runs.append("once"))

    driver.during_capture = lambda: (
        ThreadPoolExecutor(1).submit(queue_on_a_stream_of_torchs).result()
    )
    resident = driver.resident(program)
    for _ in range(3):
        resident.run(new_inputs())
    assert runs == ["once"]
    assert list(driver.flags.values()) == [1], "one stream, which does not block the default one"


def test_programs_capture_one_at_a_time(driver, program):
    residents, barrier = [driver.resident(program) for _ in range(3)], threading.Barrier(3)
    driver.during_capture = lambda: time.sleep(0.05)

    def first_call(resident):
        inputs = new_inputs()
        barrier.wait()
        assert_right(program, inputs, resident.run(inputs))

    list(ThreadPoolExecutor(3).map(first_call, residents))
    assert driver.captures == 3


def test_inside_the_callers_capture(driver, program):
    with driver.callers_capture(), pytest.raises(tc.TargetError, match="once before the capture"):
        driver.resident(program)
    resident, inputs = driver.resident(program), new_inputs()
    with driver.callers_capture() as graph:
        results = resident.run(inputs)
    inputs[0].normal_()  # only kernels are replayed here, so they must use the caller's tensors
    graph.replay()
    assert_right(program, inputs, results)


def test_no_collection_starts_during_a_capture(driver, program):
    """It might destroy anybody's graph. Meanwhile another thread's compilation ends its pause."""
    compiling, enabled = without_collections(), []

    def end_the_compilation():
        compiling.__exit__(None, None, None)
        enabled.append(gc.isenabled())

    driver.during_capture = end_the_compilation
    compiling.__enter__()
    driver.resident(program).run(new_inputs())
    assert enabled == [False] and gc.isenabled()


def test_a_dead_programs_graph_outlasts_the_callers_capture(driver, program):
    resident = driver.resident(program)
    resident.run(new_inputs())
    with driver.callers_capture() as callers:
        del resident
    assert driver.destroyed == []
    driver.resident(program).run(new_inputs())
    assert driver.destroyed == [False] and not callers.work


def test_weights_are_kept_for_each_stream_that_reads_them(driver, program, monkeypatch):
    resident, side, recorded = driver.resident(program), Stream(), []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: recorded.append(stream))
    with driver.on(side):
        resident.run(new_inputs())
    assert set(recorded) == {side}


def test_for_the_sanitizer_each_buffer_is_an_allocation(driver, program, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    assert {slot.space for slot in program.ir().slots.values()} == {"argument", "weights", "arena"}
    assert_right(program, inputs := new_inputs(), driver.resident(program).run(inputs))
    for tensor in (tensor for tensors in driver.launched for tensor in tensors):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@pytest.mark.skipif(not nvrtc.is_available(), reason="torch was built without CUDA")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_measuring_the_roofs_ignores_torchs_precision(driver, program, dtype, monkeypatch, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    monkeypatch.setattr(timing, "COPIED_BYTES", 64)
    flops, _ = timing.device_rates(program.target, dtype, "cpu")
    (elements,) = driver.launched[0]
    assert flops == pytest.approx(2 * elements.numel() * timing.CHAINS * timing.STEPS / 1e-3)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_torch_compile_follows_the_ops_to_a_device_and_never_reads_its_weights(monkeypatch):
    """With tensors that only claim to be on a GPU."""
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    with FakeTensorMode():
        x, weight = torch.empty(1, 3, 9), torch.empty(4, 3, 2, device="cuda")
        move = torch.ops.aten._to_copy.default
        _, trace = tracing.record(
            lambda: torch.conv1d(move(x.tanh(), device=weight.device), weight).relu(),
            tracing.Recorder([x, weight], (), 0),
        )
    weights = choosing.packable_weights(trace, candidates=[1], frozen=[])
    plan = planning.make_plan(trace, partitioning.partition(trace, {}, weights, [], 0), Options())
    steps = [step for step, _, _ in plan.steps if isinstance(step, plans.ProgramStep)]
    assert [step.code._code.options.target for step in steps] == ["cpu", "cuda"]
    assert not (plan.summary.refusals or plan.weights)


def test_the_benchmark_folds_every_batch_norm_for_torch():
    for make, shape in networks.NETWORKS.values():
        small = (2, shape[1], *(min(size, 64) for size in shape[2:]))
        network, x = networks.build(make, small)
        folded = with_batch_norm_folded(network)
        assert not any(
            isinstance(layer, nn.modules.batchnorm._NormBase) for layer in folded.modules()
        )
        assert_close(folded(x).detach(), network(x), 1e-3)


# A GPU machine installs nothing, so it must do with torch's requirements and these.
USUAL = (
    "numpy llvmlite ml_dtypes rich pygments pytest hypothesis torchvision onnx onnxruntime scipy"
)


def test_nothing_unusual_is_imported():
    code = f"""
import builtins, sys
allowed = {{*sys.stdlib_module_names, *{USUAL.split()}, "torch", "jinja2", "networkx", "sympy"}}
own, real = ("tinyconv", "tests", "benchmarks"), builtins.__import__
def checked(name, names=None, *rest, **more):
    if (names or {{}}).get("__name__", "").partition(".")[0] in own:
        assert name.partition(".")[0] in (*allowed, *own), name
    return real(name, names, *rest, **more)
builtins.__import__ = checked
import tinyconv.cli, tinyconv.dynamo, tinyconv.runtime.cuda.backend, tests.conftest
import benchmarks.gpu.__main__, importlib, pkgutil
for module in pkgutil.iter_modules(["tests/cuda"], "tests.cuda."):
    importlib.import_module(module.name)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
