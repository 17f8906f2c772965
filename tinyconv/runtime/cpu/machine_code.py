"""LLVM IR to machine code. Run as a script, it is a helper: so it imports only llvmlite.

A helper reads names of jobs up to an empty line. Whoever renames a job's file first compiles it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


@cache
def _machine(triple: str, model: str, features: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(
        model, features, opt=2, reloc="pic", codemodel="small"
    )


@contextmanager
def optimized(text: str, *processor: str) -> Iterator[tuple[Any, Any]]:
    """A target machine and a module. Loops come vectorised, unrolled and hoisted, so LLVM's usual
    passes would double the time and gain nothing.
    """
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(*processor)
        module.triple, module.data_layout = processor[0], str(machine.target_data)
        module.verify()
        with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)) as builder:
            manager = llvm.create_new_module_pass_manager()
            manager.add_sroa_pass()  # puts register buffers in registers
            manager.run(module, builder)
            NewPassManager._dispose(manager)  # its own `close` finds an empty `_dispose`, and leaks
            manager.detach()
        yield machine, module


def claim(job: Path) -> Path | None:
    """The job under a name of this process's own, unless another has taken it."""
    with suppress(FileNotFoundError):
        return job.rename(job.with_suffix(f".{os.getpid()}"))
    return None


if __name__ == "__main__":
    while name := sys.stdin.readline().strip():
        if own := claim(job := Path(sys.argv[1], name)):
            with optimized(own.read_text(encoding="utf-8"), *sys.argv[2:]) as (machine, module):
                own.write_bytes(machine.emit_object(module))
            own.rename(job.with_suffix(".o"))
