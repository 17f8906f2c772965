"""`tc.compile`, which reads its options and hands the graph to `compiler/compiling.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

from tinyconv.compiler.algorithms import with_algorithms
from tinyconv.compiler.choices import Choices, applicable_schedules
from tinyconv.compiler.compiling import compile_graph
from tinyconv.compiler.options import Options
from tinyconv.compiler.schedules import Scheduler
from tinyconv.compiler.user_passes import UserPass, without_plans
from tinyconv.errors import GraphError
from tinyconv.files import FilePath
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.effects import Carried
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.module import Module
from tinyconv.program import Program
from tinyconv.program.loops import LoopProgram


@overload
def compile(graph: Graph, **options: Any) -> Program: ...
@overload
def compile(graph: Module, **options: Any) -> LoopProgram: ...
def compile(  # type: ignore[misc]
    graph: Graph | Module,
    *,
    target: str = "cpu",
    arch: str | None = None,
    threads: int | None = None,
    layout: str = "auto",
    winograd: bool = True,
    algorithms: Mapping[str, str] | None = None,
    passes: Sequence[UserPass] | Mapping[str, Any] = (),
    checked: bool = False,
    emulate: bool = False,
    precision: Any = "float32",
    typical: Mapping[str, int] | None = None,
    schedules: Mapping[str, Scheduler] | None = None,
    choices: Choices | FilePath | None = None,
    seed: int | None = None,
) -> Program | LoopProgram:
    """Compiles a graph. Later changes to the graph do not affect the program.

    A `precision` of "tf32", "float16" or "bfloat16" allows convolutions and matrix products to
    round their operands to that type, on a target that has instructions for it. `typical` gives
    size hints: the values of dynamic sizes to plan for. All other values run too. A `seed` makes
    the random numbers of a sequence of calls repeatable. A module of loops, as `parse` gives, is
    compiled as it stands. docs/api.md describes every option.
    """
    if not isinstance(graph, Graph | Module):
        raise GraphError(
            f"got {type(graph).__name__}; give a Graph, such as one from tc.from_torch"
        )
    options = Options(
        target=target,
        arch=arch,
        threads=threads,
        layout=layout,
        winograd=bool(winograd),
        checked=bool(checked),
        emulate=bool(emulate),
        precision=arguments.precision(precision),
        typical=dict(typical) if isinstance(typical, Mapping) else typical,
        seed=None if seed is None else arguments.integer("seed", seed),
    )
    if isinstance(graph, Module):
        if algorithms or passes or schedules or choices:
            raise GraphError("algorithms, passes, schedules and choices are for a graph, not loops")
        return LoopProgram(graph, options)
    if not graph.outputs:
        raise GraphError("the graph has no outputs; declare one with Graph.output")

    graph = graph.with_network(with_algorithms(without_plans(graph.network), algorithms or {}))
    if choices is not None:
        tuned = applicable_schedules(choices, graph.network, options.resolve())
        options = replace(options, schedules=tuple(tuned.items()))
    if passes:
        # A user's pass sees a torch module's buffer as a constant, and may drop the buffer's next
        # value. With no name for that value, the buffer counts as live whatever the pass does.
        graph.state = [Carried(buffer.before, after="") for buffer in graph.live_state]
    compilation = compile_graph(graph, options, passes, algorithms, schedules)
    return Program(graph, compilation.options, compilation)
