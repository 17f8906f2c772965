"""Makes an artefact and a back end from a module of the loop IR."""

from __future__ import annotations

from tinyconv.ir.module import Module
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.artefact import Artefact, MachineCode
from tinyconv.runtime.cpu.backend import CpuBackend
from tinyconv.runtime.cpu.executable import Executable
from tinyconv.runtime.cpu.host import is_runnable
from tinyconv.runtime.cpu.object_compiler import ObjectCompiler
from tinyconv.runtime.cpu.weights import stored_weights


def artefact_of(module: Module, code: MachineCode) -> Artefact:
    """Joins a module's code with its weights. `module.outline` is enough."""
    return Artefact(code, stored_weights(module, code.cpu))


def backend_of(
    module: Module, cpu: Cpu, checked: bool, code: MachineCode | None = None
) -> CpuBackend:
    """Compiles and loads a module. If `code` is given, `module.outline` is enough."""
    if not is_runnable(cpu):
        return CpuBackend(cpu, checked, None)
    code = code or ObjectCompiler(cpu, checked).finish(module)
    executable = Executable(
        code, lambda: artefact_of(module, code).prepacked(cpu.threads), cpu.threads
    )
    return CpuBackend(cpu, checked, executable)
