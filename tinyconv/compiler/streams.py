"""Compiles the program that takes one chunk of a stream, for `program/stream.py` to call.

There are two kinds of stream. A graph on a whole signal is rewritten by `passes/graph/streaming.py`
so that each layer keeps the history that it needs in a queue. An imported module with state was
written for chunks already, so each push is one call of it, and only its buffers become queues.
Either graph then goes through `compile_prepared`, like any other.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

from tinyconv.compiler.compiling import (
    Compilation,
    PreparedGraph,
    compile_prepared,
    with_schedules_that_fit,
)
from tinyconv.compiler.core import ChunkProgram, Compiled
from tinyconv.compiler.options import Options
from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.binding import bind, symbols_in
from tinyconv.ir.dtypes import HALVES
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.module import ShapeConstraints
from tinyconv.ir.names import Namer
from tinyconv.ir.regions import Scan
from tinyconv.ir.schedules import written_layers, written_sums
from tinyconv.ir.sizes import LARGE, Symbol, evaluator, size_hint
from tinyconv.ir.target import Gpu
from tinyconv.passes.graph.clocks import FAR, StreamPosition
from tinyconv.passes.graph.queues import carry_state, copy_queues
from tinyconv.passes.graph.streaming import Streamed, chunk_signal
from tinyconv.passes.pipeline import with_weights
from tinyconv.passes.running import Stage, apply_passes
from tinyconv.runtime.backend import Backend


def _sizes_but_the_batch(whole: Compiled) -> list[str]:
    batch_sizes = {node.type.shape[0] for node in whole.graph.network.inputs if node.type.shape}
    return [name for name in whole.shape_function.typical if Symbol(name).size not in batch_sizes]


def is_signal_model(whole: Compiled) -> bool:
    """Tells whether a program is likely to be streamed: it has state, or one axis for time."""
    if whole.signature.state or len(_sizes_but_the_batch(whole)) == 1:
        return True
    return len(whole.shape_function.typical) == 1 and all(len(x.shape) < 2 for x in whole.inputs)


def time_axis(whole: Compiled, requested: Any) -> str | None:
    """Returns the dynamic size to stream along: the requested one, or else the only likely one.

    A module with state needs none, and gets None if there is no single candidate.
    """
    names = list(whole.shape_function.typical)
    if requested is not None:
        if requested not in names:
            known = ", ".join(map(repr, names)) or "none"
            raise GraphError(f"cannot stream along {requested!r}; the dynamic sizes are {known}")
        return cast(str, requested)
    candidates = _sizes_but_the_batch(whole) or names
    if len(candidates) == 1:
        return candidates[0]
    if whole.graph.state:
        return None
    if not names:
        raise GraphError(
            "the program has no dynamic size to stream along, and no state; name one in the shape "
            "of an input, such as (1, 80, 't')"
        )
    raise GraphError(f"the stream could run along {' or '.join(map(repr, candidates))}; name one")


def chunk_program(whole: Compiled, axis: str | None, loaded: Backend | None = None) -> ChunkProgram:
    """Rewrites a program's graph to take one chunk along `axis`, and compiles that.

    `loaded` is as for `compile_prepared`.
    """
    if whole.late_passes:
        raise UnsupportedError("a program with passes after a built-in stage cannot stream")
    shape_function = whole.shape_function
    state = {buffer.before: buffer.after for buffer in whole.graph.live_state}

    hints = dict(shape_function.typical)
    if axis and not state:
        # The hint was rounded to a length that a whole signal can have. A chunk can have any.
        hints[axis] = shape_function.requested_hints[axis]
    symbols = {name: Symbol(name, hint) for name, hint in hints.items()}
    sizes = shape_function.symbols | {name: symbol.size for name, symbol in symbols.items()}
    network = bind(shape_function.networks[-1], sizes)
    constraints = bind(tuple(shape_function.reasons), sizes)
    unique_name = Namer(sizes)
    progress = StreamPosition(
        Symbol(unique_name("past"), 0), Symbol(unique_name("last"), 0, limits=(1,))
    )

    if draw := network.first_draw([*network.results, *state.values()]):
        raise UnsupportedError(
            f"{draw.layer!r} draws random numbers, which a stream cannot; pass them in as an input"
        )
    _check_state(network, state)
    if axis and not state:
        streamed = chunk_signal(_folded(whole, network), symbols[axis], progress)
        _check_writes(streamed.network, whole.graph.writes, symbols[axis])
        constraints = _stream_constraints(constraints, symbols[axis], progress)
    else:
        if axis:
            _check_history(network, state, symbols[axis], progress)
        streamed = Streamed(carry_state(network, state, progress.past.size))
        axis = None

    all_symbols = (*symbols.values(), progress.past, progress.last)
    late = bind(tuple(shape_function.late_constraints.items()), sizes)
    of_chunk = ShapeConstraints(all_symbols, constraints, late=late)
    program = _compiled(whole, streamed.network, of_chunk, loaded)
    latency = cache(lambda: streamed.latency)
    return ChunkProgram(program, axis, len(streamed.network.queues), latency)


def _folded(whole: Compiled, network: Network) -> Network:
    """Runs the passes that fold weights, and keeps each layer that has a user's schedule."""
    return apply_passes(network, with_weights(kept=written_layers(whole.schedules)))


