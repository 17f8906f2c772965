"""Runs the passes and hands the loops to a back end, unless the cache has the program."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, cast

from tinyconv.codegen.cuda import emit_source
from tinyconv.compiler.choices import Scheduler, steps_of
from tinyconv.compiler.entries import Entry
from tinyconv.compiler.options import Options
from tinyconv.compiler.progress import Progress
from tinyconv.compiler.shape_function import ShapeFunction
from tinyconv.compiler.user_passes import by_stage, check_own_ops, guarded, guarded_late, name_of
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.binding import bind
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import STATIC, Kernel, Module, ShapeConstraints
from tinyconv.ir.names import Namer
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.passes.choice import Convolution, Setting
from tinyconv.passes.graph.constants import WEIGHTED
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.passes.loop.memory import place_scratch
from tinyconv.passes.pipeline import built_in_passes, with_weights
from tinyconv.passes.running import Observer, Pass, Stage, run_passes, run_quickly
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.executable import CpuBackend
from tinyconv.runtime.cpu.host import is_runnable
from tinyconv.runtime.cpu.object_compiler import ObjectCompiler
from tinyconv.runtime.garbage import without_collections
from tinyconv.runtime.quotas import check_fits


@dataclass(frozen=True)
class Compilation:
    setting: Setting
    user_passes: tuple[str, ...]
    outline: Module
    backend: Backend
    backend_seconds: float
    history: Callable[[], Sequence[Stage]]  # for a program from the cache, it runs the passes
    options: Options
    late_passes: tuple[str, ...] = ()  # the user's, after built-in stages


class _Watcher(Observer):
    def __init__(self, progress: Progress, assembler: ObjectCompiler | None = None) -> None:
        self.progress, self.assembler, self.seconds = progress, assembler, 0.0

    def starting(self, work: str) -> None:
        self.progress.work = work

    def scheduled(self, kernel: Kernel) -> None:
        if self.assembler:
            start = time.perf_counter()
            self.assembler.add(place_scratch(kernel))
            self.seconds += time.perf_counter() - start


def compile_graph(
    graph: Graph,
    options: Options,
    passes: Any = (),
    algorithms: Mapping[str, str] | None = None,
    schedules: Mapping[str, Scheduler] | None = None,
) -> Compilation:
    """`algorithms` are in the graph already, and must outlast the user's `passes`."""
    setting, network = options.resolve(), graph.network
    shape_function = ShapeFunction(graph, options.typical)
    if isinstance(setting.target, Cpu) and not network.is_dynamic:
        _check_memory(network)
    check_own_ops(network, shape_function.samples)
    stages = ["graph", *dict(built_in_passes(setting))]
    new_name = Namer({*stages, "attach_schedules", "loops", "llvm", "asm", "cuda"})
    late = by_stage(passes, stages)
    own = [
        (new_name(name_of(f)), guarded(f, algorithms or {}, shape_function.samples))
        for f in late.pop("graph", ())
    ]
    named = {s: [(new_name(name_of(f)), guarded_late(f)) for f in late[s]] for s in late}
    early = run_passes(Stage("graph", network), own)
    network = cast(Network, early[-1].ir)
    shape_function = ShapeFunction(graph, options.typical, network) if own else shape_function
    _check_winograd(network, setting.target)
    network = bind(network, shape_function.symbols)
    options = replace(
        options, decisions=options.decisions + steps_of(schedules or {}, network, setting)
    )
    if any(named.values()):
        return _with_late_passes(network, options, shape_function.shape_constraints, early, named)
    return compile_network(network, options, shape_function.shape_constraints, early)


def _with_late_passes(
    network: Network,
    options: Options,
    shape_constraints: ShapeConstraints,
    early: Sequence[Stage],
    own: Mapping[str, Sequence[Pass]],
) -> Compilation:
    """Pass by pass and past the cache of programs, which could not tell when theirs change."""
    setting = options.resolve()
    built_in = built_in_passes(setting, shape_constraints, options.decisions)
    passes = [step for first in built_in for step in (first, *own.get(first[0], ()))]
    stages = [*early, *run_passes(Stage(early[-1].name, network), passes)[1:]]
    module, start = cast(Module, stages[-1].ir), time.perf_counter()
    backend = _backend(module, None, setting.target, options)
    names = (tuple(s.name for s in early[1:]), tuple(n for some in own.values() for n, _ in some))
    seconds = time.perf_counter() - start
    return Compilation(
        setting, names[0], module, backend, seconds, lambda: stages, options, names[1]
    )


