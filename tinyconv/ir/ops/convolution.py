"""Defines the convolution and the transposed convolution, in any number of spatial axes.

Their formulas are the definitions. `passes/algorithms` rewrites each into the algorithm that its
attributes name.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tinyconv.errors import UnsupportedError
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import Buffer, Expr, select, widened
from tinyconv.ir.formula import Axes, Formula, spatial_axes, total
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Var, index, within
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.movement import PadMode, Pads, check_pad_mode, read_extended
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.sizes import ceil_div, larger, smaller
from tinyconv.ir.types import Shape, TensorType

__all__ = ["Conv", "ConvTranspose"]

Padding = Pads | tuple[int, ...] | Literal["valid", "same", "same_lower", "full"]
"""A pair for each axis, one amount for both ends of each axis, or a rule."""

CONV_ALGORITHMS = ("direct", "im2col", "across_groups", "winograd")
TRANSPOSED_ALGORITHMS = ("zero_insert", "direct", "gemm_col2im", "subpixel")

# Longer kernels need more interpolation points than float32 has digits for.
LONGEST_WINOGRAD_KERNEL = 7


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """Returns how many elements a dilated kernel reaches across, on each axis."""
    return [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]


def _padding_pairs(padding: Padding, same_totals: Sequence[int], reach: Sequence[int]) -> Pads:
    """Returns (before, after) for each axis. The rule "same" pads by `same_totals` in all."""
    match padding:
        case "valid":
            return tuple((0, 0) for _ in reach)
        case "full":
            return tuple((span - 1, span - 1) for span in reach)
        case "same":
            return tuple((amount // 2, amount - amount // 2) for amount in same_totals)
        case "same_lower":
            return tuple((amount - amount // 2, amount // 2) for amount in same_totals)
    return tuple(pad if isinstance(pad, tuple) else (pad, pad) for pad in padding)


def _chunk_length(taps: int) -> int:
    """Returns the length of the chunks into which Winograd's algorithm cuts a long kernel.

    A tile has eight products, from which a chunk of r taps gives 9 - r outputs. The best length
    takes the fewest products for each output.
    """
    return min((3, 4, 5), key=lambda r: ceil_div(taps, r) / (9 - r))


def _check_algorithm(algorithm: str, known: Sequence[str]) -> None:
    require(algorithm in ("auto", *known), f"the algorithm is {algorithm!r}; choose from {known}")


def check_bias(bias: Sequence[Shape], channels: int) -> None:
    """Checks the shape of the optional bias, which comes as a list of one shape or none."""
    for shape in bias:
        require(shape == (channels,), f"the bias has shape {shape}; it must be ({channels},)")


def check_filled(x: Shape) -> None:
    """Requires that no spatial axis is empty."""
    require([size > 0 for size in x[2:]], f"x has shape {x}; only the batch may be empty")


def plus_bias(bias: Sequence[Buffer], channel: Var) -> Expr | None:
    """Returns the `finish` of a formula that adds the optional bias to its sum."""
    return total(bias[0].dtype) + bias[0][channel] if bias else None


@dataclass(frozen=True, eq=False)
class WeightedSum(Op):
    """The base class of convolutions and `Linear`: a sum of inputs times weights, plus a bias.

    `bits` marks a quantised layer. Its operands are whole numbers, and no sum has more bits than
    that, so the sums are exact. Integer operands add up in int32.
    """

    bits: int | None = field(default=None, kw_only=True)

    roles = ("x", "weight", "bias")
    is_product = True
    has_weights = True

    def infer(self, *types: TensorType) -> TensorType:
        if not self.bits or types[0].dtype in FLOATS:
            return super().infer(*types)
        return TensorType.plain(self.shape(*(operand.shape for operand in types)), "int32")


@frozen
class Conv(WeightedSum):
    """A convolution, which as in torch does not flip its kernel.

    x is (batch, channels, *size), and the weight is (out channels, channels / groups, *kernel).
    """

    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    groups: int = 1
    padding_mode: PadMode = "constant"
    algorithm: str = "auto"
    tile: tuple[int, ...] = ()  # for "winograd", the outputs of one tile on each axis
    staged_weights: bool = False  # each task packs the weights that it reads, in scratch

    algorithms = CONV_ALGORITHMS
    is_windowed = True

    def pads(self, x: Shape, weight: Shape) -> Pads:
        """Returns the padding as (before, after) for each spatial axis."""
        reach = spans(weight[2:], self.dilation)
        geometry = zip(x[2:], self.stride, reach, strict=True)
        same = [larger(0, (ceil_div(size, s) - 1) * s + span - size) for size, s, span in geometry]
        return _padding_pairs(self.padding, same, reach)

    def dense_taps(self, weight: Shape) -> list[int]:
        """Returns the kernel's length on each axis, as Winograd's algorithm sees it.

        A strided kernel is split into `stride` dense phases, and a long one into chunks.
        `passes/algorithms/phases.py` does that.
        """
        counts = (ceil_div(k, s) for s, k in zip(self.stride, weight[2:], strict=True))
        return [n if n <= LONGEST_WINOGRAD_KERNEL else _chunk_length(n) for n in counts]

    def winograd_axes(self, weight: Shape) -> list[bool]:
        """Tells for each spatial axis whether Winograd's algorithm applies along it."""
        return [taps > 1 for taps in self.dense_taps(weight)]

    def folds(self, weight: Shape) -> list[int]:
        """Returns for each axis how many times its phases and chunks multiply the channels."""
        geometry = zip(weight[2:], self.dense_taps(weight), self.stride, strict=True)
        return [ceil_div(k, taps * s) * s for k, taps, s in geometry]

    def check_winograd(self, weight: Shape) -> None:
        """Raises UnsupportedError if Winograd's algorithm applies along no axis."""
        if not any(self.winograd_axes(weight)):
            raise UnsupportedError(
                "'winograd' needs an axis on which the kernel is longer than the stride, "
                f"but the stride is {self.stride} and the kernel {weight[2:]}; use 'direct'"
            )

    def shape(self, *shapes: Shape) -> Shape:
        x, weight, *bias = shapes
        _check_algorithm(self.algorithm, CONV_ALGORITHMS)
        require(
            weight[0] % self.groups == 0,
            f"the weight's {weight[0]} output channels do not divide into {self.groups} groups",
        )
        require(
            x[1] == weight[1] * self.groups,
            f"x has {x[1]} channels, but a weight of shape {weight} with groups={self.groups} "
            f"needs {weight[1] * self.groups}",
        )
        check_bias(bias, weight[0])
        check_filled(x)
        pads = self.pads(x, weight)
        reach = spans(weight[2:], self.dilation)
        check_pad_mode(self.padding_mode, x[2:], pads)
        padded = [size + sum(pair) for size, pair in zip(x[2:], pads, strict=True)]
        require(
            [span <= size for span, size in zip(reach, padded, strict=True)],
            f"the dilated kernel {tuple(reach)} is larger than the padded input {tuple(padded)}; "
            "pad more or use a smaller kernel",
        )
        geometry = zip(padded, reach, self.stride, strict=True)
        return x[0], weight[0], *((size - span) // s + 1 for size, span, s in geometry)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, weight, *bias = operands
        n, channels, *position = axes
        o = Var("o", channels.extent)
        c, taps = Var("c", weight.shape[1]), spatial_axes(weight.shape[2:], "k")
        pads = self.pads(x.shape, weight.shape)
        geometry = zip(position, taps, self.stride, self.dilation, pads, strict=True)
        channel = o // (o.extent // self.groups) * c.extent + c
        at = [index(n), channel, *(s * p + d * k - before for p, k, s, d, (before, _) in geometry)]
        factor = widened(weight[o, c, *taps])
        if self.padding_mode == "constant":
            term = select(within(at, x.shape), widened(x[tuple(at)]) * factor, 0.0)
        else:
            term = widened(read_extended(x, at, self.padding_mode)) * factor
        return Formula((n, o, *position), term, (c, *taps), "add", plus_bias(bias, o))


@frozen
class ConvTranspose(WeightedSum):
    """A transposed convolution.

    x is (batch, channels, *size), and the weight is (channels, out channels / groups, *kernel).
    Padding crops the full result. In canonical form it is a pair for each axis that includes
    `output_padding`, so an amount can be negative, which extends the result.
    """

    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...] | None = None
    output_size: tuple[int, ...] | None = None
    groups: int = 1
    algorithm: str = "auto"
    shared_window: bool = False  # for "subpixel": phases with as many taps share a convolution
    phase_algorithm: str = "direct"  # for "subpixel": the algorithm of the phases' convolutions

    algorithms = TRANSPOSED_ALGORITHMS
    is_windowed = True

    def full_size(self, x: Shape, weight: Shape) -> list[int]:
        """Returns the result's spatial sizes before any cropping."""
        geometry = zip(x[2:], self.stride, spans(weight[2:], self.dilation), strict=True)
        return [(size - 1) * s + span for size, s, span in geometry]

    def pads(self, x: Shape, weight: Shape) -> Pads:
        """Returns the crops as (before, after) for each spatial axis, less the output padding."""
        full, extra = self.full_size(x, weight), self.output_padding or (0,) * len(self.stride)
        limits = tuple(map(max, self.stride, self.dilation))
        require(
            all(more < limit for more, limit in zip(extra, limits, strict=True)),
            f"output_padding {extra} must be less than the stride or the dilation, {limits}",
        )
        # "same" crops the result to `stride` times the input's size.
        geometry = zip(full, extra, x[2:], self.stride, strict=True)
        same = [size + more - inputs * s for size, more, inputs, s in geometry]
        pads = _padding_pairs(self.padding, same, full)
        # As in ONNX, a result that is shorter than "same" asks for grows at its end.
        pads = tuple((larger(before, 0), after + smaller(before, 0)) for before, after in pads)
        if self.output_size is not None:
            extra = self._output_padding_for(self.output_size, full, pads, extra)
        return tuple((a, b - more) for (a, b), more in zip(pads, extra, strict=True))

    def _output_padding_for(self, size: Shape, full: list[int], pads: Pads, stated: Shape) -> Shape:
        """Returns the output padding that gives `size`. It must be the one `stated`, if any is."""
        least = tuple(length - sum(pair) for length, pair in zip(full, pads, strict=True))
        most = tuple(length + s - 1 for length, s in zip(least, self.stride, strict=True))
        require(
            [low <= high for low, high in zip(least + size, size + most, strict=True)],
            f"output_size {size} cannot be reached; sizes from {least} to {most} can",
        )
        needed = tuple(length - low for length, low in zip(size, least, strict=True))
        if any(stated):
            require(
                all_equal(stated, needed),
                f"output_size {size} needs output_padding {needed}, not {stated}; "
                "give one of the two",
            )
        return needed

    def shape(self, *shapes: Shape) -> Shape:
        x, weight, *bias = shapes
        _check_algorithm(self.algorithm, TRANSPOSED_ALGORITHMS)
        require(
            x[1] == weight[0],
            f"x has {x[1]} channels, but a weight of shape {weight} needs {weight[0]}; "
            "a transposed weight is (in channels, out channels / groups, *kernel)",
        )
        require(x[1] % self.groups == 0, f"{x[1]} channels do not divide into {self.groups} groups")
        check_bias(bias, weight[1] * self.groups)
        check_filled(x)
        full, pads = self.full_size(x, weight), self.pads(x, weight)
        sizes = tuple(size - sum(pair) for size, pair in zip(full, pads, strict=True))
        require(
            [size > 0 for size in sizes],
            f"padding {pads} crops all of the result {tuple(full)}; pad less",
        )
        return x[0], weight[1] * self.groups, *sizes

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, weight, *bias = operands
        n, channels, *position = axes
        o = Var("o", channels.extent)
        c, taps = Var("c", x.shape[1] // self.groups), spatial_axes(weight.shape[2:], "k")
        channel = o // weight.shape[1] * c.extent + c
        pads = self.pads(x.shape, weight.shape)
        at = [index(n), channel]
        on_input = []  # Only every s-th position of the spread input holds an element.
        for p, k, s, d, pad in zip(position, taps, self.stride, self.dilation, pads, strict=True):
            spread = p + pad[0] - d * k
            at.append(spread // s)
            on_input.append(spread % s < 1)
        product = widened(x[tuple(at)]) * widened(weight[channel, o % weight.shape[1], *taps])
        term = select([*on_input, *within(at, x.shape)], product, 0.0)
        return Formula((n, o, *position), term, (c, *taps), "add", plus_bias(bias, o))
