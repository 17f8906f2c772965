"""Runs a routine on a GPU: each of its tasks is one thread, with scratch in global memory.

    for row in parallel(64):                 def sort(x, keys: i32[64, 9], y):
        keys = scratch(i32[9])        ->         for block in block(16):
        keys[0] = x[row, 0]                          for thread in thread(4):
                                                         keys[4*block + thread, 0] = x[...]

`tile` makes the threads. The pass `add_workspaces` then makes their scratch a value of the module.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.expr import Buffer
from tinyconv.ir.index import Index, conjoin
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    If,
    Kernel,
    LoopId,
    Statement,
    map_bodies,
    specialize,
)
from tinyconv.ir.module import Call, Module, ModuleStep, Slot, map_steps
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import ceil_div, size_hint
from tinyconv.ir.target import WARP, Gpu
from tinyconv.passes.loop.tree import map_loops, redirect


def tasks_as_threads(kernel: Kernel, gpu: Gpu) -> Kernel:
    """Binds the loops over a routine's tasks to the grid."""

    def in_one_thread(loop: For) -> For:
        return replace(loop, kind="unrolled") if loop.kind == "vector" else loop

    def on_the_grid(statement: Statement) -> Statement:
        if not isinstance(statement, For):  # It is a copy of one element.
            statement = For.named(LoopId("", "only"), 1, (statement,), "parallel")
        if statement.kind != "parallel":
            return statement
        # Tasks branch differently, so they share a warp only once every processor has some.
        tasks = statement.extent
        width = min(max(size_hint(tasks) // gpu.processors, 1), WARP)
        blocks = For.named(statement.id.suffixed("block"), ceil_div(tasks, width), (), "block")
        threads = For.named(statement.id.suffixed("thread"), width, (), "thread")
        task = blocks.var * width + threads.var
        body = specialize(map_loops(statement.body, in_one_thread), {statement.var: task})
        if guard := conjoin([task < tasks]):
            body = (If(guard, body),)
        return blocks.around((threads.around(body),))

    return kernel.with_body(tuple(map(on_the_grid, kernel.body)))


def _with_scratch_as_parameters(kernel: Kernel) -> tuple[Kernel, list[Buffer]]:
    """Returns a routine's kernel with a further result for each scratch buffer, and those."""
    workspaces: list[Buffer] = []

    def hoisted(body: Body, task: Index, tasks: int) -> Body:
        scratch = (s for s in body if isinstance(s, Allocate) and s.buffer.scope == "scratch")
        if first := next(scratch, None):
            own, rest = first.buffer, tuple(other for other in body if other is not first)
            whole = Buffer(own.name, (tasks, *own.shape), own.dtype)
            workspaces.append(whole)
            return hoisted(redirect(rest, own, lambda x: whole[task, *x.indices]), task, tasks)
        return tuple(map_bodies(s, lambda inner: hoisted(inner, task, tasks)) for s in body)

    def launch(blocks: Statement) -> Statement:
        match blocks:
            case For(block, (For(thread, body, "thread") as threads,), "block"):
                task, tasks = block * thread.extent + thread, block.extent * thread.extent
                return blocks.around((threads.around(hoisted(body, task, tasks)),))
        return blocks

    body = tuple(map(launch, kernel.body))
    *operands, result = kernel.parameters
    return replace(kernel, body=body, parameters=(*operands, *workspaces, result)), workspaces


def add_workspaces(module: Module) -> Module:
    """Gives each call of a routine a value for each of its kernel's scratch buffers."""
    changed = {
        kernel.name: _with_scratch_as_parameters(kernel)
        for kernel in module.kernels
        if any(plan.is_routine for plan in kernel.plans)
    }
    slots = dict(module.slots)
    new_name = Namer(slots)

    def with_workspaces(step: ModuleStep) -> ModuleStep:
        if not isinstance(step, Call) or step.kernel not in changed:
            return step
        on_heap = any(slots[name].block is not None for name in step.arguments)
        names = []
        for buffer in changed[step.kernel][1]:
            names.append(new_name(f"{step.results[-1]}.{buffer.name}"))
            value = replace(buffer, name="value")
            slots[names[-1]] = (
                Slot(value, "heap", block=len(slots)) if on_heap else Slot(value, "arena")
            )
        *operands, result = step.arguments
        return replace(step, arguments=(*operands, *names, result), result_count=len(names) + 1)

    steps = map_steps(module.steps, with_workspaces)
    kernels = tuple(changed[k.name][0] if k.name in changed else k for k in module.kernels)
    return replace(module, kernels=kernels, steps=steps, slots=slots)
