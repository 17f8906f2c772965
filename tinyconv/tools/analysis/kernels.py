"""Describes each kernel of a program without running it: its work, its algorithm and its schedule.

`profiling.py` adds the times. A report uses these descriptions alone if the code cannot run here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import UnionType

from tinyconv.compiler.core import Compiled
from tinyconv.ir import ops
from tinyconv.ir.binding import bind
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import DotProduct, Narrow
from tinyconv.ir.evaluate import Grid
from tinyconv.ir.expr import loads
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network
from tinyconv.ir.index import conjoin, within
from tinyconv.ir.target import Gpu
from tinyconv.ir.text.values import format_name
from tinyconv.passes.choice import Choice, Convolution, explain_choices
from tinyconv.passes.gpu.reductions import tensor_core_precision
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.graph.schedules import Requests
from tinyconv.tools.analysis.precision import why_ignored
from tinyconv.tools.display.results import Table
from tinyconv.tools.runs import Workload, kernel_sources

# Each pass that chooses algorithms, with the ops that it chooses for.
PLANNING_STAGES: dict[str, type[Convolution] | UnionType] = {
    "plan_transposed": ops.ConvTranspose,
    "plan_conv": ops.Conv | ops.WeightGradient,
}


@dataclass(frozen=True)
class KernelProfile:
    """One call of a kernel, with totals over its runs.

    `seconds` and the two fields after it are 0 until it is timed.
    """

    name: str
    layers: tuple[str, ...]
    multiply_adds: int  # those of its algorithm, which under Winograd are fewer than the layer's
    bytes: int  # of its arguments, each counted once
    choices: tuple[Choice, ...]  # the algorithm of each convolution, and why the others lost
    schedules: tuple[str, ...]  # of each reduction, as text
    seconds: float = 0.0
    share: float = 0.0  # of all the kernels' time
    peak_fraction: float = 0.0  # of the peak of the instructions that it uses
    precision: Narrow | None = None  # of its operands, if it uses tensor cores
    dot: DotProduct | None = None  # the CPU's instruction for its products, if it uses one
    algorithm: str = ""
    runs: int = 1  # in a loop there may be many, and in a branch none

    @property
    def gflops(self) -> float:
        return 2 * self.multiply_adds / self.seconds / 1e9 if self.seconds else 0.0


def describe_kernels(program: Compiled, workload: Workload) -> list[KernelProfile]:
    """Returns an untimed profile of each call."""
    module, sources = program.module, kernel_sources(program)
    choices = _choices_by_layer(program)
    algorithms = {kernel.name: kernel.algorithm for kernel in module.kernels}
    kernels = []
    for call, runs in zip(module.calls, workload.runs, strict=True):
        network, members = sources[call.results[-1]]
        reductions = list(filter(is_reduction, members))
        formulas = tuple(map(network.formula, reductions))
        buffers = tuple(module.slots[name].buffer for name in call.arguments)
        multiply_adds = total_bytes = 0
        for sizes, times in runs.items():
            multiply_adds += times * sum(map(_multiply_adds, bind(formulas, dict(sizes))))
            total_bytes += times * sum(buffer.bytes for buffer in bind(buffers, dict(sizes)))
        layers = dict.fromkeys(node.layer for node in reductions)
        tilings = [node.tiling for node in reductions if node.tiling]
        kernel = KernelProfile(
            name=call.kernel,
            layers=call.layers,
            multiply_adds=multiply_adds,
            bytes=total_bytes,
            runs=runs.total(),
            choices=tuple(choice for layer in layers for choice in choices.get(layer, ())),
            schedules=tuple(map(str, tilings)),
            algorithm=algorithms[call.kernel],
            precision=next(filter(None, map(tensor_core_precision, reductions)), None),
            dot=next(filter(None, (getattr(node.op, "dot", None) for node in reductions)), None),
        )
        kernels.append(kernel)
    return kernels


def _multiply_adds(formula: Formula) -> int:
    """Counts the products that a formula sums.

    Taps on padding count, but not those of a transposed layer that fall between input elements.
    """
    if 0 in extents(formula.axes + formula.over) or not Contraction(formula).factors:
        return 0
    guard, term = formula.term
    # The guard's tests for padding are those that keep a load within its buffer.
    padding_tests = [
        test
        for load in loads(term)
        for test in conjoin(within(load.indices, load.buffer.shape)) or ()
    ]
    other_tests = tuple(test for test in guard if test not in padding_tests)
    grid = Grid(formula.axes + formula.over, {})
    return round(math.prod(extents(grid.axes)) * float(grid.holds(other_tests).mean()))


def _choices_by_layer(program: Compiled) -> dict[str, list[Choice]]:
    """Asks the planner again why it chose each layer's algorithm."""
    choices: dict[str, list[Choice]] = {}
    requests = Requests(program.schedules)
    for stage, kinds in PLANNING_STAGES.items():
        graph = program.ir(program.stage_before(stage))
        assert isinstance(graph, Network)
        transposed_layers = set(choices)
        explained = (
            (network[name], choice)
            for network in graph.all_networks()
            for name, choice in explain_choices(network, kinds, program.setting, requests).items()
        )
        for node, choice in explained:
            if node.layer not in transposed_layers:
                choices.setdefault(node.layer, []).append(choice)
            elif isinstance(node.op, ops.Conv) and node.op.algorithm == "auto":
                # A transposed layer became convolutions, and this one had a choice of its own.
                choices[node.layer].append(replace(choice, layer=node.name))
    return choices


def plan_table(kernels: Sequence[KernelProfile]) -> Table:
    """Returns a table with a row for each distinct kernel that has an algorithm or a schedule."""
    rows: dict[str, list[str]] = {}
    for kernel in kernels:
        lines = []
        for choice in kernel.choices:
            lines.append(f"{format_name(choice.layer)}: {choice.algorithm}")
            lines += [f"- {rival} {reason}" for rival, reason in choice.rivals.items()]
        lines += kernel.schedules
        if lines:
            rows.setdefault(kernel.name, [kernel.name, "\n".join(lines)])
    columns = "kernel", "algorithm, why the others lost, and schedule"
    return Table(columns, list(rows.values()), text_columns=2)


def precision_note(program: Compiled, kernels: Sequence[KernelProfile]) -> str | None:
    """Says how many kernels use a narrow `precision`, or why none does. Float32 gets no note."""
    allowed = program.options.precision
    if allowed == "float32":
        return None
    if reason := why_ignored(program):
        return reason
    narrow = [k for k in kernels if k.precision or (k.dot and k.dot.x == allowed)]
    with_products = [k for k in kernels if k.multiply_adds]
    how = "run on tensor cores" if isinstance(program.target, Gpu) else "do so"
    return (
        f"Products round their operands to {allowed}. Of the kernels that have any, "
        f"{len(narrow)} of {len(with_products)} {how}."
    )
