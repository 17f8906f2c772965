"""The `Program` that `compile` returns."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from tinyconv.errors import GraphError, InputError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import Graph, Port
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Module
from tinyconv.ir.printing import format_name
from tinyconv.ir.target import Cpu
from tinyconv.passes.pipeline import Stage, built_in_passes
from tinyconv.passes.plan.algorithms import Setting
from tinyconv.tools import listings, profiling, stages
from tinyconv.tools.display import Listing
from tinyconv.tools.report import Report, write_report

FilePath = str | os.PathLike[str]


class Backend(Protocol):
    """Spells a module of the loop IR in some language, and runs it."""

    stages: tuple[str, ...]
    on_device: bool  # whether `run` also takes CUDA tensors, and then gives them

    @property
    def is_runnable(self) -> bool: ...

    def dump(self, stage: str, module: Module) -> str:
        """`module` is its own, or a part of it."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs for dense inputs. Raises TargetError unless `is_runnable`."""

    def kernel_results(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """What each kernel writes, by name, as it lies in memory."""

    def time_kernels(self, inputs: Sequence[Array]) -> tuple[list[float], float]:
        """The seconds of each kernel within one call, and of another, ordinary call."""


class Program:
    """A compiled graph. Call it with one array or tensor for each input."""

    def __init__(
        self,
        graph: Graph,
        history: Sequence[Stage],
        setting: Setting,
        backend: Backend,
        checked: bool,
        backend_seconds: float,
    ) -> None:
        self.graph, self.origin = copy.copy(graph), graph.origin
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.setting, self.target = setting, setting.target
        self.backend, self.checked = backend, checked
        self._ir = {stage.name: stage.ir for stage in history} | {"loops": history[-1].ir}
        self.stages = (*self._ir, *backend.stages)
        self.pass_seconds = {stage.name: stage.seconds for stage in history[1:]}
        self.compile_seconds = self.pass_seconds | {backend.stages[0]: backend_seconds}
        self.passes = tuple(self.pass_seconds)
        self.user_passes = self.passes[: -len(built_in_passes(setting))]
        self.last_graph = [ir for ir in self._ir.values() if isinstance(ir, Network)][-1]
        self.module = cast(Module, history[-1].ir)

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

    def sample_inputs(self, arrays: Sequence[Any] = ()) -> list[Array]:
        """Dense forms of `arrays` or, if there are none, seeded random inputs."""
        rng = np.random.default_rng(0)
        arrays = arrays or [rng.normal(size=port.shape) for port in self.inputs]
        return list(map(_dense, self.in_order(arrays, {}), self.inputs))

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

    def _stage(self, stage: str, among: Sequence[str] = ()) -> str:
        among = among or self.stages
        return stage if stage in among else arguments.choice("stage", stage, among)

    def _run(self, backend: Backend, given: Sequence[Any]) -> list[Any]:
        prepare = _dense_or_on_device if backend.on_device else _dense
        return backend.run(list(map(prepare, given, self.inputs)))

    def _present(self, results: list[Any], given: Sequence[Any]) -> Any:
        converted = _like(results, given)
        if self.origin and self.origin.restructure:
            return self.origin.restructure(converted)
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
