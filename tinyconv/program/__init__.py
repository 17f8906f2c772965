"""`compile`, and the `Program` that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, overload

import numpy as np

from tinyconv.compiler.choices import Choices, Scheduler, direct_algorithms, fitting
from tinyconv.compiler.compiling import Compilation as Compilation
from tinyconv.compiler.compiling import compile_graph
from tinyconv.compiler.core import Compiled, input_on_device, like, real_input
from tinyconv.compiler.options import Options
from tinyconv.compiler.streams import Chunked, compile_stream, time_axis
from tinyconv.compiler.user_passes import UserPass, unplanned, with_algorithms
from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.errors import InputError as InputError
from tinyconv.files import FilePath
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.effects import ADVICE_ON_STATE, Carried
from tinyconv.frontends.builder.graph import Graph, Port
from tinyconv.ir.arrays import to_array
from tinyconv.ir.binding import bind
from tinyconv.ir.evaluate import Array as Array
from tinyconv.ir.frozen import cached_property as cached_property
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Module
from tinyconv.ir.schedules import Schedule
from tinyconv.ir.target import Target as Target
from tinyconv.ir.text.legend import legend as legend_of
from tinyconv.ir.text.printing import format_name
from tinyconv.ir.types import Shape
from tinyconv.passes.choice import Setting as Setting
from tinyconv.program.autograd import Gradients, Places, tracked_inputs, without_backward
from tinyconv.program.destinations import (
    can_fill,
    check_untracked,
    checked_targets,
    copy_into,
    note_writes,
)
from tinyconv.program.loops import LoopProgram
from tinyconv.program.stream import Stream as Stream
from tinyconv.program.writes import before_writes, check_writable, write_back
from tinyconv.runtime.backend import Backend as Backend
from tinyconv.tools.analysis import profiling
from tinyconv.tools.checking import stages
from tinyconv.tools.display import listings
from tinyconv.tools.display.results import Line, Listing, Table, render, scaled, wrapped
from tinyconv.tools.report.page import Report, write_report
from tinyconv.tools.transforms.scheduling import planned_schedule


@overload
def compile(graph: Graph, **options: Any) -> Program: ...
@overload
def compile(graph: Module, **options: Any) -> LoopProgram: ...
def compile(  # type: ignore[misc]
    graph: Graph | Module,
    *,
    target: str = "cpu",
    arch: str | None = None,
    threads: int | None = None,
    layout: str = "auto",
    winograd: bool = True,
    algorithms: Mapping[str, str] | None = None,
    passes: Sequence[UserPass] | Mapping[str, Any] = (),
    checked: bool = False,
    emulate: bool = False,
    precision: Any = "float32",
    typical: Mapping[str, int] | None = None,
    schedules: Mapping[str, Scheduler] | None = None,
    choices: Choices | FilePath | None = None,
) -> Program | LoopProgram:
    """Compile a graph. Later changes to the graph do not affect the program.

    A `precision` of "tf32", "float16" or "bfloat16" allows convolutions and matrix products to
    round their operands to that type, on a target that has instructions for it. `typical` gives the
    values of open sizes to plan for; all others run too. A module of loops, as `parse` gives, is
    compiled as it stands.
    """
    if not isinstance(graph, Graph | Module):
        raise GraphError(
            f"got {type(graph).__name__}; give a Graph, such as one from tc.from_torch"
        )
    switches = bool(winograd), bool(checked), bool(emulate)
    typical = dict(typical) if isinstance(typical, Mapping) else typical
    options = Options(
        target, arch, threads, layout, *switches, arguments.precision(precision), typical
    )
    if isinstance(graph, Module):
        if algorithms or passes or schedules or choices:
            raise GraphError("algorithms, passes, schedules and choices are for a graph, not loops")
        return LoopProgram(graph, options)
    if not graph.outputs:
        raise GraphError("the graph has no outputs; declare one with Graph.output")
    network = with_algorithms(unplanned(graph.network), algorithms or {})
    direct = direct_algorithms(network, schedules or {})
    graph, algorithms = (
        graph.with_network(with_algorithms(network, direct)),
        {**(algorithms or {}), **direct},
    )
    if choices is not None:
        options = replace(options, decisions=fitting(choices, graph.network, options.resolve()))
    if passes:  # they see a buffer as a constant, and drop what it becomes
        graph.state = [Carried(buffer.before, "") for buffer in graph.live_state]
    compiled = compile_graph(graph, options, passes, algorithms, schedules)
    return Program(graph, compiled.options, compiled)


class Program(Compiled):
    """A compiled graph. Call it with one array or tensor for each input."""

    def __getstate__(self) -> dict[str, Any]:
        """No machine code, and the user's passes already applied."""
        if self.late_passes:
            raise UnsupportedError("a program with passes after a built-in stage cannot be pickled")
        return {"graph": self.graph_as_passed, "options": asdict(self.options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Program.__init__(self, state["graph"], Options(**state["options"]))

    def __call__(self, /, *arrays: Any, **by_name: Any) -> Any:
        """One result, or a tuple of several. Tensors come out if any went in.

        `out=` takes an array for the result, or a tuple for several, and is then returned.
        If an input needs gradients, the call is a node of torch's autograd.
        """
        if "out" in by_name and all(port.name != "out" for port in self.inputs):
            out = by_name.pop("out")
            if out is not None:
                self._fill(out, self.in_order(arrays, by_name))
                return out
        given = self.in_order(arrays, by_name)
        return self.present(self._call(given, tracked_inputs(given, self.inputs)), given)

    def run_flat(self, *arrays: Any) -> list[Array]:
        """The results as a list of arrays, whatever went in and whatever the model returns."""
        return list(map(arguments.real_array, self._call_detached(self.in_order(arrays, {}))))

    @cached_property
    def _state(self) -> list[Carried]:
        return self.graph.live_state

    def _call(self, given: Sequence[Any], tracked: Places) -> list[Any]:
        """Does what the module would. Of a module with state, only the first call can."""
        check_writable(self, given)
        results = self._run(self.backend, given)
        if self._state and next(self._calls) > 0:
            raise UnsupportedError(
                f"the module keeps state in {self._state[0].before!r}, which a second plain call "
                f"would drop; {ADVICE_ON_STATE}"
            )
        if tracked:
            results = self._gradients_for(tracked).attach(results, before_writes(self, given))
        write_back(self, given, results)
        return results

    def _call_detached(self, given: Sequence[Any]) -> list[Any]:
        """Gives the module's results without gradients. An input that it writes keeps them."""
        results = self._call(given, tracked_inputs(given, self.inputs) if self.written else ())
        return [y.detach() if arguments.is_tensor(y) else y for y in self.returned(results)]

    @cached_property
    def _gradients(self) -> dict[Places, Gradients]:
        return {}

    def _gradients_for(self, tracked: Places) -> Gradients:
        if tracked not in self._gradients:
            self._gradients[tracked] = Gradients(self, tracked, Program)
        return self._gradients[tracked]

    def _inspected(self, results: list[Any], given: Sequence[Any], what: str) -> list[Any]:
        sources = [given[place] for place in tracked_inputs(given, self.inputs)]
        return without_backward(like(results, given), sources, what)

    def _fill(self, out: Any, given: Sequence[Any]) -> None:
        on_device = self.backend.on_device
        arrays = list(map(input_on_device if on_device else real_input, given, self.inputs))
        shapes = self._result_shapes(*[tuple(x.shape) for x in arrays])
        targets = checked_targets(out, ports := self.returned(self.outputs), self.returned(shapes))
        if tracked := tracked_inputs(given, self.inputs):
            check_untracked(out, ports, self._gradients_for(tracked).active)
        note_writes(out)
        if not (on_device or self._state or self.written) and can_fill(targets, arrays):
            self._run(self.backend, arrays, targets)
            return
        for target, result in zip(targets, self._call_detached(given), strict=True):
            copy_into(target, result)

    @cached_property
    def _result_shapes(self) -> Callable[..., list[Shape]]:
        shape_function, ports = self.shape_function, self.outputs

        @lru_cache
        def shapes_for(*shapes: Shape) -> list[Shape]:
            shape_function.check(sizes := shape_function.read(shapes))
            return [bind(port.sizes, sizes) for port in ports]

        return shapes_for

    def run_into(self, arrays: Sequence[Any], results: Sequence[Any]) -> None:
        """For torch.compile: fills new, dense tensors, which are on the program's device."""
        if not self.backend.on_device:
            results = list(map(to_array, results))
        self._run(self.backend, arrays, results)

    def dump(
        self, stage: str = "loops", kernel: str | None = None, legend: bool = False
    ) -> Listing:
        """A stage as text. `kernel`, the name of a kernel or of a layer, leaves out the rest."""
        text = listings.dump(self, stage := self.stage_named(stage), kernel)
        if not legend or stage in self.backend.stages:
            return text
        return Listing.of(
            f"{legend_of(isinstance(self.ir(stage), Network))}\n{text}", text.language
        )

    def schedule(self, layer: str) -> Schedule:
        """The steps that `schedules` gave a layer, or else the planner's for its direct sum."""
        return planned_schedule(self, layer)

    def diff(self, stage: str, kernel: str | None = None) -> Listing:
        """What one pass changed, as a unified diff."""
        return listings.diff(self, self.stage_named(stage, self.passes), kernel)

    def dump_all(self, folder: FilePath, kernel: str | None = None) -> list[Path]:
        """Write every stage into a numbered file of its own."""
        return listings.dump_all(self, Path(folder), kernel)

    def run_stage(self, stage: str, /, *arrays: Any, values: bool = False, **by_name: Any) -> Any:
        """Execute a stage: a graph with NumPy, and loops by compiling them as they stand.

        With `values`, the result is every value of a graph stage by name, channels-first.
        """
        stage, given = self.stage_named(stage), self.in_order(arrays, by_name)
        if isinstance(self.ir(stage), Module):
            if values:
                raise GraphError(
                    f"{stage!r} is a loop stage; values=True needs one before 'lower_to_loops'"
                )
            results = self._run(stages.backend_for(self, stage), given)
        elif values:
            found = stages.values_at(self, stage, self.sample_inputs(given))
            results = self._inspected([np.array(v) for v in found.values()], given, "run_stage")
            return dict(zip(found, results, strict=True))
        else:
            results = stages.outputs_at(self, stage, self.sample_inputs(given))
        return self.present(self._inspected(results, given, "run_stage"), given)

    def intermediate(self, name: str, /, *arrays: Any, stage: str | None = None) -> Any:
        """One value, channels-first, from a graph stage: by default the first that has it."""
        stage = None if stage is None else self.stage_named(stage)
        value = stages.intermediate(self, name, stage, self.sample_inputs(arrays))
        return self._inspected([value], arrays and self.in_order(arrays, {}), "intermediate")[0]

    def profile(self, *arrays: Any, seconds: float = 1.0) -> profiling.Profile:
        """Time each kernel over calls that take about `seconds` in all, and explain its plan."""
        seconds = arguments.real("seconds", seconds)
        return profiling.profile(self, self.sample_inputs(arrays), seconds)

    def report(self, path: FilePath, *arrays: Any, name: str | None = None) -> Report:
        """Write a page on the model: its correctness, profile, memory, passes and code."""
        return write_report(self, Path(path), self.sample_inputs(arrays), name)

    def export(self, folder: FilePath, name: str = "model") -> tuple[Path, Path]:
        """Write NAME.o, with the code and the weights, and NAME.h, its header for C."""
        if self._state:
            raise UnsupportedError(
                f"the module keeps state in {self._state[0].before!r}, which a plain library would "
                "drop; use program.stream().export(...), or --stream on the command line"
            )
        return self.write_library(Path(folder), name)

    def stream(self, axis: str | None = None) -> Stream:
        """A new stream along an open size: by default the one that is not the batch.

        The first along each size compiles the program that takes a chunk.
        """
        if (axis := time_axis(self, axis)) not in self._chunked:
            self._chunked[axis] = compile_stream(self, axis)
        return Stream(self._chunked[axis])

    @cached_property
    def _chunked(self) -> dict[str | None, Chunked]:
        return {}

    def _repr_html_(self) -> str:
        algorithms = {kernel.name: kernel.algorithm for kernel in self._compilation.outline.kernels}
        calls = self._compilation.outline.calls
        rows = [[call.kernel, wrapped(call.layers), algorithms[call.kernel]] for call in calls]
        lines = Line(repr(self)), Line(f"{scaled(self.arena_bytes, 'B')} of working memory")
        return render(
            "parts.html", parts=[*lines, Table(("kernel", "layers", "algorithm"), rows, 3)]
        )

    def __repr__(self) -> str:
        def listed(ports: Sequence[Port]) -> str:
            return ", ".join(f"{format_name(p.name)}: {p.dtype}{list(p.sizes)}" for p in ports)

        return f"<Program ({listed(self.inputs)}) -> ({listed(self.outputs)})>"
