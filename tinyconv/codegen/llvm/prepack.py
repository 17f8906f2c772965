"""Emits the one native function that prepacks weights of any shape, driven by tables of offsets.

Prepacking gathers a weight into the layout that its kernel reads. On the way it may scale it (a
folded batch norm) and multiply each filter's taps by a small matrix (Winograd's transform):

    for row, column:
        for tap:
            taps[tap] = source[row + column + tap] * scale[row + column] if inside else 0
        for point:
            result[row + column + point] = sum(taps[tap] * matrix[point, tap] for tap)

A *tap* is one weight of a filter, and a *point* is one element of the transformed filter.
Winograd's F(2x2, 3x3) turns 9 taps into 16 points; without a matrix there is one of each. The rows
and the columns together cover the result's other axes, such as its channels.

In an index, each of those loop variables stands for an offset that a table gives for that array.
`runtime/cpu/weights.py` builds the tables. A vector is `LANES` columns, a task of the thread pool
is a range of rows, and the arithmetic is in float64. Code specialised to each layer's shape would
take longer to compile than this takes to run.
"""

from __future__ import annotations

from typing import NamedTuple

from tinyconv.codegen.llvm.blocks import Integer
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.spelling import type_name
from tinyconv.ir.dtypes import DType

PREPACK = "tinyconv_prepack"
LANES = 16
# The length of `taps`, which is on the stack. The native code does not check it:
# `runtime/cpu/weights.py` leaves a weight with more taps to NumPy.
MOST_TAPS = 64

# LLVM's types for a vector of columns.
OFFSETS = f"<{LANES} x i64>"
DOUBLES = f"<{LANES} x double>"
MASK = f"<{LANES} x i1>"
POINTERS = f"<{LANES} x ptr>"


class PrepackJob(NamedTuple):
    """The function's argument, as 64-bit words: eight addresses and then five counts.

    An entry of `rows` or `columns` has four numbers. Three are offsets, in elements, into `source`,
    `scale` and `result`. The fourth is 1 if the entry is padding, and otherwise 0.
    """

    source: int
    scale: int  # float64
    matrix: int  # float64[point_count][tap_count]
    result: int
    rows: int  # int64[row_count][4]
    columns: int  # int64[vector_count][4][LANES]
    taps: int  # int64[tap_count], offsets into `source`
    points: int  # int64[point_count], offsets into `result`
    row_count: int
    vector_count: int
    tap_count: int
    point_count: int
    rows_per_task: int


