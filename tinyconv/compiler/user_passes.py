"""Runs passes and ops that are the user's own, and holds them to what the compiler relies on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from tinyconv.errors import CompilerError, GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.binding import bind
from tinyconv.ir.bounds import check_formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.loops import Module
from tinyconv.ir.ops.base import Absent
from tinyconv.ir.types import Layout, TensorType
from tinyconv.ir.verify import verify
from tinyconv.passes.choice import Convolution

IR = TypeVar("IR", bound=Network | Module)
UserPass = Callable[[Network], Network]
Samples = Callable[[], Sequence[Mapping[str, int]]]  # open sizes at which to try a formula

# What the planner decides, and would overwrite.
PLANNED = ("tiling", "kernel", "banded")
PLANNED_ATTRIBUTES = {"tile": (), "shared_window": False, "staged_weights": False, "part": 0}


def listed(passes: Any) -> list[UserPass]:
    functions = list(passes) if isinstance(passes, Iterable) else [passes]
    if not all(map(callable, functions)):
        raise GraphError(f"passes is {passes!r}; give functions from a Network to a Network")
    return functions


def by_stage(passes: Any, stages: Sequence[str]) -> dict[str, list[UserPass]]:
    """The functions to run after each stage. A list is for the graph as built."""
    found: dict[str, list[UserPass]] = {}
    for stage, own in (passes if isinstance(passes, Mapping) else {"graph": passes}).items():
        stage = arguments.choice("a stage of passes", stage, (*stages, "loops"))
        found.setdefault(stages[-1] if stage == "loops" else stage, []).extend(listed(own))
    return found


def name_of(function: UserPass) -> str:
    return getattr(function.func if isinstance(function, partial) else function, "__name__", "pass")


def _signature(network: Network | Module) -> tuple[object, ...]:
    if isinstance(network, Module):
        return tuple(slot.buffer for slot in network.arguments)
    types = ((o.name, o.layout, network[o.value].type) for o in network.outputs)
    results = [(name, layout, t.shape, t.dtype) for name, layout, t in types]
    return [(node.name, node.type) for node in network.inputs], results


def _check_reads(network: Network, node: Node, samples: Samples) -> None:
    if (
        isinstance(node.op, ops.Input | ops.Constant | ops.InsertSlices | ops.Recurrence)
        or not node.type.size
    ):
        return
    names = node.op.operand_names(len(node.inputs))
    operands = [
        x.type.logical(name) for x, name in zip(network.operands(node), names, strict=False)
    ]
    try:
        claimed = network.formula(node), tuple(operands), node.type.shape
        for sizes in samples():
            check_formula(*bind(claimed, sizes))
    except (TypeError, ValueError, LookupError) as error:
        raise GraphError(f"{node.op.label} {node.name!r}: {error}") from error


def check_own_ops(network: Network, samples: Samples) -> None:
    for node in network.nodes:
        if not node.op.is_built_in or type(node.op) is ops.Compute:
            _check_reads(network, node, samples)


def _check_unplanned(node: Node) -> None:
    if chosen := [name for name in PLANNED if getattr(node, name)]:
        raise UnsupportedError(
            f"a pass sets the {chosen[0]} of {node.name!r}, which only the planner can choose; "
            "steer it with a convolution's `algorithm` and the option `layout`"
        )
    if isinstance(node.op, Convolution):
        chosen += [k for k, v in PLANNED_ATTRIBUTES.items() if getattr(node.op, k, v) != v]
    is_plain = node.type.layout == Layout.plain(len(node.type.shape))
    for name in chosen + ["layout"] * (not is_plain and not isinstance(node.op, ops.Input)):
        message = f"tinyconv: a pass sets the {name} of {node.name!r}, but the planner chooses it"
        warnings.warn(message, stacklevel=1)


def _verified(result: object, before: IR) -> IR:
    """Callers' arrays are checked against the graph as built, so a pass must keep to those."""
    result = result.network if isinstance(result, Graph) else result
    if not isinstance(result, type(before)):
        raise CompilerError(f"it returned {type(result).__name__}, not a {type(before).__name__}")
    verify(result)
    if _signature(result) != _signature(before):
        raise CompilerError("it changed the graph's inputs or outputs; it must keep them")
    return result


