"""Makes each nest of parallel loops one loop over tasks, or serial if waking workers costs more.

for n in parallel(2):               for task in parallel(14):
    for band in parallel(7):   ->       work(task // 7, task % 7)
        work(n, band)
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from tinyconv.ir.index import index
from tinyconv.ir.loops import For, Kernel, LoopId, Statement, map_bodies
from tinyconv.ir.loops import count_accesses as count_accesses  # TEMPORARY
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.passes.loop.nests import fuse_loops
from tinyconv.passes.loop.tree import perfect_nest

TASK = LoopId("", "task")
LEAST_ACCESSES = 12_000  # a few microseconds of work, which is what a hand-over costs


def parallelize(kernel: Kernel, threads: int) -> Kernel:
    cells = max((b.size for b in kernel.parameters), key=lambda n: (is_dynamic(n), size_hint(n)))
    if is_dynamic(cells):  # the work is taken to grow with the largest buffer
        enough = LEAST_ACCESSES * size_hint(cells) // max(count_accesses(kernel.body), 1)
        kernel = replace(kernel, forks_if=(index(cells) >= enough,))

    def visit(statement: Statement, allowed: bool) -> Statement:
        if isinstance(statement, For) and statement.kind == "parallel":
            if allowed and (is_dynamic(cells) or count_accesses((statement,)) >= LEAST_ACCESSES):
                chain = takewhile(
                    lambda loop: loop.kind == "parallel", perfect_nest((statement,))[0]
                )
                statement = fuse_loops(list(chain), TASK)
            else:
                statement = replace(statement, kind="serial")
            allowed = False
        return map_bodies(statement, lambda body: tuple(visit(inner, allowed) for inner in body))

    return replace(kernel, body=tuple(visit(statement, threads > 1) for statement in kernel.body))
