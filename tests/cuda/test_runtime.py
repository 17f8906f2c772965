"""Options, errors, and calls with tensors on a device."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import assert_close, graph_of
from tests.passes.nests import run_kernel
from tinyconv.runtime.cuda import nvrtc
from tinyconv.runtime.cuda.backend import resolve_gpu
from tinyconv.runtime.cuda.device import Resident


@pytest.fixture
def model(on_gpu, rng):
    if not on_gpu:
        pytest.skip("needs --gpu")
    layers = torch.nn.Conv2d(8, 32, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(32, 8, 3)
    torch.backends.cudnn.allow_tf32 = False
    return torch.nn.Sequential(*layers).cuda().requires_grad_(False)


def assert_same(got, want):
    assert got.is_cuda
    assert_close(got.cpu(), want.cpu(), 1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_a_program_can_be_read_but_not_called():
    program = tc.compile(graph_of(tc.relu, (3,)), target="CUDA", arch="sm_90")
    assert "__global__" in program.dump("cuda")
    with pytest.raises(tc.TargetError, match="emulate=True"):
        program(np.zeros(3))


@pytest.mark.parametrize("arch", ["sm_86", "86", "8.6", "compute_86", 86])
def test_spellings_of_an_arch(arch):
    assert resolve_gpu(arch).capability == 86


@pytest.mark.parametrize(
    "options",
    [{"target": "cuda", "arch": "x86-64"}, {"target": "cuda", "arch": "sm_20"}, {"arch": "sm_90"}],
)
def test_an_arch_of_another_kind_is_refused(options):
    with pytest.raises(tc.TargetError, match="arch is"):
        tc.compile(graph_of(tc.relu, (3,)), **options)


def test_winograd_is_refused_not_swapped(rng):
    graph = graph_of(lambda x: tc.conv(x, rng.normal(size=(8, 8, 3)), name="c"), (1, 8, 9))
    with pytest.raises(tc.UnsupportedError, match="'c': 'winograd' is for the CPU"):
        tc.compile(graph, target="cuda", algorithms={"c": "winograd"})


def test_names_never_reach_the_source():
    graph, name = tc.Graph(), '*/ }\n#error "injected"'
    graph.output(tc.relu(graph.input(name, (3,)), name=name + "!"), name)
    assert "injected" not in tc.compile(graph, target="cuda").dump("cuda")


class MockDriver:
    """Stands in for torch.cuda and the driver. Kernels run on the CPU, from the same loop IR."""

    def __init__(self, module):
        self.kernels = {kernel.name: kernel for kernel in module.kernels}
        self.stream, self.capture, self.captures, self.loads = "default", None, 0, 0
        self.runs = 0

    def load_kernels(self, cubin, functions):
        self.loads += 1
        return {name: partial(self.launch, name) for name in functions}

    def launch(self, name, grid, block, tensors):
        def run():
            self.runs += 1
            *inputs, result = (tensor.numpy() for tensor in tensors)
            result[...] = run_kernel(self.kernels[name], *inputs)

        run() if self.capture is None else self.capture.append(run)

    def graph(self):
        launches = []

        def begin(**options):
            self.capture, self.captures = launches, self.captures + 1

        return SimpleNamespace(
            capture_begin=begin,
            capture_end=lambda: setattr(self, "capture", None),
            replay=lambda: [run() for run in launches],
        )


@pytest.fixture
def mocked(monkeypatch, rng):
    weight = rng.normal(size=(64, 64, 3))
    graph = graph_of(lambda x, y: (tc.relu(tc.conv(x, weight)) + y, y), (1, 64, 9), ())
    program = tc.compile(graph, target="cuda")
    driver = MockDriver(program.ir("loops"))
    monkeypatch.setattr(nvrtc, "load_kernels", driver.load_kernels)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", driver.graph)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: driver.stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    resident = Resident(
        program.ir("loops"), program.backend.source, b"", False, torch.device("cpu")
    )
    return program, driver, resident


def test_each_kernel_is_timed_between_events(mocked, monkeypatch):
    program, driver, resident = mocked

    class Event:
        """Its clock counts a millisecond for each kernel that has run."""

        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = driver.runs

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    kernels, whole = resident.time_kernels([torch.randn(1, 64, 9), torch.randn(())])
    assert kernels == [1e-3] * len(program.ir().calls) and whole == pytest.approx(sum(kernels))


def test_a_profile_on_the_device(model):
    x = torch.randn(2, 8, 20, 20, device="cuda")
    profile = tc.compile(tc.from_torch(model, x), target="cuda").profile(x, seconds=0)
    assert all(kernel.seconds > 0 and kernel.peak_fraction < 1 for kernel in profile.kernels)


def test_weights_load_once_and_each_stream_replays_a_graph(mocked):
    program, driver, resident = mocked
    calls = []
    for driver.stream, inference in [("default", True), ("default", False), ("side", False)]:
        inputs = [torch.randn(1, 9, 64, dtype=torch.float64).mT, torch.randn(())]
        with torch.inference_mode(inference):
            calls.append((inputs, resident.run(inputs)))
    assert (driver.loads, driver.captures) == (1, 2)
    for inputs, results in calls:
        for got, want in zip(results, program.run_stage("graph", *inputs), strict=True):
            assert_close(got, want)


def test_device_tensors_go_in_and_out(model):
    x, other = torch.randn(2, 2, 8, 20, 20, device="cuda")
    program = tc.compile(tc.from_torch(model, x), target="cuda")
    with torch.inference_mode():
        first = program(x)
    assert_same(program(other.double().to(memory_format=torch.channels_last)), model(other))
    assert_same(first, model(x))
    assert torch.equal(program(x), first) and tc.compare(program, x)
    assert isinstance(program(x.cpu().numpy()), np.ndarray) and program(x.cpu()).is_cpu
    with pytest.raises(tc.InputError, match="shape"):
        program(x[:1])


def test_work_runs_on_the_current_stream_and_inside_a_capture(model):
    x = torch.randn(2, 8, 20, 20, device="cuda")
    program, graph = tc.compile(tc.from_torch(model, x), target="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # on any other stream, the program would overtake the doubling
        assert_same(program(x * 2), model(x * 2))
    with torch.cuda.graph(graph):
        result = program(x)
    x.normal_()
    graph.replay()
    assert_same(result, model(x))


@pytest.mark.filterwarnings("error:tinyconv")
def test_torch_compile_picks_cuda_and_follows_the_weights(model):
    from tinyconv.dynamo import backend

    x, compiled = torch.randn(2, 8, 20, 20, device="cuda"), torch.compile(model, backend=backend)
    assert_same(compiled(x), model(x))
    model[0].weight.data.mul_(2)
    assert_same(compiled(x), model(x))
