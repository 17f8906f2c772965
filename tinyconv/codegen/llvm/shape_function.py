"""Emits the shape function, which checks a call's dynamic sizes and computes all that they imply.

    int64_t tinyconv_shape_function(int64_t *table, int64_t workers)

The caller puts the dynamic sizes at the start of `table`. The function fills in the rest, as
`TableLayout` describes it: the kernels' extents, the offsets in the arena, the memory to allocate
and the arguments' shapes. It returns 0, `MISFIT` or `TOO_LARGE`.

It runs before each call with new sizes, on the host, whether the program is for the CPU or a GPU.
With static shapes, only the arena's size is left to compute, from the number of workers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise

from tinyconv.codegen.llvm.blocks import Integer
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.interface import MISFIT, SHAPE_FUNCTION, TOO_LARGE, TableLayout
from tinyconv.codegen.llvm.spelling import literal
from tinyconv.ir.expr import TAIL_PADDING
from tinyconv.ir.module import Module, QueueSizes
from tinyconv.ir.sizes import LONGEST_AXIS

LARGEST_PRODUCT = 1 << 52  # so that no sum of products overflows
SECTION_LINES = 1000  # of LLVM IR, after which a new section starts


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
    blocks = tuple(slot.block for slot in module.arguments)
    length = bounds[-1] + 1
    return TableLayout(sources, arena, tuple(pairwise(bounds)), length, blocks, module.is_straight)


class CheckedSizes(FunctionBuilder):
    """Builds a function that has a call's `%table`, and tests each product for being too large."""

    overflow = "false"  # whether a size or a product is too large

    def overflows_if(self, comparison: str) -> None:
        self.overflow = self.value(f"or i1 {self.overflow}, {self.value(comparison)}")

    def multiply(self, first: Integer, second: Integer) -> Integer:
        if isinstance(second, int):
            # Once it is shifted, one unsigned comparison tests both ends of the range.
            most = LARGEST_PRODUCT // max(abs(second), 1)
            self.overflows_if(f"icmp ugt i64 {self._add(first, most)}, {2 * most}")
        else:
            # The test is made in floating point, which cannot wrap. Squaring drops the sign.
            left = self.value(f"sitofp i64 {first} to double")
            right = self.value(f"sitofp i64 {second} to double")
            product = self.value(f"fmul double {left}, {right}")
            square = self.value(f"fmul double {product}, {product}")
            self.overflows_if(f"fcmp ogt double {square}, {literal(LARGEST_PRODUCT**2, 'float64')}")
        return super().multiply(first, second)

    def scratch_bytes(self, shared: int, private: int, workers: str) -> str:
        return self._add(self.size(shared), self.multiply(workers, self.size(private)))

    def entry(self, place: int) -> str:
        """Returns the address of a place in the table."""
        return self.value(f"getelementptr i64, ptr %table, i64 {place}")

    def store(self, first_place: int, values: Iterable[Integer]) -> None:
        """Emits stores of the values to the table, one after another."""
        for place, value in enumerate(values, first_place):
            self.do(f"store i64 {value}, ptr {self.entry(place)}")


