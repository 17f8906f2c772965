"""Parses and optimises LLVM IR for a processor. Run as a script, it is a helper process:

    python machine_code.py TRIPLE MODEL FEATURES FOLDER

`object_compiler.py` starts those. They must start quickly, so this imports nothing of tinyconv.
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
def optimized(text: str, triple: str, model: str, features: str) -> Iterator[tuple[Any, Any]]:
    """Yields llvmlite's target machine, and the module of `text` ready for it to emit.

    Only SROA runs. Loops arrive vectorised, unrolled and hoisted, so LLVM's usual passes would
    double the time and gain nothing.
    """
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(triple, model, features)
        module.triple = triple
        module.data_layout = str(machine.target_data)
        module.verify()
        with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)) as builder:
            manager = llvm.create_new_module_pass_manager()
            manager.add_sroa_pass()  # This puts register buffers in registers.
            manager.run(module, builder)
            NewPassManager._dispose(
                manager
            )  # Its own `close` finds an empty `_dispose`, and leaks.
            manager.detach()
        yield machine, module


def claim(job: Path) -> Path | None:
    """Takes a job by renaming its file. Returns the new path, or None if another was first."""
    with suppress(FileNotFoundError):
        return job.rename(job.with_suffix(f".{os.getpid()}"))
    return None


def _serve(triple: str, model: str, features: str, folder: str) -> None:
    """Compiles each job that stdin names and this process can claim, up to an empty line."""
    while name := sys.stdin.readline().strip():
        job = Path(folder, name)
        if claimed := claim(job):
            text = claimed.read_text(encoding="utf-8")
            with optimized(text, triple, model, features) as (machine, module):
                claimed.write_bytes(machine.emit_object(module))
            claimed.rename(job.with_suffix(".o"))  # So NAME.o is never seen half written.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
