"""A program as a library for C: four functions around its entry point, and their header."""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.codegen.llvm import open_library, queues
from tinyconv.codegen.llvm.families import family_of
from tinyconv.codegen.llvm.module import ENTRY
from tinyconv.codegen.llvm.open_library import Parts, Steps
from tinyconv.ir.dtypes import FORMATS, HALVES
from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.loops import BAD_INDEX, For, Module, walk
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.target import MOST_THREADS, Cpu

# The weights start with this until the object file exists. As IR text they would take minutes.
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

FUNCTIONS = """\
; A context is a pool, and then an arena or, with open sizes, a record that starts with its workers.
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
{start}  ret ptr %context
fail:
  ret ptr null
}}

define void @{name}_destroy(ptr %context) {oldest} {{
entry:
  %missing = icmp eq ptr %context, null
  br i1 %missing, label %done, label %stop
stop:
  call void @tinyconv_pool_stop(ptr %context)
{stop}  call void @free(ptr %context)
  br label %done
done:
  ret void
}}
"""

RUN = """\
define {result} @{name}_run(ptr %context{parameters}) {{
{start}  %arguments = alloca [{count} x ptr]
{stores}
  %arena = getelementptr i8, ptr %context, i64 {pool_bytes}
  call void @{entry}(ptr %arguments, ptr @weights, ptr %arena, ptr %context, ptr {status})
{finish}
}}
"""

# Where an input gives indices, a call gives its status word.
CHECKING = {
    "result": "i32",
    "status": "%status",
    "start": "  %status = alloca [2 x i64]\n  store [2 x i64] zeroinitializer, ptr %status\n",
    "finish": "  %word = load i64, ptr %status\n  %code = trunc i64 %word to i32\n  ret i32 %code",
}
UNCHECKED = {"result": "void", "status": "null", "start": "", "finish": "  ret void"}

BAD_INDEX_HEADER = """\
/* What a call gives if an index is out of range. Its outputs then hold nothing of use. */
#define {macro}_BAD_INDEX ({code})

"""

RUN_HEADER = """\
/* An output must not overlap any other array. */
{result} {name}_run({name}_context *context{parameters});
"""

HEADER = """\
/* A network compiled by tinyconv, for {triple} with the features of {model}.
 * Link with: {name}.o -lm -pthread */
#ifndef {macro}_H
#define {macro}_H

{includes}/* Each array is dense and row-major{counted}. */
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

{run}
/* Stops the threads and frees the memory. NULL is ignored. */
void {name}_destroy({name}_context *context);

#ifdef __cplusplus
}}
#endif
#endif
"""


def emit_functions(
    module: Module, cpu: Cpu, name: str, pool_bytes: int, outputs: int, steps: Steps = None
) -> str:
    """They join the text of the module and of the pool. `name` must be an identifier."""
    numbers = range(len(module.arguments))
    statements = (statement for kernel in module.kernels for statement in walk(kernel.body))
    shared = {
        "name": name,
        "oldest": family_of(cpu.triple).baseline_attributes,
        "entry": ENTRY,
        "line": CACHE_LINE,
        "pool_bytes": pool_bytes,
        "count": len(numbers) + 2,
        "parameters": "".join(f", ptr %array{n}" for n in numbers),
        "stores": "\n".join(
            f"  %cell{n} = getelementptr ptr, ptr %arguments, i64 {n}\n"
            f"  store ptr %array{n}, ptr %cell{n}"
            for n in numbers
        ),
    }
    checking = CHECKING if module.checks_indices else UNCHECKED
    if module.shape_constraints.sizes:
        own = open_library.emit_parts(module, outputs, steps, shared | checking)
    else:
        worker_bytes = max((kernel.worker_bytes for kernel in module.kernels), default=0)
        own = Parts(RUN.format(**shared, **checking), "", "", module.arena_bytes(0), worker_bytes)
    weights = WEIGHTS.format(
        placeholder=PLACEHOLDER.decode(),
        marked=len(PLACEHOLDER),
        rest=max(module.weight_bytes - len(PLACEHOLDER), 0),
        line=CACHE_LINE,
    )
    functions = FUNCTIONS.format(
        **shared,
        **own._asdict(),
        threads=cpu.threads,
        most_threads=MOST_THREADS,
        parallel=int(any(isinstance(s, For) and s.kind == "parallel" for s in statements)),
        fixed_bytes=pool_bytes + own.context_bytes,
    )
    declared = (
        text for text in DECLARATIONS if not (module.queues and text in queues.DECLARATIONS)
    )
    return "\n".join(
        [
            family_of(cpu.triple).emit_support_test(cpu, f"{name}_supported"),
            weights,
            *declared,
            functions,
            own.run,
        ]
    )


def _string(text: str) -> str:
    """A C literal in which anything that could end it, or start a comment, is a number."""
    codes = text.encode(errors="backslashreplace")
    plain = (
        chr(c) if (chr(c).isalnum() and c < 128) or c in b"_.- +()," else f"\\{c:03o}"
        for c in codes
    )
    return f'"{"".join(plain)}"'


def emit_header(
    module: Module,
    cpu: Cpu,
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    steps: Steps = None,
) -> str:
    """`inputs` and `outputs` are the user's names for the arguments."""
    titles = [f"input{n}" for n in range(len(inputs))] + [f"output{n}" for n in range(len(outputs))]
    ports, parameters = [], ""
    for title, text, slot in zip(titles, [*inputs, *outputs], module.arguments, strict=True):
        buffer, define = slot.buffer, f"#define {name.upper()}_{title.upper()}"
        ports.append(f"{define}_NAME {_string(text)}\n{define}_RANK {len(buffer.shape)}\n")
        if not is_dynamic(*buffer.shape):
            sizes = ", ".join(map(str, buffer.shape))
            ports[-1] += f"{define}_SHAPE {{{sizes}}}\n{define}_SIZE {buffer.size}\n"
        elif not steps or title.startswith("in"):
            ports[-1] += f"{define}_FORM {_string(' x '.join(map(str, buffer.shape)))}\n"
        if buffer.dtype in HALVES:
            ports[-1] += f"/* {title} holds the bits of {buffer.dtype} numbers. */\n"
        cell = "uint16_t" if buffer.dtype in HALVES else FORMATS[buffer.dtype].spelled
        parameters += f", {'const ' * title.startswith('in')}{cell} *{title}"
    run = RUN_HEADER.format(
        name=name, parameters=parameters, result="int" if module.checks_indices else "void"
    )
    if has_sizes := bool(module.shape_constraints.sizes):
        run = open_library.emit_header(module, name, len(outputs), parameters, steps)
    return HEADER.format(
        run=BAD_INDEX_HEADER.format(macro=name.upper(), code=BAD_INDEX) * module.checks_indices
        + run,
        includes="#include <stdbool.h>\n#include <stdint.h>\n\n",
        counted=", with SIZE elements" + " if its shape is fixed" * has_sizes,
        name=name,
        macro=name.upper(),
        triple=cpu.triple,
        model=cpu.model,
        threads=cpu.threads,
        most_threads=MOST_THREADS,
        ports="\n".join(ports),
    )
