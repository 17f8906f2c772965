"""Hands a parallel loop to the pool, as a function of (captured values, task, worker)."""

from __future__ import annotations

from collections.abc import Collection

from tinyconv.codegen.llvm.function import Function
from tinyconv.ir.index import index
from tinyconv.ir.loops import Body, For, If, Kernel
from tinyconv.ir.sizes import is_dynamic, size_hint

CANCELLED = 1  # the word of `status` that is set to stop a call early
# These count statements. A long loop takes tens of milliseconds, and a long step hides a test.
LONG_LOOP, LONG_STEP = 1 << 26, 1 << 11


def _statements_run(body: Body) -> int:
    total = 0
    for statement in body:
        match statement:
            case For(var, inner):
                total += size_hint(var.extent) * _statements_run(inner)
            case If(_, then, otherwise):
                total += max(_statements_run(then), _statements_run(otherwise))
            case _:
                total += 1
    return total


def is_cancellable(loop: For) -> bool:
    """Tells whether each step should look at `CANCELLED`, so that Ctrl-C need not wait long."""
    step, extent = _statements_run(loop.body), loop.var.extent
    may_be_long = is_dynamic(extent) or extent * step >= LONG_LOOP
    return may_be_long and step >= LONG_STEP


def return_if_cancelled(function: Function, status: str) -> None:
    def flag() -> str:
        cell = function.value(f"getelementptr i64, ptr {status}, i64 {CANCELLED}")
        return function.value(f"load atomic i64, ptr {cell} monotonic, align 8")

    word = function.choose(function.value(f"icmp ne ptr {status}, null"), "i64", flag, lambda: "0")
    label, is_set = function.name("cancel"), function.value(f"icmp ne i64 {word}, 0")
    function.do(f"br i1 {is_set}, label %{label}.yes, label %{label}.no")
    function.start_block(f"{label}.yes")
    function.do("ret void")
    function.start_block(f"{label}.no")


def run_tasks(
    outer: Function, kernel: Kernel, name: str, pointers: Collection[str], count: int
) -> Function:
    """Gives the task `name`, which calls `name.body` with the pointers, sizes and counters."""
    captured = [
        *(("ptr", pointer) for pointer in pointers),
        *(("i64", number) for number in (*outer.sizes.values(), *outer.counters.values())),
        ("ptr", "%scratch"),
        ("ptr", "%status"),
    ]
    closure = outer.alloca(f"[{len(captured)} x i64]", "closure")
    task = Function(name, "ptr %closure, i64 %step, i64 %worker")
    loaded = []
    for position, (type_, value) in enumerate(captured):
        cell = outer.value(f"getelementptr i64, ptr {closure}, i64 {position}")
        outer.do(f"store {type_} {value}, ptr {cell}")
        cell = task.value(f"getelementptr i64, ptr %closure, i64 {position}")
        loaded.append(f"{type_} {task.value(f'load {type_}, ptr {cell}')}")
    *values, scratch, status = loaded
    sizes = (value.removeprefix("i64 ") for value in values[len(pointers) :])
    task.sizes = dict(zip(outer.sizes, sizes, strict=False))
    return_if_cancelled(task, status.removeprefix("ptr "))
    share = task.value(f"mul i64 %worker, {task.size(kernel.worker_bytes)}")
    start = task.value(f"add i64 {share}, {task.size(kernel.shared_bytes)}")
    own = task.value(f"getelementptr i8, {scratch}, i64 {start}")
    arguments = ", ".join([*values, "i64 %step", f"ptr {own}", "ptr null", status])
    task.do(f"call void @{name}.body({arguments})")
    task.do("ret void")
    _fork(outer, kernel, name, closure, count)
    return task


def _fork(function: Function, kernel: Kernel, task: str, closure: str, count: int) -> None:
    forks = function.test((*kernel.forks_if, index(count) > 1)) if kernel.sizes else True
    with function.only_if(forks):
        run = function.value("load ptr, ptr %pool")  # its first word is its function
        tasks = f"ptr @{task}, ptr {closure}, i64 {function.size(count)}"
        function.do(f"call void {run}(ptr %pool, {tasks})")
    if forks is not True:
        alone = not forks or function.value(f"xor i1 {forks}, true")
        with function.only_if(alone), function.counted("task", count) as step:
            function.do(f"call void @{task}(ptr {closure}, i64 {step}, i64 0)")
