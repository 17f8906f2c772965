"""Runs a program on a GPU, with memory from torch's allocator and on torch's current stream.

`Device` takes the call, and passes it to the program's `Resident` on the inputs' GPU. Launching
kernels from Python is slow, so a call usually replays a CUDA graph. A graph has fixed addresses, so
the arguments are copied into and out of a workspace that belongs to it.

In two cases the kernels are launched directly instead, on the caller's tensors where possible:

- The caller is capturing a graph of its own, of which the launches then become part.
- The call's dynamic sizes are new. A capture takes longer than the launches, so it waits until the
  same sizes come again.

In the prose, a *call* is one run of the whole program. A variable named `call` is a `ConcreteCall`:
the memory layout and the launches that all calls with the same sizes share. The IR's `module.calls`
and `launch.call` are about something smaller, the program's calls of its kernels.

A `ConcreteCall` is slow to hash, so this file compares them by identity. That relies on the
`lru_cache` of `CudaShapeFunction`, which returns the same object for sizes that it has seen lately.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
import torch

from tinyconv import torch_internals
from tinyconv.codegen.cuda import Launch, Source
from tinyconv.errors import InputError, LimitError, TargetError
from tinyconv.ir.arrays import to_array, to_tensor
from tinyconv.ir.dtypes import HALVES
from tinyconv.ir.module import Module, Slot, Space
from tinyconv.runtime.cpu.weights import prepack_weights
from tinyconv.runtime.cuda import nvrtc
from tinyconv.runtime.cuda.shape_function import ConcreteCall
from tinyconv.runtime.cuda.timing import time_on_device
from tinyconv.runtime.garbage import without_collections
from tinyconv.runtime.status import check_status

ALIGNMENT = 16  # bytes, of the widest access
MOST_WORKSPACES = 4  # for each CUDA stream, with dynamic sizes

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process.
_capture_streams: dict[torch.device, torch.cuda.Stream] = {}  # used only to capture
_retired_graphs: list[torch.cuda.CUDAGraph] = []  # unused, but not yet destroyed


def release_retired_graphs() -> None:
    """Destroys the graphs that nothing uses any more. The caller must not be capturing."""
    with _capture_lock:
        _retired_graphs.clear()


class CapturedGraph:
    """A CUDA graph of the work that a function queues, which does not run until it is replayed.

    Destroying a graph while any capture is under way, ours or the caller's, spoils that capture.
    This object may die at such a time, so its graph then only moves to `_retired_graphs`. The next
    `CapturedGraph` empties that list before it starts to capture.

    The delay wastes little. A graph holds tensors' memory only if its work allocates some, and a
    program's launches do not.
    """

    def __init__(self, work: Callable[[], object], device: torch.device) -> None:
        release_retired_graphs()
        with _capture_lock, without_collections():
            if device not in _capture_streams:
                _capture_streams[device] = nvrtc.new_stream()
            self._graph = torch.cuda.CUDAGraph()
            weakref.finalize(self, _retired_graphs.append, self._graph)
            # The first capture creates the tensors of torch's random state, and later ones write to
            # them. If they were created in inference mode, a write outside that mode would fail.
            with torch.inference_mode(False), torch.no_grad():
                self._capture(work, _capture_streams[device])

    def _capture(self, work: Callable[[], object], stream: torch.cuda.Stream) -> None:
        with torch.cuda.stream(stream):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                self._graph.capture_end()

    def replay(self) -> None:
        self._graph.replay()


@dataclass
class _Workspace:
    """The memory for one call's sizes, and perhaps a CUDA graph of the launches on that memory."""

    call: ConcreteCall
    tensors: dict[str, torch.Tensor]  # for every slot, the weights included
    arguments: list[torch.Tensor]  # those of them for the inputs and the outputs
    status: torch.Tensor  # the word in which kernels report an error; empty if none can
    graph: CapturedGraph | None = None


def _dtype(slot: Slot) -> torch.dtype:
    """Returns the dtype of a slot's tensor, which is int16 for values narrowed to 16 bits."""
    is_narrow = slot.buffer.storage in HALVES
    return torch.int16 if is_narrow else getattr(torch, slot.buffer.dtype)


def _view(memory: torch.Tensor, slot: Slot) -> torch.Tensor:
    """Returns a slot's tensor as a view of the bytes of its space."""
    elements = memory[slot.position : slot.position + slot.buffer.bytes].view(_dtype(slot))
    return elements.view(slot.buffer.shape)


def _slots(module: Module, space: Space) -> dict[str, Slot]:
    """Returns the slots of one space by name, in the order of their positions."""
    items = ((name, slot) for name, slot in module.slots.items() if slot.space == space)
    return dict(sorted(items, key=lambda item: item[1].position))


def _wants_separate_allocations() -> bool:
    """Tells whether each buffer should be an allocation of its own.

    Whoever turns torch's allocator off wants compute-sanitizer to see every overrun.
    """
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"


