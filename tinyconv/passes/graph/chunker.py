"""Rewrites a stream's ops into those for one call's elements, as streaming.py describes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.binding import bind, symbols_in
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import Expr, Load, map_loads, substitute
from tinyconv.ir.footprint import SlidingWindow
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node, Output, Result, make_node
from tinyconv.ir.index import Lookup, Var, clamp
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.convolution import spans
from tinyconv.ir.sizes import Size, Symbol, content, is_dynamic, larger, upper_bound
from tinyconv.ir.types import Layout, TensorType
from tinyconv.passes.graph.clocks import (
    Clock,
    StreamPosition,
    at_length,
    clock_of,
    rate_of,
    time_axes,
)
from tinyconv.passes.graph.queries import roles
from tinyconv.passes.graph.queues import all_loads, as_compute
from tinyconv.passes.graph.rewriter import Rewriter

NEEDS_WHOLE_AXIS = "it needs the whole axis, or its length"
NEEDS_THE_END = "it runs backwards, so it needs the end of the signal first"
SAME_PLACE = SlidingWindow(1, 0, 0)


class Signal(NamedTuple):
    """A value that has a time axis."""

    node: Node  # computes this call's elements of it
    axis: int
    clock: Clock


class _Excerpt(NamedTuple):
    """The part of a signal that one call's results read."""

    node: Node
    first: int  # the place of its first element in the whole signal


def _queue_layout(rank: int, axis: int) -> Layout:
    return Layout((axis, *(other for other in Layout.channels_last(rank).order if other != axis)))


