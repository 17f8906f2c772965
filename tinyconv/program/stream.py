"""`Stream`, which runs a program on a signal that arrives in chunks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tinyconv.compiler.inputs import dense_input, input_on_device, real_input
from tinyconv.compiler.shape_function import format_sizes
from tinyconv.compiler.streams import ChunkProgram
from tinyconv.errors import InputError, UnsupportedError
from tinyconv.frontends.builder.graph import Port
from tinyconv.ir.binding import bind
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.types import Shape
from tinyconv.program.autograd import tracked_inputs, without_backward
from tinyconv.program.writes import check_writable, write_back
from tinyconv.runtime.backend import Push
from tinyconv.runtime.cpu.sizes import REMEMBERED_SIZES
from tinyconv.tools.display import listings
from tinyconv.tools.display.results import Listing


class Stream:
    """One signal at a time, from one thread at a time. Get one from `Program.stream`."""

    def __init__(self, chunked: ChunkProgram) -> None:
        self._chunked, self._program, self.axis = chunked, chunked.program, chunked.axis
        shape_function = self._program.shape_function
        self._read = lru_cache(REMEMBERED_SIZES)(lambda *shapes: shape_function.read(shapes))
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
        """Drop the signal so far."""
        self._past = 0
        self._sources: list[Any] = []  # the last inputs to need gradients, which history carries on
        self._ending: list[Any] = []  # the inputs of the call that `flush` makes
        self._latest: tuple[Sequence[Any], dict[str, int]] | None = None

    def push(self, /, *arrays: Any, **by_name: Any) -> Any:
        """All the output that later input can no longer change. If it raises, it has no effect."""
        given = self._program.in_order(arrays, by_name)
        check_writable(self._program, given)
        tracked = [given[place] for place in tracked_inputs(given, self._program.inputs)]
        results = self._run(given, last=False)
        self._sources = tracked or self._sources
        results = without_backward(results, self._sources, "a stream")
        write_back(self._program, given, results)
        return self._program.present(results, given)

    def flush(self) -> Any:
        """The rest of the output. The stream is then ready for a new signal."""
        program = self._program
        given, sizes = self._latest or (program.sample_inputs(), program.shape_function.typical)
        if self.axis:
            ending = self._ending or list(map(self._for_flush, given, program.inputs))
            results = without_backward(self._run(ending, last=True), self._sources, "a stream")
        else:
            results = [np.empty(_nothing(port, sizes), port.dtype) for port in program.outputs]
        self.reset()
        return program.present(results, given)

    def dump(self, stage: str = "loops", kernel: str | None = None) -> Listing:
        """As for a program. The stage "stream" is the graph for one chunk."""
        return listings.dump(self._program, self._program.stage_named(stage), kernel)

    def export(self, folder: str | os.PathLike[str], name: str = "model") -> tuple[Path, Path]:
        """Write NAME.o and NAME.h, in which a context is one stream."""
        sizes = {symbol.name: symbol for symbol in self._program.module.shape_constraints.sizes}
        return self._program.write_library(Path(folder), name, sizes[self.axis] if self.axis else 1)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a stream cannot be pickled or copied; its program can")

    def _for_flush(self, array: Any, port: Port) -> Any:
        """Copies an input without its steps, since the caller may write to it after a push."""
        cells = (*(slice(0 if size == self.axis else None) for size in port.shape), ...)
        return array[cells].copy() if isinstance(array, np.ndarray) else array[cells].clone()

    def _run(self, given: Sequence[Any], last: bool) -> list[Any]:
        ports, axis = self._program.inputs, self.axis
        arrays = list(map(self._convert, given, ports))
        sizes = self._read(*[x.shape for x in arrays])
        if axis and self._past and self._latest and sizes is not self._latest[1]:
            self._check_alike(sizes, self._latest[1])
        if not self._push:
            self._push = self._program.backend.new_stream(
                len(self._chunked.streamed.network.queues)
            )
        steps = sizes[axis] if axis else 1
        try:
            results = self._push(
                map(dense_input, arrays, ports), (*sizes.values(), self._past, last)
            )
        except InputError:
            self._program.shape_function.check(sizes | ({axis: self._past + steps} if axis else {}))
            raise
        self._past, self._latest = self._past + steps, (given, sizes)
        if axis and not last:
            self._ending = list(map(self._for_flush, arrays, ports))
        return results

    def _check_alike(self, sizes: dict[str, int], before: dict[str, int]) -> None:
        if changed := [name for name in sizes if name != self.axis and sizes[name] != before[name]]:
            new, old = (format_sizes({n: side[n] for n in changed}) for side in (sizes, before))
            raise InputError(f"got {new} in a signal that began with {old}; flush or reset first")


def _nothing(port: Port, sizes: dict[str, int]) -> Shape:
    """The shape of no output: its last open axis is empty, or else its last."""
    shape = list(bind(port.sizes, sizes)) or [0]
    shape[max((a for a, size in enumerate(port.sizes) if a and is_dynamic(size)), default=-1)] = 0
    return tuple(shape)
