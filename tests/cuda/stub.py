"""A stand-in for torch.cuda and the driver, which holds callers to their rules.

Kernels run on the CPU, from the same loop IR, and tensors live on the host.
"""

import ctypes
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch.cuda import _utils

from tinyconv.errors import InputError
from tinyconv.ir.binding import map_sizes
from tinyconv.ir.module import BAD_INDEX, Call, Module, Slot
from tinyconv.ir.sizes import substitute
from tinyconv.ir.verify import verify
from tinyconv.passes.loop.memory import plan_for_cpu
from tinyconv.runtime.cpu.building import backend_of
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.cuda import device, nvrtc, workspaces

HALVES = torch.float16, torch.bfloat16


def _as_stored(tensor, buffer):
    is_narrow = buffer.storage in ("float16", "bfloat16")
    return tensor.view(getattr(torch, buffer.storage)) if is_narrow else tensor


class Stream:
    def __init__(self, handle=0):
        self.cuda_stream, self.captured = handle, None  # the work that a capture has taken so far


class Function:
    def __init__(self, driver, name):
        self.driver, self.name, self.func, self.most_shared = driver, name, self, 48 << 10

    def __call__(self, grid, block, tensors):
        self.driver.launch(self.name, tensors)


class Driver:
    def __init__(self, monkeypatch):
        self.default, self.pooled, self.flags = Stream(), Stream(), {}
        self.kernels, self.local, self.handles = {}, threading.local(), count(1)
        self.loads = self.captures = self.runs = self.waits = 0
        self.is_capturing, self.launched, self.compiled = False, [], {}
        self.during_capture = lambda: None
        self.destroyed = []  # for each graph, whether that spoiled a capture
        replacements = {
            "CUDAGraph": partial(Graph, self),
            "Stream": lambda: self.pooled,  # torch hands the same few out to everyone
            "ExternalStream": Stream,
            "stream": self.on,
            "current_stream": lambda: self.stream,
            "is_current_stream_capturing": lambda: self.stream.captured is not None,
            "Event": partial(Event, self),
            "get_device_capability": lambda device: (9, 0),
            "_sleep": lambda cycles: None,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        for name in ("copy_", "fill_"):
            monkeypatch.setattr(torch.Tensor, name, self.queued(getattr(torch.Tensor, name)))
        monkeypatch.setattr(workspaces, "to_array", partial(self.wait, workspaces.to_array))
        monkeypatch.setattr(_utils, "_get_gpu_runtime_library", lambda: self)
        monkeypatch.setattr(nvrtc, "load_kernels", self.load_kernels)
        monkeypatch.setattr(nvrtc, "start", partial(self.start, nvrtc.start))
        monkeypatch.setattr(device, "_capture_streams", {})
        monkeypatch.setattr(device, "_retired_graphs", [])

    def resident(self, program):
        return self.load(
            program.ir(), program.backend.source, b"", program.checked, torch.device("cpu")
        )

    def load(self, module, *rest):
        self.kernels |= {kernel.name: kernel for kernel in module.kernels}
        return device.Resident(module, *rest)

    def cuStreamCreate(self, pointer, flags):
        handle = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_void_p))[0] = next(self.handles)
        self.flags[handle] = flags
        return 0

    @property
    def stream(self):
        return getattr(self.local, "stream", self.default)

    @contextmanager
    def on(self, stream):
        before, self.local.stream = self.stream, stream
        try:
            yield
        finally:
            self.local.stream = before

    def queue(self, work):
        work() if self.stream.captured is None else self.stream.captured.append(work)

    def queued(self, method):
        return lambda tensor, *rest: self.queue(partial(method, tensor, *rest)) or tensor

    def wait(self, read, tensor):
        assert self.stream.captured is None, "a capture cannot wait for the device"
        self.waits += 1
        return read(tensor)

    def load_kernels(self, cubin, functions):
        self.loads += 1
        return {name: Function(self, name) for name in functions}

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8 and value <= 227 << 10
        function.most_shared = value
        return 0

    def cuLaunchKernelEx(self, pointer, function, arguments, extra):
        configuration = pointer._obj
        assert configuration.shared_bytes <= function.most_shared
        assert (configuration.stream or 0) == self.stream.cuda_stream
        assert configuration.grid[0] > 0
        count = len(tensors := self.local.arguments)
        addresses = [ctypes.c_void_p.from_address(address).value for address in arguments[:count]]
        assert addresses == [tensor.data_ptr() or None for tensor in tensors]
        sizes = [ctypes.c_int.from_address(address).value for address in arguments[count:]]
        self.launch(function.name, tensors, sizes)
        return 0

    def start(self, real, kernel, launch, tensors, early):
        self.local.arguments = tensors  # the driver sees only addresses
        real(kernel, launch, tensors, early)

    def launch(self, name, tensors, sizes=()):
        def run():
            self.runs += 1
            if name in self.kernels:
                kernel = self.kernels[name]
                values = dict(zip(kernel.sizes, sizes, strict=True))
                kernel = map_sizes(replace(kernel, sizes=()), partial(substitute, value=values.get))
                self.run_on_cpu(kernel, tensors)

        self.launched.append(tensors)
        self.queue(run)

    def run_on_cpu(self, kernel, tensors):
        stored = list(map(_as_stored, tensors, kernel.parameters))
        arrays = [(x.float() if x.dtype in HALVES else x).numpy() for x in stored]
        slots = {b.name: Slot(b, "argument", i) for i, b in enumerate(kernel.parameters)}
        module = Module((kernel,), (Call(kernel.name, tuple(slots), result_count=1),), slots)
        key = kernel.name, kernel.parameters, kernel.body
        if key not in self.compiled:
            verify(module)
            module = plan_for_cpu(module, share=True)
            self.compiled[key] = backend_of(module, resolve_cpu(None, 2), checked=True)
        try:
            self.compiled[key].run(arrays)
        except InputError:
            tensors[-1][0] = BAD_INDEX
        for tensor, array in zip(stored, arrays, strict=True):
            if tensor.dtype in HALVES:
                tensor[...] = torch.from_numpy(array)

    @contextmanager
    def callers_capture(self):
        graph = Graph(self)
        with self.on(self.pooled):
            graph.capture_begin()
            try:
                yield graph
            finally:
                graph.capture_end()


class Graph:
    def __init__(self, driver):
        self.driver, self.work = driver, []

    def capture_begin(self, **options):
        driver = self.driver
        assert not driver.is_capturing, "torch allows one capture at a time"
        driver.is_capturing, driver.stream.captured = True, self.work
        driver.captures += 1
        driver.during_capture()

    def capture_end(self):
        self.driver.is_capturing, self.driver.stream.captured = False, None

    def replay(self):
        for run in self.work:
            run()

    def __del__(self):
        self.driver.destroyed.append(self.driver.is_capturing)


class Event:
    """Its clock counts a millisecond for each kernel that has run."""

    def __init__(self, driver, enable_timing):
        self.driver = driver

    def record(self):
        self.time = self.driver.runs

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return end.time - self.time + 1e-9
