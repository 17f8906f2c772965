"""Streams the branches and loops that touch a signal.

    %s = scan(%h0, %xs)         %s.latest = queue(%hs, from done - 1)
    %hs = result(%s)      ->    %s = scan(%h0 if done < 1 else %s.latest[0], %xs)
                                %hs = result(%s), which joins the queue

A scan along time stacks its states, and those stacks are signals like any other. So each call finds
in their queues where the last one stopped. Any other branch or loop streams if each of its steps in
time needs no other, as with a recurrent layer across the frequencies of each frame.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.graph import Control, Node, Region, Result
from tinyconv.ir.regions import Cond, Iteration, Scan
from tinyconv.ir.types import Shape, TensorType
from tinyconv.passes.graph.chunker import NEEDS_THE_END, NEEDS_WHOLE_AXIS, Chunker, Signal
from tinyconv.passes.graph.clocks import Clock, time_axes
from tinyconv.passes.graph.queues import resumed

NEEDS_OTHER_STEPS = "a layer in it needs more than one step of the signal"


class RegionChunker(Chunker):
    """Adds the nodes with regions to those that a `Chunker` rewrites."""

    def visit(self, node: Node) -> None:
        self.current, op = node, node.op
        if node.name in self.nodes:  # It is a result, which came with its operand.
            return
        if not (node.regions and self.has_time(op)):
            super().visit(node)
        elif isinstance(op, Scan) and self.has_time(op.steps):
            self.stream_scan(node, op)
        else:
            assert isinstance(op, Cond | Iteration)
            self.stream_framewise(node, op)

    def has_time(self, ir: object) -> bool:
        return self.time in symbols_in(ir)

    def put_results(self, token: Signal) -> dict[int, Signal]:
        """Adds the readers of a node with regions anew, and returns the signals among them."""
        assert isinstance(token.node.op, Control)
        signals = {}
        for old in self.old.readers(token.node):
            assert isinstance(old.op, Result)
            number, axes = old.op.number, time_axes(old.type.shape, self.time)
            type_ = token.node.op.results[number]
            new = self.put(replace(old, op=replace(old.op, to=type_.shape), type=type_))
            if axes:
                signals[number] = self.signals[old.name] = Signal(new, axes[0], token.clock)
        return signals

    def stream_scan(self, node: Node, op: Scan) -> None:
        """Streams a scan along time."""
        sequences = node.inputs[op.states : op.states + op.sequences]
        if op.reverse:
            raise UnsupportedError(NEEDS_THE_END)
        if op.sizes:
            raise UnsupportedError("the shape of a state or a row depends on the data")
        if self.has_time(op.body) or not self.signals.keys() >= set(sequences):
            raise UnsupportedError(NEEDS_WHOLE_AXIS)
        picks = (reader.op for reader in self.old.readers(node))
        if any(isinstance(pick, Result) and pick.number < op.states for pick in picks):
            raise UnsupportedError("its last state is read, which only the end of the signal gives")
        clock, excerpts = self.in_step(sequences, op.steps)
        operands = [excerpts.get(name) or self.nodes[name] for name in node.inputs]

        following = [output.value for output in op.body.network.outputs[: op.states]]
        queues: dict[str, str] = {}  # their names, by those of the next states
        for number, (state, name) in enumerate(zip(op.state_types, following, strict=True)):
            if state.size:
                queues[name] = queues.get(name) or self.new_output(name)
                rows = TensorType.plain((1, *state.shape), state.dtype)
                window = self.latest(queues[name], rows, 0, clock)
                done = self.earlier_elements(clock)
                operands[number] = resumed(self, operands[number], window, done)

        rows_of = [output.value for output in op.body.network.outputs]
        more = [name for name in queues if name not in rows_of[op.states :]]
        chunked = op.also_stacking(more).changed(steps=self.new_elements(clock))
        token = self.emit(chunked, operands, 0, clock)
        stacks = self.put_results(token)
        for name, queue in queues.items():
            number = (rows_of + more).index(name, op.states)
            if number not in stacks:
                stack = chunked.results[number]
                picked = self.add(Result(number, stack.shape, stack.dtype), token.node)
                stacks[number] = Signal(picked, 0, clock)
            self.queue_of(stacks[number], queue)

    def stream_framewise(self, node: Node, op: Cond | Iteration) -> None:
        """Streams a branch or a loop by running it on this call's steps alone."""
        names = [name for name in node.inputs if name in self.signals]
        shapes = [y.shape for y in op.results] + [self.old[name].type.shape for name in names]
        lengths = {size for shape in shapes for size in shape if self.has_time(size)}
        if not names or len(lengths) != 1 or any(len(time_axes(x, self.time)) > 1 for x in shapes):
            raise UnsupportedError(NEEDS_WHOLE_AXIS)
        clock, excerpts = self.in_step(names, *lengths)
        chunked = op.with_regions([self.chunk_region(region, clock) for region in op.regions])
        if isinstance(chunked, Cond):
            chunked = replace(chunked, shapes=tuple(self.cut(x, clock) for x in chunked.shapes))
        elif isinstance(chunked, Iteration):
            chunked = chunked.changed(rows=tuple(self.cut(x, clock) for x in chunked.rows))
        operands = [excerpts.get(name) or self.nodes[name] for name in node.inputs]
        self.put_results(self.emit(chunked, operands, 0, clock))

    def cut(self, shape: Shape, clock: Clock) -> Shape:
        """Returns the shape of this call's part of a value."""
        return tuple(self.new_elements(clock) if self.has_time(size) else size for size in shape)

    def chunk_region(self, region: Region, clock: Clock) -> Region:
        """Rewrites a region whose signals, going in and coming out, all keep to one clock."""
        network = region.network
        inner = RegionChunker(network, self.time, self.position)
        inner.symbols, inner.new_symbol = self.symbols, self.new_symbol
        for node in network.nodes:
            if not isinstance(node.op, ops.Input):
                inner.visit(node)
                continue
            type_ = replace(node.type, shape=self.cut(node.type.shape, clock))
            port = inner.put(replace(node, op=ops.Input(type_), type=type_))
            for axis in time_axes(node.type.shape, self.time):
                inner.signals[node.name] = Signal(port, axis, clock)
        leaving = (signal for name, signal in inner.signals.items() if name in network.results)
        if inner.queues or any(signal.clock != clock for signal in leaving):
            raise UnsupportedError(NEEDS_OTHER_STEPS)

        # What the nodes required of the signal's length says nothing of a chunk's.
        of_nodes = dict(network.constraints())
        if any(self.has_time(slack) and slack not in of_nodes for slack, _ in region.constraints):
            raise UnsupportedError(NEEDS_WHOLE_AXIS)
        constraints = tuple(pair for pair in region.constraints if not self.has_time(pair[0]))
        return Region(replace(network, nodes=tuple(inner.nodes.values())), constraints)
