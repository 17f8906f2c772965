"""Cuts one spatial axis of a convolution into the tiles of Winograd's algorithm.

A tile has m outputs, and reads m + r - 1 inputs for a kernel of r taps. The algorithm maps those
inputs to as many *points*. With a dilation d, the axis is d interleaved sub-grids, and each of
those is tiled by itself.
"""

from __future__ import annotations

from dataclasses import dataclass

from tinyconv.ir.formula import Axes
from tinyconv.ir.index import Index, IndexLike, Var
from tinyconv.ir.sizes import ceil_div
from tinyconv.passes.algorithms.geometry import Window
from tinyconv.passes.algorithms.toom_cook import Matrices, matrices, whole_matrices


@dataclass(frozen=True)
class TiledAxis:
    """Provides the loop variables and the matrices for one axis."""

    window: Window
    outputs: int  # of one tile
    is_whole: bool  # whether the matrices must be integers, as for a quantised layer

    @property
    def is_tiled(self) -> bool:
        """Tells whether the algorithm applies here. Otherwise the taps stay in the contraction."""
        return self.outputs > 1

    @property
    def name(self) -> str:
        return self.window.position.name

    @property
    def maps(self) -> Matrices:
        derive = whole_matrices if self.is_whole else matrices
        return derive(self.outputs, self.window.tap.extent)

    @property
    def point(self) -> Var:
        """Gives the variable that counts a tile's points."""
        return Var(f"p{self.name}", self.outputs + self.window.tap.extent - 1)

    @property
    def offset(self) -> Var:
        """Gives the variable that counts a tile's outputs."""
        return Var(f"u{self.name}", self.outputs)

    @property
    def tiles(self) -> Axes:
        """Gives the variables that count the tiles, and the sub-grids if there are several."""
        size, dilation = self.window.position.extent, self.window.dilation
        if not self.is_tiled:
            return (self.window.position,)
        tile = Var(self.name, ceil_div(size, dilation * self.outputs))
        return (tile, Var(f"s{self.name}", dilation)) if dilation > 1 else (tile,)

    def position(self, offset: IndexLike) -> Index:
        """Returns the position at `offset` from a tile's start, in the input or the result."""
        tile, *sub_grid = self.tiles
        return self.window.dilation * (self.outputs * tile + offset) + sum(sub_grid)

    @property
    def under_tap(self) -> Index:
        """Gives the position in the padded input that a tap of an output reads."""
        w = self.window
        if self.is_tiled:
            return self.position(self.offset + w.tap)
        return w.stride * w.position + w.dilation * w.tap

    @property
    def in_result(self) -> Var | Index:
        """Gives the position in the result of the output at `offset` in a tile."""
        return self.position(self.offset) if self.is_tiled else self.window.position

    @property
    def padded(self) -> Var:
        """Gives the variable that runs over the input, padded up to whole tiles."""
        return Var(self.name, self.under_tap.bounds[1] + 1)
