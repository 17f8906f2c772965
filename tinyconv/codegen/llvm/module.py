"""A whole program as one LLVM module, with no mutable globals.

    void tinyconv_run(void **arguments, void *weights, void *arena, void *pool, int64_t *status)

It calls `tinyconv_step`, which also takes a number, once for each of the program's calls. Tools
take those steps themselves, to time a kernel or to look at its result. With open sizes, the
arguments end with the table that `tinyconv_plan` has filled, and before it a stream's queues.
"""

from __future__ import annotations

from collections.abc import Mapping

from tinyconv.codegen.llvm.function import Function
from tinyconv.codegen.llvm.kernel import CONTEXT, Unit, emit_kernel
from tinyconv.codegen.llvm.plan import emit_plan
from tinyconv.codegen.llvm.queues import DECLARATIONS, QUEUE_BYTES, emit_queues
from tinyconv.codegen.llvm.tasks import return_if_cancelled
from tinyconv.ir.loops import Kernel, Module, Slot
from tinyconv.ir.target import Cpu

ENTRY, STEP = "tinyconv_run", "tinyconv_step"
PARAMETERS = "ptr %arguments, ptr %weights, ptr %arena, ptr %pool, ptr %status"

# `status` may be null, except in checked code. It holds a word that receives the number of a kernel
# that left its buffers, counting from 1; a word that cancels the call once it is set; and then room
# to which a stray access is diverted.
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
    start = f"%{slot.space}"
    if slot.space == "queue":
        record = entry.value(f"getelementptr i8, ptr %queues, i64 {slot.queue * QUEUE_BYTES}")
        start = entry.value(f"load ptr, ptr {record}")
    return entry.value(f"getelementptr i8, ptr {start}, i64 {entry.size(slot.position)}")


def _step(unit: Unit, module: Module, symbols: Mapping[str, str]) -> Function:
    step = Function(STEP, f"{PARAMETERS}, i64 %number", "external")
    extras = ["queues"] * bool(module.queues) + ["table"] * bool(module.shape_constraints.sizes)
    for place, name in enumerate(extras, len(module.arguments)):
        cell = step.value(f"getelementptr ptr, ptr %arguments, i64 {place}")
        step.do(f"%{name} = load ptr, ptr {cell}")
    step.table = module.measures
    kernels = {kernel.name: kernel for kernel in module.kernels}
    scratch = step.value(f"getelementptr i8, ptr %arena, i64 {step.size(module.value_bytes)}")
    cases = (f"\n    i64 {n}, label %call{n}" for n in range(len(module.calls)))
    step.do(f"switch i64 %number, label %done [{''.join(cases)}]")
    for number, call in enumerate(module.calls):
        with step.branch(f"call{number}", "done"):
            slots = [module.slots[name] for name in call.arguments]
            pointers = [_pointer(step, slot) for slot in slots]
            for position in range(-call.result_count, 0):
                unit.poison(step, pointers[position], slots[position].buffer)
            sizes = (f"i64 {step.size(symbol.size)}" for symbol in kernels[call.kernel].sizes)
            context = f"ptr {scratch}", "ptr %pool", "ptr %status"
            arguments = ", ".join([*(f"ptr {p}" for p in pointers), *sizes, *context])
            step.do(f"call void @{symbols.get(call.kernel, call.kernel)}({arguments})")
    step.start_block("done")
    step.do("ret void")
    return step


def _entry(module: Module) -> Function:
    entry = Function(ENTRY, PARAMETERS, "external")
    with entry.loop("number", max(len(module.calls), 1)) as number:
        return_if_cancelled(entry, "%status")
        entry.do(f"call void @{STEP}({PARAMETERS}, i64 {number})")
    entry.do("ret void")
    return entry


def _text(unit: Unit, target: Cpu) -> str:
    # Without the two widths, LLVM splits 512-bit vectors on processors tuned for 256.
    bits = 8 * target.vector_bytes
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    attributes = f"attributes #0 = {{ noinline nounwind {widths} }}"
    head, declarations = f'target triple = "{target.triple}"', "\n".join(sorted(unit.declarations))
    functions = [CHECK] * unit.checked + unit.functions
    return "\n\n".join([head, *functions, declarations, attributes]) + "\n"


def emit_module(
    module: Module, target: Cpu, checked: bool = False, symbols: Mapping[str, str] | None = None
) -> str:
    """`module` must have its memory planned. Kernels that have `symbols` are only declared."""
    unit, symbols = Unit(checked), symbols or {}
    for number, kernel in enumerate(module.kernels, 1):
        if symbol := symbols.get(kernel.name):
            types = ", ".join(
                ["ptr"] * len(kernel.parameters)
                + ["i64"] * len(kernel.sizes)
                + ["ptr"] * len(CONTEXT)
            )
            unit.declarations.add(f"declare void @{symbol}({types})")
        else:
            emit_kernel(unit, kernel, number)
    unit.functions += [_step(unit, module, symbols).text(), _entry(module).text()]
    if module.shape_constraints.sizes:
        unit.functions.append(emit_plan(module))
    if module.queues:
        unit.functions += emit_queues(module)
        unit.declarations.update(DECLARATIONS)
    return _text(unit, target)


def emit_alone(kernel: Kernel, target: Cpu, checked_as: int | None) -> str:
    """One kernel as a module of its own. `checked_as` is the number that checked code reports."""
    unit = Unit(checked_as is not None)
    emit_kernel(unit, kernel, checked_as or 0, "external")
    return _text(unit, target)
