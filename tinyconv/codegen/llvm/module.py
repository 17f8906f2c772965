"""Emits a whole program as one LLVM module, which has no mutable globals. Its entry point is

    void tinyconv_run(void **arguments, void *weights, void *arena, void *pool, int64_t *status)

`arguments` is an array of pointers: to the inputs, to the outputs, for a stream to its queues of
past values (queues.py), and with dynamic sizes to a table of computed sizes (shape_function.py).
`arena` holds the values that pass between kernels, followed by their scratch. `pool` is the thread
pool.

The entry point calls `tinyconv_step` once for each of the program's kernel calls, with the same
parameters and that call's number. Tools call it directly, to time a kernel or to see its result.
"""

from __future__ import annotations

from collections.abc import Mapping

from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.kernel import CONTEXT, emit_kernel
from tinyconv.codegen.llvm.queues import DECLARATIONS, QUEUE_BYTES, emit_queues
from tinyconv.codegen.llvm.shape_function import emit_shape_function
from tinyconv.codegen.llvm.tasks import return_if_cancelled
from tinyconv.codegen.llvm.unit import Unit
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import Module, Slot
from tinyconv.ir.target import Cpu

ENTRY = "tinyconv_run"
STEP = "tinyconv_step"
PARAMETERS = "ptr %arguments, ptr %weights, ptr %arena, ptr %pool, ptr %status"

# `status` may be null, unless the code checks bounds or indices. It holds:
#   word 0        an error, which runtime/status.py reads: an index from the data was out of range,
#                 or the number, from 1, of a kernel that made an access out of bounds
#   word 1        a flag that cancels the call once another thread sets it
#   from byte 64  spare room, to which an access that is out of bounds is diverted
STATUS_BYTES = 4096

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


def _slot_address(step: FunctionBuilder, slot: Slot) -> str:
    """Emits the address of a slot's buffer."""
    if slot.space == "argument":
        address = step.value(f"getelementptr ptr, ptr %arguments, i64 {slot.position}")
        return step.value(f"load ptr, ptr {address}")
    if slot.space == "queue":
        record = step.value(f"getelementptr i8, ptr %queues, i64 {slot.queue * QUEUE_BYTES}")
        base = step.value(f"load ptr, ptr {record}")
    else:
        base = f"%{slot.space}"  # The parameters %weights and %arena are named after their spaces.
    return step.value(f"getelementptr i8, ptr {base}, i64 {step.size(slot.position)}")


def _load_extra_arguments(step: FunctionBuilder, module: Module) -> None:
    """Defines %queues and %table, if they exist, and tells `step` which sizes the table holds."""
    names = []
    if module.queues:
        names.append("queues")
    if module.shape_constraints.sizes:
        names.append("table")
    for place, name in enumerate(names, len(module.arguments)):
        address = step.value(f"getelementptr ptr, ptr %arguments, i64 {place}")
        step.do(f"%{name} = load ptr, ptr {address}")
    step.table = module.size_positions


def _emit_step(unit: Unit, module: Module, symbols: Mapping[str, str]) -> str:
    """Emits `tinyconv_step`, a switch over the calls. Any other number does nothing."""
    step = FunctionBuilder(STEP, f"{PARAMETERS}, i64 %number", "external")
    _load_extra_arguments(step, module)
    kernels = {kernel.name: kernel for kernel in module.kernels}
    # Scratch follows the values in the arena.
    scratch = step.value(f"getelementptr i8, ptr %arena, i64 {step.size(module.value_bytes)}")
    cases = (f"\n    i64 {n}, label %call{n}" for n in range(len(module.calls)))
    step.do(f"switch i64 %number, label %done [{''.join(cases)}]")
    for number, call in enumerate(module.calls):
        with step.branch(f"call{number}", "done"):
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


def _emit_entry(module: Module) -> str:
    """Emits `tinyconv_run`, which takes each step in turn until the call is cancelled."""
    entry = FunctionBuilder(ENTRY, PARAMETERS, "external")
    # A loop runs at least once, which is harmless for a module with no calls.
    with entry.loop("number", max(len(module.calls), 1)) as number:
        return_if_cancelled(entry, "%status")
        entry.do(f"call void @{STEP}({PARAMETERS}, i64 {number})")
    entry.do("ret void")
    return entry.text()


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
    unit.functions += [_emit_step(unit, module, symbols), _emit_entry(module)]
    if module.shape_constraints.sizes:
        unit.functions.append(emit_shape_function(module))
    if module.queues:
        unit.functions += emit_queues(module)
        unit.declarations.update(DECLARATIONS)
    return _module_text(unit, target)


def emit_kernel_module(kernel: Kernel, target: Cpu, checked_as: int | None) -> str:
    """Returns the LLVM IR of one kernel as a module of its own.

    With `checked_as`, it checks bounds, and reports a failure under that number.
    """
    unit = Unit(checked_as is not None)
    emit_kernel(unit, kernel, checked_as or 0, "external")
    return _module_text(unit, target)
