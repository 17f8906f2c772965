"""A program as a library for C: four functions around its entry point, and their header."""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.codegen.llvm.features import emit_supported, oldest_attributes
from tinyconv.codegen.llvm.module import ENTRY
from tinyconv.ir.dtypes import FORMATS
from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.loops import For, Module, walk
from tinyconv.ir.target import MOST_THREADS, Cpu

# The weights start with this until the object file exists. As IR text they would take minutes.
PLACEHOLDER = b"tinyconv: the weights will start at this very byte"

FUNCTIONS = """\
; LLVM must neither fold these stand-in values into the code nor drop them.
@weights = internal externally_initialized constant <{{ [{marked} x i8], [{rest} x i8] }}>
    <{{ [{marked} x i8] c"{placeholder}", [{rest} x i8] zeroinitializer }}>, align {line}
@llvm.compiler.used = appending global [1 x ptr] [ptr @weights], section "llvm.metadata"

declare ptr @aligned_alloc(i64, i64)
declare ptr @memset(ptr, i32, i64)
declare void @free(ptr)

; A context is an arena, after a pool.
define ptr @{name}_create(i32 %asked) {oldest} {{
entry:
  %supported = call i32 @{name}_supported()
  %runs = icmp ne i32 %supported, 0
  %few = icmp ule i32 %asked, {most_threads}
  %valid = and i1 %runs, %few
  br i1 %valid, label %allocate, label %fail
allocate:
  %default = icmp eq i32 %asked, 0
  %wide = zext i32 %asked to i64
  %chosen = select i1 %default, i64 {threads}, i64 %wide
  %workers = select i1 {parallel}, i64 %chosen, i64 1
  %shares = mul i64 %workers, {worker_bytes}
  %size = add i64 %shares, {fixed_bytes}
  %context = call ptr @aligned_alloc(i64 {line}, i64 %size)
  %missing = icmp eq ptr %context, null
  br i1 %missing, label %fail, label %start
start:
  call ptr @memset(ptr %context, i32 0, i64 %size)
  call void @tinyconv_pool_start(ptr %context, i64 %workers)
  ret ptr %context
fail:
  ret ptr null
}}

define void @{name}_run(ptr %context{parameters}) {{
  %arguments = alloca [{count} x ptr]
{stores}
  %arena = getelementptr i8, ptr %context, i64 {pool_bytes}
  call void @{entry}(ptr %arguments, ptr @weights, ptr %arena, ptr %context, ptr null)
  ret void
}}

define void @{name}_destroy(ptr %context) {oldest} {{
entry:
  %missing = icmp eq ptr %context, null
  br i1 %missing, label %done, label %stop
stop:
  call void @tinyconv_pool_stop(ptr %context)
  call void @free(ptr %context)
  br label %done
done:
  ret void
}}
"""

HEADER = """\
/* A network compiled by tinyconv, for {triple} with the features of {model}.
 * Link with: {name}.o -lm -pthread */
#ifndef {macro}_H
#define {macro}_H

/* Each array is dense and row-major, with SIZE elements. */
{ports}
#ifdef __cplusplus
extern "C" {{
#endif

/* Working memory and threads for one call at a time. Calls that overlap need one each. */
typedef struct {name}_context {name}_context;

/* Whether this processor has the features that the code needs. */
int {name}_supported(void);

/* 0 threads means the {threads} that the code was planned for.
 * Gives NULL if the processor is not supported, if memory runs out,
 * or unless threads is from 0 to {most_threads}. */
{name}_context *{name}_create(int threads);

/* An output must not overlap any other array. */
void {name}_run({name}_context *context{parameters});

/* Stops the threads and frees the memory. NULL is ignored. */
void {name}_destroy({name}_context *context);

#ifdef __cplusplus
}}
#endif
#endif
"""


def emit_functions(module: Module, cpu: Cpu, name: str, pool_bytes: int) -> str:
    """They join the text of the module and of the pool. `name` must be an identifier."""
    numbers = range(len(module.arguments))
    statements = (statement for kernel in module.kernels for statement in walk(kernel.body))
    return emit_supported(cpu, f"{name}_supported") + FUNCTIONS.format(
        name=name,
        oldest=oldest_attributes(cpu),
        entry=ENTRY,
        placeholder=PLACEHOLDER.decode(),
        marked=len(PLACEHOLDER),
        rest=max(module.weight_bytes - len(PLACEHOLDER), 0),
        line=CACHE_LINE,
        threads=cpu.threads,
        most_threads=MOST_THREADS,
        parallel=int(any(isinstance(s, For) and s.kind == "parallel" for s in statements)),
        pool_bytes=pool_bytes,
        fixed_bytes=pool_bytes + module.arena_bytes(0),
        worker_bytes=max((kernel.worker_bytes for kernel in module.kernels), default=0),
        count=len(numbers),
        parameters="".join(f", ptr %array{n}" for n in numbers),
        stores="\n".join(
            f"  %cell{n} = getelementptr ptr, ptr %arguments, i64 {n}\n"
            f"  store ptr %array{n}, ptr %cell{n}"
            for n in numbers
        ),
    )


def _string(text: str) -> str:
    """A C literal in which anything that could end it, or start a comment, is a number."""
    codes = text.encode(errors="backslashreplace")
    plain = (
        chr(c) if (chr(c).isalnum() and c < 128) or c in b"_.- " else f"\\{c:03o}" for c in codes
    )
    return f'"{"".join(plain)}"'


def emit_header(
    module: Module, cpu: Cpu, name: str, inputs: Sequence[str], outputs: Sequence[str]
) -> str:
    """`inputs` and `outputs` are the user's names for the arguments."""
    titles = [f"input{n}" for n in range(len(inputs))] + [f"output{n}" for n in range(len(outputs))]
    ports, parameters = [], ""
    for title, text, slot in zip(titles, [*inputs, *outputs], module.arguments, strict=True):
        buffer, define = slot.buffer, f"#define {name.upper()}_{title.upper()}"
        ports.append(
            f"{define}_NAME {_string(text)}\n{define}_RANK {len(buffer.shape)}\n"
            f"{define}_SHAPE {{{', '.join(map(str, buffer.shape))}}}\n{define}_SIZE {buffer.size}\n"
        )
        parameters += (
            f", {'const ' * title.startswith('in')}{FORMATS[buffer.dtype].spelled} *{title}"
        )
    return HEADER.format(
        name=name,
        macro=name.upper(),
        triple=cpu.triple,
        model=cpu.model,
        threads=cpu.threads,
        most_threads=MOST_THREADS,
        ports="\n".join(ports),
        parameters=parameters,
    )
