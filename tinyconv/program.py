"""`compile`, and the `Program` that it returns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tinyconv.codegen.llvm import emit_module
from tinyconv.errors import GraphError, InputError, LimitError, TargetError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import Graph, Port
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import ITEM_SIZE
from tinyconv.ir.graph import Namer, Network
from tinyconv.ir.loops import Module
from tinyconv.ir.ops.convolution import CONV_ALGORITHMS, TRANSPOSED_ALGORITHMS
from tinyconv.ir.printing import format_ir
from tinyconv.ir.target import Cpu
from tinyconv.passes.loop.memory import plan_memory
from tinyconv.passes.pipeline import Stage, cpu_passes, run_passes
from tinyconv.passes.plan.algorithms import Setting
from tinyconv.runtime import jit
from tinyconv.runtime.executable import Executable
from tinyconv.runtime.host import is_runnable, physical_memory, resolve_cpu, usable_cores
from tinyconv.runtime.memory import aligned_empty

MOST_THREADS = 1024


def compile(
    graph: Graph,
    *,
    target: str = "cpu",
    arch: str | None = None,
    threads: int | None = None,
    layout: str = "auto",
    winograd: bool = True,
    algorithms: Mapping[str, str] | None = None,
    passes: Sequence[Callable[[Network], Network]] = (),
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
    if str(target).lower() != "cpu" or emulate:
        wanted = "emulate=True, which is for CUDA" if emulate else f"target={target!r}"
        raise TargetError(f"got {wanted}; the only target is 'cpu'")
    threads = usable_cores() if threads is None else arguments.integer("threads", threads, 1)
    if threads > MOST_THREADS:
        raise LimitError(f"threads is {threads}; the most is {MOST_THREADS}")
    cpu = resolve_cpu(arch, threads)
    setting = Setting(
        cpu, arguments.choice("layout", layout, ("auto", "NCHW", "NHWC")), bool(winograd)
    )

    network = _with_algorithms(graph.network, algorithms or {})
    for node in network.nodes:
        _check_fits(
            f"{node.name!r}, of shape {node.type.shape},",
            node.type.size * ITEM_SIZE[node.type.dtype],
        )
    built_in = cpu_passes(setting)
    new_name = Namer({"graph", "loops", "llvm", "asm", *dict(built_in)})
    own = [(new_name(getattr(function, "__name__", "pass")), function) for function in passes]
    return Program(
        graph, run_passes(Stage("graph", network), [*own, *built_in]), cpu, bool(checked)
    )


def _with_algorithms(network: Network, algorithms: Mapping[str, str]) -> Network:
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


def _check_fits(what: str, size: int) -> None:
    if size > physical_memory():
        raise LimitError(
            f"{what} needs {size / 2**30:.3g} GiB, and this machine has "
            f"{physical_memory() / 2**30:.3g}; use a smaller batch or image"
        )


class Program:
    """A compiled graph. Call it with one array or tensor for each input."""

    def __init__(self, graph: Graph, stages: Sequence[Stage], cpu: Cpu, checked: bool) -> None:
        self.inputs, self.outputs, self.origin = graph.inputs, graph.outputs, graph.origin
        self.cpu, self.checked = cpu, checked
        self._ir = {stage.name: stage.ir for stage in stages} | {"loops": stages[-1].ir}
        self.stages = (*self._ir, "llvm", "asm")
        self.pass_seconds = {stage.name: stage.seconds for stage in stages[1:]}
        # Code for another processor can still be read; calling it raises.
        self._executable = self._build(self._module) if is_runnable(cpu) else None

    @property
    def _module(self) -> Module:
        module = self._ir["loops"]
        assert isinstance(module, Module)
        return module

    def _build(self, module: Module) -> Executable:
        _check_fits("the program", module.weight_bytes + module.arena_bytes(self.cpu.threads))
        return Executable(module, self.cpu, self.checked)

    def __call__(self, /, *arrays: Any, **by_name: Any) -> Any:
        """One result, or a tuple of several. Tensors come out if any went in."""
        given = self.in_order(arrays, by_name)
        executable = self._executable or self._build(self._module)
        return self._present(self._execute(executable, self._prepare(given)), given)

    def run_flat(self, *arrays: Any) -> list[Array]:
        """The results as a list of arrays, whatever went in and whatever the model returns."""
        inputs = self._prepare(self.in_order(arrays, {}))
        return self._execute(self._executable or self._build(self._module), inputs)

    def ir(self, stage: str = "loops") -> Network | Module:
        """The IR as it stood after a stage. "llvm" and "asm" give the loops that they spell."""
        name = arguments.choice("stage", stage, self.stages)
        return self._ir.get(name, self._module)

    def dump(self, stage: str = "loops") -> str:
        """A stage as text."""
        stage = arguments.choice("stage", stage, self.stages)
        if stage in self._ir:
            return format_ir(self._ir[stage])
        text = emit_module(self._module, self.cpu, self.checked)
        return text if stage == "llvm" else jit.assembly(jit.optimize(text, self.cpu), self.cpu)

    def run_stage(self, stage: str, /, *arrays: Any, values: bool = False, **by_name: Any) -> Any:
        """Execute a stage: a graph with NumPy, and loops by compiling them as they stand.

        With `values`, the result is every value of a graph stage by name, channels-first.
        """
        ir, given = self.ir(stage), self.in_order(arrays, by_name)
        inputs = self._prepare(given)
        if isinstance(ir, Module):
            if values:
                raise GraphError(
                    f"{stage!r} is a loop stage; values=True needs one before 'lower_to_loops'"
                )
            built = self._executable if ir is self._module else None
            return self._present(
                self._execute(built or self._build(plan_memory(ir)), inputs), given
            )

        logical = (
            a.transpose(np.argsort(p.layout.order))
            for a, p in zip(inputs, self.inputs, strict=True)
        )
        found = ir.evaluate(dict(zip((port.name for port in self.inputs), logical, strict=True)))
        if values:
            return dict(
                zip(found, _like([np.array(v) for v in found.values()], given), strict=True)
            )
        return self._present([o.layout.store(found[o.value]).copy() for o in ir.outputs], given)

    def in_order(self, arrays: Sequence[Any], by_name: Mapping[str, Any]) -> Sequence[Any]:
        """One array for each input. An imported module's containers of tensors are unpacked."""
        if self.origin and self.origin.flatten:
            arrays = self.origin.flatten(arrays)
        if len(arrays) == len(self.inputs) and not by_name:
            return arrays
        names = [port.name for port in self.inputs]
        expected = f"the inputs are {', '.join(map(repr, names)) or 'none'}"
        if len(arrays) > len(names):
            raise InputError(f"got {len(arrays)} arrays, but {expected}")
        for name in by_name:
            if name not in names[len(arrays) :]:
                raise InputError(f"got {name!r}{' twice' * (name in names)}, but {expected}")
        if missing := [name for name in names[len(arrays) :] if name not in by_name]:
            raise InputError(f"input {missing[0]!r} is missing; {expected}")
        return [*arrays, *(by_name[name] for name in names[len(arrays) :])]

    def _prepare(self, given: Sequence[Any]) -> list[Array]:
        return list(map(_dense, given, self.inputs))

    def _execute(self, executable: Executable, inputs: list[Array]) -> list[Array]:
        results = [aligned_empty(port.shape, port.dtype) for port in self.outputs]
        executable(inputs + results)
        return results

    def _present(self, results: list[Array], given: Sequence[Any]) -> Any:
        converted = _like(results, given)
        if self.origin and self.origin.restructure:
            return self.origin.restructure(converted)
        return converted[0] if len(converted) == 1 else tuple(converted)

    def __repr__(self) -> str:
        def listed(ports: Sequence[Port]) -> str:
            return ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)

        return f"<Program ({listed(self.inputs)}) -> ({listed(self.outputs)})>"


def _like(results: list[Array], given: Sequence[Any]) -> list[Any]:
    if any(map(arguments.is_tensor, given)):
        return list(map(sys.modules["torch"].from_numpy, results))
    return results


def _dense(given: Any, port: Port) -> Array:
    """The caller's array as the native code needs it, copied only if it is not like that."""
    try:
        array = arguments.real_array(given)
    except ValueError as error:
        raise InputError(f"input {port.name!r}: {error}") from None
    if array.shape != port.shape:
        raise InputError(
            f"input {port.name!r} has shape {array.shape}, but the program was built for "
            f"{port.shape}; pass that shape, or compile for the new one"
        )
    if array.dtype == port.dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(over="ignore"):
        return np.array(array, port.dtype, order="C")
