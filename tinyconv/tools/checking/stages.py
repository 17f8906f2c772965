"""Runs the IR as any pass left it: a graph with NumPy, and loops by compiling them as they stand.

Inputs are dense arrays in the caller's layouts.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Output
from tinyconv.ir.target import Cpu
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.passes.loop.memory import plan_for_cpu
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.executable import CpuBackend
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.tools.display.listings import refuse_name


def evaluate(network: Network, inputs: Sequence[Array]) -> dict[str, Array]:
    network = network.fitted([x.shape for x in inputs])
    pairs = zip(network.inputs, inputs, strict=True)
    return network.evaluate({n.name: n.type.layout.load(x, n.type.shape) for n, x in pairs})


def backend_for(program: Compiled, stage: str) -> Backend:
    """Loops on their way to a GPU run on the CPU, one block and one thread at a time."""
    module, own, on_cpu = program.ir(stage), program.backend, isinstance(program.target, Cpu)
    assert not isinstance(module, Network)
    is_final = module is program.module
    if stage in own.stages or (is_final and own.is_runnable and (on_cpu or stage == "loops")):
        return own
    cpu = program.target if isinstance(program.target, Cpu) else resolve_cpu(None, 1)
    # Without sharing, a fault in the memory plan cannot show in the stages before it.
    planned = module if is_final and on_cpu else plan_for_cpu(module, share=is_final)
    return CpuBackend(planned, cpu, program.checked)


def outputs_at(program: Compiled, stage: str, inputs: Sequence[Array]) -> list[Array]:
    if isinstance(ir := program.ir(stage), Network):
        values = evaluate(ir, inputs)
        return [output.layout.store(values[output.value]).copy() for output in ir.outputs]
    return backend_for(program, stage).run(inputs)


def values_at(program: Compiled, stage: str, inputs: Sequence[Array]) -> dict[str, Array]:
    """By name and channels-first: every value of a graph, or every kernel's result."""
    if isinstance(ir := program.ir(stage), Network):
        return evaluate(ir, inputs)
    results = backend_for(program, stage).kernel_results(inputs)
    network = program.last_graph.fitted([x.shape for x in inputs])
    types = {name: network[name].type for name in results}
    return {name: t.layout.load(results[name], t.shape) for name, t in types.items()}


def intermediate(program: Compiled, name: str, stage: str | None, inputs: Sequence[Array]) -> Array:
    stages = program.stages if stage is None else [stage]
    networks = [ir for ir in map(program.ir, stages) if isinstance(ir, Network)]
    if not networks:
        raise GraphError(f"{stage!r} is a loop stage; give one before 'lower_to_loops'")
    # A part also goes by its layer's name, which a folded batch norm would otherwise hide.
    found = {f"{n.layer}.{n.op.label}": (ir, n) for ir in reversed(networks) for n in ir.nodes}
    found |= {node.name: (ir, node) for ir in reversed(networks) for node in ir.nodes}
    if name not in found:
        refuse_name("value", name, (node.name for ir in networks for node in ir.nodes))
    network, node = found[name]
    needed = Network(network.nodes, (Output(name, node.name, node.type.layout),))
    return np.array(evaluate(eliminate_dead_code(needed), inputs)[node.name])
