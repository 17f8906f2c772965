"""The axes of a convolution, and the steps with which every algorithm ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tinyconv.ir import ops
from tinyconv.ir.expr import Load
from tinyconv.ir.formula import Axes, Formula, spatial_axes, tensor_axes
from tinyconv.ir.graph import Node
from tinyconv.ir.index import Guard, Index, IndexLike, Var, index, within
from tinyconv.passes.graph.rewriter import Rewriter


@dataclass(frozen=True)
class Window:
    """One spatial axis. `before` is the padding at its start, or the crop if transposed."""

    position: Var  # in the result
    tap: Var
    size: int  # of the input
    stride: int
    dilation: int
    before: int


class Geometry:
    """A convolution, a transposed one or a weight gradient, with canonical padding.

    `n` counts samples, `g` groups, and `o` and `c` the output and input channels of one group.
    """

    def __init__(self, rewriter: Rewriter, node: Node, op: ops.Conv | ops.ConvTranspose) -> None:
        self.rewriter, self.dtype, self.bits = rewriter, node.type.dtype, op.bits
        self.x, self.weight, *self.bias = rewriter.operands(node)
        x, weight, self.shape = self.x.type.shape, self.weight.type.shape, node.type.shape
        if isinstance(node.op, ops.WeightGradient):  # its second operand is shaped like a result
            weight, self.shape = self.shape, weight
        self.weight_shape = weight
        self.n, self.g = Var("n", x[0]), Var("g", op.groups)
        self.o, self.c = Var("o", self.shape[1] // op.groups), Var("c", x[1] // op.groups)
        self.positions, self.taps = spatial_axes(self.shape[2:]), spatial_axes(weight[2:], "k")
        befores = [before for before, _ in op.pads(x, weight)]
        self.windows = list(
            map(Window, self.positions, self.taps, x[2:], op.stride, op.dilation, befores)
        )

    @property
    def leading(self) -> Axes:
        """The sample, and the group where there are several."""
        return (self.n, self.g) if self.g.extent > 1 else (self.n,)

    @property
    def input_channel(self) -> Index:
        return self.g * self.c.extent + self.c

    @property
    def output_channel(self) -> Index:
        return self.g * self.o.extent + self.o

    def element(self, cells: Sequence[Var | Index]) -> Load:
        """Of the input, at cells that count from the start of the padding. It may lie outside."""
        at = (cell - w.before for cell, w in zip(cells, self.windows, strict=True))
        return self.rewriter.read(self.x, "x")[self.n, self.input_channel, *at]

    def under_tap(self) -> tuple[Guard, Load]:
        """Where a tap meets the input and not its padding, and the element there."""
        element = self.element([w.stride * w.position + w.dilation * w.tap for w in self.windows])
        return within(element.indices, element.buffer.shape), element

    def staged_weight(self) -> Load:
        """From a copy that each task makes, with its output channels side by side."""
        weight = self.rewriter.read(self.weight, "weight")[self.output_channel, self.c, *self.taps]
        axes = (self.g, self.c, *self.taps, self.o)
        copy = self.rewriter.compute("packed", Formula(axes, weight), staged=True)
        return self.rewriter.read(copy, "weight")[axes]

    def place(self, values: Node, axes: Axes, positions: Sequence[IndexLike]) -> Node:
        """The result, given `values` on `axes` and the position at which each belongs."""
        at = tuple(map(index, (self.n, self.output_channel, *positions)))
        if (at, values.type.shape) != (tuple(map(index, axes)), self.shape):
            values = self.rewriter.add(
                ops.InsertSlices(self.shape, (ops.SliceMap(axes, at),)), values
            )
        return self.add_bias(values)

    def add_bias(self, values: Node) -> Node:
        if not self.bias:
            return values
        read, axes = self.rewriter.read, tensor_axes(self.shape)
        biased = read(values, "x")[axes] + read(self.bias[0], "bias")[axes[1]]
        return self.rewriter.compute("bias", Formula(axes, biased))
