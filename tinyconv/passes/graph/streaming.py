"""Turns a network for whole signals into one for the next chunk of a signal.

    %a: [1, 8, t] = relu(%x)                      %a: [1, 8, new] = relu(%x)
    %y: [1, 8, t] = conv(%a, padding=(2, 0))  ->  %y.window: [1, 8, new + 2] = queue(%a, from -2)
                                                  %y: [1, 8, new] = conv(%y.window)

Each node computes the elements that have become ready since the last call, so none is computed
twice. A value that is read later than it is made joins a queue, which has zeros before and after
the signal. The counts are dynamic sizes like any others: they follow from the length of the signal
so far, the length of the chunk, and whether that is the last. So the result is an ordinary network,
which the usual passes compile. chunker.py rewrites the ops, and chunked_regions.py the loops.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.footprint import LARGEST_DENOMINATOR
from tinyconv.ir.graph import Network, Result
from tinyconv.ir.sizes import Symbol
from tinyconv.passes.graph.chunked_regions import RegionChunker
from tinyconv.passes.graph.clocks import (
    Clock,
    StreamPosition,
    rate_of,
)
from tinyconv.passes.graph.whole_strides import in_whole_strides


@dataclass(frozen=True)
class Streamed:
    """A network for one chunk, with the timing of its outputs."""

    network: Network
    clocks: tuple[Clock, ...] = ()  # of the outputs
    period: int = 1  # steps of the input after which every stride is in the same phase again

    @property
    def latency(self) -> int:
        """The most steps of the input by which an output trails it."""
        return max((clock.lag(self.period) for clock in self.clocks), default=0)


def chunk_signal(network: Network, time: Symbol, position: StreamPosition) -> Streamed:
    """Returns the network for one chunk of a signal, in which `time` is the chunk's length.

    It has one more output for each queue. Raises UnsupportedError for a node that cannot stream.
    """
    network = in_whole_strides(network, time)
    chunker = RegionChunker(network, time, position)
    # The caller's inputs must come before the windows on queues, which are inputs too.
    for node in sorted(network.nodes, key=lambda node: not isinstance(node.op, ops.Input)):
        try:
            chunker.visit(node)
        except UnsupportedError as error:
            (blamed,) = network.operands(node) if isinstance(node.op, Result) else (node,)
            raise UnsupportedError(
                f"{blamed.op.label} {node.layer!r} cannot stream along {time}: {error}"
            ) from None
    signals = chunker.signals
    clocks = tuple(signals[name].clock for name in network.results if name in signals)
    period = math.lcm(*(rate_of(signal.clock.whole).denominator for signal in signals.values()))
    outputs = (*network.outputs, *chunker.queues.values())
    chunked = replace(network, nodes=tuple(chunker.nodes.values()), outputs=outputs)
    return Streamed(chunked, clocks, min(period, LARGEST_DENOMINATOR))