def _compiled(
    whole: Compiled, network: Network, constraints: ShapeConstraints, loaded: Backend | None
) -> Compiled:
    """Compiles the graph for one chunk with the whole program's options, as the stage "stream"."""
    if isinstance(whole.target, Gpu):
        network = copy_queues(network)
    # A user's schedules still hold, but what was tuned on whole signals says nothing of chunks.
    written = tuple((name, own) for name, own in whole.schedules.items() if written_sums(own))
    options = replace(whole.options, schedules=written)
    stages = Stage("graph", whole.graph.network), Stage("stream", network)

    def compile_with(options: Options) -> Compilation:
        return compile_prepared(PreparedGraph(network, constraints, options, stages), loaded)

    compilation = with_schedules_that_fit(compile_with, options)
    program = Compiled(whole.graph, whole.options, compilation)
    program.shape_function = whole.shape_function
    return program


def _stream_constraints(
    constraints: Sequence[int], time: Symbol, progress: StreamPosition
) -> tuple[int, ...]:
    """Restates a whole signal's shape constraints, each an expression >= 0, for one chunk.

    They apply to the length so far. An upper bound on it is checked on every push, since a signal
    that has outgrown it never fits again. Any other constraint on it is checked only at the end.
    """

    def for_chunk(slack: int) -> int:
        def at_length(length: int) -> int:
            return evaluator({time.name: length})(slack)

        so_far = at_length(progress.past.size + time.size)
        is_upper_bound = size_hint(at_length(2 * FAR)) < size_hint(at_length(FAR)) - LARGE
        if so_far == slack or is_upper_bound:
            return so_far
        return so_far * progress.ends(time)  # That is 0, which holds, until the last chunk.

    return tuple(map(for_chunk, constraints))


def _check_state(network: Network, state: Mapping[str, str]) -> None:
    """Refuses state that cannot become a queue. `state` maps each buffer to its next value."""
    if not {*state, *state.values()} <= network.by_name.keys():
        raise UnsupportedError(
            "a module's state cannot stream after tc.grad or passes of your own; pass it in and "
            "out as tensors"
        )
    if any(network[name].type.dtype in HALVES for name in state):
        raise UnsupportedError("a module's state cannot stream in half precision; call .float()")


def _check_history(
    network: Network, state: Mapping[str, str], time: Symbol, progress: StreamPosition
) -> None:
    """Refuses a module whose layers would lose their history if each push were one call of it.

    A module that keeps a slice of its signal, or what a scan along it ends with, was written for
    chunks, and sees to its own history.
    """
    for name in network.needed_for(state.values()):
        if _slices_time(network, network[name], time):
            return
    try:
        chunked = chunk_signal(apply_passes(network, with_weights()), time, progress).network
    except UnsupportedError:
        return  # Its chunks could not join to a whole signal anyway.
    for node in chunked.nodes:
        if isinstance(node.op, ops.Queue):
            raise UnsupportedError(
                f"the module writes {next(iter(state))!r}, so each push is one call of it, and "
                f"{node.layer!r} would lose its history along {time}; keep that history in a "
                f"buffer too, or import with a fixed {time} if each chunk stands alone"
            )


def _slices_time(network: Network, node: Node, time: Symbol) -> bool:
    if isinstance(node.op, Scan):
        return time in symbols_in(node.op.steps)
    if not isinstance(node.op, ops.Slice):
        return False
    (source,) = network.operands(node)
    sizes = zip(source.type.shape, node.type.shape, strict=True)
    return any(time in symbols_in(old) and new != old for old, new in sizes)


def _check_writes(chunked: Network, writes: Mapping[str, str], time: Symbol) -> None:
    """Refuses a written argument, unless a push gives the new value of just that chunk of it."""
    for output in chunked.outputs:
        if output.name not in writes:
            continue
        target = chunked[writes[output.name]]
        is_chunked = time in symbols_in(target.type.shape)
        if not is_chunked or chunked[output.value].type.shape != target.type.shape:
            raise UnsupportedError(
                f"the module's write to its input {target.name!r} cannot stream along {time}; "
                "call the program on each chunk, or clone that input in the module"
            )
