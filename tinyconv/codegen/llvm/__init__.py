"""The loop IR as LLVM IR text."""

from tinyconv.codegen.llvm.module import ENTRY, STATUS_BYTES, STEP, emit_alone, emit_module

__all__ = ["ENTRY", "STATUS_BYTES", "STEP", "emit_alone", "emit_module"]
