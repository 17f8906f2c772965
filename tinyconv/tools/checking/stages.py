"""Runs the IR as any pass left it: a graph with NumPy, and loops by compiling them as they stand.

`Program.run_stage`, `Program.intermediate` and blame use it. Inputs are dense arrays in the
caller's layouts.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError, InputError
from tinyconv.ir.binding import bind
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.interpreter import Watcher, values_with_numpy
from tinyconv.ir.module import Module
from tinyconv.ir.target import Cpu
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.passes.loop.memory import plan_for_cpu
from tinyconv.runtime.backend import Backend, KernelRun
from tinyconv.runtime.cpu.building import backend_of
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.tools.lookup import refuse_name
from tinyconv.tools.runs import MOST_TRACED_RUNS, ValueLog, kernel_sources


def evaluate(
    network: Network, inputs: Sequence[Array], watch: Watcher | None = None
) -> dict[str, Array]:
    """Returns a graph's own values, by name and channels-first, as NumPy computes it."""
    network = network.fitted([x.shape for x in inputs])
    channels_first = {
        node.name: node.type.layout.load(x, node.type.shape)
        for node, x in zip(network.inputs, inputs, strict=True)
    }
    return values_with_numpy(network, channels_first, watch)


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


def last_values(network: Network, inputs: Sequence[Array]) -> dict[str, Array]:
    """Returns every value of a graph. One in a region is that of its last run, if it has any."""
    values: dict[str, Array] = {}
    outermost = evaluate(network, inputs, lambda node, value: values.update({node.name: value}))
    return values | outermost


def trace_of(network: Network, inputs: Sequence[Array]) -> ValueLog:
    evaluate(network, inputs, (trace := ValueLog()).watch)
    return trace


def trace_at(
    program: Compiled, stage: str, inputs: Sequence[Array], most_runs: float = MOST_TRACED_RUNS
) -> ValueLog:
    """Returns every value of a graph, or every kernel's results, by node and channels-first."""
    ir = program.ir(stage)
    if isinstance(ir, Network):
        return trace_of(ir, inputs)
    backend, module = _loaded(program, stage)
    sources, given, trace = kernel_sources(program), program.sizes_of(inputs), ValueLog(most_runs)

    def watch(run: KernelRun) -> None:
        slots = module.calls[run.call].results
        if slots[-1] in sources:  # A user's pass may have added the call.
            network, members = sources[slots[-1]]
            nodes = network.written_by(members)  # Any results before theirs are workspaces.
            for slot, node in zip(slots[-len(nodes) :], nodes, strict=True):
                type_ = bind(node.type, {**given, **run.sizes})
                trace.add(node.name, type_.layout.load(run.read(slot), type_.shape))

    backend.watch_kernels(module, program.with_key(inputs), watch)
    return trace


def intermediate(program: Compiled, name: str, stage: str | None, inputs: Sequence[Array]) -> Array:
    """Computes one value of a graph stage, which is by default the first stage that has it."""
    stages = program.stages if stage is None else [stage]
    networks = [ir for ir in map(program.ir, stages) if isinstance(ir, Network)]
    if not networks:
        raise GraphError(f"{stage!r} is a loop stage; give one before 'lower_to_loops'")
    network, node = _find_value(networks, name)
    if node.is_token:
        results = ", ".join(map(repr, network.flattened.uses[node.name])) or "none"
        raise GraphError(f"{name!r} is control flow, and has no value; its results are {results}")

    def holds_it(outer: Node) -> bool:
        return any(node.name in r.network.flattened.by_name for r in outer.regions)

    outer = network.by_name.get(node.name) or next(filter(holds_it, network.nodes))
    needed = eliminate_dead_code(Network(network.nodes, (Output(name, outer.name, Layout(())),)))
    if (value := last_values(needed, inputs).get(node.name)) is None:
        raise InputError(f"{name!r} is in a branch or a loop that these inputs do not enter")
    return np.array(value)


def _find_value(networks: Sequence[Network], name: str) -> tuple[Network, Node]:
    """Returns the first graph that has a value of that name, and its node."""
    for network in networks:
        if name in network.flattened.by_name:
            return network, network.scope_of(name)[name]
    # A node also goes by LAYER.OP. Folding a batch norm renames a layer's parts after the norm.
    for network in networks:
        for node in reversed(network.flattened.nodes):
            if name == f"{node.layer}.{node.op.label}":
                return network, node
    refuse_name("value", name, (node.name for network in networks for node in network.all_nodes()))
