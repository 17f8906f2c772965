"""Replaces the innermost loop of a sum with a dot-product instruction, as VNNI and `sdot` are.

    for q in range(4):                                tensorize ->
        y[o] += int32(x[c, q]) * int32(w[o, c, q])        y[o] += dot(x[c, 0 :+4], w[o, c, 0 :+4])

Later passes treat the `Dot` as one product, so `vectorize` gives it its lanes.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.expr import Convert, Dot, Load, Select, loads, select
from tinyconv.ir.loops import Kernel, LoopId, Store
from tinyconv.passes.loop.tree import edit, find_loop, is_tested


def take_as_dot(kernel: Kernel, loop: LoopId, instruction: DotProduct) -> Kernel:
    """Makes one `Dot` of a loop that adds up products of neighbouring elements."""
    old = find_loop(kernel, loop)
    problem = f"{loop} does not add up {instruction.group} products of neighbours"
    match old.body:
        case (Store(target, value, "add", guard) as store,) if old.reduction:
            tests, term = (value.guard, value.then) if isinstance(value, Select) else ((), value)
        case _:
            raise ScheduleError(problem)
    factors: list[Load] = loads(term)
    if (
        old.extent != instruction.group
        or is_tested(store, old.var)
        or [(x.dtype, x.offset.stride(old.var)) for x in factors]
        != [(instruction.x, 1), (instruction.weight, 1)]
        or term != Convert(factors[0], instruction.sums) * Convert(factors[1], instruction.sums)
    ):
        raise ScheduleError(problem)
    groups = (replace(x.at({old.var: 0}), width=old.extent) for x in factors)
    value = select(tests, Dot(instruction, *groups), 0.0)
    return edit(kernel, (old, (Store(target, value, "add", guard),)))
