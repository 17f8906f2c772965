"""`Compiled`: a graph with its stages and its back end, on which `Program` and the tools build.

The tools take a `Compiled`, and `tinyconv.Program` is the subclass that offers them as methods.
That is how a program can call the tools without an import circle.

A saved program runs without the compiler. So this module imports that only in the methods that need
it, and a call reads the graph's `Signature` and never the graph.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tinyconv.compiler.inputs import (
    dense_input,
    input_on_device,
    like_inputs,
    random_input,
    real_input,
)
from tinyconv.compiler.options import Options
from tinyconv.compiler.seeds import TOOL_KEY, CallKeys
from tinyconv.errors import FormatError, InputError, UnsupportedError
from tinyconv.forks import IMPORTING
from tinyconv.frontends.signature import Signature
from tinyconv.ir.arrays import real_array
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.target import Cpu, Target
from tinyconv.runtime.cpu.backend import CpuBackend

if TYPE_CHECKING:
    from tinyconv.codegen.llvm.c_library import StreamAdvance
    from tinyconv.compiler.compiling import Compilation
    from tinyconv.compiler.shape_function import ShapeFunction
    from tinyconv.frontends.builder.graph import Graph
    from tinyconv.ir.evaluate import Array
    from tinyconv.ir.graph import Network
    from tinyconv.ir.module import Module
    from tinyconv.ir.schedules import Schedules
    from tinyconv.ir.types import Shape
    from tinyconv.passes.choice import Setting
    from tinyconv.runtime.backend import Backend


class FromFile(NamedTuple):
    """A program from a file. It runs at once, and reads or compiles the rest only for a tool."""

    signature: Signature
    load_backend: Callable[[], Backend]
    read_graph: Callable[[], Graph]
    recompile: Callable[[], Compilation]  # for the stages that led to the back end's code


class Compiled:
    """A compiled graph, which gives its IR at each stage and runs on arrays.

    Given only a graph, it compiles that when it is first needed. An unpickled program is made so,
    and thus costs nothing in a process that only passes it on.
    """

    def __init__(
        self, source: Graph | FromFile, options: Options, compilation: Compilation | None = None
    ) -> None:
        self.options = options
        self.checked = options.checked
        self.signature = source.signature
        self.inputs = self.signature.inputs
        self.outputs = self.signature.outputs
        self.structure = self.signature.structure
        self.written_inputs = self.signature.written_inputs
        self._source = source
        self._compiled = compilation
        self._input_shapes = [port.shape for port in self.inputs]
        self._calls = itertools.count()  # counted only for a module with state
        self._keys = CallKeys(options.seed)
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a held lock

    @cached_property
    def graph(self) -> Graph:
        return self._source.read_graph() if isinstance(self._source, FromFile) else self._source

    @property
    def origin(self) -> Any:
        """The model that the graph was imported from, unless it would draw other numbers."""
        network = self.graph.network
        return None if network.first_draw(network.results) else self.graph.origin

    @property
    def compilation(self) -> Compilation:
        if self._compiled is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self._compiled is None:
                    self._compiled = self._compile()
        return self._compiled

    def _compile(self) -> Compilation:
        if isinstance(self._source, FromFile):
            return self._source.recompile()
        with IMPORTING:
            from tinyconv.compiler.compiling import compile_graph, with_schedules_that_fit

        return with_schedules_that_fit(partial(compile_graph, self.graph), self.options)

    @cached_property
    def backend(self) -> Backend:
        if isinstance(self._source, FromFile):
            return self._source.load_backend()
        return self.compilation.backend

    @property
    def schedules(self) -> Schedules:
        """Maps layers to the steps that the program was compiled with, by a user or the tuner."""
        options = self.options if isinstance(self._source, FromFile) else self.compilation.options
        return dict(options.schedules)

    @property
    def setting(self) -> Setting:
        return self.compilation.setting

    @property
    def target(self) -> Target:
        return self.backend.target

    @cached_property
    def shape_function(self) -> ShapeFunction:
        with IMPORTING:
            from tinyconv.compiler.shape_function import ShapeFunction

        return ShapeFunction(self.graph, self.options.typical, self._after_user_passes())

    @property
    def arena_bytes(self) -> int:
        """The working memory of one call: values between kernels, and every thread's scratch.

        Dynamic sizes count at their size hints, those that depend on the data too.
        """
        outline = self.compilation.outline.at(self.shape_function.typical)
        if isinstance(self.backend, CpuBackend):
            return outline.arena_bytes(self.backend.threads) + outline.heap_bytes
        return outline.value_bytes + outline.heap_bytes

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
        return self.compilation.user_passes

    @property
    def late_passes(self) -> tuple[str, ...]:
        """The names of the user's passes after built-in ones. An unpickled program has none."""
        return self._compiled.late_passes if self._compiled else ()

    @cached_property
    def pass_seconds(self) -> dict[str, float]:
        return {stage.name: stage.seconds for stage in self.compilation.history()[1:]}

    @property
    def compile_seconds(self) -> dict[str, float]:
        """The time that each pass took, and then the time that the back end took."""
        return self.pass_seconds | {self.backend.stages[0]: self.compilation.backend_seconds}

    def ir(self, stage: str = "loops") -> Network | Module:
        """Returns the IR as a stage left it. A back end's stage gives the loops that it emits."""
        return self._ir_by_stage.get(self.stage_named(stage), self.module)

    @cached_property
    def _ir_by_stage(self) -> dict[str, Network | Module]:
        by_stage = {stage.name: stage.ir for stage in self.compilation.history()}
        return by_stage | {"loops": self.module}

    @property
    def module(self) -> Module:
        """The loops after the last pass."""
        return cast("Module", self.compilation.history()[-1].ir)

    @property
    def last_graph(self) -> Network:
        """The graph just before it is lowered to loops."""
        from tinyconv.ir.graph import Network

        return [ir for ir in self._ir_by_stage.values() if isinstance(ir, Network)][-1]

    @property
    def graph_after_user_passes(self) -> Graph:
        """The graph after the user's passes on the graph as built."""
        network = self._after_user_passes()
        return self.graph if network is None else self.graph.with_network(network)

    def _after_user_passes(self) -> Network | None:
        """Returns what the user's early passes made, or None if there are none. Never compiles."""
        if self._compiled and self.user_passes and not isinstance(self._source, FromFile):
            return cast("Network", self.ir(self.user_passes[-1]))
        return None

    def stage_before(self, stage: str) -> str:
        return self.stages[self.stages.index(stage) - 1]

    def stage_named(self, stage: str, among: Sequence[str] = ()) -> str:
        """Returns the stage that a user means, or raises an error that lists those `among`."""
        from tinyconv.frontends import arguments

        among = among or self.stages
        return stage if stage in among else arguments.choice("stage", stage, among)

    # Arguments and results.

    def bind_arguments(self, arrays: Sequence[Any], by_name: Mapping[str, Any]) -> Sequence[Any]:
        """Returns one argument for each input.

        An imported module's containers are unpacked. Any other lone dict gives inputs by name.
        """
        if self.structure:
            arrays = self.structure.flatten(arrays)
        only = arrays[0] if len(arrays) == 1 else None
        # The first test spares the usual call the second, which is slower.
        if type(only) is not np.ndarray and isinstance(only, Mapping):
            if repeated := by_name.keys() & only.keys():
                raise InputError(f"got {min(repeated)!r} both in a dict and as a keyword")
            arrays, by_name = (), {**only, **by_name}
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
            from tinyconv.ir.binding import bind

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

    def output_shapes(self, arrays: Sequence[Any]) -> list[Shape]:
        """Returns the shapes of a call's outputs, or raises InputError as the call would."""
        self._check_shapes(self.backend, arrays)
        return self.backend.output_shapes(*[x.shape for x in self.with_key(arrays)])

    @cached_property
    def takes_key(self) -> bool:
        """Tells whether the code draws random numbers, and so takes a key after the inputs."""
        return self.backend.argument_count > len(self.inputs) + len(self.outputs)

    def next_key(self) -> int:
        """Returns the key for a user's next call."""
        return next(self._keys) if self.takes_key else TOOL_KEY

    def with_key(self, arrays: Sequence[Any], key: int = TOOL_KEY) -> Sequence[Any]:
        """Returns what a back end takes for these inputs."""
        return [*arrays, np.array(key, "uint64")] if self.takes_key else arrays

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

    def run_in_order(self, arrays: Sequence[Any], key: int = TOOL_KEY) -> list[Array]:
        """Computes every output for a tool. It writes no input, and starts from the first state."""
        return list(map(real_array, self._run(self.backend, arrays, key=key)))

    def _run(
        self, backend: Backend, inputs: Sequence[Any], into: Sequence[Any] = (), key: int = TOOL_KEY
    ) -> list[Any]:
        """Checks and converts the inputs, and runs a back end. Results go `into` any arrays given.

        Shapes are checked before any copy, since a view can stand for more than memory holds.
        """
        convert = input_on_device if backend.on_device else real_input
        arrays = list(map(convert, inputs, self.inputs))
        self._check_shapes(backend, arrays)
        return backend.run(self.with_key(list(map(dense_input, arrays, self.inputs)), key), into)

    def _check_shapes(self, backend: Backend, arrays: Sequence[Any]) -> None:
        shapes = [x.shape for x in arrays]
        if self.signature.is_dynamic:
            try:
                backend.admit(*shapes, *([()] if self.takes_key else []))
            except InputError:
                self.explain_misfit(partial(self.sizes_of, arrays))
                raise
        elif shapes != self._input_shapes:
            self.explain_misfit(partial(self.sizes_of, arrays))
            raise InputError(f"the shapes are {shapes}, and must be {self._input_shapes}")

    @staticmethod
    def explain_misfit(check: Callable[[], object]) -> None:
        """Runs a slow check on the graph, which raises an InputError that says what is wrong.

        It returns if a loaded program's graph cannot be read, as when it has an unknown op.
        """
        try:
            check()
        except InputError as error:
            raise error from None
        except (FormatError, UnsupportedError):
            pass

    def write_library(
        self, folder: Path, name: str, advance: StreamAdvance | None = None
    ) -> tuple[Path, Path]:
        """Writes an object file and a C header. A stream says how far each call advances it."""
        from tinyconv.runtime.cpu.export import export

        if not isinstance(self.target, Cpu):
            raise UnsupportedError("only a program for the CPU can be exported; use target='cpu'")
        inputs = [port.name for port in self.inputs]
        outputs = [port.name for port in self.outputs]
        if advance is None and len(self.module.arguments) > len(inputs + outputs):
            inputs.append("random_key")
        return export(self.module, self.target, folder, name, inputs, outputs, advance)


class ChunkProgram(NamedTuple):
    """The compiled program for one chunk of a signal, which all streams along one axis share.

    Its dynamic sizes are the whole program's and then two more: the number of steps so far, and a
    flag that is 1 for the last chunk.
    """

    program: Compiled
    axis: str | None  # the dynamic size that is time, or None if a push is one call of a module
    queues: int
    latency: Callable[[], int]  # It is worked out only if someone asks.
