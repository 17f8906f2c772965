"""Writes a program as an object file and a C header, which need nothing of Python or LLVM.

The object file holds the program's module, the thread pool, the public functions of
`codegen/llvm/c_library`, and the prepacked weights.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tinyconv.codegen.llvm import emit_module
from tinyconv.codegen.llvm.c_library import (
    PLACEHOLDER,
    LibrarySpec,
    StreamAdvance,
    emit_functions,
    emit_header,
)
from tinyconv.codegen.llvm.families import family_of
from tinyconv.errors import GraphError, LimitError
from tinyconv.files import replace_files
from tinyconv.ir.module import Module
from tinyconv.ir.target import MOST_THREADS, Cpu
from tinyconv.runtime.cpu.jit import object_code
from tinyconv.runtime.cpu.pool import pool_bytes, pool_source
from tinyconv.runtime.cpu.weights import prepack_weights

MOST_WEIGHT_BYTES = 1_900_000_000  # Code reaches its data by 32-bit offsets.
IDENTIFIER = "[A-Za-z][A-Za-z0-9_]*"
# With `_create` or `_run` appended, each of these would clash with a symbol of libc's or ours.
TAKEN_NAMES = ("pthread", "timer", "tinyconv", "tinyconv_pool")


def _dots_used(module: Module) -> set[str]:
    """Returns the names of the dot-product instructions that the module's kernels use."""
    return {plan.dot.name for kernel in module.kernels for plan in kernel.plans if plan.dot}


def _object_file(spec: LibrarySpec) -> bytearray:
    """Compiles the library, and writes its weights into the object code."""
    module = spec.module
    cpu = family_of(spec.cpu.triple).for_export(spec.cpu, _dots_used(module))
    text = emit_module(module, cpu) + pool_source(cpu)
    # Only the functions of the header are visible, so that several networks can be linked together.
    text = re.sub(r"^define (external )?(?=\w+ @tiny)", "define internal ", text, flags=re.M)
    text += emit_functions(replace(spec, cpu=cpu), pool_bytes(MOST_THREADS))
    code = bytearray(object_code(text, cpu))
    if module.weight_bytes:
        weights = np.frombuffer(code, np.uint8, module.weight_bytes, code.index(PLACEHOLDER))
        weights[: len(PLACEHOLDER)] = 0
        prepack_weights(module, weights)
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
    if module.weight_bytes > MOST_WEIGHT_BYTES:
        raise LimitError(
            f"the weights take {module.weight_bytes:,} bytes, and an object file can hold "
            f"{MOST_WEIGHT_BYTES:,}; split the model, or compile with winograd=False"
        )
    spec = LibrarySpec(module, cpu, name, inputs, outputs, advance)
    object_path, header_path = folder / f"{name}.o", folder / f"{name}.h"
    folder.mkdir(parents=True, exist_ok=True)
    replace_files({object_path: _object_file(spec), header_path: emit_header(spec)})
    return object_path, header_path
