"""Makes a back end from a module of the loop IR."""

from __future__ import annotations

from tinyconv.ir.evaluate import Array
from tinyconv.ir.module import Module
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.artefact import Artefact, MachineCode
from tinyconv.runtime.cpu.backend import CpuBackend
from tinyconv.runtime.cpu.executable import Executable
from tinyconv.runtime.cpu.host import is_runnable
from tinyconv.runtime.cpu.object_compiler import ObjectCompiler
from tinyconv.runtime.cpu.weights import stored_weights


def backend_of(
    module: Module, cpu: Cpu, checked: bool, code: MachineCode | None = None
) -> CpuBackend:
    """Compiles and loads a module. If `code` is given, `module.outline` is enough."""
    if not is_runnable(cpu):
        return CpuBackend(cpu, checked, None)
    code = code or ObjectCompiler(cpu, checked).finish(module)

    def prepack() -> Array:
        return Artefact(code, stored_weights(module, cpu)).prepacked(cpu.threads)

    return CpuBackend(cpu, checked, Executable(code, prepack, cpu.threads))
