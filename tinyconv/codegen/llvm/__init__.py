"""The CPU's code generator, which spells the loop IR as LLVM IR text.

Start at `module.py` for a whole program, or at `kernel.py` for one kernel's statements. `families`
has what differs between CPUs, and `c_library` wraps a program for export to C.
"""

from tinyconv.codegen.llvm.module import ENTRY, STATUS_BYTES, STEP, emit_kernel_module, emit_module
from tinyconv.codegen.llvm.tasks import CANCELLED

__all__ = ["CANCELLED", "ENTRY", "STATUS_BYTES", "STEP", "emit_kernel_module", "emit_module"]
