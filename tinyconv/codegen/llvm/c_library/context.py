"""Lays out an exported library's context, and emits `NAME_create` and `NAME_destroy`."""

from __future__ import annotations

from enum import IntEnum

from tinyconv.codegen.llvm.c_library.spec import LibrarySpec
from tinyconv.codegen.llvm.families import family_of
from tinyconv.codegen.llvm.interface import QUEUE_BYTES, SHAPE_FUNCTION, WORKSPACE_BYTES
from tinyconv.codegen.llvm.shape_function import table_layout
from tinyconv.ir.loops import For, walk
from tinyconv.ir.module import Module
from tinyconv.ir.target import MOST_THREADS


class Field(IntEnum):
    """The 8-byte words at which a context's fields start. A stream's queues follow the last."""

    POOL = 0
    WEIGHTS = 1
    WORKERS = 2
    POSITION = 3  # a stream's steps so far
    WORKSPACE = 4
    LATEST_SIZES = WORKSPACE + WORKSPACE_BYTES // 8  # the dynamic sizes of a stream's latest push


def queues_field(spec: LibrarySpec) -> int:
    return Field.LATEST_SIZES + len(spec.size_parameters)


def field_address(field: int) -> str:
    """Returns the instruction that finds a field of `%context`."""
    return f"getelementptr i64, ptr %context, i64 {field:d}"


# These two run even on a processor that is not supported, so they get the baseline's attributes.
CREATE_AND_DESTROY = """\
define ptr @{name}_create(i32 %threads) {baseline} {{
entry:
  %table = alloca [{table_length} x i64]
  %supported = call i32 @{name}_supported()
  %is_supported = icmp ne i32 %supported, 0
  %in_range = icmp ule i32 %threads, {most_threads}
  %valid = and i1 %is_supported, %in_range
  br i1 %valid, label %allocate, label %fail
allocate:
  %default = icmp eq i32 %threads, 0
  %wide = zext i32 %threads to i64
  %chosen = select i1 %default, i64 {planned_threads}, i64 %wide
  %workers = select i1 {is_parallel}, i64 %chosen, i64 1
  %context = call ptr @tinyconv_allocate(i64 {context_bytes})
  %has_context = icmp ne ptr %context, null
  br i1 %has_context, label %start, label %fail
start:
  %pool = call ptr @tinyconv_pool_create(i64 %workers)
  %has_pool = icmp ne ptr %pool, null
  br i1 %has_pool, label %fill, label %free
fill:
  %weights = call ptr @weights.acquire(ptr %pool)
  %pool.at = {POOL}
  %weights.at = {WEIGHTS}
  %workers.at = {WORKERS}
  store ptr %pool, ptr %pool.at
  store ptr %weights, ptr %weights.at
  store i64 %workers, ptr %workers.at
  %has_weights = icmp ne ptr %weights, null
  br i1 %has_weights, label %{then}, label %destroy
reserve:
  ; With static shapes a call cannot report a lack of memory, so the arena is allocated now.
  call i64 @{shape_function}(ptr %table, i64 %workers)
  %bytes.at = getelementptr i64, ptr %table, i64 {arena_place}
  %bytes = load i64, ptr %bytes.at
  %workspace = {WORKSPACE}
  %arena = call ptr @tinyconv_reserve_arena(ptr %workspace, i64 %bytes)
  %has_arena = icmp ne ptr %arena, null
  br i1 %has_arena, label %done, label %destroy
done:
  ret ptr %context
destroy:
  call void @{name}_destroy(ptr %context)
  br label %fail
free:
  call void @tinyconv_free(ptr %context)
  br label %fail
fail:
  ret ptr null
}}

define void @{name}_destroy(ptr %context) {baseline} {{
entry:
  %missing = icmp eq ptr %context, null
  br i1 %missing, label %done, label %stop
stop:
  %pool.at = {POOL}
  %workspace = {WORKSPACE}
  %queues = {queues}
  %pool = load ptr, ptr %pool.at
  call void @tinyconv_pool_destroy(ptr %pool)
  call void @tinyconv_release(ptr %workspace, ptr %queues, i64 {queue_count})
  call void @weights.release()
  call void @tinyconv_free(ptr %context)
  br label %done
done:
  ret void
}}
"""


def _has_parallel_loop(module: Module) -> bool:
    statements = (statement for kernel in module.kernels for statement in walk(kernel.body))
    return any(isinstance(loop, For) and loop.kind == "parallel" for loop in statements)


def emit_create_and_destroy(spec: LibrarySpec) -> str:
    """Returns the LLVM IR of `NAME_create` and `NAME_destroy`."""
    module, table = spec.module, table_layout(spec.module)
    return CREATE_AND_DESTROY.format(
        name=spec.name,
        baseline=family_of(spec.cpu.triple).baseline_attributes,
        planned_threads=spec.cpu.threads,
        most_threads=MOST_THREADS,
        is_parallel=int(_has_parallel_loop(module)),
        context_bytes=8 * queues_field(spec) + QUEUE_BYTES * len(module.queues),
        then="done" if spec.has_dynamic_sizes else "reserve",
        shape_function=SHAPE_FUNCTION,
        table_length=table.length,
        arena_place=table.arena,
        queues=field_address(queues_field(spec)),
        queue_count=len(module.queues),
        **{field.name: field_address(field) for field in Field},
    )
