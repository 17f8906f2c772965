"""Runs `torch.export` on a module, notes what it would lose, and leaves the module as it was.

An export is a trace of one call. It says nothing of what that call changed in Python, of hooks and
custom gradients, or of some of the tests that the module made on sizes. Those are watched for
during the call, and come back beside the program, in an `Export`.
"""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram

from tinyconv import torch_internals
from tinyconv.errors import Error, GraphError
from tinyconv.frontends.pytorch.attributes import (
    OPAQUE_STATE_TYPES,
    Entries,
    Snapshot,
    copy_arrays,
    have_same_value,
    is_array,
)
from tinyconv.frontends.pytorch.branching import MOST_FORKS, DecisionPath, Fork
from tinyconv.frontends.pytorch.broadcasting import keeping_sizes_apart
from tinyconv.frontends.pytorch.exported import value_at
from tinyconv.frontends.pytorch.failures import (
    export_failure,
    is_at_branch,
    is_brief,
    needs_data,
    summary,
    too_many_forks,
    users_frames,
)
from tinyconv.frontends.pytorch.gradients import GradientWatch, backward_hooks
from tinyconv.frontends.pytorch.obstacles import noting_innermost_lines
from tinyconv.frontends.pytorch.recurrent_op import keeping_recurrent_layers_whole
from tinyconv.frontends.pytorch.size_tracing import SizeCondition, tracing_sizes
from tinyconv.frontends.pytorch.substitutes import substituting
from tinyconv.ir.sizes import LARGE
from tinyconv.torch_internals import buffer_registry, hint_of

# A plain array of up to this many bytes is copied, to see whether the call writes to it.
LARGEST_WATCHED = 1 << 26

# For one input, a name for each dynamic axis and None for each static one. None if it has no names.
AxisNames = list[str | None] | None


@dataclass(frozen=True)
class Export:
    """Holds an exported program, and what its graph does not say."""

    program: ExportedProgram
    conditions: list[SizeCondition]
    examples: Sequence[Any] = ()
    changed: list[str] = field(default_factory=list)  # what the call changed in Python, or may have
    gradient_obstacles: list[str] = field(default_factory=list)  # why `tc.grad` must refuse it
    depends_on_autograd: bool = False  # whether a call that needs gradients may trace otherwise
    fork: Fork[Export] | None = None  # if the program only computes the test of a Python `if`

    def paths(self) -> Iterator[Export]:
        """Yields this export, and then all that follow its `if`."""
        yield self
        for side in self.fork.traced if self.fork else ():
            yield from side.paths()


