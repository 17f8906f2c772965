"""Emits a module's steps as one function, with a numbered case for each.

    int64_t tinyconv_step(void **call, void *arena, int64_t number)

takes one step, and returns the number of the next, or an error. So branches and loops are jumps,
and the runtime can look for Ctrl-C between two steps. Tools take one step at a time, to time a
kernel or to see its result. Steps in a row that call no kernel are taken all at once, since a short
loop would otherwise spend its time on returning. The late sizes live in the call's table.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tinyconv.codegen.llvm.blocks import Integer
from tinyconv.codegen.llvm.interface import (
    BLOCK_BYTES,
    BLOCKS_OFFSET,
    CALL_FIELDS,
    FIRST_PROBLEM,
    GROW_OFFSET,
    QUEUE_BYTES,
    STEP,
    TOO_LARGE,
)
from tinyconv.codegen.llvm.shape_function import CheckedSizes, table_layout
from tinyconv.codegen.llvm.spelling import type_name
from tinyconv.codegen.llvm.unit import Unit
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import (
    Branch,
    Call,
    Check,
    Copy,
    Module,
    ReadSize,
    Repeat,
    SetSizes,
    Slot,
    StepList,
)
from tinyconv.ir.sizes import LONGEST_AXIS


class Jump(NamedTuple):
    """Goes to the step `to`, unless the size `test` is positive."""

    to: int
    test: int = 0
    pauses: bool = False  # it returns to the runtime, as each turn of a loop must somewhere


class StoreShapes:
    """Writes the shapes of the outputs on the heap to the table, as the last step."""


FlatStep = Call | Copy | ReadSize | SetSizes | Check | Jump | StoreShapes


def numbered_steps(module: Module) -> list[FlatStep]:
    """Lists a module's steps by their numbers, with jumps for its branches and loops."""

    def flattened(steps: StepList, first: int) -> list[FlatStep]:
        flat: list[FlatStep] = []
        for step in steps:
            here = first + len(flat)
            if isinstance(step, Branch):
                then = flattened(step.then, here + 1)
                middle = here + len(then) + 2
                otherwise = flattened(step.otherwise, middle)
                flat += [Jump(middle, step.test), *then, Jump(middle + len(otherwise)), *otherwise]
            elif isinstance(step, Repeat):
                body = flattened(step.body, here + 1)
                back = Jump(here, pauses=not any(isinstance(each, Call) for each in step.body))
                flat += [Jump(here + len(body) + 2, step.test), *body, back]
            else:
                flat.append(step)
        return flat

    flat = flattened(module.steps, 0)
    if any(slot.block is not None for slot in module.arguments):
        flat.append(StoreShapes())
    return flat


