"""The CPU's `parallelize` pass: makes each nest of parallel loops one loop over tasks.

    for n in parallel(2):               for task in parallel(14):
        for h in parallel(7):      ->       work(task // 7, task % 7)
            work(n, h)

A nest becomes serial instead if waking the workers would cost more than it saves. With dynamic
sizes, each call decides that, by the kernel's `forks_if`.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from tinyconv.ir.expr import Apply
from tinyconv.ir.index import index
from tinyconv.ir.loops import Body, For, Kernel, LoopId, Statement, Store, map_bodies
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.work import count_accesses, estimate_work
from tinyconv.passes.loop.nests import fuse_loops
from tinyconv.passes.loop.tree import perfect_nest

TASK = LoopId("", "task")
LEAST_ACCESSES = 12_000  # a few microseconds of work, which is what a hand-over costs
FUNCTION_ACCESSES = 24  # take about as long as an exponential


def _work(body: Body) -> int:
    """Estimates the time that some statements take, in loads and stores."""

    def of_functions(statement: Statement) -> int:
        parts = statement.parts if isinstance(statement, Store) else []
        return len({x for x in parts if isinstance(x, Apply) and x.function in MATH_FUNCTIONS})

    return count_accesses(body) + FUNCTION_ACCESSES * estimate_work(body, of_functions)


def parallelize(kernel: Kernel, threads: int) -> Kernel:
    """Fuses each outermost nest of parallel loops that is worth sharing. The others turn serial."""
    dynamic_sizes = [buffer.size for buffer in kernel.parameters if is_dynamic(buffer.size)]
    if dynamic_sizes:
        # The work is taken to grow in proportion to the largest dynamic buffer.
        size = max(dynamic_sizes, key=size_hint)
        least_size = LEAST_ACCESSES * size_hint(size) // max(_work(kernel.body), 1)
        kernel = replace(kernel, forks_if=(index(size) >= least_size,))

    def visit_body(body: Body, may_fork: bool) -> Body:
        return tuple(visit(statement, may_fork) for statement in body)

    def visit(statement: Statement, may_fork: bool) -> Statement:
        if not (isinstance(statement, For) and statement.kind == "parallel"):
            return map_bodies(statement, lambda body: visit_body(body, may_fork))
        if may_fork and (dynamic_sizes or _work((statement,)) >= LEAST_ACCESSES):
            loops, _ = perfect_nest((statement,))
            loop = fuse_loops(list(takewhile(lambda loop: loop.kind == "parallel", loops)), TASK)
        else:
            loop = replace(statement, kind="serial")
        return loop.around(visit_body(loop.body, may_fork=False))

    return kernel.with_body(visit_body(kernel.body, may_fork=threads > 1))
