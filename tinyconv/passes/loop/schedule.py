"""`Schedule`: the one language in which users, the planners and the tuner say how a sum runs.

    s.split("o", 16).reorder("h", "o", "w", "c", "o.i").vectorize("o.i").pack_weights()

Each method records a step and returns a new schedule. A loop step calls one transform on the kernel
at once, so a planner's template can look at the result before its next step, and a user's mistake
is refused where it is made. A graph step decides what the kernel is made of, so the graph passes
read it, before any loop step is applied. docs/schedules.md is the manual.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, NoReturn, ParamSpec, get_args

from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import Narrow
from tinyconv.ir.expr import Scope
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.loops import GRID_KINDS, Allocate, Kernel, LoopId, LoopKind, walk
from tinyconv.ir.schedules import Step, Steps
from tinyconv.ir.sizes import LONGEST_AXIS, is_dynamic
from tinyconv.passes.loop import caching, dots, even_splits, nests, placement, storage
from tinyconv.passes.loop.pipelining import pipeline
from tinyconv.passes.loop.recording import SIGNATURES, recorded, spelled
from tinyconv.passes.loop.speculation import speculate
from tinyconv.passes.loop.state import (
    LARGEST_ARGUMENT,
    KernelState,
    Loop,
    LoopName,
    one_of,
    whole_number,
)
from tinyconv.passes.loop.tree import ids, loops_around

P = ParamSpec("P")

MOST_STEPS = 4096
MOST_LISTED_LOOPS = 40  # in a message
SCOPES = [scope for scope in get_args(Scope) if scope != "argument"]
GRAPH_STEPS: set[str] = set()  # their names, which `_graph_step` registers


def _step(
    method: Callable[Concatenate[Schedule, P], KernelState | Kernel | None],
) -> Callable[Concatenate[Schedule, P], Schedule]:
    """Makes a step of a method that checks its arguments, and returns what it changed."""
    name = method.__name__
    SIGNATURES[name] = inspect.signature(method)

    @functools.wraps(method)
    def take(self: Schedule, /, *arguments: P.args, **keywords: P.kwargs) -> Schedule:
        is_graph_step = name in GRAPH_STEPS
        if not self._is_bound:
            SIGNATURES[name].bind(self, *arguments, **keywords)  # The method itself may not run.
        elif not is_graph_step:
            _ = self.state  # A fault in lowering comes from an earlier step, and not from this one.
        step = recorded(name, arguments, keywords)
        try:
            if len(self.steps) == MOST_STEPS:
                raise ScheduleError(f"a schedule has at most {MOST_STEPS:,} steps")
            can_check = is_graph_step or self._is_bound
            changed = method(self, *arguments, **keywords) if can_check else None
        except ScheduleError as error:
            self._refuse(step, str(error))
        return self._after(step, changed)

    return take


def _graph_step(
    method: Callable[Concatenate[Schedule, P], KernelState | None],
) -> Callable[Concatenate[Schedule, P], Schedule]:
    GRAPH_STEPS.add(method.__name__)
    return _step(method)


def _text(what: str, value: Any) -> None:
    if not isinstance(value, str) or not value:
        raise ScheduleError(f"{what} must be text")


def _several(what: str, value: Any, length: int | None = None) -> Sequence[Any]:
    if not isinstance(value, tuple | list) or length not in (None, len(value)):
        raise ScheduleError(f"{what} must be a {'pair' if length == 2 else 'tuple'}")
    return value


def _permutation(what: str, value: Any) -> None:
    axes = [whole_number("an axis", axis, 0) for axis in _several(what, value)]
    if sorted(axes) != list(range(len(axes))):
        raise ScheduleError(f"{what} must list each axis once, the outermost first")


@dataclass(frozen=True, repr=False)
class Schedule:
    """Says how a layer's sum runs. Each step gives a new schedule, and `print` shows its loops.

    A loop of the sum goes by its own name, such as "o". Any loop also goes by its name in a dump,
    such as "y.h".
    """

    steps: Steps = ()
    # The kernel after these steps, if it is known, and else how to get it. A schedule that was
    # stored has neither, and is checked when it is compiled.
    _known: KernelState | None = field(default=None, compare=False)
    _replay: Callable[[Steps], KernelState] | None = field(default=None, compare=False)

    @staticmethod
    def of(kernel: Kernel) -> Schedule:
        """Starts the schedule of a lowered kernel."""
        return Schedule((), KernelState(kernel))

    @cached_property
    def state(self) -> KernelState:
        if self._known:
            return self._known
        if not self._replay:
            raise ScheduleError("this schedule has no loops until it is compiled with a graph")
        return self._replay(self.steps)

    @property
    def kernel(self) -> Kernel:
        return self.state.kernel

    @property
    def loops(self) -> list[Loop]:
        """Lists the sum's loops, outermost first. Printing the schedule shows the other stages'."""
        state = self.state
        return [
            state.described(x) for x in state.kernel.loops.values() if x.id.stage == state.selected
        ]

    # Steps that reshape a nest.

    @_step
    def split(
        self, loop: LoopName, factor: int | None, inner: str | None = None, outer: str | None = None
    ) -> Kernel:
        """Makes `factor` steps of `loop` a loop just inside it: "o.i" for "o", or else `inner`.

        If only `outer` is named, the inner loop keeps the old name. A factor of None takes all the
        steps, however many a call has.
        """
        (old,) = self.state.loops([loop], plain=True)
        # A fixed extent bounds the inner loop. A dynamic one does not, so the factor must.
        most = LARGEST_ARGUMENT if is_dynamic(old.extent) else math.inf
        size = old.extent if factor is None else whole_number("the factor", factor, most=most)
        outer_id = inner_id = old.id
        if outer is not None:
            outer_id = self.state.new_loop(old.id, outer, "")
        if inner is not None or outer is None:
            inner_id = self.state.new_loop(old.id, inner, f"{old.id.name}.i")
        if outer_id.var(1) == inner_id.var(1):
            raise ScheduleError("the two loops need different names")
        return nests.split(self.kernel, old.id, size, outer_id, inner_id)

    @_step
    def split_evenly(
        self,
        loop: LoopName,
        size: int,
        outer: str,
        unit: int = 1,
        multiple: int = 1,
        beside: LoopName | None = None,
    ) -> KernelState:
        """Cuts a loop into nearly equal parts of about `size` steps, for a dynamic extent.

        The new loop `outer` counts the parts, and `place_bounds` must follow. Parts start on a
        `unit`, and come in a `multiple`. `beside` the outer loop of another such split, they are
        shorter where its parts are longer.
        """
        state, (old,) = self.state, self.state.loops([loop], plain=True)
        other = self._even_split(beside) if beside is not None else None
        size, unit = (
            whole_number("the size", size, most=LONGEST_AXIS),
            whole_number("the unit", unit),
        )
        multiple, new = (
            whole_number("the multiple", multiple),
            state.new_loop(old.id, outer, "part"),
        )
        kernel, split = even_splits.split_evenly(
            state.kernel, old.id, size, new, unit, multiple, other
        )
        splits, unplaced = (*state.splits, split), state.unplaced | {new}
        return replace(state, kernel=kernel, splits=splits, unplaced=unplaced)

    @_step
    def place_bounds(self, outer: LoopName, at: LoopName) -> KernelState:
        """Works out the bounds of the parts that `outer` counts at the start of the loop `at`."""
        state, split = self.state, self._even_split(outer)
        if split.outer not in state.unplaced:
            raise ScheduleError("its bounds are placed already")
        kernel = even_splits.place_bounds(state.kernel, state.loop(at).id, split)
        return replace(state, kernel=kernel, unplaced=state.unplaced - {split.outer})

    @_step
    def fuse(self, *loops: LoopName) -> Kernel:
        """Makes one loop of several, in the place of the last: "hw" for "h" and "w"."""
        return self._fused(None, loops)

    @_step
    def fuse_as(self, name: str, *loops: LoopName) -> Kernel:
        """Does as `fuse`, and names the new loop."""
        return self._fused(name, loops)

    @_step
    def reorder(self, *loops: LoopName) -> KernelState:
        """Puts loops of one nest in this order, outermost first. The others keep their places."""
        return self.state.reordered(self.state.loops(loops))

    # Steps that say how loops run.

    @_step
    def vectorize(self, loop: LoopName) -> KernelState:
        """Runs the steps of a loop as the lanes of a vector. It moves innermost."""
        return self.state.marked([loop], "vector", moves=True)

    @_step
    def unroll(self, *loops: LoopName) -> KernelState:
        """Writes out their steps. Inside the sum, each result then has a register of its own."""
        return self.state.marked(loops, "unrolled")

    @_step
    def parallelize(self, *loops: LoopName) -> KernelState:
        """Shares their steps among a CPU's threads or a GPU's blocks. They move outermost."""
        return self.state.marked(loops, "parallel", moves=True)

    @_step
    def threads(self, *loops: LoopName) -> KernelState:
        """Shares their steps among the threads of a GPU's block. They follow the parallel loops."""
        return self.state.marked(loops, "thread", moves=True)

    @_step
    def bind(self, level: str, *loops: LoopName) -> KernelState:
        """Binds loops, where they stand, to a GPU's "block", "warp" or "thread"."""
        kinds: Sequence[LoopKind] = GRID_KINDS
        return self.state.marked(loops, one_of("the level", level, kinds))

    @_step
    def tensorize(self, instruction: str, *loops: LoopName) -> KernelState | Kernel:
        """Runs loops as one instruction: a CPU's "dot" product, or a warp's "mma" on tensor cores.

        "dot" takes the loop `q` of an integer or bfloat16 sum. "mma" takes the three innermost
        loops of a product: 16 rows, 16 columns, and 32 bytes of terms.
        """
        if one_of("the instruction", instruction, ("dot", "mma")) == "mma":
            return self.state.marked(loops, "matrix")
        loop, *others = self.state.loops(loops, plain=True)
        dot = next((p.dot for p in self.kernel.plans if p.reduction == loop.id.stage), None)
        if others or not dot:
            raise ScheduleError(
                "it takes one loop, of a sum that this target has a dot product for"
            )
        return dots.take_as_dot(self.kernel, loop.id, dot)

    @_step
    def pipeline(self, loop: LoopName, stages: int = 2, copies: Sequence[str] = ()) -> KernelState:
        """Fills the shared buffers of `loop` ahead of their use. It is the last step of its nest.

        Those in `copies` go asynchronously, `stages` at once, and the others through registers.
        """
        state, site = self.state, self.state.loop(loop)
        names = [state.stage(name) for name in _several("copies", copies)]
        kernel = pipeline(state.kernel, site.id, whole_number("stages", stages, 2), names)
        launch = (loops_around(kernel.body, kernel.loops[site.id]) or [kernel.loops[site.id]])[0]
        sealed = {loop.stage for loop in kernel.with_body((launch,)).loops}
        sealed |= {s.buffer.name for s in walk((launch,)) if isinstance(s, Allocate)}
        return replace(state, kernel=kernel, pipelined=state.pipelined | sealed)

    @_step
    def prefetch(self) -> Kernel:
        """On a CPU, spreads hints for the next weights and the next task's data over the sum."""
        return replace(self.kernel, prefetches=True)

    # Steps that say where values are computed and kept.

    @_step
    def compute_at(self, stage: str, loop: LoopName, scope: str = "scratch") -> Kernel:
        """Computes, in each step of `loop`, just the box of `stage` that the step reads."""
        name, site = self.state.stage(stage), self.state.loop(loop).id
        return placement.compute_at(self.kernel, name, site, one_of("the scope", scope, SCOPES))

    @_step
    def compute_in_step(self, stage: str, loop: LoopName, scope: str = "register") -> Kernel:
        """Computes `stage` in each step of `loop`, with copies of the very loops that read it."""
        name, site = self.state.stage(stage), self.state.loop(loop).id
        return placement.compute_in_step(
            self.kernel, name, site, one_of("the scope", scope, SCOPES)
        )

    @_step
    def cache_read(self, buffer: str, loop: LoopName, name: str, scope: str = "register") -> Kernel:
        """Copies what `loop` reads of `buffer` before it starts, to a buffer "STAGE_NAME"."""
        site = self.state.loop(loop).id
        new, place = self.state.new_buffer(site, name), one_of("the scope", scope, SCOPES)
        return caching.cache_read(self.kernel, self.state.stage(buffer), site, new, place)

    @_step
    def cache_write(
        self, loop: LoopName, name: str, scope: str = "register", factor: LoopName | None = None
    ) -> Kernel:
        """Sums `loop` into a buffer "STAGE_NAME", and then adds that to the target.

        Each step of the reduction loop `factor` gets a total of its own there.
        """
        site = self.state.loop(loop).id
        new, place = self.state.new_buffer(site, name), one_of("the scope", scope, SCOPES)
        factored = None if factor is None else self.state.loop(factor).id
        return caching.cache_write(self.kernel, site, new, place, factored)

    @_step
    def rfactor(self, loop: LoopName) -> Kernel:
        """Gives each step of a loop of the sum a total of its own, so that they need no order."""
        return caching.rfactor(self.kernel, self.state.loop(loop).id)

    @_step
    def widen_sum(self, buffer: str) -> Kernel:
        """Keeps a total in float64."""
        return caching.widen_sum(self.kernel, self.state.stage(buffer))

    @_step
    def speculate(self, stage: str) -> Kernel:
        """Uses a safeguard's slow stage only under a branch, in a loop "STAGE_branch.once"."""
        return speculate(self.kernel, self.state.stage(stage))

    @_step
    def pad_stride(self, buffer: str, axis: int) -> Kernel:
        """Leaves a cache line between the steps of one axis of a scratch buffer."""
        name = self.state.stage(buffer)
        return storage.pad_stride(self.kernel, name, whole_number("the axis", axis, 0))

    @_step
    def swizzle(self, buffer: str) -> Kernel:
        """Spreads the columns of a shared buffer over its banks."""
        return storage.swizzle(self.kernel, self.state.stage(buffer))

    @_step
    def narrow(self, buffer: str, precision: str) -> Kernel:
        """On a GPU, stores a buffer in the precision to which its uses round it."""
        kept = one_of("the precision", precision, get_args(Narrow))
        return storage.narrow(self.kernel, self.state.stage(buffer), kept)

    # Graph steps, which the passes before `lower_to_loops` read.

    @_graph_step
    def select(self, node: str) -> None:
        """Addresses the next steps to a node of the graph, where a layer has several sums."""
        _text("the node", node)

    @_graph_step
    def auto(self, algorithm: str | None = None, tiling: str | None = None) -> None:
        """Leaves the sum to the planner, which takes these candidates if it has them."""
        if not all(isinstance(title, str | None) for title in (algorithm, tiling)):
            raise ScheduleError("a title must be text")

    @_graph_step
    def algorithm(self, title: str) -> None:
        """Picks a convolution's algorithm by its title in the profile. The default is "direct"."""
        _text("the title", title)

    @_graph_step
    def fuse_tiles(self, *sums: str) -> None:
        """On a CPU, puts a chain of layers in one kernel, for `compute_at` to interleave."""
        for node in sums:
            _text("a sum", node)

    @_graph_step
    def stage_input(
        self, loop: LoopName | None = None, layout: Sequence[int] | None = None
    ) -> KernelState | None:
        """Reads a padded copy of the input, made in each step of `loop` or else once.

        `layout` orders the copy's axes. By default the one that vectors run along is last.
        """
        if layout is not None:
            _permutation("the layout", layout)
        if not self._is_bound or (loop is None and not self._known):
            return None
        state = self.state
        staged_at = tuple(pair for pair in state.staged_at if pair[0] != state.selected)
        if loop is not None:
            site = state.loop(loop).id
            if site not in ids(state.outside_sum(state.selected)):
                raise ScheduleError(f"the input is staged at {loop}, which must be outside the sum")
            staged_at += ((state.selected, site),)
        return replace(state, staged_at=staged_at)

    @_graph_step
    def pack_weights(
        self, order: Sequence[str] | None = None, block: tuple[str, int] | None = None
    ) -> None:
        """Stores the weights with their axes in `order`, or else as the final loops read them.

        `block` is an axis and a size: so many steps of that axis then go innermost.
        """
        if order is not None:
            for axis in _several("the order", order):
                _text("an axis", axis)
        if block is not None:
            axis, size = _several("the block", block, 2)
            whole_number("the size of the block", size)
            one_of("the axis of the block", axis, order or ())

    @_graph_step
    def store_sum(self, layout: Sequence[int]) -> None:
        """Orders the axes of the buffer that holds the sum until its epilogue reads it."""
        _permutation("the layout", layout)

    @_graph_step
    def implicit_gemm(
        self,
        block: tuple[int, int],
        slab: int,
        parts: int = 1,
        slides: bool = False,
        precision: str | None = None,
        slices: int = 1,
    ) -> None:
        """On a GPU, rewrites the sum as `sum[m, o] += patches[m, k] * filters[o, k]`.

        Zeros fill `m` and `o` up to whole blocks, and `k` to whole slabs. `parts` splits `k` among
        blocks, and `slices` says how far the loops will split it within one. With `slides`, the
        last tap stays a loop of its own. `precision` rounds the operands for tensor cores.
        """
        for size in (*_several("the block", block, 2), slab, parts, slices):
            whole_number("a size", size)
        one_of("slides", slides, (False, True))
        one_of("the precision", precision, (None, *get_args(Narrow)))

    @_graph_step
    def sum_in_threads(self, window: bool = False, parts: Sequence[int] = ()) -> None:
        """On a GPU, prepares the operands for threads that each read their own terms.

        With `window`, the input is a stage that neighbouring pixels can share. `parts` splits each
        axis of the sum, and a second kernel adds the parts.
        """
        one_of("window", window, (False, True))
        for count in _several("parts", parts):
            whole_number("a count of parts", count, most=LONGEST_AXIS)

    # What follows is no step.

    def in_order(self, loops: Sequence[LoopId]) -> Schedule:
        """Takes `reorder` only if it changes something, which keeps a template's steps few."""
        present = [loop for loop in self.kernel.loops if loop in loops]
        return self if present == list(loops) else self.reorder(*loops)

    def take(self, step: Step) -> Schedule:
        """Takes a step that is given as data."""
        name, *arguments = step
        method: Callable[..., Schedule] = getattr(self, one_of("a step", name, SIGNATURES))
        return method(*arguments)

    def on(self, stage: str) -> Schedule:
        """Makes `stage` the sum whose loops need no prefix."""
        return replace(self, _known=replace(self.state, selected=stage))

    def __repr__(self) -> str:
        """Gives the steps as Python, and the loops that they make as comments."""
        lines = ["(", "    s", *(f"    .{spelled(step)}" for step in self.steps), ")"]
        if state := self._state_if_any():
            lines += [f"# {line}" for line in state.outline()]
        return "\n".join(lines)

    def __reduce__(self) -> tuple[type[Schedule], tuple[Steps]]:
        return Schedule, (self.steps,)

    @property
    def _is_bound(self) -> bool:
        return bool(self._known or self._replay)

    def _state_if_any(self) -> KernelState | None:
        try:
            return self.state
        except ScheduleError:
            return None

    def _after(self, step: Step, changed: KernelState | Kernel | None) -> Schedule:
        steps = (*self.steps, step)
        if step[0] in GRAPH_STEPS and self._replay:
            return Schedule(steps, None, self._replay)  # the layer has to be lowered again
        if isinstance(changed, Kernel):
            changed = self.state.with_kernel(changed)
        return Schedule(steps, changed or self._known, self._replay)

    def _refuse(self, step: Step, reason: str) -> NoReturn:
        state = self._state_if_any()
        if state is None:
            raise ScheduleError(f"{spelled(step)}: {reason}") from None
        in_order = sorted(state.kernel.loops.values(), key=lambda x: x.id.stage != state.selected)
        loops = [
            f"{x.name} ({x.extent}, reducing)" if x.is_reduction else f"{x.name} ({x.extent})"
            for x in map(state.described, in_order)
        ]
        if len(loops) > MOST_LISTED_LOOPS:
            loops[MOST_LISTED_LOOPS:] = ["and more, which printing the schedule shows"]
        message = f"{spelled(step)}: {reason}. The loops are {', '.join(loops)}"
        raise ScheduleError(message) from None

    def _fused(self, name: str | None, loops: Sequence[LoopName]) -> Kernel:
        old = self.state.loops(loops, plain=True)
        usual = "".join(loop.id.name.replace(".", "") for loop in old)
        return nests.fuse(self.kernel, ids(old), self.state.new_loop(old[-1].id, name, usual, old))

    def _even_split(self, outer: LoopName) -> even_splits.EvenSplit:
        loop = self.state.loop(outer).id
        for split in reversed(self.state.splits):
            if split.outer == loop:
                return split
        raise ScheduleError(f"{outer} is not the outer loop of split_evenly")