class _StepEmitter:
    """Emits the cases of `tinyconv_step`. `symbols` has those of separately compiled kernels."""

    def __init__(self, unit: Unit, module: Module, symbols: Mapping[str, str]) -> None:
        self.unit, self.module, self.symbols = unit, module, symbols
        self.kernels = {kernel.name: kernel for kernel in module.kernels}
        self.layout = table_layout(module)
        self.steps = numbered_steps(module)
        self.exits: set[int] = set()  # the numbers that steps with no kernel return
        self.function = CheckedSizes(STEP, "ptr %call, ptr %arena, i64 %number", "external", "i64")
        self.function.table = module.size_positions

    def text(self) -> str:
        function, steps = self.function, self.steps
        for place, field in enumerate(CALL_FIELDS):
            function.do(f"%{field} = load ptr, ptr {self._offset('%call', 8 * place)}")
        function.do("%next = add i64 %number, 1")
        cases = (f"\n    i64 {n}, label %step{n}" for n in range(len(steps)))
        function.do(f"switch i64 %number, label %done [{''.join(cases)}]")
        for number, step in enumerate(steps):
            following = "done" if isinstance(step, Call) else self._way_to(number + 1)
            with function.branch(f"step{number}", following):
                function.overflow = "false"
                self._step(step)
        for number in sorted(self.exits):
            function.start_block(f"before{number}")
            function.do(f"ret i64 {number}")
        function.start_block("done")
        function.do("ret i64 %next")
        return function.text()

    def _way_to(self, number: int, pauses: bool = False) -> str:
        """Returns the label by which a step that calls no kernel goes on to the step `number`."""
        if pauses or number == len(self.steps) or isinstance(self.steps[number], Call):
            self.exits.add(number)
            return f"before{number}"
        return f"step{number}"

    def _step(self, step: FlatStep) -> None:
        function = self.function
        match step:
            case Call():
                self._call(step, self.kernels[step.kernel])
            case Copy():
                self._copy(step)
            case ReadSize():
                self._read_size(step)
            case SetSizes(symbols, values):
                numbers = list(map(function.size, values))
                self._return_on_overflow()
                for symbol, number in zip(symbols, numbers, strict=True):
                    function.store(function.table[symbol.size], [number])
            case Check(slack, problem):
                fails = function.value(f"icmp slt i64 {function.size(slack)}, 0")
                self._return_on_overflow()
                self._return_if(fails, self._code_of(problem))
            case Jump(to, test, pauses):
                jumps = function.value(f"icmp sle i64 {function.size(test)}, 0")
                stay = function.name("stay")
                function.do(f"br i1 {jumps}, label %{self._way_to(to, pauses)}, label %{stay}")
                function.start_block(stay)
            case StoreShapes():
                for slot, (first, _) in zip(self.module.arguments, self.layout.shapes, strict=True):
                    if slot.block is not None:
                        self._reserve_if_checked(slot)
                        function.store(first, list(map(function.size, slot.buffer.shape)))

    def _call(self, call: Call, kernel: Kernel) -> None:
        function = self.function
        slots = [self.module.slots[name] for name in call.arguments]
        for result in slots[-call.result_count :]:
            if result.block is not None:
                self._reserve(result.block, function.size(result.buffer.bytes))
        for operand in slots[: -call.result_count]:
            self._reserve_if_checked(operand)
        pointers = list(map(self._address, slots))
        for place in range(len(slots) - call.result_count, len(slots)):
            self.unit.fill_with_nan_if_checked(function, pointers[place], slots[place].buffer)
        arguments = [f"ptr {pointer}" for pointer in pointers]
        arguments += [f"i64 {function.size(symbol.size)}" for symbol in kernel.sizes]
        arguments += [f"ptr {self._scratch(kernel)}", "ptr %pool", "ptr %status"]
        symbol = self.symbols.get(kernel.name, kernel.name)
        function.do(f"call void @{symbol}({', '.join(arguments)})")

    def _scratch(self, kernel: Kernel) -> str:
        """Returns a kernel's scratch, which follows the arena's values or is the last block."""
        function = self.function
        if not self.module.has_scratch_on_heap(kernel):
            return self._offset("%arena", self.module.value_bytes)
        workers = function.value(f"load i64, ptr {function.entry(self.layout.workers)}")
        size = function.scratch_bytes(kernel.shared_bytes, kernel.worker_bytes, workers)
        self._reserve(self.module.blocks - 1, size)
        return self._block(self.module.blocks - 1)

    def _copy(self, copy: Copy) -> None:
        function = self.function
        target, source = self.module.slots[copy.target], self.module.slots[copy.source]
        if self.unit.checked:
            self._check_bounds(copy, target, source)
        if target.block is not None:
            self._reserve(target.block, function.size(copy.to + copy.size), function.size(copy.to))
        to = self._offset(self._address(target), copy.to)
        start = self._offset(self._address(source), copy.start)
        self.unit.declarations.add("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        arguments = f"ptr {to}, ptr {start}, i64 {function.size(copy.size)}, i1 false"
        function.do(f"call void @llvm.memcpy.p0.p0.i64({arguments})")

    def _check_bounds(self, copy: Copy, target: Slot, source: Slot) -> None:
        """Reports a copy that would leave a slot. A target on the heap grows instead."""
        function = self.function
        slacks = [copy.size, copy.to, copy.start, source.buffer.bytes - copy.start - copy.size]
        if target.block is None:
            slacks.append(target.buffer.bytes - copy.to - copy.size)
        signs = "0"
        for slack in slacks:
            signs = function.value(f"or i64 {signs}, {function.size(slack)}")
        self._return_on_overflow()
        is_outside = function.value(f"icmp slt i64 {signs}, 0")
        self._return_if(is_outside, TOO_LARGE, status=len(self.module.kernels) + 1)
        self._reserve_if_checked(source)

    def _reserve_if_checked(self, slot: Slot) -> None:
        """Gives memory to a slot that is read, in case no step has written all of it."""
        if self.unit.checked and slot.block is not None:
            size = self.function.size(slot.buffer.bytes)
            self._reserve(slot.block, size, size)

    def _read_size(self, read: ReadSize) -> None:
        function, source = self.function, self.module.slots[read.source]
        self._reserve_if_checked(source)
        type_ = type_name(source.buffer.dtype)
        number = function.value(f"load {type_}, ptr {self._address(source)}, align 1")
        if source.buffer.dtype == "bool":
            number = function.value(f"zext i1 {function.value(f'icmp ne i8 {number}, 0')} to i64")
        else:
            self._return_if(
                function.value(f"icmp slt i64 {number}, 0"), self._code_of(read.problem)
            )
            self._return_if(function.value(f"icmp sgt i64 {number}, {LONGEST_AXIS}"), TOO_LARGE)
        function.store(function.table[read.symbol.size], [number])

    def _code_of(self, problem: str) -> int:
        return FIRST_PROBLEM - self.module.problems.index(problem)

    def _return_if(self, holds: str, result: int, status: int = 0) -> None:
        label = self.function.name("return")
        self.function.do(f"br i1 {holds}, label %{label}.now, label %{label}.later")
        self.function.start_block(f"{label}.now")
        if status:
            self.function.do(f"store i64 {status}, ptr %status")
        self.function.do(f"ret i64 {result}")
        self.function.start_block(f"{label}.later")

    def _return_on_overflow(self) -> None:
        if self.function.overflow != "false":
            self._return_if(self.function.overflow, TOO_LARGE)

    def _reserve(self, block: int, size: Integer, kept: Integer = 0) -> None:
        """Makes a block hold `size` bytes, of which the first `kept` stay as they are."""
        self._return_on_overflow()
        # The runtime is linked apart from the program, so the workspace leads to its function.
        grow = self._pointer_at("%workspace", GROW_OFFSET)
        arguments = f"ptr %workspace, i64 {block}, i64 {size}, i64 {kept}"
        self._return_if(self.function.value(f"call i1 {grow}({arguments})"), TOO_LARGE)

    def _offset(self, pointer: str, size: int) -> str:
        return self.function.value(
            f"getelementptr i8, ptr {pointer}, i64 {self.function.size(size)}"
        )

    def _pointer_at(self, pointer: str, offset: int) -> str:
        return self.function.value(f"load ptr, ptr {self._offset(pointer, offset)}")

    def _block(self, number: int) -> str:
        """Emits a block's address, which must come after the step has reserved that block."""
        return self._pointer_at(self._pointer_at("%workspace", BLOCKS_OFFSET), number * BLOCK_BYTES)

    def _address(self, slot: Slot) -> str:
        if slot.block is not None:
            return self._block(slot.block)
        if slot.space == "argument":
            return self._pointer_at("%call", 8 * (len(CALL_FIELDS) + slot.position))
        if slot.space == "queue":
            return self._offset(
                self._pointer_at("%queues", slot.queue * QUEUE_BYTES), slot.position
            )
        return self._offset(f"%{slot.space}", slot.position)  # That is %weights or %arena.


def emit_steps(unit: Unit, module: Module, symbols: Mapping[str, str]) -> str:
    """Returns the text of `tinyconv_step`. A number that no step has does nothing."""
    return _StepEmitter(unit, module, symbols).text()
