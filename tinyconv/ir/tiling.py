"""The planner's choice for one reduction. `tile` only applies it."""

from tinyconv.ir.dtypes import DotProduct, Narrow
from tinyconv.ir.frozen import frozen
from tinyconv.ir.target import WARP


@frozen
class Tile:
    """The accumulators that stay in registers: some pixels by some channels."""

    pixel_axes: tuple[str, ...]  # collapsed into one, so that a tile can wrap round a row
    pixels: int
    channel_axis: str | None
    channels: int
    across_channels: bool  # whether a vector's lanes are channels, rather than pixels
    lanes: int
    dot: DotProduct | None = None  # takes the last axis of the sum in one step

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, and vectors in a row."""
        rows, width = (self.pixels, self.channels)[:: 1 if self.across_channels else -1]
        return rows, -(-width // self.lanes)

    @property
    def vector_axis(self) -> str | None:
        """The axis on which neighbouring lanes differ."""
        return self.channel_axis if self.across_channels else next(reversed(self.pixel_axes), None)

    def __str__(self) -> str:
        sides = [(self.pixels, "*".join(self.pixel_axes)), (self.channels, self.channel_axis)]
        rows, width = sides[:: 1 if self.across_channels else -1]
        text = " by ".join(f"{count} of {axis}" for count, axis in (rows, width) if axis)
        by = f" of {self.dot.name}" if self.dot else ""
        return f"tile({text or 'one sum'}, {self.lanes} lanes{by})"


@frozen
class Tiling:
    """How a reduction is cut into parallel tasks and register tiles. Strings name its axes."""

    task: tuple[tuple[str, int], ...]  # one task's extent on each axis, outermost first
    tile: Tile
    pixel_axes: tuple[str, ...]  # all the axes along which weights are reused
    channel_outer: bool  # a task sweeps its pixels for each block of channels, or the reverse
    over: tuple[str, ...]  # the reduction's own axes, outermost first
    depth: int | None  # terms between visits to a scratch total; None finishes in registers
    staged: bool  # each task first copies, pads and reorders the input that it reads

    def __str__(self) -> str:
        task = ", ".join(f"{axis}={size}" for axis, size in self.task)
        order = "channels outer" if self.channel_outer else "pixels outer"
        extras = [f"depth {self.depth}"] * bool(self.depth) + ["staged"] * self.staged
        return ", ".join([f"task({task})", str(self.tile), order, *extras])


@frozen
class BlockTiling:
    """On a GPU, a matrix product whose operands pass through shared memory, slab by slab."""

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
        text = "block({} by {}), {}({} by {})".format(*self.block, owner, *self.own)
        text += f", {self.stages} slabs of {self.slab}" + ", sliding" * self.slides
        counts = {"slices": self.slices, "parts": self.parts}
        return text + "".join(f", {n} {name}" for name, n in counts.items() if n > 1)


@frozen
class ThreadTiling:
    """On a GPU, a reduction in which each thread reads the terms of its own few results."""

    pixels: int = 1  # neighbours on the last axis; several share a window kept in registers
    parts: tuple[int, ...] = ()  # on each axis of the sum, if it is split

    def __str__(self) -> str:
        return (
            f"thread({self.pixels} pixel{'s' * (self.pixels > 1)})"
            + f", parts {self.parts}" * bool(self.parts)
        )


@frozen
class RowTiling:
    """A reduction whose kernel finishes a few rows at a time, with all that follows from them."""

    rows: int
    terms: int
    task: tuple[tuple[str, int], ...] = ()  # if it ends a chain of bands, as for a `Tiling`

    def __str__(self) -> str:
        task = ", ".join(f"{axis}={size}" for axis, size in self.task)
        return f"task({task}), " * bool(task) + f"rows({self.rows} of {self.terms})"


Step = tuple[str | int, ...]  # a method of `Schedule`, and its arguments


@frozen
class Steps:
    """A schedule of the user's own."""

    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return ", ".join(f"{name}({' '.join(map(str, rest))})" for name, *rest in self.steps)


AnyTiling = Tiling | BlockTiling | ThreadTiling | RowTiling | Steps
