"""Convolution and transposed convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tinyconv.errors import UnsupportedError
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import Buffer, Expr, select, widened
from tinyconv.ir.formula import Axes, Formula, spatial_axes, total
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Var, ceil_div, within
from tinyconv.ir.ops.base import Op, equal, require
from tinyconv.ir.ops.movement import PadMode, Pads, check_pad_mode, read_extended
from tinyconv.ir.sizes import larger, smaller
from tinyconv.ir.types import Shape, TensorType

Padding = Pads | tuple[int, ...] | Literal["valid", "same", "same_lower", "full"]
"""A pair for each axis, one amount for both ends of each axis, or a rule."""

CONV_ALGORITHMS = ("direct", "im2col", "across_groups", "winograd")
TRANSPOSED_ALGORITHMS = ("zero_insert", "direct", "gemm_col2im", "subpixel")

# Longer kernels need more interpolation points than float32 has digits for.
LONGEST_WINOGRAD_KERNEL = 7


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """The cells that a dilated kernel reaches across, on each axis."""
    return [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]


def _resolve(padding: Padding, same_totals: Sequence[int], reach: Sequence[int]) -> Pads:
    match padding:
        case "valid":
            return tuple((0, 0) for _ in reach)
        case "full":
            return tuple((span - 1, span - 1) for span in reach)
        case "same":
            return tuple((cells // 2, cells - cells // 2) for cells in same_totals)
        case "same_lower":
            return tuple((cells - cells // 2, cells // 2) for cells in same_totals)
    return tuple(pad if isinstance(pad, tuple) else (pad, pad) for pad in padding)


def _chunk(taps: int) -> int:
    """The length that takes the fewest products, when r taps give 9 - r outputs for eight."""
    return min((3, 4, 5), key=lambda r: ceil_div(taps, r) / (9 - r))


def _check_algorithm(algorithm: str, known: Sequence[str]) -> None:
    require(algorithm in ("auto", *known), f"the algorithm is {algorithm!r}; choose from {known}")


def check_bias(bias: Sequence[Shape], channels: int) -> None:
    for shape in bias:
        require(shape == (channels,), f"the bias has shape {shape}; it must be ({channels},)")


def check_filled(x: Shape) -> None:
    require([size > 0 for size in x[2:]], f"x has shape {x}; only the batch may be empty")


def plus_bias(bias: Sequence[Buffer], channel: Var) -> Expr | None:
    return total(bias[0].dtype) + bias[0][channel] if bias else None


@dataclass(frozen=True, eq=False)
class Product(Op):
    """With `bits`, its operands are whole numbers, and its sums exact and of at most so many bits.

    Integers then add up in int32.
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
class Conv(Product):
    """x is (batch, channels, *size); the weight is (out channels, channels / groups, *kernel)."""

    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    groups: int = 1
    padding_mode: PadMode = "constant"
    algorithm: str = "auto"
    tile: tuple[int, ...] = ()  # for "winograd", a tile's outputs on each axis
    staged_weights: bool = False  # each task prepares those that it reads, as it does its input

    algorithms = CONV_ALGORITHMS
    is_windowed = True

    def pads(self, x: Shape, weight: Shape) -> Pads:
        reach = spans(weight[2:], self.dilation)
        geometry = zip(x[2:], self.stride, reach, strict=True)
        same = [larger(0, (ceil_div(size, s) - 1) * s + span - size) for size, s, span in geometry]
        return _resolve(self.padding, same, reach)

    def dense_taps(self, weight: Shape) -> list[int]:
        """On each axis, the taps that Winograd sees: one phase's, or a chunk of them."""
        counts = (ceil_div(k, s) for s, k in zip(self.stride, weight[2:], strict=True))
        return [n if n <= LONGEST_WINOGRAD_KERNEL else _chunk(n) for n in counts]

    def winograd_axes(self, weight: Shape) -> list[bool]:
        """For each spatial axis, whether Winograd's algorithm applies along it."""
        return [taps > 1 for taps in self.dense_taps(weight)]

    def folds(self, weight: Shape) -> list[int]:
        """On each axis, how many channels those phases and chunks make of one."""
        geometry = zip(weight[2:], self.dense_taps(weight), self.stride, strict=True)
        return [ceil_div(k, taps * s) * s for k, taps, s in geometry]

    def check_winograd(self, weight: Shape) -> None:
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
        pads, reach = self.pads(x, weight), spans(weight[2:], self.dilation)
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
        n, o, *position = axes[0], Var("o", axes[1].extent), *axes[2:]
        c, taps = Var("c", weight.shape[1]), spatial_axes(weight.shape[2:], "k")
        pads = self.pads(x.shape, weight.shape)
        geometry = zip(position, taps, self.stride, self.dilation, pads, strict=True)
        channel = o // (o.extent // self.groups) * c.extent + c
        at = [n + 0, channel, *(s * p + d * k - before for p, k, s, d, (before, _) in geometry)]
        factor = widened(weight[o, c, *taps])
        if self.padding_mode == "constant":
            term = select(within(at, x.shape), widened(x[tuple(at)]) * factor, 0.0)
        else:
            term = widened(read_extended(x, at, self.padding_mode)) * factor
        return Formula((n, o, *position), term, (c, *taps), "add", plus_bias(bias, o))


