"""The `Program` that `compile` returns."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tinyconv.errors import GraphError, InputError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import Graph, Port
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Module
from tinyconv.ir.printing import format_ir
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.loop.memory import plan_memory
from tinyconv.passes.pipeline import Stage
from tinyconv.runtime.executable import CpuBackend
from tinyconv.runtime.host import resolve_cpu


class Backend(Protocol):
    """Spells a module of the loop IR in some language, and runs it."""

    stages: tuple[str, ...]
    on_device: bool  # whether `run` also takes CUDA tensors, and then gives them

    @property
    def is_runnable(self) -> bool: ...

    def dump(self, stage: str) -> str: ...

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs for dense inputs. Raises TargetError unless `is_runnable`."""


class Program:
    """A compiled graph. Call it with one array or tensor for each input."""

    def __init__(
        self, graph: Graph, stages: Sequence[Stage], target: Target, backend: Backend, checked: bool
    ) -> None:
        self.inputs, self.outputs, self.origin = graph.inputs, graph.outputs, graph.origin
        self.target, self.backend, self.checked = target, backend, checked
        self._ir = {stage.name: stage.ir for stage in stages} | {"loops": stages[-1].ir}
        self.stages = (*self._ir, *backend.stages)
        self.pass_seconds = {stage.name: stage.seconds for stage in stages[1:]}

    def __call__(self, /, *arrays: Any, **by_name: Any) -> Any:
        """One result, or a tuple of several. Tensors come out if any went in."""
        given = self.in_order(arrays, by_name)
        return self._present(self._run(self.backend, given), given)

    def run_flat(self, *arrays: Any) -> list[Array]:
        """The results as a list of arrays, whatever went in and whatever the model returns."""
        return list(map(arguments.real_array, self._run(self.backend, self.in_order(arrays, {}))))

    def ir(self, stage: str = "loops") -> Network | Module:
        """The IR as it stood after a stage. A back end's stage gives the loops that it spells."""
        return self._ir.get(arguments.choice("stage", stage, self.stages), self._ir["loops"])

    def dump(self, stage: str = "loops") -> str:
        """A stage as text."""
        stage = arguments.choice("stage", stage, self.stages)
        return format_ir(self._ir[stage]) if stage in self._ir else self.backend.dump(stage)

    def run_stage(self, stage: str, /, *arrays: Any, values: bool = False, **by_name: Any) -> Any:
        """Execute a stage: a graph with NumPy, and loops by compiling them as they stand.

        With `values`, the result is every value of a graph stage by name, channels-first.
        """
        stage = arguments.choice("stage", stage, self.stages)
        ir, given = self.ir(stage), self.in_order(arrays, by_name)
        if isinstance(ir, Module):
            if values:
                raise GraphError(
                    f"{stage!r} is a loop stage; values=True needs one before 'lower_to_loops'"
                )
            return self._present(self._run(self._backend_for(stage, ir), given), given)

        inputs = list(map(_dense, given, self.inputs))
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

    def _backend_for(self, stage: str, module: Module) -> Backend:
        """Loops on their way to a GPU run on the CPU, one block and one thread at a time."""
        if stage not in self._ir or (module is self._ir["loops"] and self.backend.is_runnable):
            return self.backend
        cpu = self.target if isinstance(self.target, Cpu) else resolve_cpu(None, 1)
        return CpuBackend(plan_memory(module), cpu, self.checked)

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
            return ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)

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
