"""Emits a whole program as one LLVM module, with the symbols that `interface.py` lists.

    void tinyconv_step(void **call, void *arena, int64_t number)

makes the kernel call with that number. The runtime takes every step in turn. Tools take one at a
time, to time a kernel or to see its result.
"""

from __future__ import annotations

from collections.abc import Mapping

from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.interface import CALL_FIELDS, PROGRAM, QUEUE_BYTES, STEP
from tinyconv.codegen.llvm.kernel import CONTEXT, emit_kernel
from tinyconv.codegen.llvm.shape_function import emit_shape_function, table_layout
from tinyconv.codegen.llvm.unit import Unit
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import Module, Slot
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


def _field_address(step: FunctionBuilder, place: int) -> str:
    return step.value(f"getelementptr ptr, ptr %call, i64 {place}")


def _slot_address(step: FunctionBuilder, slot: Slot) -> str:
    """Emits the address of a slot's buffer."""
    if slot.space == "argument":
        address = _field_address(step, len(CALL_FIELDS) + slot.position)
        return step.value(f"load ptr, ptr {address}")
    if slot.space == "queue":
        record = step.value(f"getelementptr i8, ptr %queues, i64 {slot.queue * QUEUE_BYTES}")
        base = step.value(f"load ptr, ptr {record}")
    else:
        base = f"%{slot.space}"  # The parameters %weights and %arena are named after their spaces.
    return step.value(f"getelementptr i8, ptr {base}, i64 {step.size(slot.position)}")


def _emit_step(unit: Unit, module: Module, symbols: Mapping[str, str]) -> str:
    """Emits `tinyconv_step`, a switch over the calls. Any other number does nothing."""
    step = FunctionBuilder(STEP, "ptr %call, ptr %arena, i64 %number", "external")
    for field in "weights", "pool", "table", "queues", "status":
        step.do(f"%{field} = load ptr, ptr {_field_address(step, CALL_FIELDS.index(field))}")
    step.table = module.size_positions
    kernels = {kernel.name: kernel for kernel in module.kernels}
    # Scratch follows the values in the arena.
    scratch = step.value(f"getelementptr i8, ptr %arena, i64 {step.size(module.value_bytes)}")
    cases = (f"\n    i64 {n}, label %step{n}" for n in range(len(module.calls)))
    step.do(f"switch i64 %number, label %done [{''.join(cases)}]")
    for number, call in enumerate(module.calls):
        with step.branch(f"step{number}", "done"):
            slots = [module.slots[name] for name in call.arguments]
            pointers = [_slot_address(step, slot) for slot in slots]
            for result in range(len(slots) - call.result_count, len(slots)):
                unit.fill_with_nan_if_checked(step, pointers[result], slots[result].buffer)
            arguments = [f"ptr {pointer}" for pointer in pointers]
            arguments += [f"i64 {step.size(symbol.size)}" for symbol in kernels[call.kernel].sizes]
            arguments += [f"ptr {scratch}", "ptr %pool", "ptr %status"]
            step.do(f"call void @{symbols.get(call.kernel, call.kernel)}({', '.join(arguments)})")
    step.start_block("done")
    step.do("ret void")
    return step.text()


def _emit_record(module: Module) -> str:
    """Emits `tinyconv_program`, which has the type `%program` of `runtime/cpu/call.ll`."""
    counts = len(module.calls), len(module.queues), table_layout(module).arena
    fields = ", ".join([f"ptr @{STEP}", *(f"i64 {count}" for count in counts)])
    return f"@{PROGRAM} = constant {{ ptr, i64, i64, i64 }} {{ {fields} }}"


def _declaration(kernel: Kernel, symbol: str) -> str:
    """Declares a kernel that is compiled separately. It takes buffers, sizes and `CONTEXT`."""
    types = ["ptr"] * len(kernel.parameters) + ["i64"] * len(kernel.sizes) + ["ptr"] * len(CONTEXT)
    return f"declare void @{symbol}({', '.join(types)})"


def _module_text(unit: Unit, target: Cpu) -> str:
    """Joins a unit's functions and declarations into the text of a module."""
    # Without the two widths, LLVM splits 512-bit vectors on processors tuned for 256.
    bits = 8 * target.vector_bytes
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    parts = [f'target triple = "{target.triple}"']
    if unit.checked:
        parts.append(BOUNDS_CHECK)
    parts += unit.functions
    parts.append("\n".join(sorted(unit.declarations)))
    parts.append(f"attributes #0 = {{ noinline nounwind {widths} }}")
    return "\n\n".join(parts) + "\n"


def emit_module(
    module: Module, target: Cpu, checked: bool = False, symbols: Mapping[str, str] | None = None
) -> str:
    """Returns the LLVM IR of a module whose memory has been planned.

    `checked` adds a bounds check to every access. `symbols` gives the symbol of each kernel that
    is compiled separately, by `emit_kernel_module`, and such a kernel is only declared here.
    """
    unit = Unit(checked)
    symbols = symbols or {}
    for number, kernel in enumerate(module.kernels, 1):
        if kernel.name in symbols:
            unit.declarations.add(_declaration(kernel, symbols[kernel.name]))
        else:
            emit_kernel(unit, kernel, number)
    step = _emit_step(unit, module, symbols)
    unit.functions += [step, emit_shape_function(module), _emit_record(module)]
    return _module_text(unit, target)


def emit_kernel_module(kernel: Kernel, target: Cpu, checked_as: int | None) -> str:
    """Returns the LLVM IR of one kernel as a module of its own.

    With `checked_as`, it checks bounds, and reports a failure under that number.
    """
    unit = Unit(checked_as is not None)
    emit_kernel(unit, kernel, checked_as or 0, "external")
    return _module_text(unit, target)
