"""The C interface of an exported program: LLVM IR for its public functions, and their header.

    NAME_supported()                            can this processor run the code?
    NAME_create(threads), NAME_destroy(context) a thread pool and working memory
    NAME_run(context, inputs..., outputs...)    one call

Dynamic sizes add `NAME_shapes`. A stream has `NAME_push` in the place of `NAME_run`, and
`NAME_reset`. They only wrap the native runtime, with which `runtime/cpu/export.py` compiles them.
"""

from tinyconv.codegen.llvm.c_library.functions import emit_functions
from tinyconv.codegen.llvm.c_library.header import emit_header
from tinyconv.codegen.llvm.c_library.spec import LibrarySpec, StoredWeights, StreamAdvance
from tinyconv.codegen.llvm.c_library.weights import PLACEHOLDER

__all__ = [
    "PLACEHOLDER",
    "LibrarySpec",
    "StoredWeights",
    "StreamAdvance",
    "emit_functions",
    "emit_header",
]
