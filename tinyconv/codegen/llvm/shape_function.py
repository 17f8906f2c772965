"""Emits the shape function, which checks a call's dynamic sizes and computes all that they imply.

    int64_t tinyconv_shape_function(int64_t *table, int64_t workers)

The caller puts the dynamic sizes at the start of `table`. The function fills in the rest, as
`TableLayout` describes it: the kernels' extents, the offsets in the arena, the memory to allocate
and the arguments' shapes. It returns 0, `MISFIT` or `TOO_LARGE`.

It runs before each call with new sizes, on the host, whether the program is for the CPU or a GPU.
With static shapes, only the arena's size is left to compute, from the number of workers.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, pairwise

from tinyconv.codegen.llvm.blocks import Integer
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.interface import MISFIT, SHAPE_FUNCTION, TOO_LARGE, TableLayout
from tinyconv.codegen.llvm.spelling import literal
from tinyconv.ir.expr import TAIL_PADDING
from tinyconv.ir.module import Module, QueueSizes
from tinyconv.ir.sizes import LONGEST_AXIS

LARGEST_PRODUCT = 1 << 52  # so that no sum of products overflows


def table_layout(module: Module) -> TableLayout:
    """Returns the layout of the table that the module's shape function fills."""
    shapes = [slot.buffer.shape for slot in module.arguments]
    first_axis: dict[int, tuple[int, int]] = {}
    for argument, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            first_axis.setdefault(size, (argument, axis))
    given = (symbol.size for symbol in module.shape_constraints.sizes)
    sources = tuple(map(first_axis.get, given))

    arena = len(module.size_positions)
    first_shape = arena + 2 + len(QueueSizes._fields) * len(module.queues)
    bounds = list(accumulate(map(len, shapes), initial=first_shape))
    return TableLayout(sources, arena, tuple(pairwise(bounds)), bounds[-1])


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

    def sum_of(self, terms: Iterable[Integer]) -> Integer:
        total: Integer = 0
        for term in terms:
            total = self._add(total, term)
        return total

    def arena_bytes(self, module: Module) -> Integer:
        """Emits `module.arena_bytes(%workers)`."""
        scratch: Integer = 0
        for shared, private in module.scratch_sizes:
            of_workers = self.multiply("%workers", self.size(private))
            scratch = self._extremum("max", scratch, self._add(self.size(shared), of_workers))
        return self.sum_of([self.size(module.value_bytes), scratch, module.arena_padding])

    def store(self, first_place: int, values: Iterable[Integer]) -> None:
        """Emits stores of the values to the table, one after another."""
        for place, value in enumerate(values, first_place):
            address = self.value(f"getelementptr i64, ptr %table, i64 {place}")
            self.do(f"store i64 {value}, ptr {address}")


def emit_shape_function(module: Module) -> str:
    """Returns the LLVM IR of a module's shape function."""
    function = _OverflowCheckedFunction()
    given = [symbol.size for symbol in module.shape_constraints.sizes]
    function.table = {size: place for place, size in enumerate(given)}

    negative_sizes = [function.is_negative(size) for size in given]
    violations = [function.is_negative(slack) for slack in module.shape_constraints.constraints]
    for size in given:
        is_too_long = function.value(f"icmp sgt i64 {function.size(size)}, {LONGEST_AXIS}")
        function.overflows.append(is_too_long)
    function.store(0, map(function.size, module.size_positions))

    arena = function.arena_bytes(module)
    buffers = [slot.buffer for slot in module.arguments]
    other_memory = [module.weight_bytes, *(buffer.bytes for buffer in buffers)]
    # A queue's buffer is twice as long as the window that slides along it.
    other_memory += [2 * (queue.held + queue.ahead) + TAIL_PADDING for queue in module.queues]
    total = function.sum_of([arena, *map(function.size, other_memory)])
    sizes = [size for queue in module.queues for size in queue]
    sizes += [size for buffer in buffers for size in buffer.shape]
    function.store(len(module.size_positions), [arena, total, *map(function.size, sizes)])

    result = "0"
    # A later error takes precedence, since a constraint means nothing once a product has wrapped.
    errors = (violations, MISFIT), (function.overflows, TOO_LARGE), (negative_sizes, MISFIT)
    for conditions, code in errors:
        failed = function.any_of(conditions)
        result = function.value(f"select i1 {failed}, i64 {code}, i64 {result}")
    function.do(f"ret i64 {result}")
    return function.text()
