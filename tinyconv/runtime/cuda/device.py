"""Runs a program on a GPU, with memory from torch's allocator and on torch's current stream.

`Device` takes the call, and passes it to the program's `Resident` on the inputs' GPU. Launching
kernels from Python is slow, so a call usually replays a CUDA graph. A graph has fixed addresses, so
the arguments are copied into and out of a workspace that belongs to it.

In three cases the kernels are launched directly instead, on the caller's tensors where possible:

- The caller is capturing a graph of its own, of which the launches then become part.
- The call's dynamic sizes are new. A capture takes longer than the launches, so it waits until the
  same sizes come again.
- The program reads a size from its data, so that its launches differ from call to call.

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
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from tinyconv import torch_internals
from tinyconv.codegen.cuda import Launch, Source
from tinyconv.errors import InputError, LimitError, TargetError
from tinyconv.ir.arrays import to_array, to_tensor
from tinyconv.ir.module import Module, Slot, Space
from tinyconv.runtime.backend import KernelWatcher
from tinyconv.runtime.cpu.weights import prepack_weights
from tinyconv.runtime.cuda import nvrtc
from tinyconv.runtime.cuda.steps import ConcreteCall
from tinyconv.runtime.cuda.timing import time_on_device
from tinyconv.runtime.cuda.workspaces import (
    DeviceWalker,
    DeviceWorkspace,
    DryRun,
    TimingWalker,
    slot_view,
    stored_dtype,
)
from tinyconv.runtime.garbage import without_collections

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
    and their results are first filled with NaN.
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
        self._argument_names = module.argument_names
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
        self._workspaces: dict[object, dict[int, DeviceWorkspace]] = {}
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
                weights[name] = slot_view(on_host, slot).to(self.device, copy=True)
            else:
                weights[name] = slot_view(on_device, slot)
        return weights

    def _empty(self, slot: Slot) -> torch.Tensor:
        return torch.empty(slot.buffer.shape, dtype=stored_dtype(slot), device=self.device)

    def _is_usable(self, tensor: torch.Tensor, slot: Slot) -> bool:
        """Tells whether kernels can use a caller's tensor for this slot, without a copy."""
        is_dense = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
        # torch can negate a view by setting a flag, which a kernel that reads memory would miss.
        is_plain = tensor.dtype == stored_dtype(slot) and not tensor.is_neg()
        return is_dense and is_plain and tensor.device == self.device

    def _new_workspace(
        self, call: ConcreteCall, callers_tensors: Sequence[torch.Tensor | None] = ()
    ) -> DeviceWorkspace:
        """Allocates a call's memory, but for those of the caller's arguments that are usable."""
        module = call.module
        arguments = {
            name: x if x is not None and self._is_usable(x, slot) else self._empty(slot)
            for (name, slot), x in zip_longest(_slots(module, "argument").items(), callers_tensors)
            if slot.block is None
        }
        if self._allocates_separately:
            values = {name: self._empty(slot) for name, slot in _slots(module, "arena").items()}
        else:
            arena = torch.empty(module.value_bytes, dtype=torch.uint8, device=self.device)
            values = {
                name: slot_view(arena, slot) for name, slot in _slots(module, "arena").items()
            }
        status_words = 1 if self._reports_errors else 0
        status = torch.zeros(status_words, dtype=torch.int32, device=self.device)
        return DeviceWorkspace(call, self._weights | values | arguments, status)

    def _start(self, launch: Launch, tensors: list[torch.Tensor], may_overlap: bool) -> None:
        is_early = may_overlap and self._uses_dependent_launch
        nvrtc.start(self._kernels[launch.function], launch, tensors, is_early)

    def _walker(
        self, workspace: DeviceWorkspace, watch: KernelWatcher | None = None
    ) -> DeviceWalker:
        return DeviceWalker(workspace, self._start, self._checked, watch)

    def _record_stream(self, stream: torch.cuda.Stream) -> None:
        """Keeps torch from reusing a dead program's weights while this stream still reads them."""
        if stream not in self._recorded_streams:
            for weight in self._weights.values():
                if weight.is_cuda:  # The tests' stand-in for a GPU keeps them on the host.
                    weight.record_stream(stream)
            self._recorded_streams.add(stream)

    def _captured_workspace(self, call: ConcreteCall) -> DeviceWorkspace:
        """Returns the current stream's workspace for `call`. A new one gets its graph here."""
        workspaces = self._workspaces.setdefault(torch.cuda.current_stream(), {})
        workspace = workspaces.pop(id(call), None)
        if workspace is None:
            if len(workspaces) == MOST_WORKSPACES:
                del workspaces[next(iter(workspaces))]
            # A dry run finds any error before the capture, and lets that allocate nothing.
            dry_run = DryRun(call)
            dry_run.run()
            with torch.inference_mode(False):  # Later calls may be outside that mode.
                workspace = self._new_workspace(call)
                for block, size in dry_run.capacities.items():
                    workspace.blocks[block] = torch.empty(
                        size, dtype=torch.uint8, device=self.device
                    )
            if dry_run.has_work:
                workspace.replay = CapturedGraph(self._walker(workspace).run, self.device).replay
        workspaces[id(call)] = workspace  # It is now the most recently used.
        return workspace

    @torch.no_grad()
    def run(
        self,
        inputs: Sequence[torch.Tensor],
        into: Sequence[torch.Tensor] = (),
        call: ConcreteCall | None = None,
        watch: KernelWatcher | None = None,
    ) -> list[torch.Tensor]:
        """Queues a call on the current stream, and returns its outputs: `into`, or new tensors.

        A program with dynamic sizes needs `call`. This waits for the GPU only to read a size, and
        if the program's kernels can report an error.
        """
        has_new_sizes = False
        if call is None:
            call = self._static_call
        elif not any(call is recent for recent in self._recent_calls):
            has_new_sizes = True
            self._recent_calls.append(call)
        module, names = call.module, self._argument_names
        is_capturing = torch.cuda.is_current_stream_capturing()
        if not is_capturing:
            self._record_stream(torch.cuda.current_stream())
        elif module.reads_sizes:
            raise TargetError(
                "the program reads a size or a condition from its data, and so waits for the "
                "device, which a CUDA graph cannot capture; call it outside the capture"
            )
        slots = (module.slots[name] for name in names[len(inputs) :])
        outputs: Sequence[torch.Tensor | None] = into
        outputs = outputs or [self._empty(s) if s.block is None else None for s in slots]
        if is_capturing or has_new_sizes or module.reads_sizes or watch:
            workspace = self._new_workspace(call, [*inputs, *outputs])
        else:
            workspace = self._captured_workspace(call)

        _copy([workspace.tensors[name] for name in names[: len(inputs)]], inputs)
        if workspace.replay:
            workspace.replay()
        else:
            self._walker(workspace, watch).run()
        if not is_capturing:
            workspace.check_status()
        results = [workspace.tensors[name] for name in names[len(inputs) :]]
        pairs = zip(outputs, results, strict=True)
        targets = [torch.empty_like(result) if x is None else x for x, result in pairs]
        _copy(targets, results)
        return targets

    def steps(self, call: ConcreteCall | None = None) -> list[Callable[[], None]]:
        """Returns a function for each kernel, which launches it on what the last replay left.

        The program must be straight.
        """
        workspace = self._captured_workspace(call or self._static_call)
        walker = DeviceWalker(workspace, self._start)
        return [partial(walker.call, number) for number in range(len(walker.module.calls))]

    def time_kernels(
        self, inputs: Sequence[torch.Tensor], call: ConcreteCall | None = None
    ) -> tuple[list[float], float]:
        """Returns the seconds that the device takes for each kernel, and for a whole call."""
        run = partial(self.run, inputs, (), call)
        run()
        if call:
            run()  # Dynamic sizes get their graph only the second time.
        if self._static_call.module.is_straight:
            *kernels, whole_call = time_on_device([*self.steps(call), run])
            return kernels, whole_call
        workspace = self._new_workspace(call or self._static_call, inputs)
        _copy([workspace.tensors[name] for name in self._argument_names[: len(inputs)]], inputs)
        walker = TimingWalker(workspace, self._start)
        walker.run()
        return walker.seconds, time_on_device([run])[0]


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
        self,
        inputs: Sequence[Any],
        into: Sequence[Any] = (),
        call: ConcreteCall | None = None,
        watch: KernelWatcher | None = None,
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
                results = self._resident(device).run(tensors, into, call, watch)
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
