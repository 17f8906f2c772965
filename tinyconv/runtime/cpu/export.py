"""Writes a program as an object file and a C header, which need nothing of Python or LLVM.

The object file holds the program's module, the native runtime, the public functions of
`codegen/llvm/c_library`, and the weights at their own size, with the plan and the code that prepack
them. The JIT links those parts as separate objects. Here they are compiled as one, so that no
linker is needed to make the one file.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from tinyconv.codegen.llvm.c_library import (
    PLACEHOLDER,
    LibrarySpec,
    StoredWeights,
    StreamAdvance,
    emit_functions,
    emit_header,
)
from tinyconv.codegen.llvm.families import family_of
from tinyconv.codegen.llvm.module import emit_module
from tinyconv.codegen.llvm.prepack import emit_prepack
from tinyconv.errors import GraphError, LimitError
from tinyconv.files import replace_files
from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.module import Module
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.jit import object_code
from tinyconv.runtime.cpu.prepacking import Prepacking
from tinyconv.runtime.cpu.runtime_code import runtime_source
from tinyconv.runtime.cpu.weights import plan_prepacking

MOST_WEIGHT_BYTES = 1_900_000_000  # Code reaches its data by 32-bit offsets.
IDENTIFIER = "[A-Za-z][A-Za-z0-9_]*"
# With `_create` or `_run` appended, each of these would clash with a symbol of libc's or ours.
TAKEN_NAMES = ("pthread", "timer", "tinyconv", "tinyconv_pool")


def _dots_used(module: Module) -> set[str]:
    """Returns the names of the dot-product instructions that the module's kernels use."""
    return {plan.dot.name for kernel in module.kernels for plan in kernel.plans if plan.dot}


def _joined(*modules: str) -> str:
    """Joins modules of LLVM IR, in which only the functions of the header stay visible.

    That lets several networks be linked into one program.
    """
    text = "\n".join(modules)
    text = re.sub(r"^define (external )?(?=\w+ @tinyconv_)", "define internal ", text, flags=re.M)
    text = re.sub(r"^(@tinyconv_\w+ = )(?=constant)", r"\1internal ", text, flags=re.M)
    # LLVM refuses a second declaration of a function.
    declarations = dict.fromkeys(re.findall(r"^declare .*\n", text, flags=re.M))
    return re.sub(r"^declare .*\n", "", text, flags=re.M) + "".join(declarations)


def _layout_of(prepacking: Prepacking) -> StoredWeights:
    """Puts the plan and the sources one after another, each on a cache line, after the marker."""
    sizes = [len(PLACEHOLDER), *(array.nbytes for array in (prepacking.plan, *prepacking.sources))]
    *offsets, end = accumulate(ceil_div(size, CACHE_LINE) * CACHE_LINE for size in sizes)
    return StoredWeights(offsets, end, prepacking.scratch_bytes)


def _object_file(spec: LibrarySpec, prepacking: Prepacking) -> bytearray:
    """Compiles the library, and writes its weights into the object code."""
    parts = emit_module(spec.module, spec.cpu), emit_prepack(prepacking.operations)
    text = _joined(*parts, runtime_source(spec.cpu)) + emit_functions(spec)
    code = bytearray(object_code(text, spec.cpu))
    stored = np.frombuffer(code, np.uint8, spec.stored.bytes, code.index(PLACEHOLDER))
    for offset, array in zip(
        spec.stored.offsets, (prepacking.plan, *prepacking.sources), strict=True
    ):
        stored[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
    return code


def export(
    module: Module,
    cpu: Cpu,
    folder: Path,
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    advance: StreamAdvance | None = None,
) -> tuple[Path, Path]:
    """Writes NAME.o and NAME.h into `folder`, both or neither, and returns their paths.

    `inputs` and `outputs` are the user's names for the arguments. `advance` makes it a stream.
    """
    is_identifier = isinstance(name, str) and re.fullmatch(IDENTIFIER, name)
    if not is_identifier or name in TAKEN_NAMES:
        raise GraphError(f"name is {name!r}; give a C identifier of your own, such as 'model'")
    prepacking = plan_prepacking(module)
    stored = _layout_of(prepacking)
    if stored.bytes > MOST_WEIGHT_BYTES:
        raise LimitError(
            f"the weights take {stored.bytes:,} bytes, and an object file can hold "
            f"{MOST_WEIGHT_BYTES:,}; split the model"
        )
    cpu = family_of(cpu.triple).for_export(cpu, _dots_used(module))
    spec = LibrarySpec(module, cpu, name, inputs, outputs, advance, stored)
    object_path, header_path = folder / f"{name}.o", folder / f"{name}.h"
    folder.mkdir(parents=True, exist_ok=True)
    replace_files({object_path: _object_file(spec, prepacking), header_path: emit_header(spec)})
    return object_path, header_path
