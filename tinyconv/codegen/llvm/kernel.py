"""Emits a kernel's statements as an LLVM function: its loops, branches and stores.

The body of a parallel loop becomes a function of its own, which the thread pool calls for each
step. So does each nest that outlining.py picks. expressions.py emits the values, and memory.py the
accesses.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from tinyconv.codegen.llvm.blocks import LONGEST_HINT
from tinyconv.codegen.llvm.expressions import ExpressionEmitter
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.masks import tests_lanes
from tinyconv.codegen.llvm.memory import MemoryEmitter
from tinyconv.codegen.llvm.outlining import NestUses, may_outline, uses_if_outlined
from tinyconv.codegen.llvm.tasks import is_cancellable, return_if_cancelled, run_tasks
from tinyconv.codegen.llvm.transposes import transpose
from tinyconv.codegen.llvm.unit import UNNAMED, Definition, Unit
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import Apply, Dot, Expr, Load, Shuffle
from tinyconv.ir.index import Var
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Read,
    Store,
    When,
    While,
)
from tinyconv.ir.module import BAD_INDEX
from tinyconv.ir.sizes import smaller

# Every kernel takes these after its buffers. `status` is where checked code reports.
CONTEXT = ("ptr %scratch", "ptr %pool", "ptr %status")
# With this on a branch, LLVM keeps its registers for the other side.
SELDOM = ', !prof !{!"branch_weights", i32 1, i32 2000}'
DECLARATIONS = frozenset([Allocate, Let, Read])
NESTS_REMEMBERED = 256


def emit_kernel(unit: Unit, kernel: Kernel, number: int, linkage: str = "internal") -> None:
    """Adds the kernel's function to `unit`, with those of its parallel loops.

    `number` is what checked code writes to the status word when it leaves a buffer.
    """
    pointers = {buffer.name: f"%{buffer.name}.arg" for buffer in kernel.parameters}
    sizes = {symbol.size: f"%size{place}" for place, symbol in enumerate(kernel.sizes)}
    function = _new_function(kernel.name, pointers.values(), sizes.values())
    function.sizes.update(sizes)
    function.linkage = linkage
    memory = MemoryEmitter(unit, function, kernel, number, pointers)
    _StatementEmitter(memory, in_worker=False, outlines=may_outline(kernel)).finish(kernel.body)


@lru_cache(NESTS_REMEMBERED)
def _emit_nest(nest: Kernel, counters: tuple[Var, ...], checked_as: int | None) -> Definition:
    """Emits an outlined nest as a function of its buffers, sizes and counters, and the status."""
    pointers = {buffer.name: f"%{buffer.name}.arg" for buffer in nest.parameters}
    sizes = {symbol.size: f"%size{place}" for place, symbol in enumerate(nest.sizes)}
    steps = {var: f"%counter{place}" for place, var in enumerate(counters)}
    integers = [*sizes.values(), *steps.values()]
    function = _new_function(UNNAMED, pointers.values(), integers, ["ptr %status"])
    function.sizes.update(sizes)
    function.counters.update(steps)
    function.linkage = "external"
    unit = Unit(checked_as is not None)
    memory = MemoryEmitter(unit, function, nest, checked_as or 0, pointers)
    _StatementEmitter(memory, in_worker=True, outlines=False).finish(nest.body)
    return unit.named_by_hash("nest_")


def _new_function(
    name: str, pointers: Iterable[str], integers: Iterable[str], context: Iterable[str] = CONTEXT
) -> FunctionBuilder:
    """Starts a function that takes buffers, then sizes and counters, and then its context."""
    parameters = [
        *(f"ptr noalias {pointer}" for pointer in pointers),
        *(f"i64 {integer}" for integer in integers),
        *context,
    ]
    return FunctionBuilder(name, ", ".join(parameters))


class _StatementEmitter:
    """Emits the statements of one function. In a worker, a parallel loop runs as a serial one."""

    def __init__(self, memory: MemoryEmitter, in_worker: bool, outlines: bool) -> None:
        self.memory, self.function, self.unit = memory, memory.function, memory.unit
        self.values = ExpressionEmitter(memory)
        self.in_worker, self.outlines = in_worker, outlines

    def finish(self, body: Body) -> None:
        """Emits the function's whole body, and adds the function to the unit."""
        self.body(body)
        self.function.do("ret void")
        self.unit.functions.append(self.function.text())

    def body(self, body: Body) -> None:
        """Emits a block. The buffers and sizes that it declares end with it."""
        if DECLARATIONS.isdisjoint(map(type, body)):
            self._statements(body)
            return
        outer_sizes = dict(self.function.sizes)
        with self.memory.scope():
            self._statements(body)
        self.function.sizes = outer_sizes

    def _statements(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Store():
                    if statement.guard:
                        self.guarded_store(statement)
                    else:
                        self.store(statement)
                case For():
                    self.loop(statement)
                case If(guard, then, otherwise):
                    self.branch(self.function.test(guard), then, otherwise)
                case When(condition, inner, often):
                    self.branch(self.is_true(condition), inner, (), "" if often else SELDOM)
                case While():
                    self.repeat(statement)
                case Read():
                    self.read(statement)
                case Allocate():
                    self.memory.allocate(statement)
                case Let(symbol, definition):
                    self.function.sizes[symbol.size] = self.function.integer(definition)
                case Prefetch():
                    self.prefetch(statement)

    def is_true(self, condition: Expr) -> str:
        """Emits a boolean value as an `i1`."""
        return self.values.arithmetic("bool", 1).truth(self.values.emit(condition))

    def read(self, read: Read) -> None:
        """Sets a size from a value. Where that is tested, one out of range ends the function."""
        function, symbol = self.function, read.symbol
        value = function.sizes[symbol.size] = self.values.emit(read.value)
        if not (read.checked or self.unit.checked):
            return
        is_low = function.value(f"icmp slt i64 {value}, {symbol.least}")
        is_high = function.value(f"icmp sgt i64 {value}, {function.size(smaller(*symbol.limits))}")
        is_outside, label = function.value(f"or i1 {is_low}, {is_high}"), function.name("read")
        function.do(f"br i1 {is_outside}, label %{label}.outside, label %{label}.inside{SELDOM}")
        function.start_block(f"{label}.outside")
        code = BAD_INDEX if read.checked else self.memory.number
        function.do(f"store atomic i64 {code}, ptr %status monotonic, align 8")
        function.do("ret void")
        function.start_block(f"{label}.inside")

    def repeat(self, loop: While) -> None:
        """Emits a loop on a value. Nothing bounds its steps, so each tests for a cancelled call."""
        function, label = self.function, self.function.name("while")
        self.memory.flush()
        self.memory.forget(loop.body)
        function.do(f"br label %{label}.test")
        function.start_block(f"{label}.test")
        function.do(
            f"br i1 {self.is_true(loop.condition)}, label %{label}.body, label %{label}.end"
        )
        with function.branch(f"{label}.body", f"{label}.test"):
            return_if_cancelled(function, "%status")
            self.body(loop.body)
            self.memory.flush()
        function.start_block(f"{label}.end")

    def store(self, store: Store) -> None:
        """Emits a store that has no guard."""
        target, emit = store.target, self.values.emit
        match store.value, store.combine:
            case Apply("mul", factors), "add" if target.dtype in FLOATS:
                # As two instructions, LLVM can move them to different blocks, where none fuse.
                operands = [emit(operand) for operand in (*factors, target)]
                result = self.values.arithmetic(*target.type).intrinsic("fmuladd", *operands)
            case Shuffle((Load() as matrix,)) as shuffle, None if (
                target.buffer.scope == "register" and shuffle.transposed_rows
            ):
                self.transpose(target, matrix, shuffle.transposed_rows)
                return
            case Dot() as dot, "add":
                result = self.values.dot(dot, emit(target))
            case value, combine:
                result = emit(value)
                if combine:
                    arithmetic = self.values.arithmetic(*value.type)
                    result = arithmetic.apply(combine, (emit(target), result))
        self.memory.store(target, result)

    def guarded_store(self, store: Store) -> None:
        """Branches around a store, and masks it too if its guard differs among the lanes."""
        unguarded = (Store(store.target, store.value, store.combine),)
        if tests_lanes(store.guard, store.target):
            mask = self.memory.narrowed_mask(store.guard, store.target)
            with self.memory.masked(mask):
                self.branch(mask.any(), unguarded, ())
        else:
            self.branch(self.function.test(store.guard), unguarded, ())

    def transpose(self, target: Load, matrix: Load, height: int) -> None:
        """Stores a matrix transposed. It moves row by row, so that each stays in one register."""

        def row_of(whole: Load, number: int, width: int) -> Load:
            *outer, last = whole.indices
            return Load(whole.buffer, (*outer, last + number * width), width)

        width = matrix.width // height
        rows = [self.values.emit(row_of(matrix, number, width)) for number in range(height)]
        shuffle = self.values.arithmetic(*matrix.type).shuffle
        for number, column in enumerate(transpose(rows, width, matrix.buffer.item_size, shuffle)):
            self.memory.store(row_of(target, number, height), column)

    def prefetch(self, prefetch: Prefetch) -> None:
        self.unit.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        pointer = self.memory.element(prefetch.buffer, prefetch.offset)
        # Locality 2 brings a read only as far as the second cache. The last 1 means data.
        arguments = f"ptr {pointer}, i32 {prefetch.to_write:d}, i32 2, i32 1"
        self.function.do(f"call void @llvm.prefetch.p0({arguments})")

    def branch(self, holds: bool | str, then: Body, otherwise: Body, odds: str = "") -> None:
        """Emits an if, or just one side if `holds` is already known."""
        if isinstance(holds, bool):
            self.body(then if holds else otherwise)
            return
        self.memory.flush()
        label = self.function.name("if")
        self.function.do(f"br i1 {holds}, label %{label}.then, label %{label}.else{odds}")
        for side, body in (("then", then), ("else", otherwise)):
            with self.function.branch(f"{label}.{side}", f"{label}.end"):
                self.body(body)
                self.memory.flush()
        self.function.start_block(f"{label}.end")

    def loop(self, loop: For) -> None:
        """Emits a loop as copies of its body, as tasks for the pool, as a call, or as it is."""
        counters = self.function.counters
        if loop.kind == "unrolled":
            for step in range(loop.var.extent):
                counters[loop.var] = step
                self.body(loop.body)
            del counters[loop.var]
            return
        self.memory.flush()
        self.memory.forget(loop.body)
        if loop.kind == "parallel" and not self.in_worker:
            self.parallel(loop)
        elif self.outlines and not self.is_unrolled() and (uses := uses_if_outlined(loop)):
            self.call_nest(loop, uses)
        else:
            self.counted(loop)

    def counted(self, loop: For) -> None:
        counters = self.function.counters
        with self.function.counted(loop.var.name, loop.var.extent) as counter:
            counters[loop.var] = counter
            if is_cancellable(loop):
                return_if_cancelled(self.function, "%status")
            self.body(loop.body)
            self.memory.flush()
        del counters[loop.var]

    def is_unrolled(self) -> bool:
        """Tells whether this place is inside an unrolled loop, whose counter is a known number."""
        return int in map(type, self.function.counters.values())

    def call_nest(self, loop: For, uses: NestUses) -> None:
        """Emits a call of the function that a loop becomes, and notes that the unit needs it."""
        function, memory = self.function, self.memory
        sizes = tuple(symbol for symbol in uses.sizes if symbol.size in function.sizes)
        counters = tuple(var for var in function.counters if var in uses.counters)
        nest = Kernel(UNNAMED, uses.buffers, (loop,), sizes=sizes)
        definition = _emit_nest(nest, counters, memory.number if self.unit.checked else None)

        arguments = [("ptr", memory.pointers[buffer.name]) for buffer in uses.buffers]
        arguments += [("i64", str(function.sizes[symbol.size])) for symbol in sizes]
        arguments += [("i64", str(function.counters[var])) for var in counters]
        arguments.append(("ptr", "%status"))
        callee, types = f"void @{definition.symbol}", ", ".join(type_ for type_, _ in arguments)
        self.unit.nests[f"declare {callee}({types})"] = definition
        function.do(f"call {callee}({', '.join(map(' '.join, arguments))})")

    def parallel(self, loop: For) -> None:
        """Outlines the loop's body, which takes all that is in scope, and hands it to the pool."""
        outer, kernel = self.function, self.memory.kernel
        name = f"{kernel.name}.{outer.name('task')}"
        pointers = {buffer: f"%{buffer}.arg" for buffer in self.memory.pointers}
        counters: dict[Var, str] = {}
        for place, var in enumerate(outer.counters):
            is_usable = var.name not in pointers and len(var.name) <= LONGEST_HINT
            counters[var] = f"%{var.name}.arg" if is_usable else f"%counter{place}"
        counters[loop.var] = "%step"
        sizes = {size: f"%size{place}" for place, size in enumerate(outer.sizes)}
        integers = [*sizes.values(), *counters.values()]

        inner = _new_function(f"{name}.body", pointers.values(), integers)
        inner.sizes.update(sizes)
        inner.counters.update(counters)
        memory = MemoryEmitter(self.unit, inner, kernel, self.memory.number, pointers)
        _StatementEmitter(memory, in_worker=True, outlines=self.outlines).finish(loop.body)

        task = run_tasks(outer, kernel, name, self.memory.pointers.values(), loop.var.extent)
        self.unit.functions.append(task.text())
