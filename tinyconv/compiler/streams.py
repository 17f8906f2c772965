"""Compiles the program that takes one chunk of a stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from networkx import ancestors

from tinyconv.compiler.compiling import compile_network
from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.binding import bind, symbols_in
from tinyconv.ir.dtypes import HALVES
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.loops import ShapeConstraints
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import LARGE, Symbol, evaluator, size_hint
from tinyconv.ir.target import Gpu
from tinyconv.passes.graph.clocks import FAR, Progress
from tinyconv.passes.graph.queues import carry_state, copy_queues
from tinyconv.passes.graph.streaming import Streamed, chunk_signal
from tinyconv.passes.pipeline import with_weights
from tinyconv.passes.running import Observer, Stage, run_quickly


@dataclass(frozen=True)
class Chunked:
    """Its sizes are the whole program's, then the steps so far, then 1 for the last chunk or 0."""

    program: Compiled
    time: str | None  # None if each push is one call of a module with state
    streamed: Streamed

    @cached_property
    def latency(self) -> int:
        return self.streamed.latency


def time_axis(whole: Compiled, asked: Any) -> str | None:
    names = list(whole.shape_function.typical)
    if asked is not None and asked not in names:
        known = ", ".join(map(repr, names)) or "none"
        raise GraphError(f"cannot stream along {asked!r}; the open sizes are {known}")
    if asked is not None:
        return cast(str, asked)
    leading = {node.type.shape[0] for node in whole.graph.network.inputs if node.type.shape}
    others = [name for name in names if Symbol(name).size not in leading] or names
    if len(others) == 1 or whole.graph.state:
        return others[0] if len(others) == 1 else None
    if not names:
        raise GraphError(
            "the program has no open size to stream along, and no state; name one in the shape of "
            "an input, such as (1, 80, 't')"
        )
    raise GraphError(f"the stream could run along {' or '.join(map(repr, others))}; name one")


def _margins(constraints: Sequence[int], time: Symbol, progress: Progress) -> tuple[int, ...]:
    """Only the whole signal must fit, but one that has outgrown a limit never will."""

    def of_stream(slack: int) -> int:
        far, farther = (size_hint(evaluator({time.name: n})(slack)) for n in (FAR, 2 * FAR))
        now = evaluator({time.name: progress.past.size + time.size})(slack)
        return now if now == slack or farther < far - LARGE else now * progress.ends(time)

    return tuple(map(of_stream, constraints))


def _folded(network: Network) -> Network:
    return cast(Network, run_quickly(Stage("graph", network), with_weights(), Observer())[-1].ir)


def _has_axis(node: Node, time: Symbol) -> bool:
    return time in symbols_in(node.type.shape)


def _check_state(network: Network, state: Mapping[str, str]) -> None:
    if not {*state, *state.values()} <= network.by_name.keys():
        raise UnsupportedError(
            "a module's state cannot stream after tc.grad or passes of your own; pass it in and "
            "out as tensors"
        )
    if any(network[name].type.dtype in HALVES for name in state):
        raise UnsupportedError("a module's state cannot stream in half precision; call .float()")


def _check_history(
    network: Network, state: Mapping[str, str], time: Symbol, progress: Progress
) -> None:
    """Refuses a module whose layers would lose their history if each push were one call of it.

    A module that keeps a slice of its signal was written for chunks, and sees to its own history.
    """
    kept = {name for after in state.values() for name in {after, *ancestors(network.edges, after)}}
    for node in map(network.__getitem__, kept):
        if isinstance(node.op, ops.Slice):
            (source,) = network.operands(node)
            sizes = zip(source.type.shape, node.type.shape, strict=True)
            if any(time in symbols_in(old) and new != old for old, new in sizes):
                return
    try:
        chunked = chunk_signal(_folded(network), time, progress).network
    except UnsupportedError:
        return  # Its chunks could not join to a whole signal anyway.
    if windows := [node for node in chunked.nodes if isinstance(node.op, ops.Queue)]:
        raise UnsupportedError(
            f"the module writes {next(iter(state))!r}, so each push is one call of it, and "
            f"{windows[0].layer!r} would lose its history along {time}; keep that history in a "
            f"buffer too, or import with a fixed {time} if each chunk stands alone"
        )


def _check_writes(chunked: Network, writes: Mapping[str, str], time: Symbol) -> None:
    """Refuses a written argument, unless a push gives the new value of just that chunk of it."""
    for output in (output for output in chunked.outputs if output.name in writes):
        target = chunked[writes[output.name]]
        if not _has_axis(target, time) or chunked[output.value].type.shape != target.type.shape:
            raise UnsupportedError(
                f"the module's write to its input {target.name!r} cannot stream along {time}; "
                "call the program on each chunk, or clone that input in the module"
            )


def compile_stream(whole: Compiled, axis: str | None) -> Chunked:
    shape_function, state = (
        whole.shape_function,
        {c.before: c.after for c in whole.graph.live_state},
    )
    network, new_name = shape_function.networks[-1], Namer(shape_function.typical)
    # A chunk need not have a length that a whole signal could.
    lengths = shape_function.typical | (
        {axis: shape_function.wanted[axis]} if axis and not state else {}
    )
    given = {name: Symbol(name, size) for name, size in lengths.items()}
    sizes = {name: symbol.size for name, symbol in given.items()}
    progress = Progress(Symbol(new_name("past"), 0), Symbol(new_name("last"), 0, limits=(1,)))
    network, constraints = bind(network, sizes), bind(tuple(shape_function.reasons), sizes)
    if whole.late_passes:
        raise UnsupportedError("a program with passes after a built-in stage cannot stream")
    _check_state(network, state)
    if state and axis:
        _check_history(network, state, given[axis], progress)
    if state or not axis:
        axis, streamed = None, Streamed(carry_state(network, state, progress.past.size))
    else:
        streamed = chunk_signal(_folded(network), given[axis], progress)
        _check_writes(streamed.network, whole.graph.writes, given[axis])
        constraints = _margins(constraints, given[axis], progress)
    network = streamed.network
    network = copy_queues(network) if isinstance(whole.target, Gpu) else network
    shape_constraints = ShapeConstraints(
        (*given.values(), progress.past, progress.last), constraints
    )
    early = Stage("graph", whole.graph.network), Stage("stream", network)
    # What was tuned on whole signals says nothing of chunks.
    steps = tuple(own for own in whole.options.decisions if own[0] == "steps")
    compiled = compile_network(
        network, replace(whole.options, decisions=steps), shape_constraints, early
    )
    program = Compiled(whole.graph, whole.options, compiled)
    program.shape_function = shape_function
    return Chunked(program, axis, streamed)
