"""Traces a wrong result to the pass that made it, and to the first value that the pass spoiled.

Every stage can be run, and a value keeps its name from stage to stage. So a binary search finds
the first stage with wrong outputs, and its values are held against the last right ones by name.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tinyconv.compiler.core import Compiled
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.arguments import real_array
from tinyconv.ir.arrays import to_array
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.loops import Module
from tinyconv.tools.analysis.differences import Element, relative_error, worst_element
from tinyconv.tools.analysis.precision import LAST_EXACT_STAGE, may_round
from tinyconv.tools.checking.stages import evaluate, outputs_at, values_at
from tinyconv.tools.display.results import Line, names

Values = Mapping[str, Array]
IMPORT, REFERENCE, PRECISION = "import", "reference", "precision"
CAUSES = {
    IMPORT: "no pass is at fault: the imported graph already differs from the model",
    REFERENCE: "no pass is at fault: the graph as built already differs from the reference",
    PRECISION: "an operand is too large for the precision",
}


@dataclass(frozen=True)
class Blame:
    """`stage` is one of the program's, or one of `CAUSES` if the fault lies outside them."""

    stage: str
    node: str | None = None
    layers: tuple[str, ...] = ()
    kernel: str | None = None  # in a loop stage, the one that computes the node
    error: float = 0.0
    element: Element | None = None  # channels-first

    def lines(self) -> Iterator[Line]:
        yield Line(CAUSES.get(self.stage) or f"first wrong pass: {names([self.stage])}", "red")
        if self.node is not None:
            where = f", in kernel {self.kernel}" if self.kernel else ""
            layers = f"layer{'s' * (len(self.layers) > 1)} {names(self.layers)}"
            yield Line(f"  first wrong node: {names([self.node])}{where}, of {layers}")
        if self.element:
            yield Line(f"  its error is {self.error:.1e}; its worst element {self.element}")


def _first_wrong(
    stage: str,
    network: Network,
    got: Values,
    want: Values,
    bound: float,
    leeway: Callable[[Node], float] = lambda node: 0.0,
) -> Blame:
    shared = [name for name in got if name in want and got[name].shape == want[name].shape]
    errors = {name: relative_error(got[name], want[name]) for name in shared}
    errors = {name: error for name, error in errors.items() if error > leeway(network[name])}
    # A fault that only just spoils the outputs may be within their bound where it starts.
    enough = min(bound, max(errors.values(), default=0) / 10)
    for name, error in errors.items():
        if error > enough:
            element = worst_element(got[name], want[name])
            return Blame(stage, name, network[name].layers, None, error, element)
    return Blame(stage)


def _with_torch(program: Compiled, tensors: Sequence[Any]) -> Values:
    from tinyconv.tools.reference.graphs import values_with_torch

    values = values_with_torch(program.graph.network, tensors, "float64")
    return {name: real_array(value) for name, value in values.items()}


def blame_import(program: Compiled, tensors: Sequence[Any], bound: float) -> Blame:
    """For a graph that does not compute what its model does."""
    if not (program.origin and program.origin.trace):
        return Blame(IMPORT)
    try:
        want = {name: real_array(value) for name, value in program.origin.trace(tensors).items()}
    except UnsupportedError:
        return Blame(IMPORT)
    return _first_wrong(IMPORT, program.graph.network, _with_torch(program, tensors), want, bound)


def blame_pass(
    program: Compiled,
    tensors: Sequence[Any],
    is_right: Callable[[list[Array], bool], bool],
    bound: float,
    leeway: Callable[[Node], float],
) -> Blame:
    """For a program that does not compute what its graph does.

    `is_right` judges a stage's outputs, given whether that stage may round its operands. In one
    that may, `leeway` is the error that rounding explains in a value.
    """

    def is_wrong(stage: str) -> bool:
        return not is_right(outputs_at(program, stage, inputs), may_round(program, stage))

    def excused(node: Node) -> float:
        return leeway(node) if may_round(program, stage) else 0.0

    inputs = list(map(to_array, tensors))
    stages = ["graph", *program.passes, program.backend.stages[0]]
    # The bound widens on the way, so a fault before that point may seem to be gone after it.
    exact = stages.index(LAST_EXACT_STAGE)
    low, high = (0, exact) if is_wrong(stages[exact]) else (exact + 1, len(stages) - 1)
    first = bisect_left(stages, True, low, high, key=is_wrong)
    stage, ir = stages[first], program.ir(stages[first])
    got = values_at(program, stage, inputs)
    if isinstance(ir, Network):
        want = values_at(program, stages[first - 1], inputs) if first else None
        return _first_wrong(stage, ir, got, want or _with_torch(program, tensors), bound, excused)
    assert isinstance(ir, Module)
    network = program.last_graph
    blame = _first_wrong(stage, network, got, evaluate(network, inputs), bound, excused)
    calls = (call for call in ir.calls if blame.node in call.results)
    return next((replace(blame, kernel=c.kernel, layers=c.layers) for c in calls), blame)
