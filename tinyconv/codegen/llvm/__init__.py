"""The loop IR as LLVM IR text."""

from tinyconv.codegen.llvm.kernel import CANCELLED
from tinyconv.codegen.llvm.module import ENTRY, STATUS_BYTES, STEP, emit_alone, emit_module

__all__ = ["CANCELLED", "ENTRY", "STATUS_BYTES", "STEP", "emit_alone", "emit_module"]
