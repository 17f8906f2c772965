"""Makes dynamic sizes of values, so that a shape can depend on the data."""

from __future__ import annotations

import re

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions
from tinyconv.frontends.builder.graph import Graph, Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.names import Namer
from tinyconv.ir.regions import Measure
from tinyconv.ir.sizes import Symbol, evaluator, size_hint

__all__ = ["measure"]

DEFAULT_HINT = 128


def hint_of(graph: Graph, size: int) -> int:
    """Guesses a size. An input's size counts as in the importer's example, if there was one."""
    given = (symbol.name for symbol in symbols_in(size) if symbol.name not in graph._late_sizes)
    size = evaluator({name: graph.typical.get(name, DEFAULT_HINT) for name in given})(size)
    return max(size_hint(size), 1)


def new_size(graph: Graph, stem: str, hint: int = DEFAULT_HINT) -> int:
    """Returns a size with an unused name, for a new node to define."""
    name = Namer(graph._given_sizes, graph._late_sizes)(re.sub(r"\W", "_", stem))
    symbol = Symbol(name, hint_of(graph, hint))
    graph._late_sizes.add(name)
    return symbol.size


def measure(
    x: Operand, hint: int = DEFAULT_HINT, signed: bool = False, *, name: str | None = None
) -> int:
    """Returns the value of one integer as a dynamic size, which may go wherever a size does.

    A call fails if it is negative, unless `signed`. The layers that use it are planned for `hint`.
    """
    with building("measure", name, x=x) as (step, (x,)):
        if x.dtype in FLOATS or x.node.type.size != 1:
            raise GraphError(f"got {x.node.type}; a size must be one integer")
        hint = arguments.size("hint", hint, 0)
        if isinstance(x.node.op, ops.Constant):
            return arguments.integer("a size", int(x.node.op.array.item()), None if signed else 0)
        graph, key = step.graph, f"{x.name} signed" if signed else x.name
        # An earlier size serves, unless a branch or a loop has enclosed it or a step was undone.
        if key in graph._measured:
            definers, size = graph._measured[key]
            if all(graph._nodes.get(node.name) is node for node in definers):
                return size

        def measured(count: Value, hint: int) -> Value:
            return step.add(Measure(new_size(graph, name or "count", hint)), count, part="size")

        count = functions.as_dtype(x, "int64")
        if count.ndim:
            count = step.add(ops.Reshape(()), count, part="scalar")
        if signed:  # A symbol is never negative, so this is the difference of two.
            above = functions.maximum(count, 0)
            parts = [measured(above, hint), measured(above - count, 0)]
        else:
            parts = [measured(count, hint)]
        sizes = [part.node.op.size for part in parts if isinstance(part.node.op, Measure)]
        size = sizes[0] - sum(sizes[1:])
        graph._measured[key] = tuple(part.node for part in parts), size
        return size


def as_size(what: str, value: Operand, hint: int = DEFAULT_HINT, signed: bool = False) -> int:
    """Returns an argument as a size: measured if it is a value, and else as it is."""
    if isinstance(value, Value):
        return measure(value, hint, signed)
    return arguments.size(what, value, None if signed else 0)
