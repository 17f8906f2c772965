"""`Compiled`: a graph with its stages and its back end, on which `Program` and the tools build.

The tools take a `Compiled`, and `tinyconv.Program` is the subclass that offers them as methods.
That is how a program can call the tools without an import circle.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from tinyconv.codegen.llvm.c_library import StreamAdvance
from tinyconv.compiler.compiling import Compilation, compile_graph, with_schedules_that_fit
from tinyconv.compiler.inputs import (
    dense_input,
    input_on_device,
    like_inputs,
    random_input,
    real_input,
)
from tinyconv.compiler.options import Options
from tinyconv.compiler.shape_function import ShapeFunction
from tinyconv.errors import InputError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.binding import bind
from tinyconv.ir.evaluate import Array
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.graph import Network
from tinyconv.ir.module import Module
from tinyconv.ir.schedules import Schedules
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.choice import Setting
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.export import export


class Compiled:
    """A compiled graph, which gives its IR at each stage and runs on arrays.

    Without a `compilation`, it compiles the graph when that is first needed. An unpickled program
    is made so, and thus costs nothing in a process that only passes it on.
    """

    def __init__(
        self, graph: Graph, options: Options, compilation: Compilation | None = None
    ) -> None:
        self.graph = graph
        self.options = options
        self.inputs = graph.inputs
        self.outputs = graph.outputs
        self.origin = graph.origin  # the model that the graph was imported from, if any
        self.structure = graph.structure  # how that model nests its arguments and results
        self.checked = options.checked
        self._compiled = compilation
        self._is_dynamic = graph.network.is_dynamic
        self._input_shapes = [port.shape for port in self.inputs]
        self._calls = itertools.count()  # counted only for a module with state
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a held lock

    @property
    def _compilation(self) -> Compilation:
        if self._compiled is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self._compiled is None:
                    compile_with = partial(compile_graph, self.graph)
                    self._compiled = with_schedules_that_fit(compile_with, self.options)
        return self._compiled

    @cached_property
    def backend(self) -> Backend:
        return self._compilation.backend

    @property
    def schedules(self) -> Schedules:
        """Maps layers to the steps that the program was compiled with, by a user or the tuner."""
        return dict(self._compilation.options.schedules)

    @property
    def setting(self) -> Setting:
        return self._compilation.setting

    @property
    def target(self) -> Target:
        return self.setting.target

    @cached_property
    def shape_function(self) -> ShapeFunction:
        return ShapeFunction(self.graph, self.options.typical, self._after_user_passes())

    @property
    def arena_bytes(self) -> int:
        """The working memory of one call: values between kernels, and every thread's scratch.

        Dynamic sizes count at their size hints.
        """
        outline = self._compilation.outline.at(list(self.shape_function.typical.values()))
        if isinstance(self.target, Cpu):
            return outline.arena_bytes(self.target.threads)
        return outline.value_bytes

    # The stages.

    @cached_property
    def stages(self) -> tuple[str, ...]:
        """The names of all stages in order, from "graph" to the back end's."""
        return *self._ir_by_stage, *self.backend.stages

    @property
    def passes(self) -> tuple[str, ...]:
        """The names of the stages that a pass made."""
        return tuple(self.pass_seconds)

    @property
    def user_passes(self) -> tuple[str, ...]:
        """The names of the user's passes on the graph as built."""
        return self._compilation.user_passes

    @property
    def late_passes(self) -> tuple[str, ...]:
        """The names of the user's passes after built-in ones. An unpickled program has none."""
        return self._compiled.late_passes if self._compiled else ()

    @cached_property
    def pass_seconds(self) -> dict[str, float]:
        return {stage.name: stage.seconds for stage in self._compilation.history()[1:]}

    @property
    def compile_seconds(self) -> dict[str, float]:
        """The time that each pass took, and then the time that the back end took."""
        return self.pass_seconds | {self.backend.stages[0]: self._compilation.backend_seconds}

    def ir(self, stage: str = "loops") -> Network | Module:
        """Returns the IR as a stage left it. A back end's stage gives the loops that it emits."""
        return self._ir_by_stage.get(self.stage_named(stage), self.module)

    @cached_property
    def _ir_by_stage(self) -> dict[str, Network | Module]:
        by_stage = {stage.name: stage.ir for stage in self._compilation.history()}
        return by_stage | {"loops": self.module}

    @property
    def module(self) -> Module:
        """The loops after the last pass."""
        return cast(Module, self._compilation.history()[-1].ir)

    @property
    def last_graph(self) -> Network:
        """The graph just before it is lowered to loops."""
        return [ir for ir in self._ir_by_stage.values() if isinstance(ir, Network)][-1]

    @property
    def graph_after_user_passes(self) -> Graph:
        """The graph after the user's passes on the graph as built."""
        network = self._after_user_passes()
        return self.graph if network is None else self.graph.with_network(network)

    def _after_user_passes(self) -> Network | None:
        """Returns what the user's early passes made, or None if there are none. Never compiles."""
        if self._compiled and self.user_passes:
            return cast(Network, self.ir(self.user_passes[-1]))
        return None

    def stage_before(self, stage: str) -> str:
        return self.stages[self.stages.index(stage) - 1]

    def stage_named(self, stage: str, among: Sequence[str] = ()) -> str:
        """Returns the stage that a user means, or raises an error that lists those `among`."""
        among = among or self.stages
        return stage if stage in among else arguments.choice("stage", stage, among)

    # Arguments and results.

    def bind_arguments(self, arrays: Sequence[Any], by_name: Mapping[str, Any]) -> Sequence[Any]:
        """Returns one argument for each input. An imported module's containers are unpacked."""
        if self.structure:
            arrays = self.structure.flatten(arrays)
        if len(arrays) == len(self.inputs) and not by_name:
            return arrays
        names = [port.name for port in self.inputs]
        expected = f"the inputs are {', '.join(map(repr, names)) or 'none'}"
        if len(arrays) > len(names):
            raise InputError(f"got {len(arrays)} arrays, but {expected}")
        remaining = names[len(arrays) :]
        for name in by_name:
            if name not in names:
                raise InputError(f"got {name!r}, but {expected}")
            if name not in remaining:
                raise InputError(f"got {name!r} twice, but {expected}")
        for name in remaining:
            if name not in by_name:
                raise InputError(f"input {name!r} is missing; {expected}")
        return [*arrays, *(by_name[name] for name in remaining)]

    def sample_inputs(
        self, arrays: Sequence[Any] = (), sizes: Mapping[str, int] | None = None
    ) -> list[Array]:
        """Returns `arrays` checked and made dense or, if there are none, seeded random inputs.

        Random inputs have the dynamic `sizes`, which default to the size hints.
        """
        if not arrays:
            rng, sizes = np.random.default_rng(0), sizes or self.shape_function.typical
            arrays = [random_input(rng, p.dtype, bind(p.sizes, sizes)) for p in self.inputs]
        inputs = list(map(real_input, self.bind_arguments(arrays, {}), self.inputs))
        self.sizes_of(inputs)
        return list(map(dense_input, inputs, self.inputs))

    def sizes_of(self, arrays: Sequence[Any]) -> dict[str, int]:
        """Returns a call's dynamic sizes. Raises InputError unless the program takes its shapes."""
        sizes = self.shape_function.read([x.shape for x in arrays])
        self.shape_function.check(sizes)
        return sizes

    @cached_property
    def written_inputs(self) -> dict[int, int]:
        """Maps the place of each output that is an input's new value to the place of that input.

        A module that writes to an argument is imported with one such extra output.
        """
        input_places = {port.name: place for place, port in enumerate(self.inputs)}
        return {
            place: input_places[self.graph.writes[port.name]]
            for place, port in enumerate(self.outputs)
            if port.name in self.graph.writes
        }

    def without_written_inputs(self, results: Sequence[Any]) -> list[Any]:
        """Selects, from one item for each output, those that the module returns."""
        return [result for place, result in enumerate(results) if place not in self.written_inputs]

    def package_results(self, results: list[Any], inputs: Sequence[Any]) -> Any:
        """Returns what the caller gets: one result, a tuple, or an imported module's containers."""
        if self.written_inputs:
            results = self.without_written_inputs(results)
        converted = like_inputs(results, inputs)
        if self.structure:
            return self.structure.restructure(converted)
        return converted[0] if len(converted) == 1 else tuple(converted)

    # Running and exporting.

    def run_in_order(self, arrays: Sequence[Any]) -> list[Array]:
        """Computes every output for a tool. It writes no input, and starts from the first state."""
        return list(map(arguments.real_array, self._run(self.backend, arrays)))

    def _run(self, backend: Backend, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        """Checks and converts the inputs, and runs a back end. Results go `into` any arrays given.

        Shapes are checked before any copy, since a view can stand for more than memory holds.
        """
        convert = input_on_device if backend.on_device else real_input
        arrays = list(map(convert, inputs, self.inputs))
        shapes = [x.shape for x in arrays]
        fits = _admits(backend, shapes) if self._is_dynamic else shapes == self._input_shapes
        if not fits:
            self.sizes_of(arrays)  # This slower check raises an error that says what is wrong.
        return backend.run(list(map(dense_input, arrays, self.inputs)), into)

    def write_library(
        self, folder: Path, name: str, advance: StreamAdvance | None = None
    ) -> tuple[Path, Path]:
        """Writes an object file and a C header. A stream says how far each call advances it."""
        if not isinstance(self.target, Cpu):
            raise UnsupportedError("only a program for the CPU can be exported; use target='cpu'")
        inputs = [port.name for port in self.inputs]
        outputs = [port.name for port in self.outputs]
        return export(self.module, self.target, folder, name, inputs, outputs, advance)


def _admits(backend: Backend, shapes: Sequence[Any]) -> bool:
    try:
        backend.admit(*shapes)
    except InputError:
        return False
    return True
