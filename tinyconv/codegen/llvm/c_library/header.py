"""Writes the C header of an exported library: macros that describe each array, and prototypes."""

from __future__ import annotations

from tinyconv.codegen.llvm.c_library.spec import LibrarySpec
from tinyconv.codegen.llvm.interface import MISFIT, TOO_LARGE
from tinyconv.ir.dtypes import FORMATS, HALVES
from tinyconv.ir.expr import Buffer
from tinyconv.ir.module import BAD_INDEX
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.target import MOST_THREADS

HEADER = """\
/* A network compiled by tinyconv, for {triple} with the features of {model}.
 * Link with: {name}.o -lm -pthread */
#ifndef {macro}_H
#define {macro}_H

#include <stdbool.h>
#include <stdint.h>

/* Each array is dense and row-major, with SIZE elements{if_static}. */
{arrays}
#ifdef __cplusplus
extern "C" {{
#endif

/* Working memory and threads for one call at a time. Calls that overlap need one each. */
typedef struct {name}_context {name}_context;

/* Tells whether this processor has the features that the code needs. */
int {name}_supported(void);

/* 0 threads means the {threads} that the code was planned for. Contexts share their packed weights,
 * so creating one is quick while another exists.
 * Returns NULL if the processor is not supported, if memory runs out,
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

BAD_INDEX_MACRO = """\
/* A call returns this if an index is out of range. Its outputs then hold nothing of use. */
#define {macro}_BAD_INDEX ({code})

"""

STATIC_RUN = """\
/* An output must not overlap any other array. */
{result} {name}_run({name}_context *context{arrays});
"""

SIZE_ERRORS = """\
/* A function that takes sizes or arrays returns 0, or one of these. No output is then of use. */
#define {macro}_MISFIT ({misfit}) /* the network does not take these sizes, or one from the data */
#define {macro}_TOO_LARGE ({too_large}) /* memory has run out */

"""

LATE_OUTPUTS = """\
/* An output whose size depends on the data has two parameters. A call sets the first to its
 * elements, which the context keeps until the next call, and writes RANK numbers to the second. */

"""

DYNAMIC_RUN = """\
/* Writes the shape that each output has for these sizes, unless the data decides: RANK numbers. */
int {name}_shapes(const {name}_context *context{sizes}{shapes});

/* An output must not overlap any other array. The context's memory grows as it must. */
int {run}({name}_context *context{sizes}{arrays});
"""

STREAM = """\
/* A context is one stream. A push takes a chunk, and gives all the output that later input can no
 * longer change. With `last`, the chunk ends the signal, and may be empty; the push gives the rest,
 * and the next starts a new signal. Sizes other than the chunk's length must stay as they began. */

/* Drops the signal so far. */
void {name}_reset({name}_context *context);

"""


def _c_string(text: str) -> str:
    """Returns a C string literal, with an octal escape for all that could end it or a comment."""
    pieces = []
    for byte in text.encode(errors="backslashreplace"):
        is_safe = bytes([byte]).isalnum() or byte in b"_.- +(),"
        pieces.append(chr(byte) if is_safe else f"\\{byte:03o}")
    return f'"{"".join(pieces)}"'


def _array_macros(spec: LibrarySpec, parameter: str, user_name: str, buffer: Buffer) -> str:
    """Returns the macros that describe the array for a parameter such as "input0"."""
    define = f"#define {spec.name.upper()}_{parameter.upper()}"
    lines = [f"{define}_NAME {_c_string(user_name)}", f"{define}_RANK {len(buffer.shape)}"]
    sizes = [str(size) for size in buffer.shape]
    if not is_dynamic(*buffer.shape):
        lines += [f"{define}_SHAPE {{{', '.join(sizes)}}}", f"{define}_SIZE {buffer.size}"]
    elif parameter.startswith("input") or not spec.is_stream:
        # The shape of a stream's output depends on its position, which the caller does not see.
        lines.append(f"{define}_FORM {_c_string(' x '.join(sizes))}")
    if buffer.dtype in HALVES:
        lines.append(f"/* {parameter} holds the bits of {buffer.dtype} numbers. */")
    return "\n".join(lines) + "\n"


def _size_parameters(spec: LibrarySpec) -> str:
    """Declares the parameters for dynamic sizes, each after a comma."""
    text = ""
    for place, symbol in enumerate(spec.size_parameters):
        is_c_name = symbol.name.isascii() and symbol.name.isidentifier()
        text += f", int64_t size_{symbol.name if is_c_name else place}"
    return f"{text}, int last" if spec.is_stream else text


def _run_prototypes(spec: LibrarySpec, arrays: str) -> str:
    """Declares the functions of `run.py`. `arrays` declares the array parameters."""
    name, macro, text = spec.name, spec.name.upper(), ""
    if spec.module.checks_indices:
        text += BAD_INDEX_MACRO.format(macro=macro, code=BAD_INDEX)
    if spec.has_dynamic_sizes or not spec.module.is_straight:
        text += SIZE_ERRORS.format(macro=macro, misfit=MISFIT, too_large=TOO_LARGE)
    allocated = [number for number, block in enumerate(spec.output_blocks) if block is None]
    if len(allocated) < len(spec.outputs):
        text += LATE_OUTPUTS
    if not spec.has_dynamic_sizes:
        result = "int" if spec.can_fail else "void"
        return text + STATIC_RUN.format(name=name, arrays=arrays, result=result)
    if spec.is_stream:
        text += STREAM.format(name=name)
    return text + DYNAMIC_RUN.format(
        name=name,
        run=spec.run_symbol,
        sizes=_size_parameters(spec),
        shapes="".join(f", int64_t *output{n}_shape" for n in allocated),
        arrays=arrays,
    )


def emit_header(spec: LibrarySpec) -> str:
    """Returns the text of NAME.h."""
    user_names = {f"input{n}": name for n, name in enumerate(spec.inputs)}
    user_names |= {f"output{n}": name for n, name in enumerate(spec.outputs)}
    macros, arrays = [], ""
    for parameter, slot in zip(user_names, spec.module.arguments, strict=True):
        macros.append(_array_macros(spec, parameter, user_names[parameter], slot.buffer))
        dtype = slot.buffer.dtype
        element = "uint16_t" if dtype in HALVES else FORMATS[dtype].c_name
        qualifier = "const " if parameter.startswith("input") else ""
        if slot.block is None:
            arrays += f", {qualifier}{element} *{parameter}"
        else:
            arrays += f", const {element} **{parameter}, int64_t *{parameter}_shape"
    return HEADER.format(
        name=spec.name,
        macro=spec.name.upper(),
        triple=spec.cpu.triple,
        model=spec.cpu.model,
        threads=spec.cpu.threads,
        most_threads=MOST_THREADS,
        if_static=" if its shape is static"
        if spec.has_dynamic_sizes or spec.module.late_sizes
        else "",
        arrays="\n".join(macros),
        run=_run_prototypes(spec, arrays),
    )
