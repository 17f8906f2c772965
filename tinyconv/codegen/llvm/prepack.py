"""Emits the one native function that prepacks weights of any shape, by interpreting a plan.

    void tinyconv_prepack(int64_t *plan, void **sources, void *weights, void *scratch, void *pool)

Code specialised to each layer would take longer to compile than this takes to run.
`prepack_plan.py` gives the plan's format.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, cast

from tinyconv.codegen.llvm.arithmetic import ArithmeticEmitter
from tinyconv.codegen.llvm.blocks import Integer
from tinyconv.codegen.llvm.conversions import arithmetic_for, convert
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.prepack_plan import (
    COPIED_BYTES,
    FRAME_WORDS,
    FUNCTIONS,
    LANES,
    SCRATCH,
    USUAL_OPERATIONS,
    Instruction,
    Job,
    OffsetTerm,
)
from tinyconv.ir.dtypes import FLOATS, DType

PREPACK = "tinyconv_prepack"


class _Context(NamedTuple):
    """Holds the addresses that all the tasks of a job share."""

    plan: str
    sources: str
    scratch: str
    result: str
    job: str


class _Function(FunctionBuilder):
    """A function under construction, with helpers for reading a plan."""

    def text(self) -> str:
        # An attribute group would clash with those of a module that this one is appended to.
        widths = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
        return super().text().replace(" #0 {", f" nounwind {widths} {{", 1)

    def op(self, name: str, left: Integer, right: Integer) -> str:
        if name == "umin":
            return self.value(f"call i64 @llvm.umin.i64(i64 {left}, i64 {right})")
        return self.value(f"{name} i64 {left}, {right}")

    def address(self, base: str, offset: Integer, type_: str = "i64") -> str:
        return self.value(f"getelementptr {type_}, ptr {base}, i64 {offset}")

    def load(self, type_: str, address: str) -> str:
        # A load is reused only within its basic block, since a loop may store there in between.
        return self.value(f"load {type_}, ptr {address}, align 1", epoch=self.block)

    def store(self, type_: str, value: str, address: str) -> None:
        self.do(f"store {type_} {value}, ptr {address}, align 1")

    def record(self, fields: Sequence[str], address: str, type_: str = "i64") -> dict[str, str]:
        return {name: self.load(type_, self.address(address, n)) for n, name in enumerate(fields)}

    def sum_at(self, plan: str, position: str, number: str) -> str:
        return self.value(f"call i64 @{PREPACK}.sum(ptr {plan}, i64 {position}, i64 {number})")

    @contextmanager
    def each(self, hint: str, count: str) -> Iterator[str]:
        """Opens a loop that may have no steps."""
        with self.only_if(self.op("icmp ne", count, 0)), self.loop(hint, count) as counter:
            yield counter

    @contextmanager
    def records(self, fields: Sequence[str], first: str, count: str) -> Iterator[str]:
        """Opens a loop over some records, and yields the address of each."""
        with self.each("record", count) as number:
            yield self.address(first, number, f"[{len(fields)} x i64]")


def _emit_sum() -> str:
    f = _Function(f"{PREPACK}.sum", "ptr %plan, i64 %position, i64 %number", result="i64")
    start, total = f.address("%plan", "%position"), f.alloca("i64", "total")
    head = f.record(("constant", "count"), start)
    f.store("i64", head["constant"], total)
    with f.records(OffsetTerm._fields, f.address(start, len(head)), head["count"]) as address:
        term = f.record(OffsetTerm._fields, address)
        inner = f.choose(
            f.op("icmp ne", term["inner"], 0),
            "i64",
            lambda: f.sum_at("%plan", term["inner"], "%number"),
            lambda: "%number",
        )
        digit = f.op("urem", f.op("udiv", inner, term["divisor"]), term["modulus"])
        entry = f.choose(
            f.op("icmp ne", term["table"], 0),
            "i64",
            lambda: f.load("i64", f.address("%plan", f.op("add", term["table"], digit))),
            lambda: digit,
        )
        f.store("i64", f.op("add", f.load("i64", total), f.op("mul", entry, term["factor"])), total)
    f.do(f"ret i64 {f.load('i64', total)}")
    return f.text()


class _Interpreter(_Function):
    """The function that runs one instruction on `%count` columns, for the tap or point `%inner`.

    `%frame` holds each offset's parts for those columns, and then the registers.
    """

    def __init__(self, operations: Sequence[str]) -> None:
        parameters = "ptr %context, ptr %instruction, ptr %frame, i64 %count, i64 %first_register"
        super().__init__(f"{PREPACK}.instruction", f"{parameters}, i64 %step, i64 %inner")
        self.total = self.alloca(f"<{LANES} x double>", "total")
        self.context = _Context(**self.record(_Context._fields, "%context", "ptr"))
        self.job = self.record(Job._fields, self.context.job)
        self.instruction = self.record(Instruction._fields, "%instruction")
        self.doubles = self._emitter("float64", LANES)
        cases = " ".join(f"i64 {code}, label %case{code}" for code in range(len(operations)))
        self.do(f"switch i64 {self.instruction['operation']}, label %done [{cases}]")
        for code, operation in enumerate(operations):
            with self.branch(f"case{code}", "done"):
                name, *dtype = operation.split()
                if name in FUNCTIONS:
                    self._function(name)
                else:
                    getattr(self, f"_{name}")(*dtype)
        self.start_block("done")
        self.do("ret void")

    def _emitter(self, dtype: DType, lanes: int = 1) -> ArithmeticEmitter:
        # LLVM declares the intrinsics itself, so none is declared twice in a larger module.
        return arithmetic_for(self, dtype, lanes, set())

    def _in_frame(self, number: str) -> str:
        return self.address("%frame", self.op("mul", number, self.job["width"]))

    def _register(self, operand: int = 0) -> str:
        first = self.op("add", self.job["offset_count"], "%first_register")
        own = self.op("add", first, self.instruction["register"])
        return self._in_frame(self.op("add", own, operand))

    def _source(self) -> str:
        number = self.instruction["source"]
        return self.choose(
            self.op("icmp eq", number, SCRATCH),
            "ptr",
            lambda: self.context.scratch,
            lambda: self.load("ptr", self.address(self.context.sources, number)),
        )

    def _splat(self, number: str) -> str:
        return self._emitter("float64").shuffle([(number, 1)], [0] * LANES)

    def _step_part(self) -> str:
        return self.sum_at(self.context.plan, self.instruction["step_part"], "%step")

    def _column_parts(self) -> str:
        return self._in_frame(self.instruction["offset"])

    @contextmanager
    def _columns(self) -> Iterator[tuple[str, str]]:
        """Opens a loop over the columns, and yields each one's offset and place in the register."""
        step_part, column_parts, register = (
            self._step_part(),
            self._column_parts(),
            self._register(),
        )
        with self.loop("column", "%count") as column:
            offset = self.op("add", step_part, self.load("i64", self.address(column_parts, column)))
            yield offset, self.address(register, column)

    @contextmanager
    def _vectors(self) -> Iterator[str]:
        """Opens a loop over the columns, and yields the first of each vector."""
        count = self.op("udiv", self.op("add", "%count", LANES - 1), LANES)
        with self.loop("vector", count) as vector:
            yield self.op("mul", vector, LANES)

    def _read(self, column: str, operand: int = 0) -> str:
        return self.load(self.doubles.type, self.address(self._register(operand), column))

    def _write(self, column: str, vector: str) -> None:
        self.store(self.doubles.type, vector, self.address(self._register(), column))

    # Each method below emits the operation of its name.

    def _copy(self) -> None:
        start = self.op("mul", "%step", COPIED_BYTES)
        size = self.op("umin", self.op("sub", self.instruction["argument"], start), COPIED_BYTES)
        to, source = (self.address(at, start, "i8") for at in (self.context.result, self._source()))
        self.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {source}, i64 {size}, i1 false)")

    def _load(self, dtype: DType) -> None:
        source, element = self._source(), self._emitter(dtype)
        with self._columns() as (offset, place):
            # An offset may be out of range where a later instruction discards the value.
            inside = self.op("umin", offset, self.instruction["argument"])
            value = self.load(element.type, self.address(source, inside, element.type))
            self.store("double", convert(element, value, "float64"), place)

    def _store(self, format_: str) -> None:
        dtype = "float32" if format_ == "tf32" else cast(DType, format_)

        def store(value: str, offset: str, lanes: int) -> None:
            narrow, value = self._emitter(dtype, lanes), self._narrowed(value, dtype, lanes)
            if format_ == "tf32":
                value = narrow.rounded("round_tf32", value)
            address = self.address(self.context.result, offset, self._emitter(dtype).type)
            self.store(narrow.type, value, address)

        start = self._step_part()
        with self.only_if(self.op("icmp ne", self.job["is_dense"], 0)):
            first = self.op("add", start, self.load("i64", self._column_parts()))
            with self._vectors() as column:
                store(self._read(column), self.op("add", first, column), LANES)
        is_scattered = self.op("icmp eq", self.job["is_dense"], 0)
        with self.only_if(is_scattered), self._columns() as (offset, place):
            store(self.load("double", place), offset, 1)

    def _narrowed(self, value: str, dtype: DType, lanes: int = 1) -> str:
        """Rounds to a float. For any other dtype the value is whole, and wraps round."""
        doubles, words = self._emitter("float64", lanes), self._emitter("int64", lanes)
        if dtype in FLOATS:
            return convert(doubles, value, dtype)
        return convert(words, self.value(f"fptosi {doubles.type} {value} to {words.type}"), dtype)

    def _round(self, dtype: DType) -> None:
        with self._vectors() as column:
            narrow = self._narrowed(self._read(column), dtype, LANES)
            self._write(column, convert(self._emitter(dtype, LANES), narrow, "float64"))

    def _cast(self, dtype: DType) -> None:
        with self._vectors() as column:
            narrow = convert(self.doubles, self._read(column), dtype)
            self._write(column, convert(self._emitter(dtype, LANES), narrow, "float64"))

    def _index(self) -> None:
        with self._columns() as (offset, place):
            self.store("double", self.value(f"sitofp i64 {offset} to double"), place)

    def _constant(self) -> None:
        vector = self._splat(self.value(f"bitcast i64 {self.instruction['argument']} to double"))
        with self._vectors() as column:
            self._write(column, vector)

    def _transform(self) -> None:
        type_, tap_count = self.doubles.type, self.job["tap_count"]
        matrix = self.address(self.context.plan, self.instruction["argument"])
        row = self.address(matrix, self.op("mul", "%inner", tap_count))
        with self._vectors() as column:
            self.do(f"store {type_} splat (double -0.0), ptr {self.total}")  # It keeps a 0's sign.
            with self.loop("tap", tap_count) as tap:
                factor = self._splat(self.load("double", self.address(row, tap)))
                register = self._in_frame(self.op("add", self.job["offset_count"], tap))
                weights = self.load(type_, self.address(register, column))
                term = self.value(f"fmul {type_} {factor}, {weights}")
                total = self.value(f"fadd {type_} {self.load(type_, self.total)}, {term}")
                self.store(type_, total, self.total)
            self._write(column, self.load(type_, self.total))

    def _function(self, name: str) -> None:
        doubles = self.doubles
        with self._vectors() as column:
            operands = [self._read(column, operand) for operand in range(FUNCTIONS[name])]
            if name == "lt":
                result = doubles.choose("olt", operands[0], operands[1], 1.0, 0.0)
            elif name == "rint":  # An old processor would call a library. Adding 2**52 rounds too.
                size = doubles.intrinsic("fabs", *operands)
                whole = doubles.binary("sub", doubles.binary("add", size, 2.0**52), 2.0**52)
                whole = doubles.choose("olt", size, 2.0**52, whole, size)
                result = doubles.intrinsic("copysign", whole, *operands)
            else:
                result = doubles.apply(name, operands)
            self._write(column, result)


