"""Makes dynamic sizes of values, so that a shape can depend on the data.

The bounds of a slice or a range are clamped by ops before they are measured. So each gives at most
two new sizes, a start and a length, and the size expressions after it stay simple.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.elements import elements, known, origin
from tinyconv.frontends.builder.graph import BuildStep, Graph, Operand, Value
from tinyconv.frontends.builder.operands import arithmetic, as_value, building, check_graph
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.ir import ops
from tinyconv.ir.binding import names_in
from tinyconv.ir.dtypes import FLOATS, DType, limits, promoted
from tinyconv.ir.names import Namer
from tinyconv.ir.regions import Measure
from tinyconv.ir.sizes import Size, Symbol, ceil_div, evaluator, is_dynamic, larger, size_hint
from tinyconv.ir.types import AxisRange, span

__all__ = ["arange", "measure"]

# The hint for a size that has none, by the rank of its input: audio, an image or a volume.
HINTS_BY_RANK = {3: 1024, 4: 224, 5: 32}
DEFAULT_HINT = 128

Sizes = int | Sequence[int | Value] | Value
"""One size or several, of which any may be a value of the graph."""


def default_hints(graph: Graph) -> dict[str, int]:
    """Returns a hint for each of the inputs' sizes: the graph's own, or else a guess."""
    hints: dict[str, int] = {}
    for node in graph.network.inputs:
        shape = node.type.shape
        for axis, size in enumerate(shape):
            if isinstance(size, Size) and size.symbol and size.symbol.name not in graph._late_sizes:
                is_batch = axis == 0
                guess = 1 if is_batch else HINTS_BY_RANK.get(len(shape), DEFAULT_HINT)
                hints.setdefault(size.symbol.name, graph.typical.get(size.symbol.name, guess))
    return hints


def hint_of(graph: Graph, size: int) -> int:
    """Guesses a size, as the planner will unless it is given other hints."""
    if names_in(size) - graph._late_sizes:
        size = evaluator(default_hints(graph))(size)
    return size_hint(size)


def new_size(graph: Graph, stem: str, hint: int = DEFAULT_HINT) -> int:
    """Returns a size with an unused name, for a new node to define."""
    name = Namer(graph._given_sizes, graph._late_sizes)(re.sub(r"\W", "_", stem))
    symbol = Symbol(name, max(hint_of(graph, hint), 1))
    graph._late_sizes.add(name)
    return symbol.size


def is_late(graph: Graph, size: int) -> bool:
    """Tells whether a size depends on the data."""
    return is_dynamic(size) and not names_in(size).isdisjoint(graph._late_sizes)


def _once(graph: Graph, key: Hashable, define: Callable[[], Any]) -> Any:
    """Returns the sizes that `define` measures, or else those of an earlier call with this key."""
    # Earlier sizes serve, unless a branch or a loop has enclosed them or a step was undone.
    if key in graph._measured:
        definers, sizes = graph._measured[key]
        if all(graph._nodes.get(node.name) is node for node in definers):
            return sizes
    sizes = define()
    names = names_in(sizes)
    definers = tuple(
        node
        for node in graph._nodes.values()
        if isinstance(node.op, Measure) and names_in(node.op.size) <= names
    )
    graph._measured[key] = definers, sizes
    return sizes


def _scalar(graph: Graph, x: Operand, dtype: DType) -> Value:
    """Returns a number, a size or a value of one element as a value with no axes."""
    with BuildStep(graph, "scalar", None).atomically() as step:
        value = as_value(graph, x, dtype)
        if value.dtype == "uint64" and dtype == "int64":  # A huge one must not turn negative.
            value = arithmetic("minimum", value, limits("int64")[1])
        if value.dtype != dtype:
            value = step.add(ops.Cast(dtype), value, part="cast")
        return step.add(ops.Reshape(()), value) if value.ndim else value


def _check_integer(x: Value) -> None:
    if x.dtype in FLOATS or x.node.type.size != 1:
        raise GraphError(f"got {x.node.type}; a size must be one integer")


def measure(
    x: Operand, hint: int = DEFAULT_HINT, signed: bool = False, *, name: str | None = None
) -> int:
    """Returns the value of one integer as a dynamic size, which may go wherever a size does.

    A call fails if it is negative, unless `signed`. The layers that use it are planned for `hint`.
    """
    with building("measure", name, x=x) as (step, (x,)):
        _check_integer(x)
        graph, hint = step.graph, arguments.size("hint", hint, 0)
        if not isinstance(size := known(x), Value):
            graph.require(signed or size >= 0, f"a size is {size}; it must be 0 or more")
            return size if is_dynamic(size) else int(size)

        def measured(count: Value, hint: int) -> int:
            size = new_size(graph, name or "count", hint)
            step.add(Measure(size), count, part="size")
            return size

        def define() -> int:
            count = _scalar(graph, x, "int64")
            if not signed:
                return measured(count, hint)
            # A symbol is never negative, so this is the difference of two.
            above = arithmetic("maximum", count, 0)
            return measured(above, hint) - measured(above - count, 0)

        return cast(int, _once(graph, (origin(x), signed), define))


def as_size(what: str, value: Operand, hint: int = DEFAULT_HINT, signed: bool = False) -> int:
    """Returns an argument as a size: measured if it is a value, and else as it is."""
    if isinstance(value, Value):
        return measure(value, hint, signed)
    return arguments.size(what, value, None if signed else 0)


def as_sizes(
    graph: Graph, what: str, value: Any, least: int | None = None, hint: int = DEFAULT_HINT
) -> tuple[int, ...]:
    """Returns what `arguments.sizes` does, but takes values too: in a list, or as the whole list.

    One that is read from the data must not be negative, unless `least` is None.
    """
    if isinstance(value, Value):
        check_graph(graph, value)
        value = elements(value)
    items = list(value) if arguments.is_sequence(value) else [value]
    check_graph(graph, *items)
    return tuple(
        measure(item, hint, signed=least is None)
        if isinstance(item, Value)
        else arguments.size(what, item, least)
        for item in map(known, items)
    )


def shortened(graph: Graph, size: int) -> int:
    """Returns the length of an axis, measured anew if it is made of many late sizes.

    A stride is a product of lengths, and is multiplied out. So long lengths make huge ones.
    """
    if len(names_in(size) & graph._late_sizes) <= 2:
        return size
    with BuildStep(graph, "measure", None).atomically() as step:

        def define() -> int:
            length = new_size(graph, "count", size)
            step.add(Measure(length), graph.constant(size, "int64"), part="size")
            return length

        return cast(int, _once(graph, ("shortened", size), define))


def clamped_bound(bound: Value, count: int, low: Operand, high: Operand) -> Value:
    """Counts a slice's bound from the start of an axis of `count` elements, and then limits it."""
    _check_integer(bound)
    bound = _scalar(bound.graph, bound, "int64")
    position = bound + (bound < 0) * count
    return arithmetic("maximum", arithmetic("minimum", position, high), low)


