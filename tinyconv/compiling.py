"""`compile`: checks the options, runs the passes and hands the loops to a back end."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tinyconv.errors import CompilerError, GraphError, LimitError, TargetError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import Graph
from tinyconv.ir import ops
from tinyconv.ir.graph import Namer, Network
from tinyconv.ir.loops import Module
from tinyconv.ir.ops.convolution import CONV_ALGORITHMS, TRANSPOSED_ALGORITHMS
from tinyconv.ir.target import Cpu, Target
from tinyconv.ir.verify import verify
from tinyconv.passes.pipeline import Stage, built_in_passes, run_passes
from tinyconv.passes.plan.algorithms import Setting
from tinyconv.program import Backend, Program
from tinyconv.runtime.executable import CpuBackend
from tinyconv.runtime.host import resolve_cpu, usable_cores
from tinyconv.runtime.memory import check_fits

MOST_THREADS = 1024

UserPass = Callable[[Network], Network]


def compile(
    graph: Graph,
    *,
    target: str = "cpu",
    arch: str | None = None,
    threads: int | None = None,
    layout: str = "auto",
    winograd: bool = True,
    algorithms: Mapping[str, str] | None = None,
    passes: Sequence[UserPass] = (),
    checked: bool = False,
    emulate: bool = False,
) -> Program:
    """Compile a graph. Later changes to the graph do not affect the program."""
    if not isinstance(graph, Graph):
        raise GraphError(
            f"got {type(graph).__name__}; give a Graph, such as one from tc.from_torch"
        )
    if not graph.outputs:
        raise GraphError("the graph has no outputs; declare one with Graph.output")
    processor = _resolve_target(target, arch, threads, emulate)
    layout = arguments.choice("layout", layout, ("auto", "NCHW", "NHWC"))
    network = _with_algorithms(graph.network, algorithms or {})
    for node in network.nodes:
        if isinstance(processor, Cpu):
            check_fits(f"{node.name!r}, of shape {node.type.shape},", node.type.bytes)
        elif isinstance(node.op, ops.Conv) and node.op.algorithm == "winograd":
            raise UnsupportedError(f"conv {node.name!r}: 'winograd' is for the CPU; use 'direct'")

    setting = Setting(processor, layout, bool(winograd) and isinstance(processor, Cpu))
    built_in = built_in_passes(setting)
    new_name = Namer({"graph", "loops", "llvm", "asm", "cuda", *dict(built_in)})
    own = [(new_name(_name_of(function)), _guarded(function)) for function in _listed(passes)]
    stages = run_passes(Stage("graph", network), [*own, *built_in])
    module = stages[-1].ir
    assert isinstance(module, Module)
    start = time.perf_counter()
    backend = _backend(module, processor, bool(checked), bool(emulate), arch is not None)
    return Program(graph, stages, setting, backend, bool(checked), time.perf_counter() - start)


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


def _backend(module: Module, target: Target, checked: bool, emulate: bool, named: bool) -> Backend:
    if isinstance(target, Cpu):
        return CpuBackend(module, target, checked)
    from tinyconv.runtime.cuda import backend, nvrtc

    cuda = backend.CudaBackend(module, target, checked, emulate)
    if named and not emulate and nvrtc.is_available():
        _ = cuda.cubin  # whoever names an `arch` wants to know that it compiles
    return cuda


def _with_algorithms(network: Network, algorithms: Mapping[str, str]) -> Network:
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