class _ShapeFunctionBuilder(CheckedSizes):
    """Builds one section of a shape function.

    LLVM's time grows with the square of a function's length. So a long shape function is a chain
    of sections. Each calls the next with the totals so far, and leaves its results in the table.
    """

    def __init__(self, places: Mapping[int, int], earlier: _ShapeFunctionBuilder | None) -> None:
        """`places` says where in the table each of some sizes belongs."""
        super().__init__(SHAPE_FUNCTION, "ptr %table, i64 %workers", "external", "i64")
        self.places = places
        self.finished: list[str] = []  # the text of the earlier sections
        self.slacks: Integer = 0  # their bitwise or, which is negative if a constraint fails
        self.scratch: Integer = 0  # the most bytes that a kernel needs
        self.memory: Integer = 0  # the bytes outside the arena
        if earlier:
            self._follow(earlier)

    def _follow(self, earlier: _ShapeFunctionBuilder) -> None:
        """Ends the section before with a call of this one."""
        self.symbol, self.linkage = f"{SHAPE_FUNCTION}.{len(earlier.finished) + 1}", "internal"
        self.overflow, self.slacks = "%overflow", "%slacks"
        self.scratch, self.memory = "%scratch", "%memory"
        self.parameters = self._arguments()
        result = earlier.value(f"tail call i64 @{self.symbol}({earlier._arguments()})")
        earlier.do(f"ret i64 {result}")
        self.table, self.finished = earlier.table, [*earlier.finished, earlier.text()]

    def _arguments(self) -> str:
        totals = f"i1 {self.overflow}, i64 {self.slacks}, i64 {self.scratch}, i64 {self.memory}"
        return f"ptr %table, i64 %workers, {totals}"

    def with_room(self) -> _ShapeFunctionBuilder:
        """Returns this section, or a new one to follow it if it is long enough."""
        is_full = len(self.lines) > SECTION_LINES
        return _ShapeFunctionBuilder(self.places, self) if is_full else self

    def size(self, size: int) -> Integer:
        """Returns a size's value, and stores it if the table has a place for it."""
        value = super().size(size)
        if size in self.places and size not in self.table:
            self.table[size] = self.places[size]
            self.store(self.places[size], [value])
        return value

    def check_given(self, size: int) -> None:
        """Returns `MISFIT` at once for a negative size."""
        is_negative, label = self.value(f"icmp slt i64 {self.size(size)}, 0"), self.name("given")
        self.do(f"br i1 {is_negative}, label %{label}.negative, label %{label}.valid")
        self.start_block(f"{label}.negative")
        self.do(f"ret i64 {MISFIT}")
        self.start_block(f"{label}.valid")
        self.overflows_if(f"icmp sgt i64 {self.size(size)}, {LONGEST_AXIS}")

    def check_constraint(self, slack: int) -> None:
        self.slacks = self.value(f"or i64 {self.slacks}, {self.size(slack)}")

    def add_scratch(self, shared: int, private: int) -> None:
        needed = self.scratch_bytes(shared, private, "%workers")
        self.scratch = self._extremum("max", self.scratch, needed)

    def add_memory(self, size: int) -> None:
        self.memory = self._add(self.memory, self.size(size))

    def finish(self, module: Module) -> str:
        """Stores `module.arena_bytes(%workers)` and all the memory, and returns every section."""
        arena = self._add(self.size(module.value_bytes), self.scratch)
        arena = self._add(arena, module.arena_padding)
        self.store(len(self.places), [arena, self._add(arena, self.memory)])
        # An overflow takes precedence, since a constraint means nothing once a product has wrapped.
        is_violated = self.value(f"icmp slt i64 {self.slacks}, 0")
        result = self.value(f"select i1 {is_violated}, i64 {MISFIT}, i64 0")
        result = self.value(f"select i1 {self.overflow}, i64 {TOO_LARGE}, i64 {result}")
        self.do(f"ret i64 {result}")
        return "\n\n".join([*self.finished, self.text()])


def emit_shape_function(module: Module) -> str:
    """Returns the LLVM IR of a module's shape function."""
    function = _ShapeFunctionBuilder(module.size_positions, None)
    given = [symbol.size for symbol in module.shape_constraints.sizes]
    function.table = {size: place for place, size in enumerate(given)}
    for size in given:
        function.check_given(size)
    for slack in module.shape_constraints.constraints:
        function = function.with_room()
        function.check_constraint(slack)
    late = {symbol.size for symbol in module.late_sizes}
    for size in module.size_positions:
        if size not in late:
            function = function.with_room()
            function.size(size)
    for shared, private in module.scratch_sizes:
        function = function.with_room()
        function.add_scratch(shared, private)

    function.add_memory(module.weight_bytes)
    place = len(module.size_positions) + 2
    for queue in module.queues:
        function = function.with_room()
        function.store(place, map(function.size, queue))
        # A queue's buffer is twice as long as the window that slides along it.
        function.add_memory(2 * (queue.held + queue.ahead) + TAIL_PADDING)
        place += len(queue)
    for slot in module.arguments:
        if slot.block is None:
            function = function.with_room()
            function.store(place, map(function.size, slot.buffer.shape))
            function.add_memory(slot.buffer.bytes)
        place += len(slot.buffer.shape)
    function.store(place, ["%workers"])
    return function.finish(module)
