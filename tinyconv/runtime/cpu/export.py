"""Writes a program as an object file and a C header, which need nothing of Python or LLVM."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tinyconv.codegen.llvm import emit_module
from tinyconv.codegen.llvm.families import family_of
from tinyconv.codegen.llvm.library import PLACEHOLDER, emit_functions, emit_header
from tinyconv.codegen.llvm.open_library import Steps
from tinyconv.errors import GraphError, LimitError
from tinyconv.files import replace_files
from tinyconv.ir.loops import Module
from tinyconv.ir.target import MOST_THREADS, Cpu
from tinyconv.ir.tiling import Tiling
from tinyconv.runtime.cpu.jit import object_code
from tinyconv.runtime.cpu.pool import pool_bytes, pool_source
from tinyconv.runtime.cpu.weights import prepare_weights

MOST_WEIGHT_BYTES = 1_900_000_000  # code reaches its data with 32-bit offsets
IDENTIFIER = "[A-Za-z][A-Za-z0-9_]*"
TAKEN_NAMES = ("pthread", "timer", "tinyconv", "tinyconv_pool")  # with `_create` or `_run`


def _object_file(module: Module, cpu: Cpu, name: str, outputs: int, steps: Steps) -> bytearray:
    tilings = (plan.tiling for kernel in module.kernels for plan in kernel.plans)
    cpu = family_of(cpu.triple).for_export(
        cpu, {t.tile.dot.name for t in tilings if isinstance(t, Tiling) and t.tile.dot}
    )
    text = emit_module(module, cpu) + pool_source(cpu)
    # Only the functions of the header are visible, so that several networks can be linked together.
    text = re.sub(r"^define (external )?(?=\w+ @tiny)", "define internal ", text, flags=re.M)
    text += emit_functions(module, cpu, name, pool_bytes(MOST_THREADS), outputs, steps)
    code = bytearray(object_code(text, cpu))
    if module.weight_bytes:
        weights = np.frombuffer(code, np.uint8, module.weight_bytes, code.index(PLACEHOLDER))
        weights[: len(PLACEHOLDER)] = 0
        prepare_weights(module, weights)
    return code


def export(
    module: Module,
    cpu: Cpu,
    folder: Path,
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    steps: Steps = None,
) -> tuple[Path, Path]:
    if not (isinstance(name, str) and re.fullmatch(IDENTIFIER, name)) or name in TAKEN_NAMES:
        raise GraphError(f"name is {name!r}; give a C identifier of your own, such as 'model'")
    if module.weight_bytes > MOST_WEIGHT_BYTES:
        raise LimitError(
            f"the weights take {module.weight_bytes:,} bytes, and an object file can hold "
            f"{MOST_WEIGHT_BYTES:,}; split the model, or compile with winograd=False"
        )
    code, header = folder / f"{name}.o", folder / f"{name}.h"
    folder.mkdir(parents=True, exist_ok=True)
    replace_files(
        {
            code: _object_file(module, cpu, name, len(outputs), steps),
            header: emit_header(module, cpu, name, inputs, outputs, steps),
        }
    )
    return code, header
