"""The function that checks a call's open sizes, and works out all that follows from them.

    int64_t tinyconv_plan(int64_t *table, int64_t workers)

The table starts with the sizes, and gains the rest of `Module.measures`. The result is the bytes
of the arena, or else `MISFIT` or `TOO_LARGE`.
"""

from __future__ import annotations

from functools import reduce

from tinyconv.codegen.llvm.function import Function, Integer, literal
from tinyconv.ir.loops import Module
from tinyconv.ir.sizes import LONGEST_AXIS, Symbol
from tinyconv.ir.target import MOST_THREADS

PLAN = "tinyconv_plan"
MISFIT, TOO_LARGE = -1, -2
LARGEST_PRODUCT = 1 << 52  # so that no sum of products overflows


class _Careful(Function):
    """Notes each product that is too large."""

    def __init__(self) -> None:
        super().__init__(PLAN, "ptr %table, i64 %workers", "external", "i64")
        self.overflows: list[str] = []

    def multiply(self, first: Integer, second: Integer) -> Integer:
        reals = (self.value(f"sitofp i64 {factor} to double") for factor in (first, second))
        product = self.value("fmul double {}, {}".format(*reals))
        square = self.value(f"fmul double {product}, {product}")
        limit = literal(LARGEST_PRODUCT**2, "float64")
        self.overflows.append(self.value(f"fcmp ogt double {square}, {limit}"))
        return super().multiply(first, second)

    def any(self, tests: list[str]) -> str:
        return reduce(lambda a, b: self.value(f"or i1 {a}, {b}"), dict.fromkeys(tests), "false")


def emit_plan(module: Module) -> str:
    plan, given = _Careful(), [symbol.size for symbol in module.shape_constraints.sizes]
    plan.table = {size: place for place, size in enumerate(given)}
    plan.sizes[(workers := Symbol("workers", limits=(MOST_THREADS,)).size)] = "%workers"
    negatives, misfits = (
        [plan.value(f"icmp slt i64 {plan.size(n)}, 0") for n in sizes]
        for sizes in (given, module.shape_constraints.constraints)
    )
    plan.overflows += [plan.value(f"icmp sgt i64 {plan.size(n)}, {LONGEST_AXIS}") for n in given]
    for size, place in module.measures.items():
        cell = plan.value(f"getelementptr i64, ptr %table, i64 {place}")
        plan.do(f"store i64 {plan.size(size)}, ptr {cell}")
    for slot in module.arguments:
        plan.size(slot.buffer.bytes)
    result = plan.size(module.arena_bytes(workers))
    for tests, code in ((misfits, MISFIT), (plan.overflows, TOO_LARGE), (negatives, MISFIT)):
        result = plan.value(f"select i1 {plan.any(tests)}, i64 {code}, i64 {result}")
    plan.do(f"ret i64 {result}")
    return plan.text()