def slice_range(start: Any, end: Any, step: Any, count: int) -> AxisRange:
    """Returns what `arguments.slice_range` does, but takes values as the start and the end too."""
    start, end, step = map(known, (start, end, step))
    if isinstance(step, Value):
        raise UnsupportedError("a slice's step is a value; index by tc.arange instead")
    values = [bound for bound in (start, end) if isinstance(bound, Value)]
    if not values:
        return arguments.slice_range(start, end, step, count)
    graph, step = values[0].graph, arguments.slice_step(step)

    def clamped(bound: Any, is_end: bool) -> Any:
        if isinstance(bound, Value):
            return clamped_bound(bound, count, *arguments.slice_limits(step, count))
        return arguments.slice_bound(bound, step, count, is_end)

    def define() -> AxisRange:
        first = clamped(start, is_end=False)
        length = _count_of_steps(first, clamped(end, is_end=True), step)
        if isinstance(first, Value):  # It is -1 only if nothing is kept.
            first = measure(arithmetic("maximum", first, 0), 1 if step > 0 else count - 1)
        room = count - first if step > 0 else first + 1
        return span(first, step, measure(length, larger(room // abs(step), 1)))

    return cast(AxisRange, _once(graph, ("slice", origin(start), origin(end), step, count), define))


def _count_of_steps(start: Any, end: Any, step: Any) -> Any:
    """Returns the length of `range(start, end, step)`: a value if any of them is, else a size."""
    if isinstance(step, Value):
        # A step of 0 gives -1, which no call takes for a size.
        is_zero = arithmetic("eq", step, 0)
        steps = arithmetic("maximum", -((start - end) // (step + is_zero)), 0)
        return steps - (steps + 1) * is_zero
    extent: Any = end - start if step > 0 else start - end
    count = extent if abs(step) == 1 else ceil_div(extent, abs(step))
    return arithmetic("maximum", count, 0) if isinstance(count, Value) else larger(count, 0)


def _count_of_real_steps(graph: Graph, start: Any, end: Any, step: Any) -> Any:
    """Does the same for floats. It divides in float64, as torch does."""
    if not any(isinstance(x, Value) or is_dynamic(x) for x in (start, end, step)):
        if not math.isfinite(quotient := (end - start) / step):
            raise GraphError(f"it cannot count from {start} to {end} in steps of {step}")
        return max(math.ceil(quotient), 0)
    start, end, step = (_scalar(graph, x, "float64") for x in (start, end, step))
    quotient = (end - start) / step
    count = arithmetic("maximum", _scalar(graph, -((0 - quotient) // 1), "int64"), 0)
    is_not_finite = arithmetic("ne", quotient - quotient, 0)
    return count - (count + 1) * is_not_finite


def arange(
    start: Operand,
    end: Operand = None,
    step: Operand = 1,
    dtype: Any = None,
    *,
    graph: Graph | None = None,
    name: str | None = None,
) -> Value:
    """Counts from `start` up to `end`, which is left out. Given one bound, it counts from 0.

    Each of the three may be a number, a dynamic size or a value. If none is a value, give `graph`.
    """
    given = (0, start, step) if end is None else (start, end, step)
    values = [x for x in given if isinstance(x, Value)]
    if graph is None and not values:
        raise GraphError("arange: no bound is a value, so give graph=")
    graph = graph or values[0].graph
    with BuildStep(graph, "arange", name).atomically() as build_step:
        check_graph(graph, *values)
        dtypes = [x.dtype if isinstance(x, Value) else dtype_beside(x, "int64") for x in given]
        is_real = not FLOATS.isdisjoint(dtypes)
        dtype = arguments.dtype(promoted(["int64", *dtypes]) if dtype is None else dtype)
        wide: DType = "float64" if is_real else "int64"

        def checked(x: Any) -> Any:
            if isinstance(x, Value):
                return _scalar(graph, x, wide)
            return x if is_dynamic(x) else arguments.exact_real("a bound", x) if is_real else int(x)

        start, end, step = (checked(known(x)) for x in given)
        if is_dynamic(step):
            step = _scalar(graph, step, wide)
        elif not isinstance(step, Value) and step == 0:
            raise GraphError("step is 0; it must be positive or negative")

        def define() -> int:
            if is_real:
                return as_size("a count", _count_of_real_steps(graph, start, end, step))
            return as_size("a count", _count_of_steps(start, end, step))

        key = ("arange", wide, *map(origin, given))
        count = _once(graph, key, define) if values else define()
        if not is_real and not isinstance(start, Value) and not isinstance(step, Value):
            return build_step.add(ops.Arange(start, step, count, dtype))
        positions = build_step.add(ops.Arange(0, 1, count, wide), part="positions")
        result = positions * step + start
        if dtype == wide:
            return build_step.finish(result)
        return build_step.add(ops.Cast(dtype), result)
