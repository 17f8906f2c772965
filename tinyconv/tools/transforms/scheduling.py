"""`Program.schedule`: the planner's tiling of a direct sum, as steps that a user could write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from tinyconv.compiler.choices import lowered
from tinyconv.compiler.core import Compiled
from tinyconv.compiler.user_passes import with_algorithms
from tinyconv.errors import ScheduleError
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.graph import Network
from tinyconv.ir.schedules import Schedule
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import BlockTiling, Steps, Tiling
from tinyconv.passes.choice import Convolution
from tinyconv.passes.gpu.plan import MOST_THREADS
from tinyconv.passes.graph.schedules import schedule_of, sum_of
from tinyconv.passes.steering import decided
from tinyconv.tools.display.listings import refuse_name

MOST_OWN = 8  # results of a GPU's thread on each side


class _Writer:
    """Takes only the steps that change something. "" stands for no loop."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def split(self, loop: str, factor: int) -> tuple[str, str]:
        """The outer loop and the inner one."""
        names = [own.name for own in self.schedule.loops]
        if not loop or factor == 1:
            return loop, ""
        if factor >= self.schedule.loops[names.index(loop)].extent:
            return "", loop
        self.schedule = self.schedule.split(loop, factor)
        return loop, self.schedule.loops[names.index(loop) + 1].name

    def fuse(self, loops: Sequence[str]) -> str:
        if len(loops := list(filter(None, loops))) < 2:
            return "".join(loops)
        kept = {own.name for own in self.schedule.loops}.difference(loops)
        self.schedule = self.schedule.fuse(*loops)
        return next(own.name for own in self.schedule.loops if own.name not in kept)

    def take(self, step: str, *loops: str) -> None:
        if loops := tuple(filter(None, loops)):
            self.schedule = getattr(self.schedule, step)(*loops)

    def order(self, first: Sequence[str], last: Sequence[str]) -> None:
        others = (own.name for own in self.schedule.loops if own.name not in (*first, *last))
        self.take("reorder", *first, *others, *last)


def _for_cpu(writer: _Writer, tiling: Tiling) -> None:
    tile, tasks, inner = tiling.tile, list[str](), dict[str | None, str]({None: ""})
    for axis, size in tiling.task:
        task, inner[axis] = writer.split(axis, size)
        tasks.append(task)
    pixel = writer.fuse([inner.get(axis, axis) for axis in tile.pixel_axes])
    across, pixels = writer.split(pixel, tile.pixels)
    blocks, channels = writer.split(inner.get(tile.channel_axis, ""), tile.channels)
    rows, width = (pixels, channels) if tile.across_channels else (channels, pixels)
    vectors, lanes = writer.split(width, tile.lanes)
    lines = [inner.get(axis, axis) for axis in tiling.pixel_axes if axis not in tile.pixel_axes]
    sweep = [blocks, *lines, across] if tiling.channel_outer else [*lines, across, blocks]
    held = [rows, vectors] if tile.shape[0] >= tile.shape[1] else [vectors, rows]
    writer.order(tasks, [*sweep, *tiling.over, *held, lanes])
    writer.take("parallelize", *tasks)
    writer.take("unroll", *held)
    writer.take("vectorize", lanes)
    if tiling.staged:
        writer.schedule = writer.schedule.stage_input(*list(filter(None, tasks))[-1:])


def _for_gpu(writer: _Writer, parts: Contraction, tiling: object) -> None:
    sides = [(parts.formula.axes, MOST_THREADS, 1)]
    if isinstance(tiling, BlockTiling):
        own = (min(size, MOST_OWN) for size in tiling.own)
        sides = list(zip((parts.pixels, parts.channels), tiling.block, own, strict=True))
    blocks = [axis.name for axis in parts.groups if len(sides) > 1]
    threads, held = list[str](), list[str]()
    for axes, block, own_size in sides:
        outer, inner = writer.split(writer.fuse([axis.name for axis in axes]), block)
        for loops, loop in zip(
            (blocks, threads, held), (outer, *writer.split(inner, own_size)), strict=True
        ):
            loops.append(loop)
    writer.order([*blocks, *threads], held)
    for step, loops in (("parallelize", blocks), ("threads", threads), ("unroll", held)):
        writer.take(step, *loops)


def planned_schedule(program: Compiled, layer: str) -> Schedule:
    if layer not in program.graph.kinds:
        refuse_name("layer", layer, program.graph.kinds)
    network = cast(Network, program.ir(("graph", *program.user_passes)[-1]))
    if any(node.layer == layer and isinstance(node.op, Convolution) for node in network.nodes):
        network = with_algorithms(network, {layer: "direct"})
    on_cpu = isinstance(program.target, Cpu)
    if (steps := decided(program.options.decisions, "steps").get(layer)) is not None:
        sums = lowered(network, program.setting)
        return schedule_of(sums.formula(sum_of(sums, layer)), Steps(steps))
    network = lowered(network, program.setting, "fuse_bands" if on_cpu else "lower_reductions")
    try:
        node = sum_of(network, layer)
    except ScheduleError as error:
        raise ScheduleError(f"{layer!r}: {error}") from None
    parts = Contraction(network.formula(node))
    writer = _Writer(schedule_of(parts.formula))
    if isinstance(node.tiling, Tiling):
        _for_cpu(writer, node.tiling)
    elif not on_cpu:
        _for_gpu(writer, parts, node.tiling)
    return writer.schedule.pack_weights() if parts.weight else writer.schedule
