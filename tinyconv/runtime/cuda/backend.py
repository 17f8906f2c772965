"""The back end for `target="cuda"`, and the resolution of its `arch` to a `Gpu`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tinyconv.cache import fetch, key_of
from tinyconv.codegen.cuda import Source, emit_source
from tinyconv.errors import TargetError
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.module import Module
from tinyconv.ir.target import GPUS, Gpu
from tinyconv.ir.types import Shape
from tinyconv.runtime.backend import KernelWatcher, Push
from tinyconv.runtime.cuda import nvrtc
from tinyconv.runtime.cuda.device import Device
from tinyconv.runtime.cuda.emulator import Emulator
from tinyconv.runtime.cuda.host_build import MemoryImage
from tinyconv.runtime.cuda.queues import with_queues
from tinyconv.runtime.cuda.shape_function import CudaShapeFunction
from tinyconv.runtime.cuda.steps import ConcreteCall
from tinyconv.runtime.quotas import check_fits

DEFAULT_CAPABILITY = 90  # what is planned for if there is no device and no `arch`
ARCH_PATTERN = r"(?:sm|compute)?[_-]?(\d\d?)\.?(\d)a?"  # such as "sm_90", "sm90a" or "8.6"


def device_capability() -> int | None:
    """Returns the current device's capability, such as 90, or None if there is no device."""
    device = torch.cuda.get_device_properties() if torch.cuda.is_available() else None
    return 10 * device.major + device.minor if device else None


def resolve_gpu(arch: object) -> Gpu:
    """Returns the current device, or the flagship of the generation that `arch` names.

    A capability that `GPUS` does not list takes the rates of the nearest one that it does.
    """
    present = device_capability()
    if arch is None:
        capability = present or DEFAULT_CAPABILITY
    elif match := re.fullmatch(ARCH_PATTERN, str(arch).strip().lower()):
        capability = int(match[1] + match[2])
    else:
        capability = 0  # It is refused below.
    is_known_generation = any(known // 10 == capability // 10 for known in GPUS)
    if not is_known_generation and capability != present:
        examples = ", ".join(f"'sm_{known}'" for known in GPUS)
        raise TargetError(f"arch is {arch!r}; for 'cuda', give one such as {examples}")
    nearest = GPUS[min(GPUS, key=lambda known: abs(known - capability))]
    processors = nearest.processors
    if capability == present:
        processors = torch.cuda.get_device_properties().multi_processor_count or processors
    return replace(nearest, capability=capability, processors=processors)


class CudaBackend:
    """CUDA's implementation of `runtime.backend.Backend`, which documents the methods.

    It leaves calls to a `Device`, or with `emulate` to an `Emulator`. With neither, its code can be
    dumped and compiled, but not run.
    """

    stages: tuple[str, ...] = ("cuda",)

    def __init__(
        self,
        module: Module,
        gpu: Gpu,
        checked: bool,
        emulate: bool,
        source: Source | None = None,
        cubin: bytes | None = None,
    ) -> None:
        """Generates the CUDA C for `module`. If `source` is given, `module.outline` is enough."""
        if cubin is not None:
            self.cubin = cubin
        self.target = gpu
        self.source = source or emit_source(module, checked)
        self.on_device = not emulate and torch.cuda.is_available()
        self.argument_count = len(module.arguments)
        self._module = module
        self._checked = checked
        self._emulate = emulate
        self._shape_function: CudaShapeFunction | None = None
        if module.shape_constraints.sizes:
            self._shape_function = CudaShapeFunction(module, self.source)
        self._runner: Emulator | Device | None = None
        if emulate:
            if not self._shape_function:  # Otherwise each call checks its own needs.
                check_fits("the program", MemoryImage(module).bytes)
            self._runner = Emulator(module, self.source, checked)
        elif self.on_device:
            self._runner = Device(module, self.source, self.cubin, gpu.capability, checked)

    @cached_property
    def cubin(self) -> bytes:
        """Returns the kernels' machine code, from NVRTC or the disk cache. It needs no GPU."""
        if not self.source.launches:
            return b""
        arguments = self.source.text, self.source.launches[0].function, self.target.capability
        key = key_of(arguments, torch.__version__, torch.version.cuda)
        return fetch(key, lambda: nvrtc.compile_cubin(*arguments))

    @property
    def is_runnable(self) -> bool:
        return self._runner is not None

    def dump(self, stage: str, module: Module) -> str:
        return emit_source(module, self._checked).text

    def admit(self, *shapes: Shape) -> ConcreteCall | None:
        return self._shape_function.for_shapes(*shapes) if self._shape_function else None

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        call = self.admit(*shapes)
        arguments = (call.module if call else self._module).arguments
        return [slot.buffer.shape for slot in arguments[len(shapes) :]]

    def _require_runner(self) -> Emulator | Device:
        if self._runner is None:
            raise TargetError(
                "the program is for CUDA, and torch sees no GPU; "
                "compile with emulate=True or target='cpu' to run it here"
            )
        return self._runner

    def run(self, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        runner = self._require_runner()
        return runner.run(inputs, into, self.admit(*[tuple(x.shape) for x in inputs]))

    def new_stream(self, queues: int) -> Push:
        assert self._shape_function
        return with_queues(self._shape_function, self._require_runner().run, queues)

    def watch_kernels(self, module: Module, inputs: Sequence[Any], watch: KernelWatcher) -> None:
        self._require_runner().run(inputs, (), self.admit(*[x.shape for x in inputs]), watch)

    def time_kernels(self, inputs: Sequence[Any]) -> tuple[list[float], float]:
        if not isinstance(self._runner, Device):
            raise TargetError("timing CUDA kernels needs a GPU, and a program that is not emulated")
        return self._runner.time_kernels(inputs, self.admit(*[x.shape for x in inputs]))
