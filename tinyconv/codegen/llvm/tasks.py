"""Emits the hand-over of a parallel loop to the thread pool, and the tests that cancel a call.

The kernel's emitter outlines the loop's body as `NAME.body`. This module adds what joins the two:

    kernel:                                     NAME(closure, step, worker):
        closure = {buffers, sizes, counters}        return if cancelled
        pool.run(NAME, closure, extent)             NAME.body(*closure, step, worker's scratch)
"""

from __future__ import annotations

from collections.abc import Collection

from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.interface import CANCELLED
from tinyconv.ir.index import index
from tinyconv.ir.loops import For, Kernel
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.work import estimate_work

# These two count executed statements.
LONG_LOOP = 1 << 26  # Such a loop takes tens of milliseconds.
LONG_STEP = 1 << 11  # Beside such an iteration, a test of the flag costs nothing.


def is_cancellable(loop: For) -> bool:
    """Tells whether each iteration should test `CANCELLED`, so that Ctrl-C need not wait long."""
    per_iteration = estimate_work(loop.body, lambda _: 1)
    extent = loop.var.extent
    may_be_long = is_dynamic(extent) or extent * per_iteration >= LONG_LOOP
    return may_be_long and per_iteration >= LONG_STEP


def return_if_cancelled(function: FunctionBuilder, status: str) -> None:
    """Emits a return for when the pointer `status` is not null and its `CANCELLED` word is set."""

    def load_flag() -> str:
        address = function.value(f"getelementptr i64, ptr {status}, i64 {CANCELLED}")
        return function.value(f"load atomic i64, ptr {address} monotonic, align 8")

    has_status = function.value(f"icmp ne ptr {status}, null")
    flag = function.choose(has_status, "i64", load_flag, lambda: "0")
    label = function.name("cancel")
    is_set = function.value(f"icmp ne i64 {flag}, 0")
    function.do(f"br i1 {is_set}, label %{label}.yes, label %{label}.no")
    function.start_block(f"{label}.yes")
    function.do("ret void")
    function.start_block(f"{label}.no")


def run_tasks(
    outer: FunctionBuilder, kernel: Kernel, name: str, pointers: Collection[str], count: int
) -> FunctionBuilder:
    """Emits into `outer` a parallel loop of `count` tasks, and returns the task function `name`.

    That function calls `name.body` with `pointers`, the sizes and loop counters of `outer`, the
    task's number, and the context that every kernel takes.
    """
    slots = len(pointers) + len(outer.sizes) + len(outer.counters) + 2  # and scratch and status
    closure = outer.alloca(f"[{slots} x i64]", "closure")
    task = FunctionBuilder(name, "ptr %closure, i64 %step, i64 %worker")
    positions = iter(range(slots))

    def capture(type_: str, value: int | str) -> str:
        """Passes a value of `outer` through the closure, and returns its name in `task`."""
        position = next(positions)
        address = outer.value(f"getelementptr i64, ptr {closure}, i64 {position}")
        outer.do(f"store {type_} {value}, ptr {address}")
        address = task.value(f"getelementptr i64, ptr %closure, i64 {position}")
        return task.value(f"load {type_}, ptr {address}")

    arguments = [f"ptr {capture('ptr', pointer)}" for pointer in pointers]
    task.sizes = {size: capture("i64", value) for size, value in outer.sizes.items()}
    arguments += [f"i64 {value}" for value in task.sizes.values()]
    arguments += [f"i64 {capture('i64', counter)}" for counter in outer.counters.values()]
    scratch = capture("ptr", "%scratch")
    status = capture("ptr", "%status")
    return_if_cancelled(task, status)

    # The scratch holds the part that workers share, and then a private part for each.
    earlier_workers = task.value(f"mul i64 %worker, {task.size(kernel.worker_bytes)}")
    offset = task.value(f"add i64 {earlier_workers}, {task.size(kernel.shared_bytes)}")
    private = task.value(f"getelementptr i8, ptr {scratch}, i64 {offset}")
    # The body gets no pool, since parallel loops do not nest.
    arguments += ["i64 %step", f"ptr {private}", "ptr null", f"ptr {status}"]
    task.do(f"call void @{name}.body({', '.join(arguments)})")
    task.do("ret void")
    _fork(outer, kernel, name, closure, count)
    return task


def _fork(function: FunctionBuilder, kernel: Kernel, task: str, closure: str, count: int) -> None:
    """Emits the call of the pool. Where dynamic sizes leave little work, a serial loop runs."""
    # This is True or False if it is known now, and otherwise the name of an `i1`.
    forks = function.test((*kernel.forks_if, index(count) > 1)) if kernel.sizes else True
    with function.only_if(forks):
        run = function.value("load ptr, ptr %pool")  # A pool's first word is its function.
        tasks = f"ptr @{task}, ptr {closure}, i64 {function.size(count)}"
        function.do(f"call void {run}(ptr %pool, {tasks})")
    if forks is not True:
        is_serial = True if forks is False else function.value(f"xor i1 {forks}, true")
        with function.only_if(is_serial), function.counted("task", count) as step:
            function.do(f"call void @{task}(ptr {closure}, i64 {step}, i64 0)")
