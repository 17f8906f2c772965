"""Checks the options, runs the passes and hands the loops to a back end."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from tinyconv.compiler.user_passes import check_own_ops, guarded, listed, name_of
from tinyconv.errors import LimitError, TargetError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.ir import ops
from tinyconv.ir.graph import Namer, Network
from tinyconv.ir.loops import Module
from tinyconv.ir.target import MOST_THREADS, Cpu, Gpu, Target
from tinyconv.passes.choice import Convolution, Setting
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.passes.pipeline import Stage, built_in_passes, run_passes
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.executable import CpuBackend
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.quotas import check_fits, usable_cores


@dataclass(frozen=True)
class Options:
    """As the user gave them, so that None still means whatever suits the machine at hand."""

    # A stored program lacks the options that came after it, so each needs a default.
    target: str = "cpu"
    arch: str | None = None
    threads: int | None = None
    layout: str = "auto"
    winograd: bool = True
    checked: bool = False
    emulate: bool = False
    precision: arguments.Precision = "float32"


@dataclass(frozen=True)
class Compilation:
    setting: Setting
    history: Sequence[Stage]
    user_passes: tuple[str, ...]
    backend: Backend
    backend_seconds: float


def compile_network(
    network: Network,
    options: Options,
    passes: Any = (),
    algorithms: Mapping[str, str] | None = None,
) -> Compilation:
    """`algorithms` are in `network` already, and must outlast the user's `passes`."""
    target = _resolve_target(options.target, options.arch, options.threads, options.emulate)
    if options.precision != "float32" and isinstance(target, Gpu) and target.has_tensor_cores:
        target = replace(target, precision=options.precision)
    layout = arguments.choice("layout", options.layout, ("auto", "NCHW", "NHWC"))
    if isinstance(target, Cpu):
        _check_memory(network)
    check_own_ops(network)

    setting = Setting(target, layout, options.winograd and isinstance(target, Cpu))
    built_in = built_in_passes(setting)
    new_name = Namer({"graph", "loops", "llvm", "asm", "cuda", *dict(built_in)})
    own = [(new_name(name_of(f)), guarded(f, algorithms or {})) for f in listed(passes)]
    *history, last = run_passes(Stage("graph", network), own)
    assert isinstance(last.ir, Network)
    _check_winograd(last.ir, target)
    history += run_passes(last, built_in)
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


def _check_winograd(network: Network, target: Target) -> None:
    for node in network.nodes:
        if isinstance(node.op, ops.Conv) and node.op.algorithm == "winograd":
            try:
                node.op.check_winograd(network.operands(node)[1].type.shape)
                if not isinstance(target, Cpu):
                    raise UnsupportedError("'winograd' is for the CPU; use 'direct'")
            except UnsupportedError as error:
                raise UnsupportedError(f"conv {node.name!r}: {error}") from None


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
