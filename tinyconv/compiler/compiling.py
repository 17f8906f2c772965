"""The way from a graph to machine code.

    Graph --prepare--> PreparedGraph --compile_prepared--> Compilation

`prepare` checks the graph and runs the user's passes on it. `compile_prepared` runs the list of
built-in passes and generates code, unless the cache of programs has it. Every graph that is
compiled goes through it, and so does the graph for one chunk of a stream.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, cast

from tinyconv.codegen.cuda import emit_source
from tinyconv.compiler.algorithms import check_winograd
from tinyconv.compiler.checks import check_memory, check_user_ops
from tinyconv.compiler.entries import CacheEntry, GeneratedCode
from tinyconv.compiler.options import Options
from tinyconv.compiler.progress import Progress
from tinyconv.compiler.schedules import Scheduler, write_schedules
from tinyconv.compiler.shape_function import ShapeFunction
from tinyconv.compiler.user_passes import read_user_passes
from tinyconv.errors import ScheduleError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.binding import bind
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import Module, ShapeConstraints
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.passes.choice import Setting
from tinyconv.passes.loop.memory import place_scratch
from tinyconv.passes.pipeline import built_in_passes, with_weights
from tinyconv.passes.running import (
    Observer,
    Pass,
    Stage,
    pass_names,
    run_passes,
    splice,
    split_after,
    without_kernel_stages,
)
from tinyconv.processes import in_helper
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.building import backend_of
from tinyconv.runtime.cpu.host import is_runnable
from tinyconv.runtime.cpu.object_compiler import ObjectCompiler, spare_cores, start_helpers
from tinyconv.runtime.garbage import limit_memoised_ir, without_collections

KERNELS_FOR_A_PROCESS = 8  # Fewer compile in the time that it takes to import the compiler.


@dataclass(frozen=True)
class PreparedGraph:
    """A graph that is ready for the built-in passes, with all that they need to know."""

    network: Network  # each of its dynamic sizes carries a size hint
    shape_constraints: ShapeConstraints
    options: Options
    stages: Sequence[Stage]  # those that led to `network`, from the graph as built
    # The user's passes that run after a built-in one, under that one's name.
    late_passes: Mapping[str, Sequence[Pass]] = field(default_factory=dict)


@dataclass(frozen=True)
class Compilation:
    """What compiling gives: a back end that runs the code, and the stages on the way to it."""

    options: Options
    setting: Setting
    generated: GeneratedCode
    backend: Backend
    backend_seconds: float
    # Returns every stage. For a program from the cache, its first call runs the passes.
    history: Callable[[], Sequence[Stage]]
    user_passes: tuple[str, ...]  # the names of the user's passes on the graph as built
    late_passes: tuple[str, ...]  # and of those after a built-in pass

    @property
    def outline(self) -> Module:
        """The last stage without its kernels' bodies."""
        return self.generated.outline


def compile_graph(
    graph: Graph,
    options: Options,
    passes: Any = (),
    algorithms: Mapping[str, str] | None = None,
    schedules: Mapping[str, Scheduler] | None = None,
) -> Compilation:
    """Compiles a graph. `passes`, `algorithms` and `schedules` are as `tc.compile` takes them.

    The graph must have the `algorithms` already. They are given so that they outlast the `passes`.
    """
    return compile_prepared(prepare(graph, options, passes, algorithms or {}, schedules or {}))


def prepare(
    graph: Graph,
    options: Options,
    passes: Any,
    algorithms: Mapping[str, str],
    schedules: Mapping[str, Scheduler],
) -> PreparedGraph:
    """Checks a graph, runs the user's passes on it, and gives its dynamic sizes their hints."""
    setting = options.resolve()
    shape_function = ShapeFunction(graph, options.typical)
    check_memory(graph.network, setting.target)
    check_user_ops(graph.network, shape_function.samples)

    built_in = pass_names(built_in_passes(setting))
    user_passes = read_user_passes(passes, built_in, algorithms, shape_function.samples)
    stages = run_passes(Stage("graph", graph.network), user_passes.early)
    network = cast(Network, stages[-1].ir)
    if user_passes.early:  # The nodes that they add may constrain the sizes further.
        shape_function = ShapeFunction(graph, options.typical, network)
    check_winograd(network, setting.target)

    network = bind(network, shape_function.symbols)
    written = write_schedules(schedules, graph.kinds, network, setting)
    options = replace(options, schedules=tuple((dict(options.schedules) | written).items()))
    constraints = shape_function.shape_constraints
    return PreparedGraph(network, constraints, options, stages, user_passes.late)


