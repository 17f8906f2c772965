"""What a `Program` uses for `target="cuda"`."""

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
from tinyconv.ir.loops import Module
from tinyconv.ir.precision import decoded
from tinyconv.ir.target import GPUS, Gpu
from tinyconv.ir.types import Shape
from tinyconv.runtime.backend import Push
from tinyconv.runtime.cuda import nvrtc
from tinyconv.runtime.cuda.device import Device
from tinyconv.runtime.cuda.emulator import Emulator
from tinyconv.runtime.cuda.sizes import Fitted, Fitter, with_queues
from tinyconv.runtime.memory import Image
from tinyconv.runtime.quotas import check_fits

WITHOUT_A_DEVICE = 90


def resolve_gpu(arch: object) -> Gpu:
    """The current device, or the flagship of the generation that `arch` names."""
    present = torch.cuda.get_device_properties() if torch.cuda.is_available() else None
    own = present and 10 * present.major + present.minor
    if arch is None:
        capability = own or WITHOUT_A_DEVICE
    elif named := re.fullmatch(r"(?:sm|compute)?[_-]?(\d\d?)\.?(\d)a?", str(arch).strip().lower()):
        capability = int(named[1] + named[2])
    else:
        capability = 0
    if not any(known // 10 == capability // 10 for known in GPUS) and capability != own:
        examples = ", ".join(f"'sm_{known}'" for known in GPUS)
        raise TargetError(f"arch is {arch!r}; for 'cuda', give one such as {examples}")
    nearest = GPUS[min(GPUS, key=lambda known: abs(known - capability))]
    processors = present.multi_processor_count if present and capability == own else None
    return replace(nearest, capability=capability, processors=processors or nearest.processors)


class CudaBackend:
    stages: tuple[str, ...] = ("cuda",)

    def __init__(
        self, module: Module, gpu: Gpu, checked: bool, emulate: bool, source: Source | None = None
    ) -> None:
        """With its `source`, the module's outline is enough."""
        self.gpu, self.source = gpu, source or emit_source(module, checked)
        self._module, self._checked, self._emulate = module, checked, emulate
        self.on_device = not emulate and torch.cuda.is_available()
        self._runner: Emulator | Device | None = None
        self._fitter = Fitter(module, self.source) if module.shape_constraints.sizes else None
        if emulate:
            check_fits("the program", 0 if self._fitter else Image(module).bytes)
            self._runner = Emulator(module, self.source, checked)
        elif self.on_device:
            self._runner = Device(module, self.source, self.cubin, gpu.capability, checked)

    @cached_property
    def cubin(self) -> bytes:
        """The kernels as NVRTC compiles them, which needs no GPU."""
        if not self.source.launches:
            return b""
        first = self.source.launches[0].function
        job = self.source.text, first, self.gpu.capability
        key = key_of(job, torch.__version__, torch.version.cuda)
        return fetch(key, lambda: nvrtc.compile_cubin(*job))

    @property
    def is_runnable(self) -> bool:
        return self._runner is not None

    def dump(self, stage: str, module: Module) -> str:
        return emit_source(module, self._checked).text

    def admit(self, *shapes: Shape) -> Fitted | None:
        return self._fitter.for_shapes(*shapes) if self._fitter else None

    def _working(self) -> Emulator | Device:
        if self._runner is None:
            raise TargetError(
                "the program is for CUDA, and torch sees no GPU; "
                "compile with emulate=True or target='cpu' to run it here"
            )
        return self._runner

    def run(self, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        return self._working().run(inputs, into, self.admit(*[tuple(x.shape) for x in inputs]))

    def new_stream(self, queues: int) -> Push:
        assert self._fitter
        return with_queues(self._fitter, self._working().run, queues)

    def kernel_results(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Runs a copy of the program in which every kernel's result is an output."""
        slots, count = dict(self._module.slots), len(self._module.arguments)
        inner = [name for name, slot in slots.items() if slot.space == "arena"]
        for position, name in enumerate(inner, count):
            slots[name] = replace(slots[name], space="argument", position=position)
        exposed = replace(self._module, slots=slots)
        results = CudaBackend(exposed, self.gpu, self._checked, self._emulate, self.source).run(
            inputs
        )

        def value(name: str) -> Any:
            cells, narrow = results[slots[name].position - len(inputs)], slots[name].buffer.storage
            return decoded(cells, narrow) if narrow else cells

        return {name: value(name) for call in exposed.calls for name in call.results}

    def time_kernels(self, inputs: Sequence[Any]) -> tuple[list[float], float]:
        if not isinstance(self._runner, Device):
            raise TargetError("timing CUDA kernels needs a GPU, and a program that is not emulated")
        return self._runner.time_kernels(inputs, self.admit(*[x.shape for x in inputs]))
