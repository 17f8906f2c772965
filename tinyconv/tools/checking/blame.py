"""Traces a wrong result to the pass that made it, and to the first value that the pass spoiled.

Every stage can be run, and a value keeps its name from stage to stage. So a binary search finds
the first stage with wrong outputs, and its values are compared with the last right ones by name,
and in a loop run by run.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tinyconv.compiler.core import Compiled
from tinyconv.errors import InputError, UnsupportedError
from tinyconv.ir.arrays import real_array, to_array
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.text.values import format_name
from tinyconv.tools.analysis.differences import Element, relative_error, worst_element
from tinyconv.tools.analysis.precision import LAST_EXACT_STAGE, may_round
from tinyconv.tools.checking.stages import outputs_at, trace_at, trace_of
from tinyconv.tools.display.formatting import format_names
from tinyconv.tools.display.results import Paragraph
from tinyconv.tools.runs import Run, ValueLog, kernel_sources

# These stand in the place of a stage's name when no pass is at fault.
IMPORT, REFERENCE, PRECISION = "import", "reference", "precision"
CAUSES = {
    IMPORT: "no pass is at fault: the imported graph already differs from the model",
    REFERENCE: "no pass is at fault: the graph as built already differs from the reference",
    PRECISION: "an operand is too large for the precision",
}


@dataclass(frozen=True)
class Blame:
    """Says where a result first goes wrong."""

    stage: str  # one of the program's, or one of `CAUSES`
    node: str | None = None  # the first wrong value, if one was found
    layers: tuple[str, ...] = ()
    kernel: str | None = None  # in a loop stage, the one that computes the node
    error: float = 0.0  # of the node
    element: Element | None = None  # the node's worst, indexed channels-first
    run: int = 0  # in a loop, how many times the node had been computed before

    def parts(self) -> Iterator[Paragraph]:
        headline = CAUSES.get(self.stage) or f"first wrong pass: {format_name(self.stage)}"
        yield Paragraph(headline, "red")
        if self.node is not None:
            where = f", in kernel {self.kernel}" if self.kernel else ""
            if self.run:
                where += f", in its run {self.run + 1}"
            noun = "layers" if len(self.layers) > 1 else "layer"
            layers = f"{noun} {format_names(self.layers)}"
            yield Paragraph(f"  first wrong node: {format_name(self.node)}{where}, of {layers}")
        if self.element:
            yield Paragraph(f"  its error is {self.error:.1e}; its worst element {self.element}")


def blame_import(program: Compiled, tensors: Sequence[Any], bound: float) -> Blame:
    """Finds the first node at which an imported graph differs from its model."""
    if not (program.origin and program.origin.trace):
        return Blame(IMPORT)
    try:
        want = {(name, 0): real_array(x) for name, x in program.origin.trace(tensors).items()}
    except UnsupportedError:
        return Blame(IMPORT)
    got = _values_with_torch(program, tensors)
    return _first_wrong_value(IMPORT, program.graph.network, got, want, bound)


def blame_pass(
    program: Compiled,
    tensors: Sequence[Any],
    is_right: Callable[[list[Array], bool], bool],
    bound: float,
    leeway: Callable[[Node], float],
) -> Blame:
    """Finds the pass and the node at which a program stops computing what its graph does.

    `is_right` judges a stage's outputs, given whether that stage may round its operands. In one
    that may, `leeway` is the error that rounding explains in a value.
    """
    inputs = list(map(to_array, tensors))
    stage = _first_wrong_stage(program, inputs, is_right)
    ir = program.ir(stage)
    try:
        got = trace_at(program, stage, inputs)
    except InputError:
        return Blame(stage)
    excused = leeway if may_round(program, stage) else _no_leeway
    if isinstance(ir, Network):
        if stage == "graph":
            want = _values_with_torch(program, tensors)
        else:
            want = trace_at(program, program.stage_before(stage), inputs)
        return _first_wrong_value(stage, ir, got, want, bound, excused)
    # The kernels of a loop stage are compared with the graph that they were lowered from.
    network = program.last_graph
    blame = _first_wrong_value(stage, network, got, trace_of(network, inputs), bound, excused)
    sources = kernel_sources(program)
    for call in ir.calls:
        source = sources.get(call.results[-1])
        if source and any(node.name == blame.node for node in source.members):
            return replace(blame, kernel=call.kernel, layers=call.layers)
    return blame


def _first_wrong_stage(
    program: Compiled, inputs: Sequence[Array], is_right: Callable[[list[Array], bool], bool]
) -> str:
    """Bisects the stages, of which the last is known to be wrong."""

    def is_wrong(stage: str) -> bool:
        try:
            return not is_right(outputs_at(program, stage, inputs), may_round(program, stage))
        except InputError:  # A wrong value has led to a bad index or size.
            return True

    stages = ["graph", *program.passes, program.backend.stages[0]]
    # The bound widens after the last exact stage, so an earlier fault may seem to be gone there.
    last_exact = stages.index(LAST_EXACT_STAGE)
    if is_wrong(LAST_EXACT_STAGE):
        low, high = 0, last_exact
    else:
        low, high = last_exact + 1, len(stages) - 1
    return stages[bisect_left(stages, True, low, high, key=is_wrong)]


def _no_leeway(node: Node) -> float:
    return 0.0


def _first_wrong_value(
    stage: str,
    network: Network,
    got: Mapping[Run, Array],
    want: Mapping[Run, Array],
    bound: float,
    leeway: Callable[[Node], float] = _no_leeway,
) -> Blame:
    """Blames the first value in `got` that differs from the value of the same name in `want`."""
    nodes = network.flattened
    shared = [run for run in got if run in want and got[run].shape == want[run].shape]
    errors = {run: relative_error(got[run], want[run]) for run in shared}
    errors = {
        run: error for run, error in errors.items() if error and error > leeway(nodes[run[0]])
    }
    # A fault that only just spoils the outputs may be within their bound where it starts. So a
    # tenth of the largest error is enough too.
    threshold = min(bound, max(errors.values(), default=0) / 10)
    for (name, run), error in errors.items():
        if error > threshold:
            element = worst_element(got[name, run], want[name, run])
            return Blame(stage, name, nodes[name].layers, error=error, element=element, run=run)
    return Blame(stage)


def _values_with_torch(program: Compiled, tensors: Sequence[Any]) -> dict[Run, Array]:
    """Returns every value of the graph as built, as the reference computes it in float64."""
    from tinyconv.tools.reference.graphs import values_with_torch  # loads torch

    values_with_torch(program.graph.network, tensors, "float64", watch=(trace := ValueLog()).watch)
    return {run: real_array(value) for run, value in trace.items()}