def compile_prepared(graph: PreparedGraph, loaded: Backend | None = None) -> Compilation:
    """Runs the passes, generates code and loads it. The cache may stand in for most of that.

    `loaded` is a back end that has the graph's code from a file. The passes then plan for the same
    processor as they did for that, so that the stages show the code that runs.
    """
    options, setting = graph.options, graph.options.resolve()
    if loaded:
        setting = replace(setting, target=loaded.target)
    passes = _passes_for(graph, setting)
    with _compiling(graph) as progress:
        generated, history, seconds = _generate(graph, passes, setting, progress)
        progress.work, start = "weights", time.perf_counter()
        backend = loaded or _load(generated, setting.target, options)
    backend_seconds = seconds + time.perf_counter() - start

    late_passes = [named for group in graph.late_passes.values() for named in group]
    return Compilation(
        options=options,
        setting=setting,
        generated=generated,
        backend=backend,
        backend_seconds=backend_seconds,
        history=history,
        user_passes=tuple(stage.name for stage in graph.stages[1:]),
        late_passes=tuple(pass_names(late_passes)),
    )


def generate_code(graph: Graph, options: Options) -> GeneratedCode:
    """Compiles a graph without loading it, and keeps none of the stages."""
    return _code_of(prepare(graph, options, (), {}, {}), options.resolve())


@contextmanager
def generating_code(graph: Graph, options: Options) -> Iterator[Callable[[], GeneratedCode]]:
    """Yields a function that gives what `generate_code` does.

    For a large graph, a helper process works on that while this one compiles something else.
    """
    prepared, setting = prepare(graph, options, (), {}, {}), options.resolve()
    work, network = partial(_code_of, prepared, setting), prepared.network
    has_core = isinstance(setting.target, Cpu) and spare_cores(setting.target) > 0
    is_large = _expected_kernels(network) >= KERNELS_FOR_A_PROCESS
    is_built_in = all(node.op.is_built_in for node in network.all_nodes())
    apart = in_helper(work) if has_core and is_large and is_built_in else nullcontext(work)
    with Progress(), apart as result:
        yield result


def _code_of(graph: PreparedGraph, setting: Setting) -> GeneratedCode:
    with _compiling(graph) as progress:
        passes = without_kernel_stages(_passes_for(graph, setting))
        return _generate(graph, passes, setting, progress)[0]


@contextmanager
def _compiling(graph: PreparedGraph) -> Iterator[Progress]:
    """Shows the progress line, and pauses the garbage collector."""
    limit_memoised_ir()
    # The progress line would overwrite whatever a user's pass prints.
    with Progress(is_enabled=not graph.late_passes) as progress, without_collections():
        yield progress


def _passes_for(graph: PreparedGraph, setting: Setting) -> list[Pass]:
    built_in = built_in_passes(setting, graph.shape_constraints, dict(graph.options.schedules))
    return splice(built_in, graph.late_passes)


