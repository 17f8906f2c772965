"""One task function that scales, transforms and packs weights of any shape, by tables of offsets.

    for row, column:
        cells[tap] = source[row + column + tap] * scale[row + column] if inside else 0
        for point: result[row + column + point] = sum of cells[tap] * matrix[point, tap]

A vector is `LANES` columns, and the arithmetic is in float64. Code for each layer's own shape would
take longer to compile than this takes to run.
"""

from __future__ import annotations

from typing import NamedTuple

from tinyconv.codegen.llvm.function import Function
from tinyconv.ir.dtypes import FORMATS, DType

PREPARE = "tinyconv_prepare"
LANES, MOST_TAPS = 16, 64
INDICES, WIDE, MASK = (f"<{LANES} x {scalar}>" for scalar in ("i64", "double", "i1"))


class Job(NamedTuple):
    """Addresses and counts, as 64-bit words. The four tables hold offsets, in elements."""

    source: int
    scale: int
    matrix: int
    result: int
    rows: int  # each has those in the source, the scale and the result, and 1 if it is outside
    columns: int  # the same four, for a vector at a time
    taps: int  # in the source
    points: int  # in the result
    row_count: int
    vector_count: int
    tap_count: int
    point_count: int
    task_rows: int


def emit_prepare(dtype: DType) -> str:
    task, real = Function(PREPARE, "ptr %job, i64 %task, i64 %worker", "external"), FORMATS[dtype]
    value, pointers, narrow = task.value, f"<{LANES} x ptr>", f"<{LANES} x {real.spelled}>"

    def cell(type_: str, base: str, *indices: object) -> str:
        for step in indices:
            base = value(f"getelementptr {type_}, ptr {base}, i64 {step}")
        return base

    def read(type_: str, base: str, *indices: object) -> str:
        return value(f"load {type_}, ptr {cell(type_, base, *indices)}, align 8", task.block)

    def splat(scalar: str, number: str) -> str:
        vector = f"<{LANES} x {scalar}>"
        first = f"{vector} {value(f'insertelement {vector} poison, {scalar} {number}, i32 0')}"
        return value(f"shufflevector {first}, {vector} poison, <{LANES} x i32> zeroinitializer")

    def write(number: str, place: str) -> None:
        task.do(f"store {WIDE} {number}, ptr {place}, align 8")

    def spread(scalar: str, base: str, offsets: str) -> str:
        return value(f"getelementptr {scalar}, ptr {base}, {INDICES} {offsets}")

    def gather(scalar: str, base: str, offsets: str, mask: str) -> str:
        vector = f"<{LANES} x {scalar}>"
        where = f"{pointers} {spread(scalar, base, offsets)}, i32 1, {MASK} {mask}"
        return value(f"call {vector} @llvm.masked.gather({where}, {vector} zeroinitializer)")

    def convert(how: str, old: str, number: str, new: str) -> str:
        return number if old == new else value(f"{how} {old} {number} to {new}")

    job = {}
    for number, name in enumerate(Job._fields):
        type_ = "ptr" if number < Job._fields.index("row_count") else "i64"
        job[name] = read(type_, "%job", number)
    cells, total = task.alloca(f"[{MOST_TAPS} x {WIDE}]", "cells"), task.alloca(WIDE, "total")
    start = value(f"mul i64 %task, {job['task_rows']}")
    left = value(f"sub i64 {job['row_count']}, {start}")
    count = value(f"call i64 @llvm.smin(i64 {left}, i64 {job['task_rows']})")

    with task.loop("row", count) as row, task.loop("vector", job["vector_count"]) as vector:
        down = cell("[4 x i64]", job["rows"], start, row)
        across = cell(f"[4 x {INDICES}]", job["columns"], vector)
        parts = ((splat("i64", read("i64", down, n)), read(INDICES, across, n)) for n in range(4))
        source, scale, result, outside = (value(f"add {INDICES} {a}, {b}") for a, b in parts)
        inside = value(f"icmp eq {INDICES} {outside}, zeroinitializer")
        scales = gather("double", job["scale"], scale, inside)
        with task.loop("tap", job["tap_count"]) as tap:
            base = cell(real.spelled, job["source"], read("i64", job["taps"], tap))
            wide = convert("fpext", narrow, gather(real.spelled, base, source, inside), WIDE)
            write(value(f"fmul {WIDE} {wide}, {scales}"), cell(WIDE, cells, tap))
        with task.loop("point", job["point_count"]) as point:
            write("splat (double -0.0)", total)
            line = value(f"mul i64 {point}, {job['tap_count']}")
            with task.loop("term", job["tap_count"]) as tap:
                factor = splat("double", read("double", job["matrix"], line, tap))
                term = value(f"fmul contract {WIDE} {factor}, {read(WIDE, cells, tap)}")
                write(value(f"fadd contract {WIDE} {read(WIDE, total)}, {term}"), total)
            base = cell(real.spelled, job["result"], read("i64", job["points"], point))
            rounded = convert("fptrunc", WIDE, read(WIDE, total), narrow)
            where = (
                f"{pointers} {spread(real.spelled, base, result)}, i32 1, {MASK} splat (i1 true)"
            )
            task.do(f"call void @llvm.masked.scatter({narrow} {rounded}, {where})")
    task.do("ret void")
    widths = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
    return f"{task.text()}\nattributes #0 = {{ nounwind {widths} }}\n"
