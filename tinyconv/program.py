"""`compile`, and the `Program` that it returns."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np

from tinyconv.compiling import Compilation, Options, compile_network
from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import Graph, Port
from tinyconv.ir.evaluate import Array
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Module
from tinyconv.ir.printing import format_name
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.plan.algorithms import Setting
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.export import export
from tinyconv.tools import listings, profiling, stages
from tinyconv.tools.display import Listing
from tinyconv.tools.report import Report, write_report
from tinyconv.user_passes import UserPass, with_algorithms

FilePath = str | os.PathLike[str]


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
    precision: Any = "float32",
) -> Program:
    """Compile a graph. Later changes to the graph do not affect the program.

    A `precision` of "tf32", "float16" or "bfloat16" allows convolutions and matrix products to
    round their operands to that type, on a target that has instructions for it.
    """
    if not isinstance(graph, Graph):
        raise GraphError(
            f"got {type(graph).__name__}; give a Graph, such as one from tc.from_torch"
        )
    if not graph.outputs:
        raise GraphError("the graph has no outputs; declare one with Graph.output")
    switches = bool(winograd), bool(checked), bool(emulate)
    options = Options(target, arch, threads, layout, *switches, arguments.precision(precision))
    network = with_algorithms(graph.network, algorithms or {})
    compiled = compile_network(network, options, passes, algorithms)
    return Program(graph.with_network(network), options, compiled)


class Program:
    """A compiled graph. Call it with one array or tensor for each input."""

    def __init__(self, graph: Graph, options: Options, compiled: Compilation | None = None) -> None:
        self.graph, self.origin, self._structure = graph, graph.origin, graph.structure
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.options, self.checked = options, options.checked
        self._compiled = compiled
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a held lock

    def __getstate__(self) -> dict[str, Any]:
        """No machine code, and the user's passes already applied."""
        graph = self.graph
        if self._compiled and self.user_passes:
            graph = graph.with_network(cast(Network, self.ir(self.user_passes[-1])))
        return {"graph": graph, "options": asdict(self.options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Program.__init__(self, state["graph"], Options(**state["options"]))

    @property
    def _compilation(self) -> Compilation:
        """An unpickled program compiles on first use, so a scheduler that passes it on does not."""
        if self._compiled is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                self._compiled = self._compiled or compile_network(self.graph.network, self.options)
        return self._compiled

    @cached_property
    def backend(self) -> Backend:
        return self._compilation.backend

    @property
    def setting(self) -> Setting:
        return self._compilation.setting

    @property
    def target(self) -> Target:
        return self.setting.target

    @cached_property
    def _ir(self) -> dict[str, Network | Module]:
        return {stage.name: stage.ir for stage in self._compilation.history} | {
            "loops": self.module
        }

    @property
    def module(self) -> Module:
        return cast(Module, self._compilation.history[-1].ir)

    @property
    def last_graph(self) -> Network:
        return [ir for ir in self._ir.values() if isinstance(ir, Network)][-1]

    @cached_property
    def stages(self) -> tuple[str, ...]:
        return *self._ir, *self.backend.stages

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(self.pass_seconds)

    @property
    def user_passes(self) -> tuple[str, ...]:
        return self._compilation.user_passes

    @cached_property
    def pass_seconds(self) -> dict[str, float]:
        return {stage.name: stage.seconds for stage in self._compilation.history[1:]}

    @property
    def compile_seconds(self) -> dict[str, float]:
        """Of each pass, and then of the back end."""
        return self.pass_seconds | {self.backend.stages[0]: self._compilation.backend_seconds}

    @property
    def arena_bytes(self) -> int:
        """The working memory of one call: values between kernels, and every thread's scratch."""
        if isinstance(self.target, Cpu):
            return self.module.arena_bytes(self.target.threads)
        return self.module.value_bytes

    def __call__(self, /, *arrays: Any, **by_name: Any) -> Any:
        """One result, or a tuple of several. Tensors come out if any went in."""
        given = self.in_order(arrays, by_name)
        return self._present(self._run(self.backend, given), given)

    def run_flat(self, *arrays: Any) -> list[Array]:
        """The results as a list of arrays, whatever went in and whatever the model returns."""
        return list(map(arguments.real_array, self._run(self.backend, self.in_order(arrays, {}))))

    def run_into(self, arrays: Sequence[Any], results: Sequence[Any]) -> None:
        """For torch.compile: fills new, dense tensors, which are on the program's device."""
        if not self.backend.on_device:
            results = [tensor.numpy() for tensor in results]
        self._run(self.backend, arrays, results)

    def ir(self, stage: str = "loops") -> Network | Module:
        """The IR as it stood after a stage. A back end's stage gives the loops that it spells."""
        return self._ir.get(self._stage(stage), self.module)

    def dump(self, stage: str = "loops", kernel: str | None = None) -> Listing:
        """A stage as text. `kernel`, the name of a kernel or of a layer, leaves out the rest."""
        return listings.dump(self, self._stage(stage), kernel)

    def diff(self, stage: str, kernel: str | None = None) -> Listing:
        """What one pass changed, as a unified diff."""
        return listings.diff(self, self._stage(stage, self.passes), kernel)

    def dump_all(self, folder: FilePath, kernel: str | None = None) -> list[Path]:
        """Write every stage into a numbered file of its own."""
        return listings.dump_all(self, Path(folder), kernel)

    def run_stage(self, stage: str, /, *arrays: Any, values: bool = False, **by_name: Any) -> Any:
        """Execute a stage: a graph with NumPy, and loops by compiling them as they stand.

        With `values`, the result is every value of a graph stage by name, channels-first.
        """
        stage, given = self._stage(stage), self.in_order(arrays, by_name)
        if isinstance(self.ir(stage), Module):
            if values:
                raise GraphError(
                    f"{stage!r} is a loop stage; values=True needs one before 'lower_to_loops'"
                )
            return self._present(self._run(stages.backend_for(self, stage), given), given)
        inputs = list(map(_dense, given, self.inputs))
        if not values:
            return self._present(stages.outputs_at(self, stage, inputs), given)
        found = stages.values_at(self, stage, inputs)
        return dict(zip(found, _like([np.array(v) for v in found.values()], given), strict=True))

    def intermediate(self, name: str, /, *arrays: Any, stage: str | None = None) -> Any:
        """One value, channels-first, from a graph stage: by default the first that has it."""
        stage = None if stage is None else self._stage(stage)
        return _like([stages.intermediate(self, name, stage, self.sample_inputs(arrays))], arrays)[
            0
        ]

    def profile(self, *arrays: Any, seconds: float = 1.0) -> profiling.Profile:
        """Time each kernel over calls that take about `seconds` in all, and explain its plan."""
        seconds = arguments.real("seconds", seconds)
        return profiling.profile(self, self.sample_inputs(arrays), seconds)

    def report(self, path: FilePath, *arrays: Any) -> Report:
        """Write a page with the graph, the profile, the memory plan, each pass and the code."""
        return write_report(self, Path(path), self.sample_inputs(arrays))

    def export(self, folder: FilePath, name: str = "model") -> tuple[Path, Path]:
        """Write NAME.o, with the code and the weights, and NAME.h, its header for C."""
        if not isinstance(self.target, Cpu):
            raise UnsupportedError("only a program for the CPU can be exported; use target='cpu'")
        names = ([port.name for port in ports] for ports in (self.inputs, self.outputs))
        return export(self.module, self.target, Path(folder), name, *names)

    def sample_inputs(self, arrays: Sequence[Any] = ()) -> list[Array]:
        """Dense forms of `arrays` or, if there are none, seeded random inputs."""
        rng = np.random.default_rng(0)
        arrays = arrays or [rng.normal(size=port.shape) for port in self.inputs]
        return list(map(_dense, self.in_order(arrays, {}), self.inputs))

    def in_order(self, arrays: Sequence[Any], by_name: Mapping[str, Any]) -> Sequence[Any]:
        """One array for each input. An imported module's containers of tensors are unpacked."""
        if self._structure:
            arrays = self._structure.flatten(arrays)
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

    def _stage(self, stage: str, among: Sequence[str] = ()) -> str:
        among = among or self.stages
        return stage if stage in among else arguments.choice("stage", stage, among)

    def _run(self, backend: Backend, given: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        prepare = _dense_or_on_device if backend.on_device else _dense
        return backend.run(list(map(prepare, given, self.inputs)), into)

    def _present(self, results: list[Any], given: Sequence[Any]) -> Any:
        converted = _like(results, given)
        if self._structure:
            return self._structure.restructure(converted)
        return converted[0] if len(converted) == 1 else tuple(converted)

    def __repr__(self) -> str:
        def listed(ports: Sequence[Port]) -> str:
            return ", ".join(f"{format_name(p.name)}: {p.dtype}{list(p.shape)}" for p in ports)

        return f"<Program ({listed(self.inputs)}) -> ({listed(self.outputs)})>"


def _like(results: list[Any], given: Sequence[Any]) -> list[Any]:
    if any(map(arguments.is_tensor, given)):
        return list(map(sys.modules["torch"].as_tensor, results))
    return results


def _check_shape(shape: tuple[int, ...], port: Port) -> None:
    if shape != port.shape:
        raise InputError(
            f"input {port.name!r} has shape {shape}, but the program was built for "
            f"{port.shape}; pass that shape, or compile for the new one"
        )


def _dense_or_on_device(given: Any, port: Port) -> Any:
    if not (arguments.is_tensor(given) and given.is_cuda) or given.is_complex():
        return _dense(given, port)
    _check_shape(tuple(given.shape), port)
    return given


def _dense(given: Any, port: Port) -> Array:
    """The caller's array as the native code needs it, copied only if it is not like that."""
    try:
        array = arguments.real_array(given)
    except ValueError as error:
        raise InputError(f"input {port.name!r}: {error}") from None
    _check_shape(array.shape, port)
    if array.dtype == port.dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(over="ignore"):
        return np.array(array, port.dtype, order="C")