def compile_network(
    network: Network,
    options: Options,
    shape_constraints: ShapeConstraints = STATIC,
    early: Sequence[Stage] = (),
) -> Compilation:
    """`early` are the stages that led to `network`: the graph as built, and the user's passes."""
    setting, early = options.resolve(), early or [Stage("graph", network)]
    built_in, last = (
        built_in_passes(setting, shape_constraints, options.decisions),
        Stage(early[-1].name, network),
    )
    with Progress() as progress, without_collections():
        _, *folding = run_quickly(last, with_weights(setting.target), _Watcher(progress))
        keyed, rest, start = folding[-1], built_in[len(with_weights()) :], time.perf_counter()
        entry, stages = (
            Entry(cast(Network, keyed.ir), setting, options, shape_constraints),
            list[Stage](),
        )
        if not (built := entry.recall()):
            stages, code, seconds = _build(keyed, rest, setting.target, options.checked, progress)
            start = time.perf_counter() - seconds
            built = cast(Module, stages[-1].ir).outline, code
            if code:  # there is none for a processor that this one cannot stand in for
                entry.keep(built)
        progress.work = "weights"
        backend = _backend(*built, setting.target, options)

    @cache
    def history() -> list[Stage]:
        return [*early, *folding, *(stages or run_quickly(keyed, rest, Observer()))[1:]]

    seconds = time.perf_counter() - start
    return Compilation(
        setting,
        tuple(stage.name for stage in early[1:]),
        built[0],
        backend,
        seconds,
        history,
        options,
    )


def _build(
    first: Stage, passes: Sequence[Pass], target: Target, checked: bool, progress: Progress
) -> tuple[list[Stage], Any, float]:
    """The stages, the code, and the seconds that went into the code."""
    network = cast(Network, first.ir)
    layers = {(n.op, n.type) for n in network.nodes if isinstance(n.op, WEIGHTED)}
    runs_here = isinstance(target, Cpu) and is_runnable(target)
    with (
        ObjectCompiler(cast(Cpu, target), checked, len(layers))
        if runs_here
        else nullcontext() as own
    ):
        stages = run_quickly(first, passes, watcher := _Watcher(progress, own))
        module, start, progress.work = cast(Module, stages[-1].ir), time.perf_counter(), "code"
        code = own.finish(module) if own else None
    source = emit_source(module, checked) if isinstance(target, Gpu) else None
    return stages, code or source, watcher.seconds + time.perf_counter() - start


def _backend(outline: Module, code: Any, target: Target, options: Options) -> Backend:
    if isinstance(target, Cpu):
        return CpuBackend(outline, target, options.checked, code)
    from tinyconv.runtime.cuda import backend, nvrtc

    cuda = backend.CudaBackend(outline, target, options.checked, options.emulate, code)
    if options.arch is not None and not options.emulate and nvrtc.is_available():
        _ = cuda.cubin  # whoever names an `arch` wants to know that it compiles
    return cuda


def _check_memory(network: Network) -> None:
    """Refuse at once what no plan could fit. The back end checks the plan before it allocates."""
    largest = max(network.nodes, key=lambda node: node.type.bytes)
    check_fits(f"{largest.name!r}, of shape {largest.type.shape},", largest.type.bytes)
    network = eliminate_dead_code(network)
    steps = {node.name: step for step, node in enumerate(network.nodes)}
    changes = [0] * (len(steps) + 1)
    for node in network.nodes:
        readers = network.readers(node)
        if node.name in network.results or isinstance(node.op, ops.Input):
            changes[0] += node.type.bytes
        elif len(readers) > 1 and any(isinstance(r.op, Convolution) for r in readers):
            # Nothing fuses with a value that a convolution shares with another reader.
            changes[steps[node.name]] += node.type.bytes
            changes[max(steps[reader.name] for reader in readers)] -= node.type.bytes
    check_fits("the program", max(accumulate(changes)))


def _check_winograd(network: Network, target: Target) -> None:
    for node in network.nodes:
        op = node.op
        if isinstance(op, Convolution) and "winograd" in (
            op.algorithm,
            getattr(op, "phase_algorithm", ""),
        ):
            try:
                if isinstance(op, ops.Conv):
                    op.check_winograd(network.operands(node)[1].type.shape)
                elif isinstance(op, ops.WeightGradient):
                    op.conv.check_winograd(node.type.shape)
                if not isinstance(target, Cpu):
                    raise UnsupportedError("'winograd' is for the CPU; use 'direct'")
            except UnsupportedError as error:
                raise UnsupportedError(f"conv {node.name!r}: {error}") from None