def guarded(function: UserPass, algorithms: Mapping[str, str], samples: Samples) -> UserPass:
    """For a pass on the graph as built."""

    def run(network: Network) -> Network:
        result = _verified(function(network), network)
        for node in result.nodes:
            old = network.by_name.get(node.name)
            if old != node or _types(network, old) != _types(result, node):
                _check_unplanned(node)
                try:
                    _check_reads(result, node, samples)
                except GraphError as error:
                    raise CompilerError(str(error)) from None
        return _keeping(algorithms, result, name_of(function))

    return run


def guarded_late(function: Callable[[Any], Any]) -> Callable[[Any], Network | Module]:
    """For a pass after a built-in one, which may also change what the planner chose."""

    def run(ir: Network | Module) -> Network | Module:
        result = _verified(function(ir), ir)
        if isinstance(result, Module):
            return result
        for node in (n for n in result.nodes if n != cast(Network, ir).by_name.get(n.name)):
            try:
                _check_reads(result, node, lambda: [{}] * (not result.is_dynamic))
            except GraphError as error:
                raise CompilerError(str(error)) from None
        return result

    return run


def unplanned(network: Network) -> Network:
    """A graph that was read from a later stage, without what the planner had chosen for it."""

    def plain(node: Node) -> Node:
        if isinstance(op := node.op, Absent):
            raise GraphError(f"the text only names {node.name!r}; give tc.parse its constants")
        own = TensorType.plain(node.type.shape, node.type.dtype)
        type_ = op.type if isinstance(op, ops.Input) else own
        return replace(node, type=type_, kernel=None, tiling=None, banded=False)

    return replace(network, nodes=tuple(map(plain, network.nodes)))


def _types(network: Network, node: Node | None) -> list[object]:
    return [operand.type for operand in network.operands(node)] if node else []


def _convolutions(network: Network) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for node in network.nodes:
        if isinstance(node.op, Convolution):
            found.setdefault(node.layer, []).append(node)
    return found


def _keeping(algorithms: Mapping[str, str], new: Network, name: str) -> Network:
    """The convolutions that a pass puts in a layer's place get the algorithm that was asked for."""
    found, kept = _convolutions(new), dict[str, str]()
    for layer, wanted in algorithms.items():
        others = {n.op.algorithm for n in found.get(layer, ()) if isinstance(n.op, Convolution)}
        asked = wanted.strip().lower()
        if asked != "auto" and (not others or others - {"auto", asked}):
            raise GraphError(
                f"algorithms asks for {wanted!r} in {layer!r}, but the pass {name} "
                + ("chooses another there" if others else "leaves no convolution of that layer")
            )
        kept |= {} if asked == "auto" else {layer: asked}
    return with_algorithms(new, kept)


def with_algorithms(network: Network, algorithms: Mapping[str, str]) -> Network:
    if not isinstance(algorithms, Mapping):
        raise GraphError(f"algorithms is {algorithms!r}; give a dict from a layer's name to one")
    if not algorithms:
        return network
    nodes, convolutions = dict(network.by_name), _convolutions(network)
    for layer, wanted in algorithms.items():
        if layer not in convolutions:
            known = ", ".join(map(repr, convolutions)) or "none"
            raise GraphError(f"algorithms names {layer!r}, but the convolutions are {known}")
        for node in convolutions[layer]:
            op, name = node.op, node.name
            assert isinstance(op, Convolution)
            algorithm = arguments.choice(
                f"the algorithm of {name!r}", wanted, ("auto", *op.algorithms)
            )
            nodes[name] = replace(node, op=replace(op, algorithm=algorithm))
    return replace(network, nodes=tuple(nodes.values()))