def with_strides(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the strides of `like`, or a contiguous one if `like` is broadcast."""
    if 0 in like.stride():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)


def as_example(value: Any) -> Any:
    """Returns a tensor or an array as a new tensor, and any other argument as it is.

    Export would merge two inputs that are one tensor. Strides stay, since they decide what a write
    through `reshape` or `contiguous` reaches.
    """
    if isinstance(value, torch.Tensor):
        is_strided = value.layout == torch.strided
        return with_strides(value.detach(), value) if is_strided else value.detach().clone()
    return torch.from_numpy(value.copy()) if hasattr(value, "__array_interface__") else value


def export_module(
    module: torch.nn.Module,
    example_inputs: Sequence[Any],
    axis_names: Sequence[AxisNames],
    has_parameter_inputs: bool,
    needs_gradients: bool = False,
) -> Export:
    """Traces one call, in which the axes that have names are symbolic.

    With `needs_gradients`, the call's floating-point arguments require gradients.
    """
    if isinstance(module, torch.jit.ScriptModule):
        raise GraphError("torch cannot export a TorchScript module; give the original nn.Module")
    if not example_inputs:
        raise GraphError("from_torch needs an example of each input: from_torch(module, x)")
    examples = torch_internals.tree_map(as_example, tuple(example_inputs))
    tensors = torch_internals.tensors_in(examples)
    for x in tensors:
        x.requires_grad_(needs_gradients and x.is_floating_point())

    torch_internals.fill_dynamo_tables()
    explorer = _Explorer(module, examples, axis_names, has_parameter_inputs)
    try:
        return explorer.export_from([])
    except Error:
        raise
    except Exception as error:
        raise export_failure(module, error) from (error if is_brief(error) else None)


@dataclass
class _Explorer:
    """Traces a module once, or else once for each way through its `if`s on sizes from the data."""

    module: torch.nn.Module
    examples: tuple[Any, ...]
    axis_names: Sequence[AxisNames]
    has_parameter_inputs: bool
    has_branches: bool = False
    len_namespaces: list[dict[str, Any]] = field(default_factory=list)  # where `len` is replaced
    forks: int = 0

    def export_from(self, decisions: list[bool]) -> Export:
        """Traces the calls whose first tests come out like this."""
        export, where = self._trace_until_it_works(decisions)
        if where is None:
            return export
        self.forks += 1
        if self.forks > MOST_FORKS:
            raise too_many_forks(self.module, where)
        sides = [self._side([*decisions, decision]) for decision in (True, False)]
        if isinstance(sides[0], Exception) and isinstance(sides[1], Exception):
            raise sides[0]
        then, otherwise = (summary(x) if isinstance(x, Exception) else x for x in sides)
        fork = Fork(where, then, otherwise)
        return replace(
            export,
            changed=[name for x in fork.traced for name in x.changed],
            depends_on_autograd=any(x.depends_on_autograd for x in fork.traced),
            fork=fork,
        )

    def _side(self, decisions: list[bool]) -> Export | Exception:
        """Returns the error in the place of a trace, if the model itself fails on this side."""
        try:
            return self.export_from(decisions)
        except Exception as error:
            if isinstance(error, Error) or needs_data(error):
                raise
            return error

    def _trace_until_it_works(self, decisions: list[bool]) -> tuple[Export, str | None]:
        """Tries again as long as there is a remedy for what has stopped torch."""
        while True:
            try:
                return self._trace(decisions)
            except Exception as error:
                frames = users_frames(error)
                if not (frames and needs_data(error)):
                    raise
                frame, _ = frames[-1]
                is_new = all(frame.f_globals is not known for known in self.len_namespaces)
                if is_new and "len" in frame.f_code.co_names and "len" not in frame.f_globals:
                    self.len_namespaces.append(frame.f_globals)
                elif self.has_branches or not is_at_branch(error):
                    raise
                self.has_branches = True

    def _trace(self, decisions: list[bool]) -> tuple[Export, str | None]:
        """Returns one trace, and where it stopped if it met a test beyond the `decisions`."""
        module, examples, is_dynamic = self.module, self.examples, any(self.axis_names)
        tensors = torch_internals.tensors_in(examples)
        dynamic_shapes = _dynamic_shapes(tensors, self.axis_names) if is_dynamic else None
        snapshot, watch, path = Snapshot(module), GradientWatch(), DecisionPath(decisions)
        changed: list[str] = []
        with (
            _restoring(module, snapshot, changed),
            path.following(module) if self.has_branches else nullcontext(),
            _watching_call(module, snapshot, watch, changed),
            keeping_recurrent_layers_whole(),
            keeping_sizes_apart(module, self.axis_names),
            noting_innermost_lines(),
            substituting(self.len_namespaces),
            tracing_sizes(is_dynamic) as conditions,
        ):
            program = torch.export.export(module, examples, dynamic_shapes=dynamic_shapes)
        changed += [*snapshot.instances(OPAQUE_STATE_TYPES), *watch.changed]
        obstacles = [*backward_hooks(snapshot, self.has_parameter_inputs), *watch.obstacles]
        export = Export(
            program, conditions, examples, changed, obstacles, watch.depends_on_autograd
        )
        return export, path.stopped_at


def _dynamic_shapes(tensors: Sequence[torch.Tensor], axis_names: Sequence[AxisNames]) -> Any:
    """Returns export's `dynamic_shapes`, which leaves it to torch to find each size's range."""
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for x, names in zip(tensors, axis_names, strict=False):
        shapes[x] = {axis: torch.export.Dim.AUTO for axis, name in enumerate(names or ()) if name}
    return shapes


@contextmanager
def _restoring(module: torch.nn.Module, snapshot: Snapshot, changed: list[str]) -> Iterator[None]:
    """Undoes what the trace does to the module, and adds each array that it wrote to `changed`.

    torch itself protects only the parameters and the buffers.
    """
    registered = {*map(id, module.parameters()), *map(id, module.buffers())}
    arrays = [
        (path, value, copy_arrays(value))
        for path, value in snapshot.objects.values()
        if is_array(value) and id(value) not in registered and value.nbytes <= LARGEST_WATCHED
    ]
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # The module may switch it.
            yield
    finally:
        snapshot.restore()
        for path, value, before in arrays:
            if not have_same_value(before, value):
                changed.append(path)
                elements = value if isinstance(value, np.ndarray) else value.data
                elements[...] = before


def _random_states() -> dict[str, Any]:
    return {
        "Python's random state": random.getstate(),
        "NumPy's random state": pickle.dumps(np.random.get_state()),
    }


class _CallStart(NamedTuple):
    """Holds how things stood when a call of the module began."""

    entries: list[Entries]
    random_states: dict[str, Any]
    buffers: list[tuple[torch.nn.Module, dict[str, Any]]]
    patches: ExitStack  # those that last as long as the call


@contextmanager
def _watching_call(
    module: torch.nn.Module, snapshot: Snapshot, watch: GradientWatch, changed: list[str]
) -> Iterator[None]:
    """Adds to `changed` what the traced call changes in Python, and runs `watch` during it.

    That takes hooks on the module, since torch has undone some changes by the time export returns.
    """
    open_calls: list[_CallStart] = []  # The module may call itself.

    def before(*_: Any) -> None:
        buffers = [(owner, dict(buffer_registry(owner))) for owner in module.modules()]
        patches = cleanup.enter_context(ExitStack())  # `after` is skipped if the call raises.
        open_calls.append(_CallStart(snapshot.read(), _random_states(), buffers, patches))
        patches.enter_context(watch.watching())
        # Export's own handling of `self.buffer = new` misses submodules, overwrites a result that
        # is the old buffer, and copies a buffer that the call registers into an argument.
        patches.enter_context(torch_internals.ignoring_buffer_assignments())

    def after(_: Any, arguments: Any, results: Any) -> Any:
        start = open_calls.pop()
        start.patches.close()
        changed.extend(snapshot.changed_since(start.entries))
        for name, state in _random_states().items():
            if state != start.random_states[name]:
                changed.append(name)
        return results if open_calls else _write_assigned_buffers(start.buffers, results)

    with ExitStack() as cleanup:
        cleanup.enter_context(module.register_forward_pre_hook(before, prepend=True))
        cleanup.enter_context(module.register_forward_hook(after))
        yield


def _write_assigned_buffers(
    buffers: Sequence[tuple[torch.nn.Module, dict[str, Any]]], results: Any
) -> Any:
    """Turns `self.buffer = new` into `old_buffer.copy_(new)`, and returns the call's results.

    A new tensor that does not fit may be a cache, which `cross_check` will show.
    """
    writes = []
    for owner, before in buffers:
        registry = buffer_registry(owner)
        for name, old in before.items():
            new = registry.get(name)
            if old is not None and new is not None and new is not old and _fits(new, old):
                writes.append((old, new.clone()))  # It may be another of the old buffers.
        registry.clear()
        registry.update(before)
    if writes:  # A result may be one of the old buffers too.
        results = torch_internals.map_tensors(torch.clone, results)
    for old, new in writes:
        old.copy_(new)
    return results


def _fits(new: torch.Tensor, old: torch.Tensor) -> bool:
    """Tells whether a tensor has the buffer's dtype and shape, for the example and long inputs.

    The size of `x[..., -2:]` is symbolic, and yet is 2 for both.
    """

    shapes = [tuple(map(hint_of, new.shape)), tuple(value_at(n, LARGE) for n in new.shape)]
    return new.dtype == old.dtype and all(shape == tuple(old.shape) for shape in shapes)
