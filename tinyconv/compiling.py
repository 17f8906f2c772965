"""Checks the options, runs the passes and hands the loops to a back end."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from tinyconv.errors import CompilerError, GraphError, LimitError, TargetError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.ir import ops
from tinyconv.ir.graph import Namer, Network
from tinyconv.ir.loops import Module
from tinyconv.ir.ops.convolution import CONV_ALGORITHMS, TRANSPOSED_ALGORITHMS
from tinyconv.ir.target import MOST_THREADS, Cpu, Target
from tinyconv.ir.verify import verify
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.passes.pipeline import Stage, built_in_passes, run_passes
from tinyconv.passes.plan.algorithms import Convolution, Setting
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.executable import CpuBackend
from tinyconv.runtime.host import resolve_cpu
from tinyconv.runtime.quotas import check_fits, usable_cores

UserPass = Callable[[Network], Network]


@dataclass(frozen=True)
class Options:
    """As the user gave them, so that None still means whatever suits the machine at hand."""

    target: str
    arch: str | None
    threads: int | None
    layout: str
    winograd: bool
    checked: bool
    emulate: bool


@dataclass(frozen=True)
class Compilation:
    setting: Setting
    history: Sequence[Stage]
    user_passes: tuple[str, ...]
    backend: Backend
    backend_seconds: float


def compile_network(network: Network, options: Options, passes: Any = ()) -> Compilation:
    target = _resolve_target(options.target, options.arch, options.threads, options.emulate)
    layout = arguments.choice("layout", options.layout, ("auto", "NCHW", "NHWC"))
    if isinstance(target, Cpu):
        _check_memory(network)
    else:
        for node in network.nodes:
            if isinstance(node.op, ops.Conv) and node.op.algorithm == "winograd":
                raise UnsupportedError(
                    f"conv {node.name!r}: 'winograd' is for the CPU; use 'direct'"
                )

    setting = Setting(target, layout, options.winograd and isinstance(target, Cpu))
    built_in = built_in_passes(setting)
    new_name = Namer({"graph", "loops", "llvm", "asm", "cuda", *dict(built_in)})
    own = [(new_name(_name_of(function)), _guarded(function)) for function in _listed(passes)]
    history = run_passes(Stage("graph", network), [*own, *built_in])
    module, start = history[-1].ir, time.perf_counter()
    assert isinstance(module, Module)
    backend = _backend(module, target, options)
    return Compilation(setting, history, tuple(dict(own)), backend, time.perf_counter() - start)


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


def _listed(passes: Any) -> list[UserPass]:
    listed = list(passes) if isinstance(passes, Iterable) else [passes]
    if not all(map(callable, listed)):
        raise GraphError(f"passes is {passes!r}; give functions from a Network to a Network")
    return listed


def _name_of(function: UserPass) -> str:
    return getattr(function.func if isinstance(function, partial) else function, "__name__", "pass")


def _signature(network: Network) -> tuple[object, ...]:
    types = ((o.name, o.layout, network[o.value].type) for o in network.outputs)
    results = [(name, layout, t.shape, t.dtype) for name, layout, t in types]
    return [(node.name, node.type) for node in network.inputs], results


def _guarded(function: UserPass) -> UserPass:
    """Callers' arrays are checked against the graph as built, so a pass must keep to those."""

    def run(network: Network) -> Network:
        result = function(network)
        if not isinstance(result, Network):
            raise CompilerError(f"it returned {type(result).__name__}, not a Network")
        verify(result)
        if _signature(result) != _signature(network):
            raise CompilerError("it changed the graph's inputs or outputs; it must keep them")
        return result

    return run


def _resolve_target(target: object, arch: object, threads: object, emulate: bool) -> Target:
    count = usable_cores() if threads is None else arguments.integer("threads", threads, 1)
    if count > MOST_THREADS:
        raise LimitError(f"threads is {count}; the most is {MOST_THREADS}")
    match str(target).strip().lower():
        case "cuda":
            from tinyconv.runtime.cuda.backend import resolve_gpu  # loads torch

            return resolve_gpu(arch)
        case "cpu" if emulate:
            raise TargetError("emulate=True runs CUDA C on the host; it needs target='cuda'")
        case "cpu":
            return resolve_cpu(arch, count)
    raise TargetError(f"target is {target!r}; choose from 'cpu', 'cuda'")


def _backend(module: Module, target: Target, options: Options) -> Backend:
    if isinstance(target, Cpu):
        return CpuBackend(module, target, options.checked)
    from tinyconv.runtime.cuda import backend, nvrtc

    cuda = backend.CudaBackend(module, target, options.checked, options.emulate)
    if options.arch is not None and not options.emulate and nvrtc.is_available():
        _ = cuda.cubin  # whoever names an `arch` wants to know that it compiles
    return cuda


def with_algorithms(network: Network, algorithms: Mapping[str, str]) -> Network:
    if not isinstance(algorithms, Mapping):
        raise GraphError(f"algorithms is {algorithms!r}; give a dict from a layer's name to one")
    nodes = dict(network.by_name)
    convolutions = {
        n.layer: (n.name, n.op)
        for n in network.nodes
        if isinstance(n.op, ops.Conv | ops.ConvTranspose)
    }
    for layer, wanted in algorithms.items():
        if layer not in convolutions:
            known = ", ".join(map(repr, convolutions)) or "none"
            raise GraphError(f"algorithms names {layer!r}, but the convolutions are {known}")
        name, op = convolutions[layer]
        options = CONV_ALGORITHMS if isinstance(op, ops.Conv) else TRANSPOSED_ALGORITHMS
        algorithm = arguments.choice(f"the algorithm of {name!r}", wanted, ("auto", *options))
        if isinstance(op, ops.Conv) and algorithm == "winograd":
            try:
                op.check_winograd(network.operands(nodes[name])[1].type.shape)
            except UnsupportedError as error:
                raise UnsupportedError(f"conv {name!r}: {error}") from None
        nodes[name] = replace(nodes[name], op=replace(op, algorithm=algorithm))
    return replace(network, nodes=tuple(nodes.values()))
