"""Emits the functions by which C calls an exported program, and lays out the context for them.

With static shapes, the thread pool in a context is followed by the arena, and `NAME_run` only calls
the module's entry point. With dynamic sizes it is followed by a record of 8-byte words, and a call
first runs the shape function and grows the arena:

    workers | arena | arena's bytes | stream position | sizes of the latest push... | queues...

Only a stream uses the last three parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tinyconv.codegen.llvm.c_library.spec import LibrarySpec
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.module import ENTRY
from tinyconv.codegen.llvm.queues import QUEUE_BYTES, RELEASE, RESERVE
from tinyconv.codegen.llvm.shape_function import MISFIT, SHAPE_FUNCTION, TOO_LARGE
from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.module import BAD_INDEX, Module
from tinyconv.ir.sizes import Symbol, ceil_div

WORKERS, ARENA, ARENA_BYTES, POSITION, LATEST_SIZES = range(5)  # the words of the record

GROW = f"""\
; Replaces the arena if it has fewer bytes than needed. Returns false if memory has run out.
define internal i1 @grow(ptr %arena.at, ptr %size.at, i64 %needed) {{
entry:
  %size = load i64, ptr %size.at
  %fits = icmp sle i64 %needed, %size
  br i1 %fits, label %done, label %allocate
allocate:
  %old = load ptr, ptr %arena.at
  call void @free(ptr %old)
  %padded = add i64 %needed, {CACHE_LINE}
  %rounded = and i64 %padded, -{CACHE_LINE}
  %new = call ptr @aligned_alloc(i64 {CACHE_LINE}, i64 %rounded)
  %succeeded = icmp ne ptr %new, null
  %new.size = select i1 %succeeded, i64 %rounded, i64 0
  store ptr %new, ptr %arena.at
  store i64 %new.size, ptr %size.at
  ret i1 %succeeded
done:
  ret i1 true
}}
"""


class RunCode(NamedTuple):
    """The functions that run a program, and what they need of a context."""

    functions: str
    context_bytes: int  # after the pool
    worker_bytes: int = 0  # in addition, for each worker
    on_create: str = ""  # instructions for `NAME_create`, which may read %context and %workers
    on_destroy: str = ""  # instructions for `NAME_destroy`, which may read %context


def emit_run(spec: LibrarySpec, pool_bytes: int) -> RunCode:
    """Emits `NAME_run` or `NAME_push`, and `NAME_shapes` and `NAME_reset` if they apply."""
    if spec.has_dynamic_sizes:
        return _dynamic_run(spec, pool_bytes)
    return _static_run(spec, pool_bytes)


def _arrays(module: Module) -> list[str]:
    """Returns the names of the parameters that point to the inputs and the outputs."""
    return [f"%array{n}" for n in range(len(module.arguments))]


def _call_entry(
    function: FunctionBuilder, module: Module, arguments: Sequence[str], arena: str
) -> str:
    """Emits a call of the module's entry point, and returns the `i64` status that it leaves."""
    function.allocas.append(f"  %arguments = alloca [{len(arguments)} x ptr]")
    for place, pointer in enumerate(arguments):
        address = function.value(f"getelementptr ptr, ptr %arguments, i64 {place}")
        function.do(f"store ptr {pointer}, ptr {address}")
    call = f"call void @{ENTRY}(ptr %arguments, ptr @weights, ptr {arena}, ptr %context"
    if not module.checks_indices:
        function.do(f"{call}, ptr null)")
        return "0"
    function.allocas.append("  %status = alloca [2 x i64]")
    function.do("store [2 x i64] zeroinitializer, ptr %status")
    function.do(f"{call}, ptr %status)")
    return function.value("load i64, ptr %status")


def _static_run(spec: LibrarySpec, pool_bytes: int) -> RunCode:
    """Emits `NAME_run` for static shapes. It has a result only if an index can be out of range."""
    module, arrays = spec.module, _arrays(spec.module)
    parameters = ", ".join(f"ptr {name}" for name in ["%context", *arrays])
    run = FunctionBuilder(
        spec.run_symbol, parameters, "", "i32" if module.checks_indices else "void"
    )
    arena = run.value(f"getelementptr i8, ptr %context, i64 {pool_bytes}")
    status = _call_entry(run, module, arrays, arena)
    if module.checks_indices:
        code = run.value(f"trunc i64 {status} to i32")
        run.do(f"ret i32 {code}")
    else:
        run.do("ret void")
    worker_bytes = max((kernel.worker_bytes for kernel in module.kernels), default=0)
    return RunCode(run.text(), module.arena_bytes(0), worker_bytes)


def _word_address(record: int, word: int) -> str:
    """Returns the instruction that finds a word of the record, which is at the offset `record`."""
    return f"getelementptr i8, ptr %context, i64 {record + 8 * word}"