class _PrepackFunction(FunctionBuilder):
    """The function under construction, with helpers for vectors of `LANES` columns.

    The inherited `value` emits an instruction, unless it can reuse an earlier one of the same text
    and `epoch`. It hoists all but loads and calls out of the loops that they do not depend on.
    `do` emits an instruction where it stands.
    """

    def address(self, type_: str, base: str, *indices: Integer) -> str:
        """Returns the address of `base[sum(indices)]`, in an array of `type_`."""
        for index in indices:
            base = self.value(f"getelementptr {type_}, ptr {base}, i64 {index}")
        return base

    def load(self, type_: str, base: str, *indices: Integer) -> str:
        """Returns the value of `base[sum(indices)]`, in an array of `type_`."""
        address = self.address(type_, base, *indices)
        # A load is reused only within its basic block, since a loop may store there in between.
        return self.value(f"load {type_}, ptr {address}, align 8", epoch=self.block)

    def store_doubles(self, vector: str, address: str) -> None:
        self.do(f"store {DOUBLES} {vector}, ptr {address}, align 8")

    def splat(self, scalar: str, number: str) -> str:
        vector = f"<{LANES} x {scalar}>"
        first = self.value(f"insertelement {vector} poison, {scalar} {number}, i32 0")
        zeros = f"<{LANES} x i32> zeroinitializer"
        return self.value(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def gather(self, scalar: str, base: str, offsets: str, mask: str) -> str:
        """Returns `base[offsets]` in the lanes of `mask`, and 0 in the others."""
        vector = f"<{LANES} x {scalar}>"
        pointers = self.value(f"getelementptr {scalar}, ptr {base}, {OFFSETS} {offsets}")
        arguments = f"{POINTERS} {pointers}, i32 1, {MASK} {mask}, {vector} zeroinitializer"
        return self.value(f"call {vector} @llvm.masked.gather({arguments})")

    def scatter(self, scalar: str, base: str, offsets: str, values: str) -> None:
        """Stores all lanes of `values` to `base[offsets]`."""
        pointers = self.value(f"getelementptr {scalar}, ptr {base}, {OFFSETS} {offsets}")
        destination = f"{POINTERS} {pointers}, i32 1, {MASK} splat (i1 true)"
        self.do(f"call void @llvm.masked.scatter(<{LANES} x {scalar}> {values}, {destination})")

    def convert(self, instruction: str, old_type: str, vector: str, new_type: str) -> str:
        """Applies a cast instruction to `vector`, unless the two types are the same."""
        if old_type == new_type:
            return vector
        return self.value(f"{instruction} {old_type} {vector} to {new_type}")


def emit_prepack(dtype: DType) -> str:
    """Returns an LLVM module with `void tinyconv_prepack(job, task, worker)`, for this dtype."""
    task = _PrepackFunction(PREPACK, "ptr %job, i64 %task, i64 %worker", "external")
    element, elements = type_name(dtype), type_name(dtype, LANES)
    first_count = PrepackJob._fields.index("row_count")
    job = {
        name: task.load("ptr" if place < first_count else "i64", "%job", place)
        for place, name in enumerate(PrepackJob._fields)
    }
    taps = task.alloca(f"[{MOST_TAPS} x {DOUBLES}]", "taps")
    total = task.alloca(DOUBLES, "total")
    first_row = task.value(f"mul i64 %task, {job['rows_per_task']}")
    rows_left = task.value(f"sub i64 {job['row_count']}, {first_row}")
    row_count = task.value(f"call i64 @llvm.smin(i64 {rows_left}, i64 {job['rows_per_task']})")

    with task.loop("row", row_count) as row, task.loop("vector", job["vector_count"]) as vector:
        row_entry = task.address("[4 x i64]", job["rows"], first_row, row)
        column_entry = task.address(f"[4 x {OFFSETS}]", job["columns"], vector)
        sums = []
        for field in range(4):
            of_row = task.splat("i64", task.load("i64", row_entry, field))
            of_columns = task.load(OFFSETS, column_entry, field)
            sums.append(task.value(f"add {OFFSETS} {of_row}, {of_columns}"))
        source_offsets, scale_offsets, result_offsets, padding = sums
        inside = task.value(f"icmp eq {OFFSETS} {padding}, zeroinitializer")
        scales = task.gather("double", job["scale"], scale_offsets, inside)

        with task.loop("tap", job["tap_count"]) as tap:
            base = task.address(element, job["source"], task.load("i64", job["taps"], tap))
            weights = task.gather(element, base, source_offsets, inside)
            widened = task.convert("fpext", elements, weights, DOUBLES)
            scaled = task.value(f"fmul {DOUBLES} {widened}, {scales}")
            task.store_doubles(scaled, task.address(DOUBLES, taps, tap))

        with task.loop("point", job["point_count"]) as point:
            task.store_doubles("splat (double -0.0)", total)  # Adding to -0 keeps a zero's sign.
            matrix_row = task.value(f"mul i64 {point}, {job['tap_count']}")
            with task.loop("term", job["tap_count"]) as tap:
                factor = task.splat("double", task.load("double", job["matrix"], matrix_row, tap))
                scaled = task.load(DOUBLES, taps, tap)
                term = task.value(f"fmul contract {DOUBLES} {factor}, {scaled}")
                so_far = task.load(DOUBLES, total)
                task.store_doubles(task.value(f"fadd contract {DOUBLES} {so_far}, {term}"), total)
            base = task.address(element, job["result"], task.load("i64", job["points"], point))
            rounded = task.convert("fptrunc", DOUBLES, task.load(DOUBLES, total), elements)
            # This needs no mask: the table fills the last vector by repeating the last column.
            task.scatter(element, base, result_offsets, rounded)
    task.do("ret void")
    # `text` marks the function with the attribute group #0, which the module must define.
    widths = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
    return f"{task.text()}\nattributes #0 = {{ nounwind {widths} }}\n"
