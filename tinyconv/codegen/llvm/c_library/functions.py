"""Emits an exported library's weights, `NAME_create` and `NAME_destroy`, and gathers the rest.

A context is one allocation. It starts with a thread pool, and `run.py` lays out what follows.
"""

from __future__ import annotations

from tinyconv.codegen.llvm import queues
from tinyconv.codegen.llvm.c_library.run import emit_run
from tinyconv.codegen.llvm.c_library.spec import LibrarySpec
from tinyconv.codegen.llvm.families import family_of
from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.loops import For, walk
from tinyconv.ir.module import Module
from tinyconv.ir.target import MOST_THREADS

# As IR text, the weights would take minutes to compile. So their array starts with this marker, by
# which the exporter finds it in the object file and writes them in.
PLACEHOLDER = b"tinyconv: the weights will start at this very byte"

WEIGHTS = """\
; LLVM must neither fold these stand-in values into the code nor drop them.
@weights = internal externally_initialized constant <{{ [{marked} x i8], [{rest} x i8] }}>
    <{{ [{marked} x i8] c"{placeholder}", [{rest} x i8] zeroinitializer }}>, align {line}
@llvm.compiler.used = appending global [1 x ptr] [ptr @weights], section "llvm.metadata"
"""

DECLARATIONS = (
    "declare ptr @aligned_alloc(i64, i64)",
    "declare ptr @memset(ptr, i32, i64)",
    "declare void @free(ptr)",
)

# These two run even on a processor that is not supported, so they get the baseline's attributes.
CREATE_AND_DESTROY = """\
define ptr @{name}_create(i32 %threads) {baseline} {{
entry:
  %supported = call i32 @{name}_supported()
  %is_supported = icmp ne i32 %supported, 0
  %in_range = icmp ule i32 %threads, {most_threads}
  %valid = and i1 %is_supported, %in_range
  br i1 %valid, label %allocate, label %fail
allocate:
  %default = icmp eq i32 %threads, 0
  %wide = zext i32 %threads to i64
  %chosen = select i1 %default, i64 {planned_threads}, i64 %wide
  %workers = select i1 {is_parallel}, i64 %chosen, i64 1
  %scratch = mul i64 %workers, {worker_bytes}
  %size = add i64 %scratch, {fixed_bytes}
  %context = call ptr @aligned_alloc(i64 {line}, i64 %size)
  %missing = icmp eq ptr %context, null
  br i1 %missing, label %fail, label %start
start:
  call ptr @memset(ptr %context, i32 0, i64 %size)
  call void @tinyconv_pool_start(ptr %context, i64 %workers)
{on_create}  ret ptr %context
fail:
  ret ptr null
}}

define void @{name}_destroy(ptr %context) {baseline} {{
entry:
  %missing = icmp eq ptr %context, null
  br i1 %missing, label %done, label %stop
stop:
  call void @tinyconv_pool_stop(ptr %context)
{on_destroy}  call void @free(ptr %context)
  br label %done
done:
  ret void
}}
"""


def _has_parallel_loop(module: Module) -> bool:
    statements = (statement for kernel in module.kernels for statement in walk(kernel.body))
    return any(isinstance(loop, For) and loop.kind == "parallel" for loop in statements)


def emit_functions(spec: LibrarySpec, pool_bytes: int) -> str:
    """Returns the LLVM IR of all public functions, to append to that of the module and the pool.

    `pool_bytes` is the room that the largest pool takes at the start of a context.
    """
    module, family = spec.module, family_of(spec.cpu.triple)
    support_test = family.emit_support_test(spec.cpu, f"{spec.name}_supported")
    weights = WEIGHTS.format(
        placeholder=PLACEHOLDER.decode(),
        marked=len(PLACEHOLDER),
        rest=max(module.weight_bytes - len(PLACEHOLDER), 0),
        line=CACHE_LINE,
    )
    run = emit_run(spec, pool_bytes)
    create_and_destroy = CREATE_AND_DESTROY.format(
        name=spec.name,
        baseline=family.baseline_attributes,
        line=CACHE_LINE,
        planned_threads=spec.cpu.threads,
        most_threads=MOST_THREADS,
        is_parallel=int(_has_parallel_loop(module)),
        fixed_bytes=pool_bytes + run.context_bytes,
        worker_bytes=run.worker_bytes,
        on_create=run.on_create,
        on_destroy=run.on_destroy,
    )
    # LLVM refuses a second declaration of a function.
    already_declared = queues.DECLARATIONS if module.queues else ()
    declarations = [text for text in DECLARATIONS if text not in already_declared]
    return "\n".join([support_test, weights, *declarations, create_and_destroy, run.functions])
