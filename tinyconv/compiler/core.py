"""A graph with its stages and its back end: what `Program` and the tools build on."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from tinyconv.codegen.llvm.open_library import Steps
from tinyconv.compiler.compiling import Compilation, compile_graph
from tinyconv.compiler.options import Options
from tinyconv.compiler.shape_function import ShapeFunction
from tinyconv.errors import InputError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph, Port
from tinyconv.ir.arrays import exactly, to_tensor
from tinyconv.ir.binding import bind
from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE, DType, limits
from tinyconv.ir.evaluate import Array
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Module
from tinyconv.ir.target import Cpu, Target
from tinyconv.ir.types import Shape
from tinyconv.passes.choice import Setting
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.export import export


class Compiled:
    def __init__(self, graph: Graph, options: Options, compiled: Compilation | None = None) -> None:
        self.graph, self.origin, self.structure = graph, graph.origin, graph.structure
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.options, self.checked = options, options.checked
        self._compiled, self._is_dynamic = compiled, graph.network.is_dynamic
        self._shapes = [port.shape for port in self.inputs]
        self._calls = itertools.count()  # of a module with state
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a held lock

    @property
    def _compilation(self) -> Compilation:
        """An unpickled program compiles on first use, so a scheduler that passes it on does not."""
        if self._compiled is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                self._compiled = self._compiled or compile_graph(self.graph, self.options)
        return self._compiled

    @cached_property
    def shape_function(self) -> ShapeFunction:
        passed = self.ir(self.user_passes[-1]) if self._compiled and self.user_passes else None
        return ShapeFunction(self.graph, self.options.typical, cast(Network, passed))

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
        return {stage.name: stage.ir for stage in self._compilation.history()} | {
            "loops": self.module
        }

    @property
    def module(self) -> Module:
        return cast(Module, self._compilation.history()[-1].ir)

    @property
    def graph_as_passed(self) -> Graph:
        """The graph after the user's passes on the graph as built."""
        if self._compiled and self.user_passes:
            return self.graph.with_network(cast(Network, self.ir(self.user_passes[-1])))
        return self.graph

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

    @property
    def late_passes(self) -> tuple[str, ...]:
        return self._compiled.late_passes if self._compiled else ()

    @cached_property
    def pass_seconds(self) -> dict[str, float]:
        return {stage.name: stage.seconds for stage in self._compilation.history()[1:]}

    @property
    def compile_seconds(self) -> dict[str, float]:
        """Of each pass, and then of the back end."""
        return self.pass_seconds | {self.backend.stages[0]: self._compilation.backend_seconds}

    @property
    def arena_bytes(self) -> int:
        """The working memory of one call: values between kernels, and every thread's scratch.

        Open sizes have their typical values.
        """
        outline, target = (
            self._compilation.outline.at([*self.shape_function.typical.values()]),
            self.target,
        )
        return (
            outline.arena_bytes(target.threads) if isinstance(target, Cpu) else outline.value_bytes
        )

    @cached_property
    def written(self) -> dict[int, int]:
        """The place of each output that is an input's new value, and the place of that input."""
        places, writes = {port.name: n for n, port in enumerate(self.inputs)}, self.graph.writes
        return {n: places[writes[o.name]] for n, o in enumerate(self.outputs) if o.name in writes}

    def returned(self, results: Sequence[Any]) -> list[Any]:
        """Selects, from one item for each output, those that the module returns."""
        return [result for number, result in enumerate(results) if number not in self.written]

    def run_in_order(self, arrays: Sequence[Any]) -> list[Array]:
        """Computes every output for a tool. It writes no input, and starts from the first state."""
        return list(map(arguments.real_array, self._run(self.backend, arrays)))

    def ir(self, stage: str = "loops") -> Network | Module:
        """The IR as it stood after a stage. A back end's stage gives the loops that it spells."""
        return self._ir.get(self.stage_named(stage), self.module)

    def sample_inputs(
        self, arrays: Sequence[Any] = (), sizes: Mapping[str, int] | None = None
    ) -> list[Array]:
        """Dense forms of `arrays` or, if there are none, seeded random inputs of typical sizes."""
        rng, sizes = np.random.default_rng(0), sizes or self.shape_function.typical
        arrays = arrays or [
            _sample(rng, port.dtype, bind(port.sizes, sizes)) for port in self.inputs
        ]
        given = list(map(real_input, self.in_order(arrays, {}), self.inputs))
        self.sizes_of(given)
        return list(map(dense, given, self.inputs))

    def sizes_of(self, arrays: Sequence[Any]) -> dict[str, int]:
        """The open sizes of a call. Raises InputError unless the program takes its shapes."""
        sizes = self.shape_function.read([x.shape for x in arrays])
        self.shape_function.check(sizes)
        return sizes

    def in_order(self, arrays: Sequence[Any], by_name: Mapping[str, Any]) -> Sequence[Any]:
        """One array for each input. An imported module's containers of tensors are unpacked."""
        if self.structure:
            arrays = self.structure.flatten(arrays)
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

    def present(self, results: list[Any], given: Sequence[Any]) -> Any:
        converted = like(self.returned(results) if self.written else results, given)
        if self.structure:
            return self.structure.restructure(converted)
        return converted[0] if len(converted) == 1 else tuple(converted)

    def write_library(self, folder: Path, name: str, steps: Steps = None) -> tuple[Path, Path]:
        if not isinstance(self.target, Cpu):
            raise UnsupportedError("only a program for the CPU can be exported; use target='cpu'")
        inputs, outputs = ([port.name for port in ports] for ports in (self.inputs, self.outputs))
        return export(self.module, self.target, folder, name, inputs, outputs, steps)

    def stage_before(self, stage: str) -> str:
        return self.stages[self.stages.index(stage) - 1]

    def stage_named(self, stage: str, among: Sequence[str] = ()) -> str:
        among = among or self.stages
        return stage if stage in among else arguments.choice("stage", stage, among)

    def _run(self, backend: Backend, given: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        arrays = list(map(input_on_device if backend.on_device else real_input, given, self.inputs))
        shapes = [x.shape for x in arrays]
        if not (_admits(backend, shapes) if self._is_dynamic else shapes == self._shapes):
            self.sizes_of(arrays)
        return backend.run(list(map(dense, arrays, self.inputs)), into)


def _sample(rng: np.random.Generator, dtype: DType, shape: Shape) -> Array:
    """Bytes are mostly pixels, and wider integers masks or indices."""
    if dtype in FLOATS:
        return rng.normal(size=shape)
    return rng.integers(*(limits(dtype) if ITEM_SIZE[dtype] == 1 else (0, 1)), shape, endpoint=True)


def _admits(backend: Backend, shapes: Sequence[Any]) -> bool:
    """This comes before any copy, since a view can stand for more than memory holds."""
    try:
        backend.admit(*shapes)
    except InputError:
        return False
    return True


def real_input(given: Any, port: Port) -> Array:
    try:
        return arguments.real_array(given)
    except ValueError as error:
        raise InputError(f"input {port.name!r}: {error}") from None


def input_on_device(given: Any, port: Port) -> Any:
    stays = arguments.is_tensor(given) and given.is_cuda and not given.is_complex()
    stays = stays and (port.dtype in FLOATS or str(given.dtype) == f"torch.{port.dtype}")
    return given if stays else real_input(given, port)


def dense(array: Any, port: Port) -> Any:
    """An array as the native code needs it, copied only if it is not like that."""
    if not isinstance(array, np.ndarray) or (
        array.dtype == port.dtype and array.flags.c_contiguous and array.flags.aligned
    ):
        return array
    try:
        return exactly(array, port.dtype)
    except ValueError as error:
        raise InputError(f"input {port.name!r}: {error}") from None


def like(results: list[Any], given: Sequence[Any]) -> list[Any]:
    if any(map(arguments.is_tensor, given)):
        return list(map(to_tensor, results))
    return results