class Chunker(Rewriter):
    """Rewrites the nodes, in order, into those that compute one call's elements."""

    def __init__(self, network: Network, time: Symbol, position: StreamPosition) -> None:
        super().__init__(network)
        self.time = time
        self.position = position
        self.signals: dict[str, Signal] = {}  # by the names of the old nodes
        self.queues: dict[str, Output] = {}  # by the names of the values that join them
        self.new_output = Namer({output.name for output in network.outputs})
        self.new_symbol = Namer({symbol.name for symbol in symbols_in(network)})
        self.symbols: dict[int, int] = {}  # those that `named` has made, by their definitions
        self.late_sizes = set(network.all_late_sizes())

    @property
    def length(self) -> int:
        """The length of the signal so far, with this chunk."""
        return self.position.past.size + self.time.size

    def named(self, stem: str, size: int, size_hint: int = 0) -> int:
        """Returns a symbol that stands for a size, so that the passes have less to reason about."""
        if not isinstance(size, Size) or size.symbol:
            return size
        if size not in self.symbols:
            self.symbols[size] = Symbol(self.new_symbol(stem), size_hint, definition=size).size
        return self.symbols[size]

    def earlier_elements(self, clock: Clock) -> int:
        """Returns how many elements of a value the earlier calls computed."""
        unit = content(clock.ready)
        return unit * self.named("done", clock.ready_after(self.position.past.size, unit))

    def new_elements(self, clock: Clock) -> int:
        """Returns how many elements of a value this call computes. The last call takes the rest."""
        unit = math.gcd(content(clock.ready), content(clock.whole))
        before = clock.ready_after(self.position.past.size, unit)
        after = clock.ready_after(self.length, unit)
        rest = self.position.ends(self.time) * (at_length(clock.whole // unit, self.length) - after)
        size_hint = max(round(rate_of(clock.whole) * self.time.typical / unit), 1)
        return unit * self.named("new", after + rest - before, size_hint)

    def clock(self, whole: int, windows: Mapping[str, SlidingWindow], warm_up: int = 1) -> Clock:
        """Returns the clock of a value of `whole` elements that reads a window of each signal."""
        if symbols_in(whole) != [self.time]:
            raise UnsupportedError(f"its length, {whole}, depends on another dynamic size")
        if windows and not rate_of(whole):
            raise UnsupportedError("it keeps only the start of the signal")
        limits = []
        for name, window in windows.items():
            operand = self.signals[name].clock
            limits.append(window.results(operand.ready))
            warm_up = max(warm_up, operand.warm_up)
        return clock_of(whole, limits, warm_up)

    def queue_of(self, source: Signal, name: str | None = None) -> Output:
        """Returns the queue that a signal joins: an output with its time axis outermost."""
        if source.node.name not in self.queues:
            node = source.node
            if self.late_sizes.intersection(symbols_in(node.type)):
                raise UnsupportedError("it needs the history of a size from the data")
            if isinstance(node.op, ops.Input | Result) or node.name in self.old.results:
                node = self.add(ops.Elementwise("copy"), node, part="queued")
            layout = _queue_layout(len(node.type.shape), source.axis)
            name = name or self.new_output(node.name)
            self.queues[source.node.name] = Output(name, node.name, layout)
        return self.queues[source.node.name]

    def latest(self, queue: str, like: TensorType, axis: int, clock: Clock) -> Node:
        """Adds the last element that earlier calls gave to a queue, or zeros if they gave none."""
        shape = (*like.shape[:axis], 1, *like.shape[axis + 1 :])
        type_ = TensorType(shape, like.dtype, _queue_layout(len(shape), axis))
        done = self.earlier_elements(clock)
        return self.add(ops.Queue(type_, queue, done - 1, done), part="latest")

    def in_step(self, names: Sequence[str], whole: int) -> tuple[Clock, dict[str, Node]]:
        """Returns the elements of some signals that are ready in all of them, and their clock."""
        clock = self.clock(whole, dict.fromkeys(names, SAME_PLACE))
        excerpts = {x: self.excerpt(x, SAME_PLACE, clock, exact=True) for x in dict.fromkeys(names)}
        return clock, {name: excerpt.node for name, excerpt in excerpts.items()}

    def excerpt(self, name: str, window: SlidingWindow, clock: Clock, exact: bool) -> _Excerpt:
        """Returns the elements of the signal `name` that the new results under `clock` read.

        If they start with this call's own, no queue is needed. With `exact` they must also end
        with those, as for a convolution, whose shape follows from its operand's.
        """
        source = self.signals[name]
        earlier = self.earlier_elements(clock)
        first = window.first(earlier)
        count = window.end(earlier + self.new_elements(clock)) - first
        shape = list(source.node.type.shape)
        source_earlier = self.earlier_elements(source.clock)
        if first == source_earlier and (not exact or count == shape[source.axis]):
            return _Excerpt(source.node, first)
        queue = self.queue_of(source)
        shape[source.axis] = count
        type_ = TensorType(tuple(shape), source.node.type.dtype, queue.layout)
        op = ops.Queue(type_, queue.name, first, source_earlier)
        return _Excerpt(self.add(op, self.nodes[queue.value], part="window"), first)

    def emit(self, op: ops.Op, operands: Sequence[Node], axis: int, clock: Clock) -> Signal:
        """Adds the node that takes the place of the current one."""
        node = make_node(self.current.name, op, operands, self.current.layer)
        return Signal(self.put(replace(node, folded=self.current.folded)), axis, clock)

    def stream_convolution(self, node: Node, op: ops.Conv | ops.ConvTranspose, axis: int) -> Signal:
        """Streams a convolution as a convolution, so that it keeps its choice of algorithms."""
        x, weight, *_ = self.old.operands(node)
        spatial = axis - 2
        padding = list(op.pads(x.type.shape, weight.type.shape))
        stride = op.stride[spatial]
        kernel_span = spans(weight.type.shape[2:], op.dilation)[spatial]
        before, _ = padding[spatial]
        if is_dynamic(before):
            raise UnsupportedError("its padding at the start depends on the length; give numbers")
        if isinstance(op, ops.ConvTranspose):
            # Result i reads input i // stride, and `history` before it. Cropping drops the results
            # that earlier calls made from those, and the ones that later input will change.
            history = (kernel_span - 1) // stride
            window = SlidingWindow(1, 1 - stride * (history + 1), 0, scale=stride)
            padding[spatial] = history * stride, kernel_span - stride
        else:
            window = SlidingWindow(stride, -before, kernel_span - 1 - before)
            padding[spatial] = 0, 0  # The queue's zeros are the padding.
        clock = self.clock(node.type.shape[axis], {x.name: window})
        excerpt = self.excerpt(x.name, window, clock, exact=True)
        operands = excerpt.node, *self.operands(node)[1:]
        return self.emit(replace(op, padding=tuple(padding)), operands, axis, clock)

    def windows(self, node: Node, axis: int) -> tuple[dict[str, SlidingWindow], int]:
        """Returns the window that a node reads of each signal, and the length it needs to start."""
        match node.op:
            case ops.Pad(pads, "reflect" | "replicate" as mode) if not is_dynamic(pads[axis][0]):
                if node.inputs[0] in self.signals:
                    return self.padding_window(node.inputs[0], pads[axis], mode == "reflect")
        formula, operands = self.old.formula(node), roles(node)
        reads = all_loads(formula)
        windows = {}
        for name in dict.fromkeys(node.inputs):
            if name not in self.signals:
                continue
            dim = self.signals[name].axis
            positions = [x.indices[dim] for x in reads if operands.get(x.buffer.name) == name]
            if not positions:
                continue
            window = SlidingWindow.of(positions, formula.axes[axis])
            if window is None:
                raise UnsupportedError(NEEDS_WHOLE_AXIS)
            windows[name] = window
        return windows, 1

    def padding_window(
        self, name: str, pads: tuple[int, int], reflects: bool
    ) -> tuple[dict[str, SlidingWindow], int]:
        """Answers `windows` for padding that repeats the signal, and so moves at no one pace.

        The start waits for the elements that it repeats, and the end looks back at its own.
        """
        before, after = pads[0], upper_bound(larger(pads[1], 0))
        look_back = 1 if after else 0
        first_needed = 1
        if reflects:
            look_back += after + 1
            first_needed += max(before, 0)
        window = SlidingWindow(1, -before - look_back, -before)
        return {name: window}, self.signals[name].clock.length_for(first_needed)

    def chunk_formula(
        self, node: Node, axis: int, clock: Clock, excerpts: Mapping[str, _Excerpt]
    ) -> Formula:
        """Returns a node's formula for this call's elements alone, reading from the excerpts."""
        formula, operands = self.old.formula(node), roles(node)
        along = formula.axes[axis]
        step = Var(along.name, self.new_elements(clock))
        # In the old formula `time` is the signal's length so far. In the new it is the chunk's.
        length = self.named("length", self.length, self.time.typical)
        renamed = {self.time.name: length}
        shifted = {bind(along, renamed): step + self.earlier_elements(clock)}

        def read_excerpt(load: Load) -> Expr:
            name = operands.get(load.buffer.name)
            if name is None or name not in excerpts:
                return load
            excerpt, dim = excerpts[name], self.signals[name].axis
            position = load.indices[dim] - excerpt.first
            if any(isinstance(atom, Lookup) for atom, _ in position.terms):
                # A position that is computed in floats can drift out of the excerpt.
                position = clamp(position, 0, excerpt.node.type.shape[dim] - 1)
            indices = *load.indices[:dim], position, *load.indices[dim + 1 :]
            return excerpt.node.type.logical(load.buffer.name)[indices]

        def moved(expr: Expr) -> Expr:
            return map_loads(substitute(bind(expr, renamed), shifted), read_excerpt)

        chunked = replace(
            formula,
            axes=tuple(step if other == along else other for other in formula.axes),
            value=moved(formula.value),
            finish=moved(formula.finish) if formula.finish else None,
        )
        if self.time in symbols_in(formula.over):
            raise UnsupportedError(NEEDS_WHOLE_AXIS)
        # The length is not final. It may only mark the far edge, which no ready element reaches.
        uses_length = not set(symbols_in(chunked)).isdisjoint(symbols_in(length))
        if uses_length and not node.op.uses_length_only_at_edge:
            raise UnsupportedError(NEEDS_WHOLE_AXIS)
        return chunked

    def stream_formula(self, node: Node, axis: int) -> Signal:
        """Streams any op, by shifting its formula to this call's elements."""
        windows, warm_up = self.windows(node, axis)
        clock = self.clock(self.old.formula(node).axes[axis].extent, windows, warm_up)
        excerpts = {
            name: self.excerpt(name, window, clock, exact=False) for name, window in windows.items()
        }
        formula = self.chunk_formula(node, axis, clock, excerpts)
        sources = {
            role: excerpts[name].node if name in excerpts else self.nodes[name]
            for role, name in roles(node).items()
        }
        # The op stays as it is if it means the same on the excerpts, as an elementwise one does.
        op, operands = as_compute(node.op.label, formula, sources)
        with suppress(GraphError, UnsupportedError):
            if node.op.formula_for(*(x.type for x in sources.values())) == formula:
                op, operands = node.op, list(sources.values())
        return self.emit(op, operands, axis, clock)

    def stream_running_sum(self, node: Node, op: ops.Cumsum, axis: int) -> Signal:
        """Streams a running sum. Along time, each call goes on from the last sum so far."""
        clock, operands = self.in_step(node.inputs, node.type.shape[axis])
        (x,) = operands.values()
        if op.dim != axis:
            return self.emit(op, [x], axis, clock)
        if op.reverse or op.exclusive:
            raise UnsupportedError(NEEDS_THE_END if op.reverse else "it is exclusive")
        if x.type.dtype in FLOATS:  # The sum so far must not be rounded from call to call.
            x = self.add(ops.Cast("float64"), x)
        queue = self.new_output(node.name)
        so_far = self.latest(queue, x.type, axis, clock)
        sums = self.add(ops.Elementwise("add"), self.add(op, x), so_far)
        self.queue_of(Signal(sums, axis, clock), queue)
        return self.emit(ops.Cast(node.type.dtype), [sums], axis, clock)

    def visit(self, node: Node) -> None:
        """Adds what computes a node for one chunk, or raises why nothing can."""
        self.current, op = node, node.op
        axes = time_axes(node.type.shape, self.time)
        streamed = [name for name in node.inputs if name in self.signals]
        if not axes and not streamed and self.time not in symbols_in(op):
            self.put(node)
            return
        if len(axes) != 1:
            raise UnsupportedError(NEEDS_WHOLE_AXIS)
        if op.is_routine and not isinstance(op, ops.Cumsum):
            raise UnsupportedError(NEEDS_WHOLE_AXIS)
        if op.reads_indirectly:
            raise UnsupportedError("the data says which elements it reads")
        (axis,) = axes
        slides_over_input = axis > 1 and streamed == list(node.inputs[:1])
        if isinstance(op, ops.Input):
            signal = Signal(self.put(node), axis, Clock(self.time.size, self.time.size))
        elif isinstance(op, ops.Conv | ops.ConvTranspose) and slides_over_input:
            signal = self.stream_convolution(node, op, axis)
        elif isinstance(op, ops.Cumsum):
            signal = self.stream_running_sum(node, op, axis)
        else:
            signal = self.stream_formula(node, axis)
        self.signals[node.name] = signal
