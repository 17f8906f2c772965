"""Emits a whole program as one LLVM module, with the symbols that `interface.py` lists."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tinyconv.codegen.llvm.interface import PROGRAM, STEP
from tinyconv.codegen.llvm.kernel import CONTEXT, emit_kernel
from tinyconv.codegen.llvm.shape_function import emit_shape_function, table_layout
from tinyconv.codegen.llvm.steps import emit_steps, numbered_steps
from tinyconv.codegen.llvm.unit import UNNAMED, Unit
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import Module
from tinyconv.ir.target import Cpu

# Checked code passes every address through this, and accesses the one that it returns.
BOUNDS_CHECK = """\
define internal ptr @check(ptr %address, i64 %offset, i64 %last, ptr %status, i64 %kernel) #0 {
  %above = icmp sge i64 %offset, 0
  %below = icmp sle i64 %offset, %last
  %inside = and i1 %above, %below
  br i1 %inside, label %pass, label %fail
pass:
  ret ptr %address
fail:
  store atomic i64 %kernel, ptr %status monotonic, align 8
  %spare = getelementptr i8, ptr %status, i64 64
  ret ptr %spare
}"""


def _emit_record(module: Module) -> str:
    """Emits `tinyconv_program`, which has the type `%program` of `runtime/cpu/call.ll`."""
    steps = len(numbered_steps(module))
    counts = steps, len(module.queues), table_layout(module).arena, module.blocks
    fields = ", ".join([f"ptr @{STEP}", *(f"i64 {count}" for count in counts)])
    return f"@{PROGRAM} = constant {{ ptr, i64, i64, i64, i64 }} {{ {fields} }}"


def _declaration(kernel: Kernel, symbol: str) -> str:
    """Declares a kernel that is compiled separately. It takes buffers, sizes and `CONTEXT`."""
    types = ["ptr"] * len(kernel.parameters) + ["i64"] * len(kernel.sizes) + ["ptr"] * len(CONTEXT)
    return f"declare void @{symbol}({', '.join(types)})"


def _module_text(
    functions: Iterable[str], declarations: Iterable[str], target: Cpu, checked: bool
) -> str:
    """Joins functions and declarations into the text of a module."""
    # Without the two widths, LLVM splits 512-bit vectors on processors tuned for 256.
    bits = 8 * target.vector_bytes
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    parts = [f'target triple = "{target.triple}"']
    if checked:
        parts.append(BOUNDS_CHECK)
    parts += functions
    parts.append("\n".join(sorted(declarations)))
    parts.append(f"attributes #0 = {{ noinline nounwind {widths} }}")
    return "\n\n".join(parts) + "\n"


def emit_module(
    module: Module, target: Cpu, checked: bool = False, symbols: Mapping[str, str] | None = None
) -> str:
    """Returns the LLVM IR of a module whose memory has been planned.

    `checked` adds a bounds check to every access. `symbols` gives the symbol of each kernel that
    is compiled separately, by `emit_kernel_modules`, and such a kernel is only declared here.
    """
    unit = Unit(checked)
    symbols = symbols or {}
    for number, kernel in enumerate(module.kernels, 1):
        if kernel.name in symbols:
            unit.declarations.add(_declaration(kernel, symbols[kernel.name]))
        else:
            emit_kernel(unit, kernel, number)
    for nest in unit.nests.values():
        unit.functions += [x.replace("define external", "define internal") for x in nest.functions]
        unit.declarations |= nest.declarations
    step = emit_steps(unit, module, symbols)
    unit.functions += [step, emit_shape_function(module), _emit_record(module)]
    return _module_text(unit.functions, unit.declarations, target, checked)


def emit_kernel_modules(kernel: Kernel, target: Cpu, checked_as: int | None) -> dict[str, str]:
    """Returns a module of LLVM IR for each outlined nest of a kernel, and last one for the kernel.

    Each is under the symbol that it defines, which is a hash of its code. With `checked_as`, they
    check bounds, and report a failure under that number.
    """
    unit = Unit(checked_as is not None)
    emit_kernel(unit, replace(kernel, name=UNNAMED), checked_as or 0, "external")
    unit.declarations.update(unit.nests)
    return {
        symbol: _module_text(functions, declarations, target, unit.checked)
        for symbol, functions, declarations in (*unit.nests.values(), unit.named_by_hash("k"))
    }