class _SizedFunction(FunctionBuilder):
    """A public function `int symbol(context, sizes..., [last], pointers...)` under construction.

    It starts by running the shape function into `%table`, and returns its error code if it fails.
    """

    def __init__(
        self, symbol: str, pointers: Sequence[str], spec: LibrarySpec, record: int
    ) -> None:
        self.size_arguments = [f"%size{n}" for n in range(len(spec.size_parameters))]
        parameters = ["ptr %context", *(f"i64 {size}" for size in self.size_arguments)]
        if spec.is_stream:
            parameters.append("i32 %last")
        parameters += [f"ptr {pointer}" for pointer in pointers]
        super().__init__(symbol, ", ".join(parameters), "", "i32")
        self.record = record
        self.table = spec.module.size_positions
        self.allocas.append(f"  %table = alloca [{len(self.table)} x i64]")

        sizes = list(self.size_arguments)
        if spec.is_stream:
            self.position = self.load_word(POSITION)
            self.is_last = self.value("icmp ne i32 %last, 0")
            sizes += [self.position, self.value(f"zext i1 {self.is_last} to i64")]
        for place, size in enumerate(sizes):
            address = self.value(f"getelementptr i64, ptr %table, i64 {place}")
            self.do(f"store i64 {size}, ptr {address}")
        workers = self.load_word(WORKERS)
        self.arena_bytes = self.value(f"call i64 @{SHAPE_FUNCTION}(ptr %table, i64 {workers})")
        error = self.value(f"trunc i64 {self.arena_bytes} to i32")
        self.return_unless(self.value(f"icmp sge i64 {self.arena_bytes}, 0"), error)

        if isinstance(spec.advance, Symbol):
            for place, parameter in enumerate(spec.size_parameters):
                if parameter != spec.advance:
                    self._check_unchanged(place)

    def _check_unchanged(self, place: int) -> None:
        """Returns `MISFIT` to C if this size has changed in the middle of a stream's signal."""
        latest = self.load_word(LATEST_SIZES + place)
        is_same = self.value(f"icmp eq i64 {self.size_arguments[place]}, {latest}")
        is_first_push = self.value(f"icmp eq i64 {self.position}, 0")
        self.return_unless(self.value(f"or i1 {is_same}, {is_first_push}"), MISFIT)

    def word_address(self, word: int) -> str:
        return self.value(_word_address(self.record, word))

    def load_word(self, word: int) -> str:
        return self.value(f"load i64, ptr {self.word_address(word)}")

    def return_unless(self, condition: str, code: int | str) -> None:
        """Emits a return of `code` for when `condition` is false."""
        label = self.name("check")
        self.do(f"br i1 {condition}, label %{label}.passed, label %{label}.failed")
        self.start_block(f"{label}.failed")
        self.do(f"ret i32 {code}")
        self.start_block(f"{label}.passed")

    def finish(self) -> str:
        """Ends the function with success, and returns its text."""
        self.do("ret i32 0")
        return self.text()


def _queues_word(spec: LibrarySpec) -> int:
    """Returns the word of the record at which the queues start."""
    return LATEST_SIZES + len(spec.size_parameters)


def _emit_shapes(spec: LibrarySpec, record: int) -> str:
    """Emits `NAME_shapes`, which writes each output's shape to an array of the caller's."""
    pointers = [f"%shape{n}" for n in range(len(spec.outputs))]
    shapes = _SizedFunction(f"{spec.name}_shapes", pointers, spec, record)
    for pointer, slot in zip(pointers, spec.module.arguments[len(spec.inputs) :], strict=True):
        for axis, size in enumerate(slot.buffer.shape):
            address = shapes.value(f"getelementptr i64, ptr {pointer}, i64 {axis}")
            shapes.do(f"store i64 {shapes.size(size)}, ptr {address}")
    return shapes.finish()


def _emit_run_or_push(spec: LibrarySpec, record: int) -> str:
    """Emits the function that makes room for a call with dynamic sizes, and then makes the call."""
    module, arguments = spec.module, _arrays(spec.module)
    run = _SizedFunction(spec.run_symbol, arguments, spec, record)
    arena_words = f"ptr {run.word_address(ARENA)}, ptr {run.word_address(ARENA_BYTES)}"
    run.return_unless(run.value(f"call i1 @grow({arena_words}, i64 {run.arena_bytes})"), TOO_LARGE)
    if module.queues:
        queues = run.word_address(_queues_word(spec))
        reserved = run.value(f"call i64 @{RESERVE}(ptr {queues}, ptr %table)")
        run.return_unless(run.value(f"icmp ne i64 {reserved}, 0"), TOO_LARGE)
        arguments.append(queues)
    arena = run.value(f"load ptr, ptr {run.word_address(ARENA)}")
    status = _call_entry(run, module, [*arguments, "%table"], arena)
    if module.checks_indices:
        run.return_unless(run.value(f"icmp eq i64 {status}, 0"), BAD_INDEX)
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
    push.do(f"store i64 {position}, ptr {push.word_address(POSITION)}")
    for word, size in enumerate(push.size_arguments, LATEST_SIZES):
        push.do(f"store i64 {size}, ptr {push.word_address(word)}")


def _emit_reset(spec: LibrarySpec, record: int) -> str:
    """Emits `NAME_reset`. A push at position 0 clears the queues, so this need not."""
    reset = FunctionBuilder(f"{spec.name}_reset", "ptr %context", "")
    reset.do(f"store i64 0, ptr {reset.value(_word_address(record, POSITION))}")
    reset.do("ret void")
    return reset.text()


def _dynamic_run(spec: LibrarySpec, record: int) -> RunCode:
    """Emits the functions of a library with dynamic sizes, whose record is at this offset."""
    functions = [GROW, _emit_shapes(spec, record)]
    if spec.is_stream:
        functions.append(_emit_reset(spec, record))
    functions.append(_emit_run_or_push(spec, record))
    on_create = (
        f"  %workers.at = {_word_address(record, WORKERS)}\n  store i64 %workers, ptr %workers.at\n"
    )
    on_destroy = (
        f"  %arena.at = {_word_address(record, ARENA)}\n"
        "  %arena = load ptr, ptr %arena.at\n"
        "  call void @free(ptr %arena)\n"
    )
    if spec.module.queues:
        on_destroy += f"  %queues = {_word_address(record, _queues_word(spec))}\n"
        on_destroy += f"  call void @{RELEASE}(ptr %queues)\n"
    record_bytes = 8 * _queues_word(spec) + QUEUE_BYTES * len(spec.module.queues)
    context_bytes = ceil_div(record_bytes, CACHE_LINE) * CACHE_LINE
    return RunCode("\n".join(functions), context_bytes, 0, on_create, on_destroy)
