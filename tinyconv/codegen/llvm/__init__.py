"""The loop IR as LLVM IR text."""

from tinyconv.codegen.llvm.module import ENTRY, STATUS_BYTES, STEP, emit_alone, emit_module
from tinyconv.codegen.llvm.tasks import CANCELLED

__all__ = ["CANCELLED", "ENTRY", "STATUS_BYTES", "STEP", "emit_alone", "emit_module"]
