"""A whole program as one LLVM module, with one entry point and no mutable globals.

void tinyconv_run(void **arguments, void *weights, void *arena, void *pool, int64_t *status)
"""

from __future__ import annotations

from tinyconv.codegen.llvm.function import Function
from tinyconv.codegen.llvm.kernel import Unit, emit_kernel
from tinyconv.ir.loops import Module, Slot
from tinyconv.ir.target import Cpu

ENTRY = "tinyconv_run"

# Checked code needs this much at `status`: a word that receives the number of a kernel that left
# its buffers, counting from 1, and then room to which the stray access is diverted.
STATUS_BYTES = 4096

CHECK = """\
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


def _pointer(entry: Function, slot: Slot) -> str:
    if slot.space == "argument":
        cell = entry.value(f"getelementptr ptr, ptr %arguments, i64 {slot.position}")
        return entry.value(f"load ptr, ptr {cell}")
    return entry.value(f"getelementptr i8, ptr %{slot.space}, i64 {slot.position}")


def emit_module(module: Module, target: Cpu, checked: bool = False) -> str:
    """`module` must have its memory planned."""
    unit = Unit(checked, [CHECK] if checked else [])
    for number, kernel in enumerate(module.kernels, 1):
        emit_kernel(unit, kernel, number)

    parameters = "ptr %arguments, ptr %weights, ptr %arena, ptr %pool, ptr %status"
    entry = Function(ENTRY, parameters, "external")
    scratch = entry.value(f"getelementptr i8, ptr %arena, i64 {module.value_bytes}")
    for call in module.calls:
        slots = [module.slots[name] for name in call.arguments]
        pointers = [_pointer(entry, slot) for slot in slots]
        unit.poison(entry, pointers[-1], slots[-1].buffer)
        arguments = ", ".join(f"ptr {p}" for p in [*pointers, scratch, "%pool", "%status"])
        entry.do(f"call void @{call.kernel}({arguments})")
    entry.do("ret void")

    # Without the two widths, LLVM splits 512-bit vectors on processors tuned for 256.
    bits = 8 * target.vector_bytes
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    attributes = f"attributes #0 = {{ noinline nounwind {widths} }}"
    head, declarations = f'target triple = "{target.triple}"', "\n".join(sorted(unit.declarations))
    return "\n\n".join([head, *unit.functions, entry.text(), declarations, attributes]) + "\n"