class Resident:
    """A program as it resides on one device: its kernels, its weights and its workspaces.

    `checked` is the debugging option of `compile`. With it, the kernels test every memory access,
    and their results are filled with NaN before each call.
    """

    def __init__(
        self, module: Module, source: Source, cubin: bytes, checked: bool, device: torch.device
    ) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise TargetError(
                "a program's first call on a device uploads its weights, which a CUDA graph "
                "cannot capture; call it once before the capture"
            )
        self.device = device
        self._static_call = ConcreteCall(module, source.launches)
        self._checked = checked
        self._reports_errors = checked or module.checks_indices
        self._allocates_separately = _wants_separate_allocations()
        self._weights = self._upload_weights(module)
        functions = list(dict.fromkeys(launch.function for launch in source.launches))
        self._kernels = nvrtc.load_kernels(cubin, functions) if functions else {}
        # From sm_90, programmatic dependent launch lets a kernel start before the last has ended.
        self._uses_dependent_launch = torch.cuda.get_device_capability(device) >= (9, 0)
        # By CUDA stream and then by `id(call)`, with the least recently used first. A workspace
        # keeps its `ConcreteCall` alive, so no other object can take that id.
        self._workspaces: dict[object, dict[int, _Workspace]] = {}
        self._recorded_streams: set[torch.cuda.Stream] = set()
        self._recent_calls: deque[ConcreteCall] = deque(maxlen=MOST_WORKSPACES)

    def _upload_weights(self, module: Module) -> dict[str, torch.Tensor]:
        """Prepacks the weights on the host, and returns their tensors on the device."""
        packed = np.zeros(max(module.weight_bytes, 1), np.uint8)
        prepack_weights(module, packed)
        on_host = torch.from_numpy(packed)
        # A copy from the host ends before it returns, so kernels may read weights without waiting.
        # It also gives the thread the context that the driver needs for what follows.
        on_device = on_host.to(self.device)
        weights = {}
        for name, slot in _slots(module, "weights").items():
            if self._allocates_separately:
                weights[name] = _view(on_host, slot).to(self.device, copy=True)
            else:
                weights[name] = _view(on_device, slot)
        return weights

    def _empty(self, slot: Slot) -> torch.Tensor:
        return torch.empty(slot.buffer.shape, dtype=_dtype(slot), device=self.device)

    def _is_usable(self, tensor: torch.Tensor, slot: Slot) -> bool:
        """Tells whether kernels can use a caller's tensor for this slot, without a copy."""
        is_dense = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
        # torch can negate a view by setting a flag, which a kernel that reads memory would miss.
        is_plain = tensor.dtype == _dtype(slot) and not tensor.is_neg()
        return is_dense and is_plain and tensor.device == self.device

    def _new_workspace(
        self, call: ConcreteCall, callers_tensors: Sequence[torch.Tensor] = ()
    ) -> _Workspace:
        """Allocates a call's memory, but for those of the caller's arguments that are usable."""
        module = call.module
        arguments = {
            name: x if x is not None and self._is_usable(x, slot) else self._empty(slot)
            for (name, slot), x in zip_longest(_slots(module, "argument").items(), callers_tensors)
        }
        if self._allocates_separately:
            values = {name: self._empty(slot) for name, slot in _slots(module, "arena").items()}
        else:
            arena = torch.empty(module.value_bytes, dtype=torch.uint8, device=self.device)
            values = {name: _view(arena, slot) for name, slot in _slots(module, "arena").items()}
        status_words = 1 if self._reports_errors else 0
        status = torch.zeros(status_words, dtype=torch.int32, device=self.device)
        tensors = self._weights | values | arguments
        return _Workspace(call, tensors, list(arguments.values()), status)

    def _launch(self, workspace: _Workspace, launches: Iterable[Launch] | None = None) -> None:
        """Queues `launches`, or all of the call's, on the current stream."""
        for launch in launches or workspace.call.launches:
            if not launch.blocks:  # CUDA refuses an empty grid.
                continue
            tensors = [workspace.tensors[name] for name in launch.arguments]
            if self._reports_errors:
                tensors.append(workspace.status)
            nvrtc.start(
                self._kernels[launch.function], launch, tensors, self._uses_dependent_launch
            )

    def _record_stream(self, stream: torch.cuda.Stream) -> None:
        """Keeps torch from reusing a dead program's weights while this stream still reads them."""
        if stream not in self._recorded_streams:
            for weight in self._weights.values():
                if weight.is_cuda:  # The tests' stand-in for a GPU keeps them on the host.
                    weight.record_stream(stream)
            self._recorded_streams.add(stream)

    def _captured_workspace(self, call: ConcreteCall) -> _Workspace:
        """Returns the current stream's workspace for `call`. A new one gets its graph here."""
        workspaces = self._workspaces.setdefault(torch.cuda.current_stream(), {})
        workspace = workspaces.pop(id(call), None)
        if workspace is None:
            if len(workspaces) == MOST_WORKSPACES:
                del workspaces[next(iter(workspaces))]
            with torch.inference_mode(False):  # Later calls may be outside that mode.
                workspace = self._new_workspace(call)
            if any(launch.blocks for launch in call.launches):
                workspace.graph = CapturedGraph(partial(self._launch, workspace), self.device)
        workspaces[id(call)] = workspace  # It is now the most recently used.
        return workspace

    def _poison_results(self, workspace: _Workspace) -> None:
        """Fills every kernel's results with NaN, so that an element which is not written shows."""
        for kernel_call in workspace.call.module.calls:
            for name in kernel_call.results:
                workspace.tensors[name].view(-1).view(torch.uint8).fill_(0xFF)

    @torch.no_grad()
    def run(
        self,
        inputs: Sequence[torch.Tensor],
        into: Sequence[torch.Tensor] = (),
        call: ConcreteCall | None = None,
    ) -> list[torch.Tensor]:
        """Queues a call on the current stream, and returns its outputs: `into`, or new tensors.

        A program with dynamic sizes needs `call`. This waits for the GPU only if the program's
        kernels can report an error.
        """
        has_new_sizes = False
        if call is None:
            call = self._static_call
        elif not any(call is recent for recent in self._recent_calls):
            has_new_sizes = True
            self._recent_calls.append(call)
        outputs = list(into) or list(map(self._empty, call.module.arguments[len(inputs) :]))
        is_capturing = torch.cuda.is_current_stream_capturing()
        if not is_capturing:
            self._record_stream(torch.cuda.current_stream())
        if is_capturing or has_new_sizes:
            workspace = self._new_workspace(call, [*inputs, *outputs])
        else:
            workspace = self._captured_workspace(call)
        if self._checked:
            self._poison_results(workspace)

        _copy(workspace.arguments[: len(inputs)], inputs)
        if workspace.graph:
            workspace.graph.replay()
        else:
            self._launch(workspace)
        if self._reports_errors and not is_capturing:
            status = int(workspace.status.item())
            if status:
                workspace.status.zero_()
                check_status(call.module, status)
        _copy(outputs, workspace.arguments[len(inputs) :])
        return outputs

    def steps(self, call: ConcreteCall | None = None) -> list[Callable[[], None]]:
        """Returns a function for each kernel, which launches it on what the last replay left."""
        workspace = self._captured_workspace(call or self._static_call)
        by_kernel = groupby(workspace.call.launches, lambda launch: launch.call)
        return [partial(self._launch, workspace, list(launches)) for _, launches in by_kernel]

    def time_kernels(
        self, inputs: Sequence[torch.Tensor], call: ConcreteCall | None = None
    ) -> tuple[list[float], float]:
        """Returns the seconds that the device takes for each kernel, and for a whole call."""
        run = partial(self.run, inputs, (), call)
        run()
        if call:
            run()  # Dynamic sizes get their graph only the second time.
        *kernels, whole_call = time_on_device([*self.steps(call), run])
        return kernels, whole_call


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies each source to its target, unless they are the same tensor.

    It uses a single torch op, since the weights of a whole network may be among the inputs.
    """
    pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0] is not pair[1]]
    if pairs:
        torch_internals.copy_all([target for target, _ in pairs], [source for _, source in pairs])


class Device:
    """Runs a program on its inputs' GPU, or on the current one if they are on the host."""

    def __init__(
        self, module: Module, source: Source, cubin: bytes, capability: int, checked: bool
    ) -> None:
        self._program = module, source, cubin, checked
        self._capability = capability
        self._residents: dict[torch.device, Resident] = {}
        self._lock = threading.Lock()  # Calls on one stream share a workspace.

    def _resident(self, device: torch.device) -> Resident:
        """Returns the program on `device`, and loads it there the first time."""
        if device not in self._residents:
            major, minor = torch.cuda.get_device_capability(device)
            if major != self._capability // 10 or minor < self._capability % 10:
                raise TargetError(
                    f"the program is for sm_{self._capability}, but {device} is sm_{major}{minor}; "
                    "compile without `arch`, with that device current"
                )
            self._residents[device] = Resident(*self._program, device)
        return self._residents[device]

    def run(
        self, inputs: Sequence[Any], into: Sequence[Any] = (), call: ConcreteCall | None = None
    ) -> list[Any]:
        """Returns the outputs: tensors on the device if any argument is one, and else arrays."""
        devices = {x.device for x in (*inputs, *into) if isinstance(x, torch.Tensor)}
        if len(devices) > 1:
            listed = " and ".join(sorted(map(str, devices)))
            raise InputError(f"the inputs are on {listed}; move them to one device")
        device = next(iter(devices), None) or torch.device("cuda", torch.cuda.current_device())
        tensors = [x if isinstance(x, torch.Tensor) else to_tensor(x.copy()) for x in inputs]
        try:
            with self._lock, torch.cuda.device(device):
                results = self._resident(device).run(tensors, into, call)
        except torch.OutOfMemoryError as error:
            raise LimitError(f"{device} has too little free memory; use a smaller batch") from error
        return results if devices else [to_array(result.cpu()) for result in results]

    def time_kernels(
        self, inputs: Sequence[Any], call: ConcreteCall | None = None
    ) -> tuple[list[float], float]:
        device = torch.device("cuda", torch.cuda.current_device())
        with self._lock:
            tensors = [to_tensor(x.copy()).to(device) for x in inputs]
            return self._resident(device).time_kernels(tensors, call)
