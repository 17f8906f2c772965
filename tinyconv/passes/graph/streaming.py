"""Turns a network for whole signals into one for the next chunk of a signal.

    %a: [1, 8, t] = relu(%x)                      %a: [1, 8, new] = relu(%x)
    %y: [1, 8, t] = conv(%a, padding=(2, 0))  ->  %y.past: [1, 8, new + 2] = queue(%a, from -2)
                                                  %y: [1, 8, new] = conv(%y.past)

Each node computes the cells that have become ready since the last call, so none is computed twice.
A value that is read later than it is made joins a queue, which has zeros before and after the
signal. The counts are sizes like any others: they follow from the length of the signal so far, the
length of the chunk, and whether that is the last.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.binding import bind, symbols_in
from tinyconv.ir.expr import Expr, Load, loads, map_loads, substitute
from tinyconv.ir.graph import Network, Node, Output, make_node
from tinyconv.ir.index import Lookup, Var, ceil_div, clamp
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.convolution import spans
from tinyconv.ir.ops.pooling import Pool
from tinyconv.ir.sizes import Size, Symbol, content, is_dynamic, larger, smaller, upper_bound
from tinyconv.ir.types import Layout, Shape, TensorType, length, span
from tinyconv.passes.graph.clocks import (
    FINEST,
    WHOLE_AXIS,
    Clock,
    Progress,
    Reach,
    at,
    clock_of,
    rate_of,
    reach_of,
)
from tinyconv.passes.graph.fusion import roles
from tinyconv.passes.graph.queues import spelled_out
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

# These mention the length only to find the far edge, which no cell that is ready can reach.
EDGE_FINDERS = ops.Pad, ops.Concat, Pool, ops.Resample


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def _time_axes(shape: Shape, time: Symbol) -> list[int]:
    return [a for a, size in enumerate(shape) if isinstance(size, Size) and time in size.symbols]


def _in_whole_strides(network: Network, time: Symbol) -> Network:
    """Makes each transposed convolution start and end on a stride, and crops it afterwards."""

    def is_transposed(node: Node) -> bool:
        is_spatial = min(_time_axes(node.type.shape, time), default=0) > 1
        return is_spatial and isinstance(node.op, ops.ConvTranspose)

    def crop(rewriter: Rewriter, node: Node, start: int, count: int) -> Node:
        op = node.op
        assert isinstance(op, ops.ConvTranspose)
        x, weight, *_ = operands = rewriter.operands(node)
        (axis, *_), pads = (
            _time_axes(node.type.shape, time),
            op.pads(x.type.shape, weight.type.shape),
        )
        start, stride = start + pads[axis - 2][0], op.stride[axis - 2]
        cells = ceil_div(start + count, stride) * stride
        after = op.full_size(x.type.shape, weight.type.shape)[axis - 2] - cells
        padding = (*pads[: axis - 2], (0, after), *pads[axis - 1 :])
        whole = replace(rewriter.add(replace(op, padding=padding), *operands), layer=node.layer)
        if (start, count) == (0, cells):
            return rewriter.put(whole)
        kept = [span(0, 1, size) for size in node.type.shape]
        kept[axis] = span(start, 1, count)
        return rewriter.add(ops.Slice(tuple(kept)), rewriter.put(whole))

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if is_transposed(node):
            return crop(rewriter, node, 0, node.type.shape[_time_axes(node.type.shape, time)[0]])
        if not isinstance(node.op, ops.Slice):
            return None
        source, cells = network[node.inputs[0]], node.op.cells
        if not (is_transposed(source) and network.is_private(source)):
            return None
        own = cells[axis := _time_axes(source.type.shape, time)[0]]
        is_crop = node.type.shape == _with(source.type.shape, axis, length(own))
        is_crop &= all(other.step == 1 for other in cells) and is_dynamic(length(own))
        return crop(rewriter, source, own.start, length(own)) if is_crop else None

    return rewrite(network, rule)


@dataclass(frozen=True)
class Streamed:
    network: Network
    clocks: tuple[Clock, ...] = ()  # of the outputs
    period: int = 1

    @property
    def latency(self) -> int:
        return max((clock.lag(self.period) for clock in self.clocks), default=0)


@dataclass(frozen=True)
class _Signal:
    """The cells of a value that this call computes."""

    node: Node
    axis: int
    clock: Clock


class _Chunker(Rewriter):
    def __init__(self, network: Network, time: Symbol, progress: Progress) -> None:
        super().__init__(network)
        self.time, self.progress = time, progress
        self.signals: dict[str, _Signal] = {}
        self.queues: dict[str, Output] = {}
        self.new_output = Namer({output.name for output in network.outputs})
        self.new_symbol = Namer({symbol.name for symbol in symbols_in(network)})
        self.symbols: dict[int, int] = {}

    @property
    def now(self) -> int:
        return self.progress.past.size + self.time.size

    def named(self, hint: str, size: int, typical: int = 0) -> int:
        """A symbol for it, so that the passes have less to reason about."""
        if not isinstance(size, Size) or size.symbol:
            return size
        if size not in self.symbols:
            self.symbols[size] = Symbol(self.new_symbol(hint), typical, definition=size).size
        return self.symbols[size]

    def given(self, ready: int, wakes: int, steps: int) -> int:
        is_awake = smaller(larger(steps - wakes + 1, 0), 1)
        return at(ready, steps) * (is_awake if wakes > 1 or at(ready, 0) else 1)

    def done(self, clock: Clock) -> int:
        """The cells of earlier calls."""
        unit = content(clock.ready)
        cells = self.given(clock.ready // unit, clock.wakes, self.progress.past.size)
        return unit * self.named("done", cells)

    def new(self, clock: Clock) -> int:
        """The cells of this call."""
        unit = math.gcd(content(clock.ready), content(clock.whole))
        before, after = (
            self.given(clock.ready // unit, clock.wakes, steps)
            for steps in (self.progress.past.size, self.now)
        )
        rest = self.progress.ends(self.time) * (at(clock.whole // unit, self.now) - after)
        usual = max(round(rate_of(clock.whole) * self.time.typical / unit), 1)
        return unit * self.named("new", after + rest - before, usual)

    def window(self, source: _Signal, first: int, count: int) -> Node:
        node, axis = source.node, source.axis
        if node.name not in self.queues:
            if isinstance(node.op, ops.Input) or node.name in self.old.results:
                node = self.add(ops.Elementwise("copy"), node, part="queued")
            others = Layout.channels_last(len(node.type.shape)).order
            layout = Layout((axis, *(other for other in others if other != axis)))
            self.queues[source.node.name] = Output(self.new_output(node.name), node.name, layout)
        queue = self.queues[source.node.name]
        type_ = TensorType(_with(node.type.shape, axis, count), node.type.dtype, queue.layout)
        op = ops.Queue(type_, queue.name, first, self.done(source.clock))
        return self.add(op, self.nodes[queue.value], part="window")

    def clock(self, whole: int, reaches: Mapping[str, Reach], wakes: int = 1) -> Clock:
        if symbols_in(whole) != [self.time]:
            raise UnsupportedError(f"its length, {whole}, depends on another open size")
        if reaches and not rate_of(whole):
            raise UnsupportedError("it keeps only the start of the signal")
        clocks = {name: self.signals[name].clock for name in reaches}
        possible = (reach.results(clocks[name].ready) for name, reach in reaches.items())
        return clock_of(whole, possible, max([wakes, *(clock.wakes for clock in clocks.values())]))

    def operand(self, name: str, reach: Reach, clock: Clock, padded: bool) -> tuple[Node, int]:
        """The cells that the new results read, and the place of the first in the signal."""
        source, done = self.signals[name], self.done(clock)
        first = reach.first(done)
        count = reach.end(done + self.new(clock)) - first
        is_fresh = first == self.done(source.clock)
        if is_fresh and (not padded or count == source.node.type.shape[source.axis]):
            return source.node, first
        return self.window(source, first, count), first

    def convolve(self, node: Node, op: ops.Conv | ops.ConvTranspose, axis: int) -> _Signal:
        x, weight, *_ = self.old.operands(node)
        pads, stride = list(op.pads(x.type.shape, weight.type.shape)), op.stride[axis - 2]
        cells, before = spans(weight.type.shape[2:], op.dilation)[axis - 2], pads[axis - 2][0]
        if is_dynamic(before):
            raise UnsupportedError("its padding at the start depends on the length; give numbers")
        reach, pads[axis - 2] = Reach.of(stride, -before, cells - 1 - before), (0, 0)
        if isinstance(op, ops.ConvTranspose):
            history = (cells - 1) // stride
            reach = Reach.of(1, 1 - stride * (history + 1), 0) * Fraction(1, stride)
            pads[axis - 2] = history * stride, cells - stride
        clock = self.clock(node.type.shape[axis], {x.name: reach})
        window, _ = self.operand(x.name, reach, clock, padded=True)
        operands = window, *self.operands(node)[1:]
        return self.emit(replace(op, padding=tuple(pads)), operands, axis, clock)

    def shift(self, node: Node, axis: int) -> _Signal:
        """Any op, by its formula."""
        formula, names = self.old.formula(node), roles(node)
        along, reaches, wakes = formula.axes[axis], dict[str, Reach](), 1
        reads = [x for part in (formula.value, formula.finish) if part for x in loads(part)]
        for name in (name for name in dict.fromkeys(node.inputs) if name in self.signals):
            source = self.signals[name]
            own = [x.indices[source.axis] for x in reads if names.get(x.buffer.name) == name]
            match node.op:
                case ops.Pad(pads, "reflect" | "replicate" as mode) if not is_dynamic(
                    pads[axis][0]
                ):
                    # The start waits for its mirror image, and the end looks back at its own.
                    before, after = max(pads[axis][0], 0), upper_bound(larger(pads[axis][1], 0))
                    mirrors = mode == "reflect"
                    back = (after + 1) * mirrors + bool(after)
                    reaches[name] = Reach.of(1, -pads[axis][0] - back, -pads[axis][0])
                    wakes = source.clock.reaches(1 + before * mirrors)
                case _ if own:
                    reaches[name] = reach_of(own, along)
        clock = self.clock(along.extent, reaches, wakes)
        found = {name: self.operand(name, reach, clock, False) for name, reach in reaches.items()}
        sources = {role: found.get(n, [self.nodes[n]])[0] for role, n in names.items()}

        def read(load: Load) -> Expr:
            if (name := names.get(load.buffer.name)) not in found:
                return load
            (window, first), dim = found[name], self.signals[name].axis
            cell = load.indices[dim] - first
            if any(isinstance(atom, Lookup) for atom, _ in cell.terms):
                cell = clamp(cell, 0, window.type.shape[dim] - 1)  # floating point drifts
            indices = *load.indices[:dim], cell, *load.indices[dim + 1 :]
            return window.type.logical(load.buffer.name)[indices]

        step, finds_edge = Var(along.name, self.new(clock)), isinstance(node.op, EDGE_FINDERS)
        # The formula's length is the signal's so far, where the chunk's has the same name.
        hidden = {self.time.name: self.named("length", self.now, self.time.typical)}
        position = {bind(along, hidden): step + self.done(clock)}

        def moved(part: Expr) -> Expr:
            return map_loads(substitute(bind(part, hidden), position), read)

        axes = tuple(step if other == along else other for other in formula.axes)
        new = replace(formula, axes=axes, value=moved(formula.value))
        new = replace(new, finish=formula.finish and moved(formula.finish))
        if self.time in symbols_in(formula.over) or (
            not finds_edge and set(symbols_in(new)) & set(symbols_in(hidden[self.time.name]))
        ):
            raise UnsupportedError(WHOLE_AXIS)
        op, operands = spelled_out(node.op.label, new, sources)
        with suppress(GraphError, UnsupportedError):
            if node.op.formula_for(*(x.type for x in sources.values())) == new:
                op, operands = node.op, list(sources.values())
        return self.emit(op, operands, axis, clock)

    def emit(self, op: ops.Op, operands: Sequence[Node], axis: int, clock: Clock) -> _Signal:
        made = make_node(self.current.name, op, operands, self.current.layer)
        return _Signal(self.put(replace(made, folded=self.current.folded)), axis, clock)

    def visit(self, node: Node) -> None:
        self.current, axes = node, _time_axes(node.type.shape, self.time)
        streamed = [name for name in node.inputs if name in self.signals]
        if len(axes) > 1 or (not axes and (streamed or self.time in symbols_in(node.op))):
            raise UnsupportedError(WHOLE_AXIS)
        if axes and isinstance(node.op, ops.Recurrence):
            raise UnsupportedError("it needs every earlier step; make its state an input")
        if axes and isinstance(node.op, ops.Gather):
            raise UnsupportedError("the data says which cells it reads")
        if not axes:
            self.put(node)
        elif isinstance(op := node.op, ops.Input):
            clock = Clock(self.time.size, self.time.size)
            self.signals[node.name] = _Signal(self.put(node), axes[0], clock)
        elif (
            isinstance(op, ops.Conv | ops.ConvTranspose)
            and axes[0] > 1
            and streamed == [node.inputs[0]]
        ):
            self.signals[node.name] = self.convolve(node, op, *axes)
        else:
            self.signals[node.name] = self.shift(node, *axes)


def chunk_signal(network: Network, time: Symbol, progress: Progress) -> Streamed:
    """`time` becomes the length of a chunk. The outputs gain one for each queue."""
    chunker = _Chunker(network := _in_whole_strides(network, time), time, progress)
    for node in sorted(network.nodes, key=lambda node: not isinstance(node.op, ops.Input)):
        try:
            chunker.visit(node)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{node.op.label} {node.layer!r} cannot stream along {time}: {error}"
            ) from None
    signals = chunker.signals
    clocks = tuple(signals[name].clock for name in network.results if name in signals)
    period = math.lcm(*(rate_of(signal.clock.whole).denominator for signal in signals.values()))
    outputs = (*network.outputs, *chunker.queues.values())
    return Streamed(Network(tuple(chunker.nodes.values()), outputs), clocks, min(period, FINEST))
