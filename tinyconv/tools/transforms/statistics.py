"""Runs a float graph on calibration samples, and gathers its values' statistics for `quantize`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.compiler.options import Options
from tinyconv.errors import InputError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Output
from tinyconv.ir.types import Layout
from tinyconv.tools.checking.stages import evaluate


@dataclass
class ValueStatistics:
    """The range of one value over the samples, and perhaps the sums for each channel's mean."""

    channel_axis: int | None = None  # None if no means are needed
    # The range always includes 0, which must be exact for the sake of padding.
    low: float = 0.0
    high: float = 0.0
    channel_sums: Any = 0.0
    count: int = 0  # of the elements in each of those sums
    is_seen: bool = False  # A branch may never run, and a late size may always be 0.

    def add(self, value: Array) -> None:
        if not value.size:
            return
        self.is_seen = True
        self.low = float(value.min(initial=self.low))
        self.high = float(value.max(initial=self.high))
        if self.channel_axis is not None:
            channel_axis = self.channel_axis % value.ndim
            other_axes = tuple(axis for axis in range(value.ndim) if axis != channel_axis)
            self.channel_sums += value.sum(other_axes, "float64")
            self.count += value.size // value.shape[channel_axis]


def observe(
    graph: Graph,
    network: Network,
    statistics: Mapping[str, ValueStatistics],
    samples: Iterable[Any],
) -> None:
    """Adds each sample to the statistics, whose keys name values of `network`, a stage of `graph`.

    It compiles a program whose outputs are those values. None can leave a region, so a graph with
    a product in one is evaluated with NumPy, which is slower.
    """
    inner = (
        node.name for each in network.all_networks() if each is not network for node in each.nodes
    )
    is_compiled = statistics.keys().isdisjoint(inner)
    if is_compiled:
        plain = {name: Layout.plain(len(network[name].type.shape)) for name in statistics}
        outputs = tuple(Output(name, name, layout) for name, layout in plain.items())
        network = replace(network, outputs=outputs)
    program = Compiled(graph.with_network(network), Options())

    def add(name: str, value: Array) -> None:
        if seen := statistics.get(name):
            seen.add(value)
            if not math.isfinite(seen.high - seen.low):
                raise InputError(f"it makes {name!r} infinite or NaN")

    number = 0
    for number, sample in enumerate(samples, 1):
        try:
            inputs = _inputs_of(program, sample)
            if is_compiled:
                for name, value in zip(statistics, program.run_in_order(inputs), strict=True):
                    add(name, value)
            else:
                evaluate(network, program.sample_inputs(inputs), lambda x, y: add(x.name, y))
        except InputError as error:
            raise InputError(f"sample {number}: {error}") from None
    if not number:
        raise InputError(
            "there are no samples; give some inputs like those that the model will get"
        )


def _inputs_of(program: Compiled, sample: Any) -> Sequence[Any]:
    """Returns the inputs in a sample, which is an array, a sequence of them or a dict by name."""
    if isinstance(sample, Mapping) and not program.structure:
        return program.bind_arguments((), sample)
    arrays = program.bind_arguments(sample if isinstance(sample, tuple | list) else [sample], {})
    # Iterating over one stacked array yields samples without their batch axis.
    return [
        x[None] if np.ndim(x) == len(port.shape) - 1 else x
        for x, port in zip(arrays, program.inputs, strict=True)
    ]
