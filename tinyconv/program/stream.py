"""`Stream`, which runs a program on a signal that arrives in chunks.

`compiler/streams.py` compiles the program for one chunk, and the back end holds the layers' queues.
This class counts the steps so far, and ends a signal with one more call on a chunk of no steps.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from tinyconv.compiler.core import ChunkProgram
from tinyconv.compiler.inputs import dense_input, input_on_device, real_input
from tinyconv.errors import InputError, UnsupportedError
from tinyconv.frontends.signature import Port
from tinyconv.program.autograd import tracked_inputs, without_backward
from tinyconv.program.writes import check_writable, write_back

if TYPE_CHECKING:
    from tinyconv.ir.text.listing import Listing
    from tinyconv.ir.types import Shape
    from tinyconv.runtime.backend import Push


class _Pushed(NamedTuple):
    """The arguments of a push, with their shapes and those of its results."""

    inputs: Sequence[Any]
    shapes: list[Shape]
    result_shapes: list[Shape]


class Stream:
    """Takes one signal at a time, from one thread at a time. Get one from `Program.stream`."""

    def __init__(self, chunked: ChunkProgram) -> None:
        self.axis = chunked.axis
        self._chunked = chunked
        self._program = chunked.program
        self._push: Push | None = None  # made on first use, since the target may not run here
        self._convert = input_on_device if self._program.backend.on_device else real_input
        # The (input, axis) that gives a chunk's length.
        self._time = next(
            (
                (place, port.shape.index(self.axis))
                for place, port in enumerate(self._program.inputs)
                if self.axis in port.shape
            ),
            None,
        )
        self.reset()

    @property
    def latency(self) -> int:
        """The most steps of input by which the output lags."""
        return self._chunked.latency()

    @property
    def stages(self) -> tuple[str, ...]:
        return self._program.stages

    def reset(self) -> None:
        """Drops the signal so far."""
        self._steps_so_far = 0
        self._latest: _Pushed | None = None
        self._empty_chunk: list[Any] = []  # the inputs of the call that `flush` makes
        # The latest inputs that needed gradients. Later outputs depend on them through the queues.
        self._tracked: list[Any] = []

    def push(self, /, *arrays: Any, **by_name: Any) -> Any:
        """Takes a chunk, and returns all the output that later input can no longer change.

        If it raises, it has no effect.
        """
        inputs = self._program.bind_arguments(arrays, by_name)
        check_writable(self._program, inputs)
        tracked = [inputs[place] for place in tracked_inputs(inputs, self._program.inputs)]
        results = self._run(inputs, is_last=False)
        self._tracked = tracked or self._tracked
        results = without_backward(results, self._tracked, "a stream")
        write_back(self._program, inputs, results)
        return self._program.package_results(results, inputs)

    def flush(self) -> Any:
        """Returns the rest of the output. The stream is then ready for a new signal."""
        program = self._program
        inputs = self._latest.inputs if self._latest else program.sample_inputs()
        if self.axis:
            chunk = self._empty_chunk or list(map(self._without_steps, inputs, program.inputs))
            results = without_backward(self._run(chunk, is_last=True), self._tracked, "a stream")
        else:  # Each push was a whole call of the module, so nothing is held back.
            shapes = self._latest.result_shapes if self._latest else self._hinted_result_shapes()
            results = list(map(_empty_result, program.outputs, shapes))
        self.reset()
        return program.package_results(results, inputs)

    def dump(self, stage: str = "loops", kernel: str | None = None) -> Listing:
        """Returns a stage as text, as a program does. "stream" is the graph for one chunk."""
        from tinyconv.tools.display import listings

        return listings.dump(self._program, self._program.stage_named(stage), kernel)

    def export(self, folder: str | os.PathLike[str], name: str = "model") -> tuple[Path, Path]:
        """Writes NAME.o and NAME.h, in which a context is one stream."""
        sizes = {symbol.name: symbol for symbol in self._program.module.shape_constraints.sizes}
        return self._program.write_library(Path(folder), name, sizes[self.axis] if self.axis else 1)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a stream cannot be pickled or copied; its program can")

    def _run(self, inputs: Sequence[Any], is_last: bool) -> list[Any]:
        """Runs the program for one chunk, and counts its steps if that succeeds."""
        ports = self._program.inputs
        arrays = list(map(self._convert, inputs, ports))
        shapes = [x.shape for x in arrays]
        if not self._push:
            self._push = self._program.backend.new_stream(self._chunked.queues)
        if self._steps_so_far and self._latest and shapes != self._latest.shapes:
            self._check_same_signal(shapes, self._latest.shapes)
        try:
            dense = map(dense_input, arrays, ports)
            results = self._push(shapes, dense, self._steps_so_far, is_last)
        except InputError:
            self._program.explain_misfit(partial(self._explain, shapes))
            raise
        self._steps_so_far += shapes[self._time[0]][self._time[1]] if self._time else 1
        self._latest = _Pushed(inputs, shapes, [y.shape for y in results])
        if self.axis and not is_last:
            self._empty_chunk = list(map(self._without_steps, arrays, ports))
        return results

    def _without_steps(self, array: Any, port: Port) -> Any:
        """Cuts an input to no steps. It copies, since the caller may write to it after a push."""
        slices = [slice(0) if size == self.axis else slice(None) for size in port.shape]
        view = array[*slices, ...]
        return view.copy() if isinstance(view, np.ndarray) else view.clone()

    def _check_same_signal(self, shapes: list[Shape], before: list[Shape]) -> None:
        """Raises InputError if any size but the streamed one has changed within a signal."""
        if not self.axis:
            return
        changes = {
            size: (new, old)
            for port, *pair in zip(self._program.inputs, shapes, before, strict=True)
            if len(pair[0]) == len(port.shape)  # Another rank gets a message of its own.
            for size, symbolic, new, old in zip(port.shape, port.sizes, *pair, strict=True)
            if new != old and size != self.axis and getattr(symbolic, "symbol", None)
        }
        if changes:
            from tinyconv.compiler.shape_function import format_sizes

            now = format_sizes({size: new for size, (new, _) in changes.items()})
            then = format_sizes({size: old for size, (_, old) in changes.items()})
            raise InputError(f"got {now} in a signal that began with {then}; flush or reset first")

    def _explain(self, shapes: list[Shape]) -> None:
        """Raises an InputError that says why, if the signal so far breaks a shape constraint."""
        shape_function = self._program.shape_function
        sizes = shape_function.read(shapes)
        if self.axis:
            sizes[self.axis] += self._steps_so_far
        shape_function.check(sizes)

    def _hinted_result_shapes(self) -> list[Shape]:
        from tinyconv.ir.binding import bind

        hints = self._program.shape_function.typical
        return [bind(port.sizes, hints) for port in self._program.outputs]


def _empty_result(port: Port, whole_shape: Shape) -> Any:
    """Returns an output with no steps.

    Time is taken to be its last dynamic axis after the batch, or else its last axis.
    """
    shape = list(whole_shape) or [0]
    dynamic_axes = [axis for axis, size in enumerate(port.shape) if axis and isinstance(size, str)]
    shape[max(dynamic_axes, default=-1)] = 0
    return np.empty(shape, port.dtype)
