"""Emits the functions by which C calls an exported program: `NAME_run` and its kin.

Each runs the shape function into a table on the stack, and a call then hands that to the runtime.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.codegen.llvm.c_library.context import Field, field_address, queues_field
from tinyconv.codegen.llvm.c_library.spec import LibrarySpec
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.interface import (
    BLOCK_BYTES,
    BLOCKS_OFFSET,
    CALL_FIELDS,
    FIRST_PROBLEM,
    MISFIT,
    PROGRAM,
    SHAPE_FUNCTION,
)
from tinyconv.codegen.llvm.shape_function import table_layout
from tinyconv.ir.module import BAD_INDEX
from tinyconv.ir.sizes import Symbol


def emit_run(spec: LibrarySpec) -> str:
    """Emits `NAME_run` or `NAME_push`, and `NAME_shapes` and `NAME_reset` if they apply."""
    functions = [_emit_run_or_push(spec)]
    if spec.has_dynamic_sizes:
        functions.append(_emit_shapes(spec))
    if spec.is_stream:
        functions.append(_emit_reset(spec))
    return "\n".join(functions)


class _SizedFunction(FunctionBuilder):
    """A public function `int symbol(context, sizes..., [last], pointers...)` under construction.

    It starts by running the shape function into `%table`, and returns its error code if it fails.
    A function that cannot fail has no result.
    """

    def __init__(self, symbol: str, pointers: Sequence[str], spec: LibrarySpec) -> None:
        self.size_arguments = [f"%size{n}" for n in range(len(spec.size_parameters))]
        parameters = ["ptr %context", *(f"i64 {size}" for size in self.size_arguments)]
        if spec.is_stream:
            parameters.append("i32 %last")
        parameters += [f"ptr {pointer}" for pointer in pointers]
        self.can_fail = spec.can_fail
        super().__init__(symbol, ", ".join(parameters), "", "i32" if self.can_fail else "void")
        self.layout = table_layout(spec.module)
        self.allocas.append(f"  %table = alloca [{self.layout.length} x i64]")

        sizes = list(self.size_arguments)
        if spec.is_stream:
            self.position = self.load_field("i64", Field.POSITION)
            self.is_last = self.value("icmp ne i32 %last, 0")
            sizes += [self.position, self.value(f"zext i1 {self.is_last} to i64")]
        for place, size in enumerate(sizes):
            self.do(f"store i64 {size}, ptr {self.element('i64', '%table', place)}")
        workers = self.load_field("i64", Field.WORKERS)
        self.return_if_error(f"call i64 @{SHAPE_FUNCTION}(ptr %table, i64 {workers})")

        if isinstance(spec.advance, Symbol):
            for place, parameter in enumerate(spec.size_parameters):
                if parameter != spec.advance:
                    self._check_unchanged(place)

    def _check_unchanged(self, place: int) -> None:
        """Returns `MISFIT` to C if this size has changed in the middle of a stream's signal."""
        latest = self.load_field("i64", Field.LATEST_SIZES + place)
        is_same = self.value(f"icmp eq i64 {self.size_arguments[place]}, {latest}")
        is_first_push = self.value(f"icmp eq i64 {self.position}, 0")
        self.return_unless(self.value(f"or i1 {is_same}, {is_first_push}"), MISFIT)

    def element(self, type_: str, array: str, place: int) -> str:
        """Returns the address of an array's element."""
        return self.value(f"getelementptr {type_}, ptr {array}, i64 {place}")

    def field(self, field: int) -> str:
        """Returns the address of a field of the context."""
        return self.value(field_address(field))

    def load_field(self, type_: str, field: int) -> str:
        return self.value(f"load {type_}, ptr {self.field(field)}")

    def return_unless(self, condition: str, code: int | str) -> None:
        """Emits a return of `code` for when `condition` is false."""
        label = self.name("check")
        self.do(f"br i1 {condition}, label %{label}.passed, label %{label}.failed")
        self.start_block(f"{label}.failed")
        self.do(f"ret i32 {code}")
        self.start_block(f"{label}.passed")

    def return_if_error(self, call: str) -> None:
        """Emits a call that gives 0 or an error's code, and passes the error on."""
        error = self.value(call)
        if self.can_fail:
            is_problem = self.value(f"icmp sle i64 {error}, {FIRST_PROBLEM}")
            public = self.value(f"select i1 {is_problem}, i64 {MISFIT}, i64 {error}")
            code = self.value(f"trunc i64 {public} to i32")
            self.return_unless(self.value(f"icmp eq i64 {error}, 0"), code)

    def write_shape(self, argument: int, pointer: str) -> None:
        """Emits a copy of an argument's shape, from the table to an array of the caller's."""
        for axis, place in enumerate(range(*self.layout.shapes[argument])):
            size = self.value(f"load i64, ptr {self.element('i64', '%table', place)}")
            self.do(f"store i64 {size}, ptr {self.element('i64', pointer, axis)}")

    def write_block(self, block: int, pointer: str) -> None:
        """Emits a store of a block's address to a pointer of the caller's."""
        records = self.load_field("ptr", Field.WORKSPACE + BLOCKS_OFFSET // 8)
        memory = self.value(f"load ptr, ptr {self.element('i8', records, block * BLOCK_BYTES)}")
        self.do(f"store ptr {memory}, ptr {pointer}")

    def finish(self) -> str:
        """Ends the function with success, and returns its text."""
        self.do("ret i32 0" if self.can_fail else "ret void")
        return self.text()


def _emit_shapes(spec: LibrarySpec) -> str:
    """Emits `NAME_shapes`, which writes the shape of each output that the caller allocates."""
    blocks = enumerate(spec.output_blocks, len(spec.inputs))
    pointers = {argument: f"%shape{argument}" for argument, block in blocks if block is None}
    shapes = _SizedFunction(f"{spec.name}_shapes", list(pointers.values()), spec)
    for argument, pointer in pointers.items():
        shapes.write_shape(argument, pointer)
    return shapes.finish()


def _emit_run_or_push(spec: LibrarySpec) -> str:
    """Emits the function that fills in a call's record, and makes the call."""
    module = spec.module
    arrays = [f"%array{n}" for n in range(len(module.arguments))]
    # An output that stays on the heap takes a second parameter, for its shape.
    blocks = {n: slot.block for n, slot in enumerate(module.arguments) if slot.block is not None}
    parameters = []
    for number, array in enumerate(arrays):
        parameters += [array, f"%shape{number}"] if number in blocks else [array]
    run = _SizedFunction(spec.run_symbol, parameters, spec)
    fields = {
        "program": f"@{PROGRAM}",
        "weights": run.load_field("ptr", Field.WEIGHTS),
        "pool": run.load_field("ptr", Field.POOL),
        "workspace": run.field(Field.WORKSPACE),
        "table": "%table",
        "queues": run.field(queues_field(spec)),
        "status": "null",
    }
    if module.checks_indices:
        fields["status"] = run.alloca("[2 x i64]", "status")
        run.do(f"store [2 x i64] zeroinitializer, ptr {fields['status']}")
    pointers = [*map(fields.get, CALL_FIELDS), *arrays]
    record = run.alloca(f"[{len(pointers)} x ptr]", "call")
    for place, pointer in enumerate(pointers):
        run.do(f"store ptr {pointer}, ptr {run.element('ptr', record, place)}")
    run.return_if_error(f"call i64 @tinyconv_call(ptr {record})")
    if module.checks_indices:
        status = run.value(f"load i64, ptr {fields['status']}")
        run.return_unless(run.value(f"icmp eq i64 {status}, 0"), BAD_INDEX)
    for number, block in blocks.items():
        run.write_block(block, arrays[number])
        run.write_shape(number, f"%shape{number}")
    if spec.is_stream:
        _record_push(run, spec)
    return run.finish()


def _record_push(push: _SizedFunction, spec: LibrarySpec) -> None:
    """Stores a stream's new position, which is 0 after the last chunk, and this push's sizes."""
    advance = "1"
    if isinstance(spec.advance, Symbol):
        advance = push.size_arguments[spec.size_parameters.index(spec.advance)]
    advanced = push.value(f"add i64 {push.position}, {advance}")
    position = push.value(f"select i1 {push.is_last}, i64 0, i64 {advanced}")
    push.do(f"store i64 {position}, ptr {push.field(Field.POSITION)}")
    for field, size in enumerate(push.size_arguments, Field.LATEST_SIZES):
        push.do(f"store i64 {size}, ptr {push.field(field)}")


def _emit_reset(spec: LibrarySpec) -> str:
    """Emits `NAME_reset`. A push at position 0 clears the queues, so this need not."""
    reset = FunctionBuilder(f"{spec.name}_reset", "ptr %context", "")
    reset.do(f"store i64 0, ptr {reset.value(field_address(Field.POSITION))}")
    reset.do("ret void")
    return reset.text()
