"""Emits the shape function, which checks a call's dynamic sizes and computes all that they imply.

    int64_t tinyconv_shape_function(int64_t *table, int64_t workers)

The caller puts the dynamic sizes at the start of `table`. The function fills in the rest of
`Module.size_positions`: the outputs' shapes, the kernels' extents and the offsets in the arena. It
returns the bytes of the arena, or else `MISFIT` or `TOO_LARGE`.

It runs before each call with new sizes, on the host, whether the program is for the CPU or a GPU.
"""

from __future__ import annotations

from tinyconv.codegen.llvm.blocks import Integer
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.spelling import literal
from tinyconv.ir.module import Module
from tinyconv.ir.sizes import LONGEST_AXIS, Symbol
from tinyconv.ir.target import MOST_THREADS

SHAPE_FUNCTION = "tinyconv_shape_function"
MISFIT = -1  # A size is negative, or a shape constraint fails.
TOO_LARGE = -2  # The arithmetic could overflow.
LARGEST_PRODUCT = 1 << 52  # so that no sum of products overflows


class _OverflowCheckedFunction(FunctionBuilder):
    """A function under construction that also tests each product of sizes for being too large."""

    def __init__(self) -> None:
        super().__init__(SHAPE_FUNCTION, "ptr %table, i64 %workers", "external", "i64")
        self.overflows: list[str] = []  # the `i1` result of each test

    def multiply(self, first: Integer, second: Integer) -> Integer:
        # The test is made in floating point, which cannot wrap. Squaring drops the sign.
        left = self.value(f"sitofp i64 {first} to double")
        right = self.value(f"sitofp i64 {second} to double")
        product = self.value(f"fmul double {left}, {right}")
        square = self.value(f"fmul double {product}, {product}")
        limit = literal(LARGEST_PRODUCT**2, "float64")
        self.overflows.append(self.value(f"fcmp ogt double {square}, {limit}"))
        return super().multiply(first, second)

    def is_negative(self, size: int) -> str:
        return self.value(f"icmp slt i64 {self.size(size)}, 0")

    def any_of(self, conditions: list[str]) -> str:
        result = "false"
        for condition in dict.fromkeys(conditions):
            result = self.value(f"or i1 {result}, {condition}")
        return result


def emit_shape_function(module: Module) -> str:
    """Returns the LLVM IR of the shape function of a module with dynamic sizes."""
    function = _OverflowCheckedFunction()
    sizes = [symbol.size for symbol in module.shape_constraints.sizes]
    workers = Symbol("workers", limits=(MOST_THREADS,)).size
    function.table = {size: place for place, size in enumerate(sizes)}
    function.sizes[workers] = "%workers"

    negative_sizes = [function.is_negative(size) for size in sizes]
    violations = [function.is_negative(slack) for slack in module.shape_constraints.constraints]
    for size in sizes:
        is_too_long = function.value(f"icmp sgt i64 {function.size(size)}, {LONGEST_AXIS}")
        function.overflows.append(is_too_long)
    for size, place in module.size_positions.items():
        address = function.value(f"getelementptr i64, ptr %table, i64 {place}")
        function.do(f"store i64 {function.size(size)}, ptr {address}")
    for slot in module.arguments:
        function.size(slot.buffer.bytes)  # This is computed only for its overflow tests.

    result = function.size(module.arena_bytes(workers))
    # A later error takes precedence, since a constraint means nothing once a product has wrapped.
    errors = (violations, MISFIT), (function.overflows, TOO_LARGE), (negative_sizes, MISFIT)
    for conditions, code in errors:
        failed = function.any_of(conditions)
        result = function.value(f"select i1 {failed}, i64 {code}, i64 {result}")
    function.do(f"ret i64 {result}")
    return function.text()
