"""Runs the IR as any pass left it: a graph with NumPy, and loops by compiling them as they stand.

`Program.run_stage`, `Program.intermediate` and blame use it. Inputs are dense arrays in the
caller's layouts.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.module import Module
from tinyconv.ir.target import Cpu
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.passes.loop.memory import plan_for_cpu
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.building import backend_of
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.tools.lookup import refuse_name


def evaluate(network: Network, inputs: Sequence[Array]) -> dict[str, Array]:
    """Returns every value of a graph, by name and channels-first, as NumPy computes it."""
    network = network.fitted([x.shape for x in inputs])
    channels_first = {
        node.name: node.type.layout.load(x, node.type.shape)
        for node, x in zip(network.inputs, inputs, strict=True)
    }
    return network.evaluate(channels_first)


def backend_for(program: Compiled, stage: str) -> Backend:
    """Returns a back end that runs a loop stage: the program's own, or one compiled for it."""
    return _loaded(program, stage)[0]


def _loaded(program: Compiled, stage: str) -> tuple[Backend, Module]:
    """Returns the back end for a loop stage, and the stage with the memory plan that it runs on.

    Loops on their way to a GPU run on the CPU, one block and one thread at a time.
    """
    module = program.ir(stage)
    assert not isinstance(module, Network)
    is_last = module is program.module
    on_cpu = isinstance(program.target, Cpu)
    # A GPU's last pass runs on the CPU too, which tells its faults from the code generator's.
    is_program_itself = is_last and (on_cpu or stage == "loops")
    if stage in program.backend.stages or (is_program_itself and program.backend.is_runnable):
        return program.backend, module
    cpu = program.target if isinstance(program.target, Cpu) else resolve_cpu(None, 1)
    if not (is_last and on_cpu):
        # Earlier stages share no memory, so that a fault in the memory plan cannot show in them.
        module = plan_for_cpu(module, share=is_last)
    return backend_of(module, cpu, program.checked), module


def outputs_at(program: Compiled, stage: str, inputs: Sequence[Array]) -> list[Array]:
    """Returns the outputs that a stage computes, in the caller's layouts."""
    ir = program.ir(stage)
    if isinstance(ir, Network):
        values = evaluate(ir, inputs)
        return [output.layout.store(values[output.value]).copy() for output in ir.outputs]
    return backend_for(program, stage).run(program.with_key(inputs))


def values_at(program: Compiled, stage: str, inputs: Sequence[Array]) -> dict[str, Array]:
    """Returns every value of a graph, or every kernel's result, by name and channels-first."""
    ir = program.ir(stage)
    if isinstance(ir, Network):
        return evaluate(ir, inputs)
    network = program.last_graph.fitted([x.shape for x in inputs])
    values = {}
    backend, module = _loaded(program, stage)
    for name, stored in backend.kernel_results(module, program.with_key(inputs)).items():
        value_type = network[name].type
        values[name] = value_type.layout.load(stored, value_type.shape)
    return values


def intermediate(program: Compiled, name: str, stage: str | None, inputs: Sequence[Array]) -> Array:
    """Computes one value of a graph stage, which is by default the first stage that has it."""
    stages = program.stages if stage is None else [stage]
    networks = [ir for ir in map(program.ir, stages) if isinstance(ir, Network)]
    if not networks:
        raise GraphError(f"{stage!r} is a loop stage; give one before 'lower_to_loops'")
    network, node = _find_value(networks, name)
    only_output = Output(name, node.name, node.type.layout)
    needed = eliminate_dead_code(Network(network.nodes, (only_output,)))
    return np.array(evaluate(needed, inputs)[node.name])


def _find_value(networks: Sequence[Network], name: str) -> tuple[Network, Node]:
    """Returns the first graph that has a value of that name, and its node."""
    for network in networks:
        if name in network.by_name:
            return network, network[name]
    # A node also goes by LAYER.OP. Folding a batch norm renames a layer's parts after the norm.
    for network in networks:
        for node in reversed(network.nodes):
            if name == f"{node.layer}.{node.op.label}":
                return network, node
    refuse_name("value", name, (node.name for network in networks for node in network.nodes))
