"""Gathers the LLVM IR that an exported library adds to a program's module and the runtime."""

from __future__ import annotations

from tinyconv.codegen.llvm.c_library.context import emit_create_and_destroy
from tinyconv.codegen.llvm.c_library.run import emit_run
from tinyconv.codegen.llvm.c_library.spec import LibrarySpec
from tinyconv.codegen.llvm.c_library.weights import emit_weights
from tinyconv.codegen.llvm.families import family_of


def emit_functions(spec: LibrarySpec) -> str:
    """Returns the LLVM IR of the weights and of all public functions."""
    support_test = family_of(spec.cpu.triple).emit_support_test(spec.cpu, f"{spec.name}_supported")
    parts = support_test, emit_weights(spec), emit_create_and_destroy(spec), emit_run(spec)
    return "\n".join(parts)
