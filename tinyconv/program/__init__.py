"""`Program`, which `tc.compile` (in compiling.py) and `tc.load` (in loading.py) return.

It adds to `compiler.core.Compiled` what a user sees: calls with `out=`, in-place writes and
autograd, and one method for each tool. Each method imports its own tool, so that a saved program
starts without any. Pickles name `Program` by this module, so it must stay here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.compiler.core import ChunkProgram, Compiled
from tinyconv.compiler.inputs import input_on_device, like_inputs, real_input
from tinyconv.compiler.options import Options
from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.files import FilePath
from tinyconv.forks import IMPORTING
from tinyconv.frontends.signature import ADVICE_ON_STATE, Port
from tinyconv.ir.arrays import is_tensor, real_array
from tinyconv.ir.frozen import cached_property
from tinyconv.program import destinations, overwriting, writes
from tinyconv.program.autograd import (
    Positions,
    is_traced,
    tracked_inputs,
    untraced,
    without_backward,
)
from tinyconv.program.stream import Stream

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array
    from tinyconv.ir.text.listing import Listing
    from tinyconv.passes.loop.schedule import Schedule
    from tinyconv.program.gradients import Gradients
    from tinyconv.tools.analysis.profiling import Profile
    from tinyconv.tools.report.page import Report


class Program(Compiled):
    """A compiled graph. Call it with one array or tensor for each input."""

    saved_archs: tuple[str, ...] = ()  # those of the file that it came from, which `save` keeps

    def __getstate__(self) -> dict[str, Any]:
        """Stores the graph, with the user's passes applied, and the options, but no code."""
        if self.late_passes:
            raise UnsupportedError("a program with passes after a built-in stage cannot be pickled")
        return {"graph": self.graph_after_user_passes, "options": asdict(self.options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Program.__init__(self, state["graph"], Options.from_stored(state["options"]))

    # Calling.

    def __call__(self, /, *arrays: Any, **by_name: Any) -> Any:
        """Returns one result, or a tuple of several. Tensors come out if any went in.

        `out=` takes an array for the result, or a tuple for several, and is then returned.
        If an input needs gradients, the call is a node of torch's autograd.
        """
        if is_traced():
            return untraced(Program.__call__)(self, *arrays, **by_name)
        if "out" in by_name and all(port.name != "out" for port in self.inputs):
            out = by_name.pop("out")
            if out is not None:
                self._call_into(out, self.bind_arguments(arrays, by_name))
                return out
        inputs = self.bind_arguments(arrays, by_name)
        return self.package_results(self._call(inputs, tracked_inputs(inputs, self.inputs)), inputs)

    def run_flat(self, *arrays: Any) -> list[Array]:
        """Returns the results as a list of arrays, whatever went in or the model returns."""
        return list(map(real_array, self._call_detached(self.bind_arguments(arrays, {}))))

    def call_with_key(self, inputs: Sequence[Any], key: int) -> list[Any]:
        """Draws the random numbers of the call that had `key`, as a backward pass must."""
        return like_inputs(self._call(inputs, tracked_inputs(inputs, self.inputs), key), inputs)

    def _call(self, inputs: Sequence[Any], tracked: Positions, key: int | None = None) -> list[Any]:
        """Runs the code, attaches autograd for the `tracked` inputs, and does in-place writes."""
        writes.check_writable(self, inputs)
        key = self.next_key() if key is None else key
        results = self._run(self.backend, inputs, key=key)
        # The code starts from a torch module's first state, so only its first call would be right.
        # Calls are counted after they run, so that one with bad inputs does not use it up.
        if self.signature.state and next(self._calls) > 0:
            raise UnsupportedError(
                f"the module keeps state in {self.signature.state[0]!r}, which a second plain call "
                f"would drop; {ADVICE_ON_STATE}"
            )
        if tracked:
            saved = writes.before_writes(self, inputs)
            results = self._gradients_for(tracked).attach(results, saved, key)
        writes.write_back(self, inputs, results)
        return results

    def _call_detached(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns the results without gradients. Autograd still tracks writes to an input."""
        tracked = tracked_inputs(inputs, self.inputs) if self.written_inputs else ()
        results = self.without_written_inputs(self._call(inputs, tracked))
        return [y.detach() if is_tensor(y) else y for y in results]

    def _call_into(self, out: Any, inputs: Sequence[Any]) -> None:
        """Puts the results into the arrays of `out=`: straight from the kernels, or by a copy."""
        on_device = self.backend.on_device
        arrays = list(map(input_on_device if on_device else real_input, inputs, self.inputs))
        ports = self.without_written_inputs(self.outputs)
        results: list[Any] = []
        if self.signature.has_late_outputs:  # Only the call itself can tell their shapes.
            results = self._call_detached(inputs)
            shapes = [tuple(result.shape) for result in results]
        else:
            shapes = self.without_written_inputs(self.output_shapes(arrays))
        targets = destinations.checked_targets(out, ports, shapes)
        if tracked := tracked_inputs(inputs, self.inputs):
            destinations.check_untracked(out, ports, self._gradients_for(tracked).active)
        destinations.note_writes(out)
        has_effects = self.signature.state or self.written_inputs
        if not (on_device or has_effects or results) and destinations.can_fill(targets, arrays):
            self._run(self.backend, arrays, targets, self.next_key())
            return
        for target, result in zip(targets, results or self._call_detached(inputs), strict=True):
            overwriting.copy_into(target, result)

    @cached_property
    def _gradients(self) -> dict[Positions, Gradients]:
        return {}

    def _gradients_for(self, tracked: Positions) -> Gradients:
        """Returns the backward programs for the inputs at these places, made on first use."""
        if tracked not in self._gradients:
            with IMPORTING:
                from tinyconv.program.gradients import Gradients

            self._gradients[tracked] = Gradients(self, tracked, Program)
        return self._gradients[tracked]

    # Streaming, saving and exporting.

    def stream(self, axis: str | None = None) -> Stream:
        """Returns a new stream along a dynamic size: by default the one that is not the batch.

        The first stream along each size compiles the program that takes a chunk.
        """
        chunk_programs = self.chunk_programs
        if not (isinstance(axis, str | None) and axis in chunk_programs):
            with IMPORTING:
                from tinyconv.compiler.streams import chunk_program, time_axis

            resolved = time_axis(self, axis)
            if resolved not in chunk_programs:
                chunk_programs[resolved] = chunk_program(self, resolved)
            chunk_programs[axis] = chunk_programs[resolved]
        return Stream(chunk_programs[axis])

    @cached_property
    def chunk_programs(self) -> dict[str | None, ChunkProgram]:
        """The programs that streams run, by the argument of `stream` that has asked for each."""
        return {}

    def save(self, path: FilePath, arch: str | Sequence[str] | None = None) -> None:
        """Writes a file from which `tc.load` starts without compiling.

        `arch` names further processors to compile for. `tc.load` takes the code that suits best.
        """
        from tinyconv.program.saving import save

        named = [arch] if isinstance(arch, str) else arch or ()
        save(self, path, [*named, *self.saved_archs])

    def export(self, folder: FilePath, name: str = "model") -> tuple[Path, Path]:
        """Writes NAME.o, with the code and the weights, and NAME.h, its header for C."""
        if self.signature.state:
            raise UnsupportedError(
                f"the module keeps state in {self.signature.state[0]!r}, which a plain library "
                "would drop; use program.stream().export(...), or --stream on the command line"
            )
        return self.write_library(Path(folder), name)

    # Inspecting.

    def dump(
        self, stage: str = "loops", kernel: str | None = None, legend: bool = False
    ) -> Listing:
        """Returns a stage as text. `kernel`, a kernel's or a layer's name, leaves out the rest."""
        from tinyconv.ir.graph import Network
        from tinyconv.ir.text.legend import legend as legend_of
        from tinyconv.ir.text.listing import Listing
        from tinyconv.tools.display import listings

        stage = self.stage_named(stage)
        text = listings.dump(self, stage, kernel)
        if not legend or stage in self.backend.stages:
            return text
        is_graph = isinstance(self.ir(stage), Network)
        return Listing.of(f"{legend_of(is_graph)}\n{text}", text.language)

    def diff(self, stage: str, kernel: str | None = None) -> Listing:
        """Returns what one pass changed, as a unified diff."""
        from tinyconv.tools.display import listings

        return listings.diff(self, self.stage_named(stage, self.passes), kernel)

    def dump_all(self, folder: FilePath, kernel: str | None = None) -> list[Path]:
        """Writes every stage into a numbered file of its own."""
        from tinyconv.tools.display import listings

        return listings.dump_all(self, Path(folder), kernel)

    def schedule(self, layer: str) -> Schedule:
        """Returns the schedule that a layer was compiled with: the one given, or the planner's."""
        from tinyconv.tools.transforms.scheduling import schedule_of

        return schedule_of(self, layer)

    def run_stage(self, stage: str, /, *arrays: Any, values: bool = False, **by_name: Any) -> Any:
        """Executes a stage: a graph with NumPy, and loops by compiling them as they stand.

        With `values`, the result is every value of a graph stage by name, channels-first. A value
        in a branch or a loop is that of its last run.
        """
        from tinyconv.ir.module import Module
        from tinyconv.tools.checking import stages

        stage = self.stage_named(stage)
        inputs = self.bind_arguments(arrays, by_name)
        ir = self.ir(stage)
        is_loops = isinstance(ir, Module)
        if values and is_loops:
            raise GraphError(
                f"{stage!r} is a loop stage; values=True needs one before 'lower_to_loops'"
            )
        if values and not isinstance(ir, Module):
            by_value = stages.last_values(ir, self.sample_inputs(inputs))
            copies = [np.array(value) for value in by_value.values()]
            return dict(zip(by_value, self._tool_results(copies, inputs, "run_stage"), strict=True))
        if is_loops:
            results = self._run(stages.backend_for(self, stage), inputs)
        else:
            results = stages.outputs_at(self, stage, self.sample_inputs(inputs))
        return self.package_results(self._tool_results(results, inputs, "run_stage"), inputs)

    def intermediate(self, name: str, /, *arrays: Any, stage: str | None = None) -> Any:
        """Returns a value, channels-first, from a graph stage: by default the first that has it."""
        from tinyconv.tools.checking import stages

        if stage is not None:
            stage = self.stage_named(stage)
        value = stages.intermediate(self, name, stage, self.sample_inputs(arrays))
        inputs = self.bind_arguments(arrays, {}) if arrays else ()
        return self._tool_results([value], inputs, "intermediate")[0]

    def _tool_results(self, results: list[Any], inputs: Sequence[Any], tool: str) -> list[Any]:
        """Returns a tool's results as tensors if any input is, with a backward pass that raises."""
        sources = [inputs[place] for place in tracked_inputs(inputs, self.inputs)]
        return without_backward(like_inputs(results, inputs), sources, tool)

    def profile(self, *arrays: Any, seconds: float = 1.0) -> Profile:
        """Times each kernel over calls that take about `seconds` in all, and explains its plan."""
        from tinyconv.frontends import arguments
        from tinyconv.tools.analysis import profiling

        seconds = arguments.real("seconds", seconds)
        return profiling.profile(self, self.sample_inputs(arrays), seconds)

    def report(self, path: FilePath, *arrays: Any, name: str | None = None) -> Report:
        """Writes a page on the model: its correctness, profile, memory, passes and code."""
        from tinyconv.tools.report.page import write_report

        return write_report(self, Path(path), self.sample_inputs(arrays), name)

    def _repr_html_(self) -> str:
        from tinyconv.tools.display.summary import summary_html

        return summary_html(repr(self), self.compilation.outline, self.arena_bytes)

    def __repr__(self) -> str:
        from tinyconv.ir.text.values import format_name

        def listed(ports: Sequence[Port]) -> str:
            return ", ".join(f"{format_name(p.name)}: {p.dtype}{list(p.sizes)}" for p in ports)

        return f"<Program ({listed(self.inputs)}) -> ({listed(self.outputs)})>"
