"""Lays out the report's roofline plot: each kernel's rate against its arithmetic intensity.

Both axes are logarithmic. A level roof is a peak rate of arithmetic, and a sloping one is a peak
bandwidth. They meet at the ridge, the least intensity at which a kernel can be compute-bound.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinyconv.tools.analysis.kernels import KernelProfile
from tinyconv.tools.analysis.profiling import Profile
from tinyconv.tools.display.formatting import scaled
from tinyconv.tools.report.figures import PLOT_HEIGHT, PLOT_WIDTH, Pixel, Tick

GIGA = 1e9
ROOM_BELOW, ROOM_ABOVE = 1.5, 1.3  # the least factors between the data and the ends of an axis
MOST_LABELS = 6
LABEL_WIDTH = 230
LABEL_HEIGHT = 16
LABEL_DROP = 28  # the least distance from a dot down to its label


class LevelRoof(NamedTuple):
    start: Pixel  # It runs from here to the right edge.
    label: str


class SlopingRoof(NamedTuple):
    start: Pixel
    end: Pixel
    label: str


class KernelDot(NamedTuple):
    place: Pixel
    kernel: KernelProfile


class DotLabel(NamedTuple):
    """A kernel's name, which hangs from its dot at (x, y) down to the height `line`."""

    x: float
    y: float
    line: float
    name: str


@dataclass(frozen=True)
class RooflineFigure:
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    peaks: Sequence[LevelRoof]
    slopes: Sequence[SlopingRoof]
    angle: float  # of every sloping roof, in degrees
    dots: Sequence[KernelDot]
    labels: Sequence[DotLabel]


def roofline(profile: Profile) -> RooflineFigure | None:
    """Lays out the kernels that have multiply-adds, or returns None if there are none."""
    kernels = [kernel for kernel in profile.kernels if kernel.gflops]
    if not kernels:
        return None
    roofs = profile.roofs
    peaks = {"peak": roofs.flops}
    if profile.tensor_flops:
        peaks["tensor cores"] = profile.tensor_flops
    bandwidths = {"memory": roofs.memory_bytes}
    if roofs.cache_bytes:
        bandwidths["L2 cache"] = roofs.cache_bytes
    top_flops, top_bandwidth = max(peaks.values()), max(bandwidths.values())

    ridges = [top_flops / bandwidth for bandwidth in bandwidths.values()]
    x_decades = _decades([*map(_intensity, kernels), *ridges, roofs.flops / top_bandwidth])
    y_decades = _decades([*(k.gflops for k in kernels), top_flops / GIGA, roofs.flops / GIGA])
    decade_width = PLOT_WIDTH / (len(x_decades) - 1)
    decade_height = PLOT_HEIGHT / (len(y_decades) - 1)

    def pixel(intensity: float, gflops: float) -> Pixel:
        x = decade_width * (math.log10(intensity) - x_decades[0])
        y = PLOT_HEIGHT - decade_height * (math.log10(gflops) - y_decades[0])
        return Pixel(round(x, 1), round(y, 1))

    slopes = []
    for (name, bandwidth), ridge in zip(bandwidths.items(), ridges, strict=True):
        # The roof enters the plot at its left edge or at its bottom edge.
        entry = max(10.0 ** x_decades[0], 10.0 ** y_decades[0] * GIGA / bandwidth)
        start, end = pixel(entry, entry * bandwidth / GIGA), pixel(ridge, top_flops / GIGA)
        slopes.append(SlopingRoof(start, end, f"{name}, {scaled(bandwidth, 'B/s')}"))
    levels = [
        LevelRoof(pixel(flops / top_bandwidth, flops / GIGA), f"{name}, {scaled(flops, 'FLOP/s')}")
        for name, flops in peaks.items()
    ]
    dots = [KernelDot(pixel(_intensity(kernel), kernel.gflops), kernel) for kernel in kernels]
    return RooflineFigure(
        x_ticks=[Tick(pixel(10.0**n, 1).x, f"{10.0**n:g}") for n in x_decades],
        y_ticks=[Tick(pixel(1, 10.0**n).y, f"{10.0**n:g}") for n in y_decades],
        peaks=levels,
        slopes=slopes,
        angle=round(math.degrees(math.atan(decade_height / decade_width)), 1),
        dots=dots,
        labels=_labels(dots),
    )


def _intensity(kernel: KernelProfile) -> float:
    """Returns the floating-point operations for each byte of the kernel's arguments."""
    return 2 * kernel.multiply_adds / kernel.bytes


def _decades(values: Sequence[float]) -> range:
    """Returns the exponents of the powers of ten that span the values."""
    low = math.floor(math.log10(min(values) / ROOM_BELOW))
    high = math.ceil(math.log10(max(values) * ROOM_ABOVE))
    return range(low, high + 1)


def _labels(dots: Sequence[KernelDot]) -> list[DotLabel]:
    """Places the slowest kernels' names, each on the first free line under its dot."""
    labels: list[DotLabel] = []
    for (x, y), kernel in sorted(dots, key=lambda dot: -dot.kernel.share):
        if len(labels) == MOST_LABELS:
            break
        if any(label.name == kernel.name for label in labels):
            continue
        taken = [label.line for label in labels if abs(label.x - x) < LABEL_WIDTH]
        line = y + LABEL_DROP
        while any(abs(line - other) < LABEL_HEIGHT for other in taken):
            line += LABEL_HEIGHT + 1
        if line < PLOT_HEIGHT:
            labels.append(DotLabel(x, y, line, kernel.name))
    return labels
