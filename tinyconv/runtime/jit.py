"""LLVM, through llvmlite: optimise IR text, and link it into this process."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from tinyconv.ir.target import Cpu

_library_numbers = count()


@dataclass(frozen=True)
class Library:
    """Linked code. It is unloaded when this object is dropped."""

    tracker: Any

    def address(self, symbol: str) -> int:
        return int(self.tracker[symbol])


@cache
def _machine(triple: str, model: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        model, features, opt=2, reloc="pic", codemodel="small"
    )


def _machine_for(cpu: Cpu) -> Any:
    return _machine(cpu.triple, cpu.model, cpu.features)


@cache
def _linker() -> Any:
    # The older linker maps code and constants separately, and aborts if they land 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


def optimize(text: str, cpu: Cpu) -> Any:
    """An LLVM module. The loop IR is already vectorised and unrolled, so LLVM only cleans up."""
    machine = _machine_for(cpu)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def assembly(module: Any, cpu: Cpu) -> str:
    return str(_machine_for(cpu).emit_assembly(module))


def link(module: Any, cpu: Cpu, *symbols: str) -> Library:
    code = _machine_for(cpu).emit_object(module)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return Library(builder.link(_linker(), f"tinyconv{next(_library_numbers)}"))