def _emit_task() -> str:
    f = _Function(f"{PREPACK}.task", "ptr %context, i64 %task, i64 %worker")
    frame = f.alloca(f"[{FRAME_WORDS} x i64]", "frame")
    context = _Context(**f.record(_Context._fields, "%context", "ptr"))
    job = f.record(Job._fields, context.job)
    width = job["width"]
    strips = f.op("udiv", f.op("add", job["column_count"], f.op("sub", width, 1)), width)
    first_column = f.op("mul", f.op("urem", "%task", strips), width)
    columns = f.op("umin", f.op("sub", job["column_count"], first_column), width)
    first_row = f.op("mul", f.op("udiv", "%task", strips), job["rows_per_task"])
    rows = f.op("umin", f.op("sub", job["row_count"], first_row), job["rows_per_task"])

    with f.each("offset", job["offset_count"]) as number:
        position = f.load("i64", f.address(context.plan, f.op("add", job["offsets"], number)))
        parts = f.address(frame, f.op("mul", number, width))
        with f.loop("column", columns) as column:
            part = f.sum_at(context.plan, position, f.op("add", first_column, column))
            f.store("i64", part, f.address(parts, column))

    with f.loop("row", rows) as row:
        for kind in "tap", "point":
            count, program = job[f"{kind}_count"], f.address(context.plan, job[f"{kind}_program"])
            with f.each(kind, count) as inner:
                step = f.op("add", f.op("mul", f.op("add", first_row, row), count), inner)
                first_register = inner if kind == "tap" else job["tap_count"]
                with f.records(Instruction._fields, program, job[f"{kind}_instructions"]) as at:
                    pointers = f"ptr %context, ptr {at}, ptr {frame}"
                    numbers = f"i64 {columns}, i64 {first_register}, i64 {step}, i64 {inner}"
                    f.do(f"call void @{PREPACK}.instruction({pointers}, {numbers})")
    f.do("ret void")
    return f.text()


