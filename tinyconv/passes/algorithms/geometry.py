"""Names the axes of a convolution, and builds the reads and writes that every algorithm needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinyconv.ir import ops
from tinyconv.ir.expr import Load
from tinyconv.ir.formula import Axes, Formula, spatial_axes, tensor_axes
from tinyconv.ir.graph import Node
from tinyconv.ir.index import Guard, Index, IndexLike, Var, index, within
from tinyconv.ir.sizes import as_plain_int
from tinyconv.passes.graph.rewriter import Rewriter


@dataclass(frozen=True)
class Window:
    """One spatial axis. `before` is the padding at its start, or the crop if transposed."""

    position: Var  # in the result
    tap: Var  # in the kernel
    size: int  # of the input
    stride: int
    dilation: int
    before: int


class StagedWeight(NamedTuple):
    """Holds the copy of the weights that each task packs, and where it has the present weight."""

    copy: Node
    at: tuple[Index, ...]


class Geometry:
    """Holds the axes of a convolution, a transposed one or a weight gradient.

    `n` counts samples, `g` groups, and `o` and `c` the output and input channels of one group.
    `positions` run over the result's spatial axes, and `taps` over the kernel's. `shape` is that of
    the convolution's result. The padding must be canonical.
    """

    def __init__(self, rewriter: Rewriter, node: Node, op: ops.Conv | ops.ConvTranspose) -> None:
        self.rewriter = rewriter
        self.dtype = node.type.dtype
        self.bits = op.bits
        self.x, self.weight, *self.bias = rewriter.operands(node)
        if isinstance(node.op, ops.WeightGradient):
            # Its second operand is shaped like a result, and its result like a weight.
            self.shape, self.weight_shape = self.weight.type.shape, node.type.shape
        else:
            self.shape, self.weight_shape = node.type.shape, self.weight.type.shape

        x = self.x.type.shape
        self.n = Var("n", x[0])
        self.g = Var("g", op.groups)
        self.o = Var("o", self.shape[1] // op.groups)
        self.c = Var("c", x[1] // op.groups)
        self.positions = spatial_axes(self.shape[2:])
        self.taps = spatial_axes(self.weight_shape[2:], "k")
        befores = [before for before, _ in op.pads(x, self.weight_shape)]
        self.windows = list(
            map(Window, self.positions, self.taps, x[2:], op.stride, op.dilation, befores)
        )

    @property
    def leading(self) -> Axes:
        """Gives the outermost axes: the sample, and the group if there are several."""
        return (self.n, self.g) if self.g.extent > 1 else (self.n,)

    @property
    def input_channel(self) -> Index:
        return self.g * self.c.extent + self.c

    @property
    def output_channel(self) -> Index:
        return self.g * self.o.extent + self.o

    def element(self, positions: Sequence[Var | Index]) -> Load:
        """Reads the input at positions that count from the start of the padding.

        The element may lie outside the input, so the caller must guard the read.
        """
        at = (position - w.before for position, w in zip(positions, self.windows, strict=True))
        return self.rewriter.read(self.x, "x")[self.n, self.input_channel, *at]

    def under_tap(self) -> tuple[Guard, Load]:
        """Returns the condition that a tap meets no padding, and the element that it meets."""
        element = self.element([w.stride * w.position + w.dilation * w.tap for w in self.windows])
        return within(element.indices, element.buffer.shape), element

    def at_its_source(self, weight: Node, at: Sequence[IndexLike]) -> Load:
        """Reads a weight through the views before it, so that no call has to store those."""
        while len(weight.inputs) == 1 and weight.op.has_formula:
            (source,) = self.rewriter.operands(weight)
            view = weight.op.formula_for(source.type)
            if view.combine or not isinstance(view.value, Load):
                break
            weight = source
            at = view.value.at(dict(zip(view.axes, at, strict=True))).indices
        return self.rewriter.read(weight, "weight")[*at]

    def staged_weight(self) -> StagedWeight:
        """Adds a copy of the weights that each task packs, with its outputs side by side.

        Taps that a view has flipped keep the order of their source, so that the copy can transpose
        whole vectors. A sum then runs through them backwards.
        """
        at = (self.output_channel, self.c, *self.taps)
        offset = self.at_its_source(self.weight, at).offset
        flipped = (tap for tap in self.taps if as_plain_int(offset.stride(tap) or 0) < 0)
        backwards = {tap: tap.extent - 1 - tap for tap in flipped}
        weight = self.rewriter.read(self.weight, "weight")[at].at(backwards)
        axes = (self.g, self.c, *self.taps, self.o)
        copy = self.rewriter.compute("packed", Formula(axes, weight), staged=True)
        return StagedWeight(copy, tuple(index(backwards.get(axis, axis)) for axis in axes))

    def place(self, values: Node, axes: Axes, positions: Sequence[IndexLike]) -> Node:
        """Finishes the layer: puts `values`, on `axes`, at `positions` and adds the bias."""
        at = tuple(map(index, (self.n, self.output_channel, *positions)))
        is_in_place = at == tuple(map(index, axes)) and values.type.shape == self.shape
        if not is_in_place:
            insert = ops.InsertSlices(self.shape, (ops.SliceMap(axes, at),))
            values = self.rewriter.add(insert, values)
        return self.add_bias(values)

    def add_bias(self, values: Node) -> Node:
        """Adds the layer's bias, if it has one, to values of the result's shape."""
        if not self.bias:
            return values
        read = self.rewriter.read
        axes = tensor_axes(self.shape)
        biased = read(values, "x")[axes] + read(self.bias[0], "bias")[axes[1]]
        return self.rewriter.compute("bias", Formula(axes, biased))
