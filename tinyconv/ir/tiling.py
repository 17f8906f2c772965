"""Tilings: the points of the planners' search spaces, which the cost models price.

A tiling is a few sizes and switches. The templates in `passes/cpu` and `passes/gpu` turn the chosen
one into the steps of a schedule. Stored `Choices` name a tiling by its `str`, so that must not
change.
"""

from tinyconv.ir.dtypes import DotProduct, Narrow
from tinyconv.ir.frozen import frozen
from tinyconv.ir.schedules import WrittenSchedule
from tinyconv.ir.target import WARP

Task = tuple[tuple[str, int], ...]  # one task's extent on each axis, outermost first


def _format_task(task: Task) -> str:
    return f"task({', '.join(f'{axis}={size}' for axis, size in task)})"


@frozen
class Tile:
    """Describes the accumulators that stay in registers: some pixels by some channels.

    One of those two sides runs along the lanes of the vectors, and the other gives the rows.
    """

    pixel_axes: tuple[str, ...]  # fused into one, so that a tile can wrap round a row of the image
    pixels: int
    channel_axis: str | None
    channels: int
    across_channels: bool  # whether a vector's lanes are channels, rather than pixels
    lanes: int
    dot: DotProduct | None = None  # takes the last axis of the sum in one step

    @property
    def shape(self) -> tuple[int, int]:
        """Returns the number of rows, and of vectors in a row."""
        if self.across_channels:
            return self.pixels, -(-self.channels // self.lanes)
        return self.channels, -(-self.pixels // self.lanes)

    @property
    def vector_axis(self) -> str | None:
        """Names the axis on which neighbouring lanes differ."""
        if self.across_channels:
            return self.channel_axis
        return self.pixel_axes[-1] if self.pixel_axes else None

    def __str__(self) -> str:
        sides = [(self.pixels, "*".join(self.pixel_axes)), (self.channels, self.channel_axis)]
        if not self.across_channels:
            sides.reverse()
        text = " by ".join(f"{count} of {axis}" for count, axis in sides if axis)
        instruction = f" of {self.dot.name}" if self.dot else ""
        return f"tile({text or 'one sum'}, {self.lanes} lanes{instruction})"


@frozen
class Tiling:
    """Says how a CPU cuts a sum into parallel tasks and register tiles. Strings name its axes."""

    task: Task
    tile: Tile
    pixel_axes: tuple[str, ...]  # all the axes along which weights are reused
    channel_outer: bool  # a task sweeps its pixels for each block of channels, or the reverse
    over: tuple[str, ...]  # the sum's own axes, outermost first
    depth: int | None  # terms between additions to a total in scratch; None finishes in registers
    staged: bool  # each task first copies, pads and reorders the input that it reads

    def __str__(self) -> str:
        parts = [_format_task(self.task), str(self.tile)]
        parts.append("channels outer" if self.channel_outer else "pixels outer")
        if self.depth:
            parts.append(f"depth {self.depth}")
        if self.staged:
            parts.append("staged")
        return ", ".join(parts)


@frozen
class BlockTiling:
    """Describes a GPU's matrix product, whose operands pass through shared memory slab by slab."""

    block: tuple[int, int]  # pixels and channels
    own: tuple[int, int]  # likewise, of one thread or, on tensor cores, of one warp
    slab: int  # terms
    parts: int = 1  # into which the sum is split among blocks; a second kernel adds them
    slices: int = 1  # into which each slab is split within a block
    stages: int = 2  # slabs in shared memory at once
    slides: bool = False  # a slab of pixels is copied once for all the taps on the last axis
    precision: Narrow | None = None  # of the operands, on tensor cores

    @property
    def threads(self) -> int:
        owners = self.slices * self.block[0] * self.block[1] // (self.own[0] * self.own[1])
        return owners * (WARP if self.precision else 1)

    def __str__(self) -> str:
        owner = f"{self.precision} warp" if self.precision else "thread"
        parts = [
            f"block({self.block[0]} by {self.block[1]})",
            f"{owner}({self.own[0]} by {self.own[1]})",
            f"{self.stages} slabs of {self.slab}",
        ]
        if self.slides:
            parts.append("sliding")
        if self.slices > 1:
            parts.append(f"{self.slices} slices")
        if self.parts > 1:
            parts.append(f"{self.parts} parts")
        return ", ".join(parts)


@frozen
class ThreadTiling:
    """Describes a GPU's reduction in which each thread reads the terms of its own few results."""

    pixels: int = 1  # neighbours on the last axis; several share a window kept in registers
    parts: tuple[int, ...] = ()  # on each axis of the sum, if it is split

    def __str__(self) -> str:
        text = f"thread({self.pixels} {'pixels' if self.pixels > 1 else 'pixel'})"
        return f"{text}, parts {self.parts}" if self.parts else text


@frozen
class RowTiling:
    """Marks a fused reduction, whose kernel finishes a few rows at a time, as a softmax does."""

    rows: int
    terms: int
    task: Task = ()  # only where it ends a chain of fused tiles

    def __str__(self) -> str:
        text = f"rows({self.rows} of {self.terms})"
        return f"{_format_task(self.task)}, {text}" if self.task else text


AnyTiling = Tiling | BlockTiling | ThreadTiling | RowTiling | WrittenSchedule