@frozen
class ConvTranspose(Product):
    """x is (batch, channels, *size); the weight is (channels, out channels / groups, *kernel).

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
    shared_window: bool = False  # for "subpixel", whether like phases are one convolution
    phase_algorithm: str = "direct"  # for "subpixel", that of those convolutions

    algorithms = TRANSPOSED_ALGORITHMS
    is_windowed = True

    def full_size(self, x: Shape, weight: Shape) -> list[int]:
        geometry = zip(x[2:], self.stride, spans(weight[2:], self.dilation), strict=True)
        return [(size - 1) * s + span for size, s, span in geometry]

    def pads(self, x: Shape, weight: Shape) -> Pads:
        full, extra = self.full_size(x, weight), self.output_padding or (0,) * len(self.stride)
        limits = tuple(map(max, self.stride, self.dilation))
        require(
            all(more < limit for more, limit in zip(extra, limits, strict=True)),
            f"output_padding {extra} must be less than the stride or the dilation, {limits}",
        )
        geometry = zip(full, extra, x[2:], self.stride, strict=True)
        same = [size + more - inputs * s for size, more, inputs, s in geometry]
        pads = _resolve(self.padding, same, full)
        # As in ONNX, a result that is shorter than "same" asks for grows at its end.
        pads = tuple((larger(before, 0), after + smaller(before, 0)) for before, after in pads)
        if self.output_size is not None:
            extra = self._output_padding_for(self.output_size, full, pads, extra)
        return tuple((a, b - more) for (a, b), more in zip(pads, extra, strict=True))

    def _output_padding_for(self, size: Shape, full: list[int], pads: Pads, given: Shape) -> Shape:
        least = tuple(cells - sum(pair) for cells, pair in zip(full, pads, strict=True))
        most = tuple(cells + s - 1 for cells, s in zip(least, self.stride, strict=True))
        require(
            [low <= high for low, high in zip(least + size, size + most, strict=True)],
            f"output_size {size} cannot be reached; sizes from {least} to {most} can",
        )
        needed = tuple(want - low for want, low in zip(size, least, strict=True))
        require(
            not any(given) or [c for pair in zip(given, needed, strict=True) for c in equal(*pair)],
            f"output_size {size} needs output_padding {needed}, not {given}; give one of the two",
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
        size = tuple(cells - sum(pair) for cells, pair in zip(full, pads, strict=True))
        require(
            [cells > 0 for cells in size],
            f"padding {pads} crops all of the result {tuple(full)}; pad less",
        )
        return x[0], weight[1] * self.groups, *size

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, weight, *bias = operands
        n, o, *position = axes[0], Var("o", axes[1].extent), *axes[2:]
        c, taps = Var("c", x.shape[1] // self.groups), spatial_axes(weight.shape[2:], "k")
        channel = o // weight.shape[1] * c.extent + c
        pads = self.pads(x.shape, weight.shape)
        at, on_input = [n + 0, channel], []
        for p, k, s, d, pad in zip(position, taps, self.stride, self.dilation, pads, strict=True):
            spread = p + pad[0] - d * k
            at.append(spread // s)
            on_input.append(spread % s < 1)
        product = widened(x[tuple(at)]) * widened(weight[channel, o % weight.shape[1], *taps])
        term = select([*on_input, *within(at, x.shape)], product, 0.0)
        return Formula((n, o, *position), term, (c, *taps), "add", plus_bias(bias, o))