def _generate(
    graph: PreparedGraph, passes: Sequence[Pass], setting: Setting, progress: Progress
) -> tuple[GeneratedCode, Callable[[], Sequence[Stage]], float]:
    """Returns a graph's code, a function that gives its stages, and the back end's seconds."""
    # Only the first passes read the values of weights, so the cache is keyed on what they leave.
    on_weights, on_structure = split_after(passes, pass_names(with_weights())[-1])

    first = Stage(graph.stages[-1].name, graph.network)
    folding = run_passes(first, on_weights, _Watcher(progress))
    folded, start = folding[-1], time.perf_counter()
    entry = _cache_entry(graph, cast(Network, folded.ir), setting)
    lowering: list[Stage] = []
    generated = entry.recall()
    if generated is None:
        lowering, generated = _build(graph, folded, on_structure, setting.target, progress)
        entry.keep(generated)
    seconds = time.perf_counter() - start - sum(stage.seconds for stage in lowering[1:])

    @cache
    def history() -> list[Stage]:
        rest = lowering or run_passes(folded, on_structure)
        return [*graph.stages, *folding[1:], *rest[1:]]

    return generated, history, seconds


def with_schedules_that_fit(
    compile_with: Callable[[Options], Compilation], options: Options
) -> Compilation:
    """Compiles with schedules that were written for another machine, release or form of the graph.

    A schedule changes only speed. So if one no longer fits, the planner takes over, with a warning.
    """
    try:
        return compile_with(options)
    except ScheduleError as error:
        warnings.warn(f"tinyconv: the schedules are skipped, since {error}", stacklevel=1)
        return compile_with(replace(options, schedules=()))


def _cache_entry(graph: PreparedGraph, folded: Network, setting: Setting) -> CacheEntry:
    """Returns the program's entry in the cache, which is disabled if it depends on a user's code.

    No key could tell when a user's pass, or the formula of a user's op, has changed.
    """
    is_built_in = all(node.op.is_built_in for node in folded.all_nodes())
    is_cacheable = is_built_in and not graph.late_passes
    return CacheEntry(folded, setting, graph.options, graph.shape_constraints, is_cacheable)


class _Watcher(Observer):
    """Keeps the progress line up to date, and gives each scheduled kernel to `compiler`, if any."""

    def __init__(self, progress: Progress, compiler: ObjectCompiler | None = None) -> None:
        self.progress = progress
        self.compiler = compiler

    def starting(self, work: str) -> None:
        self.progress.work = work

    def scheduled(self, kernel: Kernel) -> None:
        if self.compiler:
            self.compiler.add(place_scratch(kernel))


def _build(
    graph: PreparedGraph, first: Stage, passes: Sequence[Pass], target: Target, progress: Progress
) -> tuple[list[Stage], GeneratedCode]:
    """Runs the passes that lower a graph to loops, and returns their stages and the loops' code."""
    checked = graph.options.checked

    def lower(compiler: ObjectCompiler | None = None) -> tuple[list[Stage], Module]:
        stages = run_passes(first, passes, _Watcher(progress, compiler))
        progress.work = "code"
        return stages, cast(Module, stages[-1].ir)

    if isinstance(target, Gpu):
        stages, module = lower()
        return stages, GeneratedCode(module.outline, emit_source(module, checked))
    if not is_runnable(target):
        stages, module = lower()
        return stages, GeneratedCode(module.outline, None)
    with start_helpers(target, _expected_kernels(cast(Network, first.ir))) as helpers:
        compiler = ObjectCompiler(target, checked, helpers)
        # Kernels compile in parallel as they are scheduled, unless a user's pass may change them.
        stages, module = lower(None if graph.late_passes else compiler)
        return stages, GeneratedCode(module.outline, compiler.finish(module))


def _expected_kernels(network: Network) -> int:
    """Counts the distinct layers with weights, which make most of the kernels to compile."""
    return len({(node.op, node.type) for node in network.all_nodes() if node.op.has_weights})


def _load(generated: GeneratedCode, target: Target, options: Options) -> Backend:
    """Returns the back end that runs the code."""
    outline, code = generated
    if isinstance(target, Cpu):
        return backend_of(outline, target, options.checked, code)
    from tinyconv.runtime.cuda import backend, nvrtc  # loads torch

    cuda = backend.CudaBackend(outline, target, options.checked, options.emulate, code)
    if options.arch is not None and not options.emulate and nvrtc.is_available():
        _ = cuda.cubin  # Whoever names an `arch` wants to know now that the code compiles for it.
    return cuda
