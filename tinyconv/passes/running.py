"""The pass driver: runs a list of named passes, and keeps and times the IR that each one makes.

`pipeline.py` holds the list. The functions here cut it, add to it, and run any stretch of it:

    passes = splice(built_in_passes(setting), {"vectorize": [("mine", mine)]})
    every_stage = run_passes(Stage("graph", network), passes)
    before_fusion = apply_passes(network, passes_before(passes, "fuse_rows"))

Only the last stage is verified, since verifying costs about as much as a pass. The IR is immutable,
so after a failure the earlier stages are still there to show which pass broke it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, cast

from tinyconv.errors import CompilerError, Error
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import Module
from tinyconv.ir.verify import verify

# A name, and a pure function from IR to IR. The name is also that of the stage that it makes.
Pass = tuple[str, Callable[[Any], Any]]


class EachKernel(partial[Kernel]):
    """Marks a function from a kernel to a kernel, which the driver maps over a module."""


@dataclass(frozen=True)
class Stage:
    """The IR as a pass left it, under that pass's name, with the time that the pass took."""

    name: str
    ir: Network | Module
    seconds: float = 0.0


class Observer:
    """Follows a run of the passes. This base class ignores every event."""

    def starting(self, work: str) -> None:
        """Receives a few words on the step that begins, for a progress line."""

    def scheduled(self, kernel: Kernel) -> None:
        """Receives a kernel that has been through a run of `EachKernel` passes."""


def pass_names(passes: Sequence[Pass]) -> list[str]:
    return [name for name, _ in passes]


def passes_before(passes: Sequence[Pass], name: str) -> list[Pass]:
    """Returns the passes that come before the named one."""
    return list(passes[: pass_names(passes).index(name)])


def split_after(passes: Sequence[Pass], name: str) -> tuple[list[Pass], list[Pass]]:
    """Returns the passes up to and including the named one, and the rest."""
    end = pass_names(passes).index(name) + 1
    return list(passes[:end]), list(passes[end:])


def splice(passes: Sequence[Pass], extra: Mapping[str, Sequence[Pass]]) -> list[Pass]:
    """Returns the passes, each followed by those that `extra` lists under its name."""
    spliced = []
    for name, transform in passes:
        spliced.append((name, transform))
        spliced.extend(extra.get(name, ()))
    return spliced


def without_kernel_stages(passes: Sequence[Pass]) -> list[Pass]:
    """Joins each run of `EachKernel` passes into one, so that only a kernel's last form is kept."""
    joined: list[Pass] = []
    for by_kernel, members in groupby(passes, _takes_one_kernel):
        group = list(members)
        if by_kernel:
            group = [(" or ".join(pass_names(group)), EachKernel(_through, group))]
        joined += group
    return joined


def _through(passes: Sequence[Pass], kernel: Kernel) -> Kernel:
    for _, transform in passes:
        kernel = transform(kernel)
    return kernel


def run_passes(
    first: Stage, passes: Sequence[Pass], observer: Observer | None = None
) -> list[Stage]:
    """Runs the passes in order, and returns `first` followed by the stage that each one made.

    Raises a CompilerError that names the pass if one makes invalid IR.
    """
    observer = observer or Observer()
    stages = [first]
    try:
        for by_kernel, group in groupby(passes, _takes_one_kernel):
            if by_kernel:
                _run_kernel_by_kernel(stages, list(group), observer)
            else:
                _run_on_whole_ir(stages, list(group), observer)
        verify_last(stages)
    except Exception as error:
        # A crash may come from invalid IR that an earlier pass made. A user's mistake does not.
        is_users_mistake = isinstance(error, Error) and not isinstance(error, CompilerError)
        if not is_users_mistake:
            verify_each(stages)
        raise
    return stages


def apply_passes(network: Network, passes: Sequence[Pass]) -> Network:
    """Returns the graph that some passes on graphs make of `network`."""
    return cast(Network, run_passes(Stage("graph", network), passes)[-1].ir)


def verify_last(stages: Sequence[Stage]) -> None:
    """Verifies the last stage, unless it is the very IR that the passes were given."""
    if stages[-1].ir is not stages[0].ir:
        verify(stages[-1].ir)


def verify_each(stages: Sequence[Stage]) -> None:
    """Verifies what each pass made, and blames the first whose IR is invalid."""
    for before, stage in pairwise(stages):
        if stage.ir is not before.ir:
            with _blaming(stage.name):
                verify(stage.ir)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except CompilerError as error:
        raise CompilerError(f"the pass {name} made invalid IR: {error}") from None


def _takes_one_kernel(named: Pass) -> bool:
    _, transform = named
    return isinstance(transform, EachKernel)


def _run_on_whole_ir(stages: list[Stage], passes: Sequence[Pass], observer: Observer) -> None:
    """Appends a stage for each pass."""
    for name, transform in passes:
        observer.starting(name)
        start = time.perf_counter()
        with _blaming(name):
            ir = transform(stages[-1].ir)
        stages.append(Stage(name, ir, time.perf_counter() - start))


def _run_kernel_by_kernel(stages: list[Stage], passes: Sequence[Pass], observer: Observer) -> None:
    """Appends a stage for each pass, but takes one kernel through all of them before the next.

    That order lets the observer compile a finished kernel while later ones are still scheduled.
    """
    module = cast(Module, stages[-1].ir)
    kernels_after = [list(module.kernels) for _ in passes]
    seconds = [0.0 for _ in passes]
    try:
        for place, kernel in enumerate(module.kernels):
            observer.starting(f"kernel {place + 1} of {len(module.kernels)}")
            for step, (name, transform) in enumerate(passes):
                start = time.perf_counter()
                with _blaming(name):
                    kernel = transform(kernel)
                seconds[step] += time.perf_counter() - start
                kernels_after[step][place] = kernel
            observer.scheduled(kernel)
    finally:
        # Blame needs these stages after a failure too. Kernels that were not reached are unchanged.
        for name, kernels, spent in zip(pass_names(passes), kernels_after, seconds, strict=True):
            stages.append(Stage(name, replace(module, kernels=tuple(kernels)), spent))
