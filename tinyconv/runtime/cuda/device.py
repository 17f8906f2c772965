"""Runs a program on a GPU: memory from torch, and one CUDA graph on the current stream."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch

from tinyconv.codegen.cuda import Launch, Source
from tinyconv.errors import InputError, LimitError, TargetError
from tinyconv.ir.expr import DType
from tinyconv.ir.loops import Module, Slot
from tinyconv.runtime.cuda import nvrtc
from tinyconv.runtime.memory import Image, check_status, pack_weights

QUEUEING_CYCLES = 500_000  # on the device, while Python launches a kernel or two
PROBE_SIDE = 8192


@dataclass
class _Workspace:
    """A graph replays fixed addresses, so arguments are copied in and out of these tensors."""

    tensors: dict[str, torch.Tensor]
    arguments: list[torch.Tensor]
    status: torch.Tensor
    graph: torch.cuda.CUDAGraph | None = None


def _view(memory: torch.Tensor, offset: int, slot: Slot) -> torch.Tensor:
    cells = memory[offset : offset + slot.buffer.bytes].view(getattr(torch, slot.buffer.dtype))
    return cells.view(slot.buffer.shape)


class Resident:
    """The kernels and weights on one device, and a workspace for each stream that has called."""

    def __init__(
        self, module: Module, source: Source, cubin: bytes, checked: bool, device: torch.device
    ) -> None:
        self._module, self._launches, self._checked = module, source.launches, checked
        self._image, self.device = Image(module), device
        weights = np.zeros(max(module.weight_bytes, 1), np.uint8)
        pack_weights(module, weights)
        # This also gives the thread the context that the driver needs for loading.
        self._weights = torch.from_numpy(weights).to(device)
        functions = dict.fromkeys(launch.function for launch in source.launches)
        self._kernels = nvrtc.load_kernels(cubin, list(functions)) if functions else {}
        self._workspaces: dict[object, _Workspace] = {}

    def _workspace(self) -> _Workspace:
        image = self._image
        memory = torch.empty(image.bytes - image.arena, dtype=torch.uint8, device=self.device)
        tensors = {
            name: _view(self._weights, slot.position, slot)
            if slot.space == "weights"
            else _view(memory, image.offset(slot) - image.arena, slot)
            for name, slot in self._module.slots.items()
        }
        names = sorted(
            (name for name, slot in self._module.slots.items() if slot.space == "argument"),
            key=lambda name: self._module.slots[name].position,
        )
        status = torch.zeros(int(self._checked), dtype=torch.int32, device=self.device)
        return _Workspace(tensors, [tensors[name] for name in names], status)

    def _launch(self, space: _Workspace, launches: Iterable[Launch] | None = None) -> None:
        for launch in launches or self._launches:
            # Only tensors: torch's launcher would narrow a number.
            tensors = [space.tensors[name] for name in launch.arguments]
            tensors += [space.status] * self._checked
            self._kernels[launch.function]((launch.blocks, 1, 1), (launch.threads, 1, 1), tensors)

    def _capture(self, space: _Workspace) -> torch.cuda.CUDAGraph:
        """Nothing runs or is allocated meanwhile, so other streams need not wait."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(space)
            finally:
                graph.capture_end()
        return graph

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # Inside the caller's own capture, the launches and their memory become part of that.
        capturing, stream = torch.cuda.is_current_stream_capturing(), torch.cuda.current_stream()
        space = None if capturing else self._workspaces.get(stream)
        if space is None:
            with torch.inference_mode(False):  # later calls may be outside that mode
                space = self._workspace()
                if not capturing:
                    space.graph = self._capture(space) if self._launches else None
                    self._workspaces[stream] = space
        for tensor in space.tensors.values() if self._checked else ():
            if tensor.untyped_storage().data_ptr() != self._weights.data_ptr():
                tensor.fill_(math.nan)
        for place, tensor in zip(space.arguments, inputs, strict=False):
            place.copy_(tensor.detach())
        if space.graph:
            space.graph.replay()
        else:
            self._launch(space)
        if self._checked and not capturing:
            check_status(self._module, int(space.status.item()))
        return [tensor.clone() for tensor in space.arguments[len(inputs) :]]

    def time_kernels(self, inputs: Sequence[torch.Tensor]) -> tuple[list[float], float]:
        self.run(inputs)
        space = self._workspaces[torch.cuda.current_stream()]
        calls = groupby(self._launches, lambda launch: launch.call)
        steps = [partial(self._launch, space, list(launches)) for _, launches in calls]
        *kernels, whole = time_on_device([*steps, partial(self.run, inputs)])
        return kernels, whole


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


def device_rates(dtype: DType) -> tuple[float, float]:
    """Floating-point operations a second in a large product, and bytes a second in a copy."""
    square = torch.randn(PROBE_SIDE, PROBE_SIDE, dtype=getattr(torch, dtype), device="cuda")
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # no TF32, which tinyconv does not use
    try:
        seconds = time_on_device([lambda: square @ square, square.clone] * 4)
    finally:
        torch.set_float32_matmul_precision(precision)
    return 2 * PROBE_SIDE**3 / min(seconds[::2]), 2 * square.nbytes / min(seconds[1::2])


class Device:
    """Runs on the device of its inputs, or on the current one if they are on the host."""

    def __init__(
        self, module: Module, source: Source, cubin: bytes, capability: int, checked: bool
    ) -> None:
        self._program, self._capability = (module, source, cubin, checked), capability
        self._residents: dict[torch.device, Resident] = {}
        self._lock = threading.Lock()  # calls on one stream share a workspace

    def _resident(self, device: torch.device) -> Resident:
        if device not in self._residents:
            major, minor = torch.cuda.get_device_capability(device)
            if major != self._capability // 10 or minor < self._capability % 10:
                raise TargetError(
                    f"the program is for sm_{self._capability}, but {device} is sm_{major}{minor}; "
                    "compile without `arch`, with that device current"
                )
            self._residents[device] = Resident(*self._program, device)
        return self._residents[device]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Tensors on the device if any input is one, and otherwise arrays."""
        devices = {x.device for x in inputs if isinstance(x, torch.Tensor)}
        if len(devices) > 1:
            listed = " and ".join(sorted(map(str, devices)))
            raise InputError(f"the inputs are on {listed}; move them to one device")
        device = next(iter(devices), None) or torch.device("cuda", torch.cuda.current_device())
        tensors = [x if isinstance(x, torch.Tensor) else torch.tensor(x) for x in inputs]
        try:
            with self._lock, torch.cuda.device(device):
                results = self._resident(device).run(tensors)
        except torch.OutOfMemoryError as error:
            raise LimitError(f"{device} has too little free memory; use a smaller batch") from error
        return results if devices else [result.cpu().numpy() for result in results]

    def time_kernels(self, inputs: Sequence[Any]) -> tuple[list[float], float]:
        device = torch.device("cuda", torch.cuda.current_device())
        with self._lock:
            tensors = [torch.tensor(x, device=device) for x in inputs]
            return self._resident(device).time_kernels(tensors)