def _emit_entry() -> str:
    parameters = "ptr %plan, ptr %sources, ptr %weights, ptr %scratch, ptr %pool"
    f = _Function(PREPACK, parameters, "external")
    context = f.alloca(f"[{len(_Context._fields)} x ptr]", "context")
    jobs = f.record(("first", "count"), "%plan")
    with f.records(Job._fields, f.address("%plan", jobs["first"]), jobs["count"]) as address:
        job = f.record(Job._fields, address)
        in_scratch = f.op("icmp ne", job["in_scratch"], 0)
        memory = f.value(f"select i1 {in_scratch}, ptr %scratch, ptr %weights")
        result = f.address(memory, job["result"], "i8")
        for place, pointer in enumerate(_Context("%plan", "%sources", "%scratch", result, address)):
            f.store("ptr", pointer, f.address(context, place))
        run = f.load("ptr", "%pool")  # A pool's first word is its function.
        tasks = f"ptr @{PREPACK}.task, ptr {context}, i64 {job['task_count']}"
        f.do(f"call void {run}(ptr %pool, {tasks})")
    f.do("ret void")
    return f.text()


@cache
def emit_prepack(operations: tuple[str, ...] = ()) -> str:
    """Returns an LLVM module with `tinyconv_prepack`, which may be appended to another module.

    `operations` are those that a plan needs beyond `USUAL_OPERATIONS`.
    """
    interpreter = _Interpreter(USUAL_OPERATIONS + operations)
    return "\n\n".join([_emit_sum(), interpreter.text(), _emit_task(), _emit_entry()]) + "\n"
