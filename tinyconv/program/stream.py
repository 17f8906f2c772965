"""`Stream`, which runs a program on a signal that arrives in chunks.

`compiler/streams.py` compiles the program for one chunk, and the back end holds the layers' queues.
This class counts the steps so far, and ends a signal with one more call on a chunk of no steps.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tinyconv.compiler.inputs import dense_input, input_on_device, real_input
from tinyconv.compiler.shape_function import SizeValues, format_sizes
from tinyconv.compiler.streams import ChunkProgram
from tinyconv.errors import InputError, UnsupportedError
from tinyconv.frontends.builder.ports import Port
from tinyconv.ir.binding import bind
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.text.listing import Listing
from tinyconv.ir.types import Shape
from tinyconv.program.autograd import tracked_inputs, without_backward
from tinyconv.program.writes import check_writable, write_back
from tinyconv.runtime.backend import Push
from tinyconv.runtime.cpu.shape_function import REMEMBERED_SIZES
from tinyconv.tools.display import listings


class _Pushed(NamedTuple):
    """The arguments of a push, and the dynamic sizes that they had."""

    inputs: Sequence[Any]
    sizes: SizeValues


class Stream:
    """Takes one signal at a time, from one thread at a time. Get one from `Program.stream`."""

    def __init__(self, chunked: ChunkProgram) -> None:
        self.axis = chunked.axis
        self._chunked = chunked
        self._program = chunked.program
        shape_function = self._program.shape_function
        self._read_sizes = lru_cache(REMEMBERED_SIZES)(lambda *shapes: shape_function.read(shapes))
        self._push: Push | None = None  # made on first use, since the target may not run here
        self._convert = input_on_device if self._program.backend.on_device else real_input
        self.reset()

    @property
    def latency(self) -> int:
        """The most steps of input by which the output lags."""
        return self._chunked.latency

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
        inputs, sizes = self._latest or (program.sample_inputs(), program.shape_function.typical)
        if self.axis:
            chunk = self._empty_chunk or list(map(self._without_steps, inputs, program.inputs))
            results = without_backward(self._run(chunk, is_last=True), self._tracked, "a stream")
        else:  # Each push was a whole call of the module, so nothing is held back.
            results = [np.empty(_empty_shape(port, sizes), port.dtype) for port in program.outputs]
        self.reset()
        return program.package_results(results, inputs)

    def dump(self, stage: str = "loops", kernel: str | None = None) -> Listing:
        """Returns a stage as text, as a program does. "stream" is the graph for one chunk."""
        return listings.dump(self._program, self._program.stage_named(stage), kernel)

    def export(self, folder: str | os.PathLike[str], name: str = "model") -> tuple[Path, Path]:
        """Writes NAME.o and NAME.h, in which a context is one stream."""
        sizes = {symbol.name: symbol for symbol in self._program.module.shape_constraints.sizes}
        return self._program.write_library(Path(folder), name, sizes[self.axis] if self.axis else 1)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a stream cannot be pickled or copied; its program can")

    def _run(self, inputs: Sequence[Any], is_last: bool) -> list[Any]:
        """Runs the program for one chunk, and counts its steps if that succeeds."""
        ports, axis = self._program.inputs, self.axis
        arrays = list(map(self._convert, inputs, ports))
        sizes = self._read_sizes(*[x.shape for x in arrays])
        # Equal shapes give the same dict, so most pushes skip this check.
        if axis and self._steps_so_far and self._latest and sizes is not self._latest.sizes:
            self._check_same_signal(sizes, self._latest.sizes)
        if not self._push:
            queues = self._chunked.streamed.network.queues
            self._push = self._program.backend.new_stream(len(queues))
        total_steps = self._steps_so_far + (sizes[axis] if axis else 1)
        try:
            all_sizes = (*sizes.values(), self._steps_so_far, is_last)
            results = self._push(map(dense_input, arrays, ports), all_sizes)
        except InputError:
            # If the whole signal breaks a shape constraint, this raises an error that says which.
            self._program.shape_function.check(sizes | {axis: total_steps} if axis else sizes)
            raise
        self._steps_so_far = total_steps
        self._latest = _Pushed(inputs, sizes)
        if axis and not is_last:
            self._empty_chunk = list(map(self._without_steps, arrays, ports))
        return results

    def _without_steps(self, array: Any, port: Port) -> Any:
        """Cuts an input to no steps. It copies, since the caller may write to it after a push."""
        slices = [slice(0) if size == self.axis else slice(None) for size in port.shape]
        view = array[*slices, ...]
        return view.copy() if isinstance(view, np.ndarray) else view.clone()

    def _check_same_signal(self, sizes: SizeValues, before: SizeValues) -> None:
        """Raises InputError if any size but the streamed one has changed within a signal."""
        changed = [name for name in sizes if name != self.axis and sizes[name] != before[name]]
        if changed:
            new = format_sizes({name: sizes[name] for name in changed})
            old = format_sizes({name: before[name] for name in changed})
            raise InputError(f"got {new} in a signal that began with {old}; flush or reset first")


def _empty_shape(port: Port, sizes: SizeValues) -> Shape:
    """Returns an output's shape with no steps.

    Time is taken to be its last dynamic axis after the batch, or else its last axis.
    """
    shape = list(bind(port.sizes, sizes)) or [0]
    dynamic_axes = [axis for axis, size in enumerate(port.sizes) if axis > 0 and is_dynamic(size)]
    shape[max(dynamic_axes, default=-1)] = 0
    return tuple(shape)
