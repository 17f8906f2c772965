"""The option `passes=`: turns a user's functions into named passes whose results are checked.

An early pass runs on the graph as built, before any built-in pass. A late pass is spliced in after
a built-in one, and may change what the planner chose. Either kind must return valid IR with the
same inputs and outputs, since callers' arrays are checked against the graph as built.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from tinyconv.compiler.algorithms import restore_algorithms
from tinyconv.compiler.checks import SampleSizes, check_reads
from tinyconv.errors import CompilerError, GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.module import Module
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.base import Absent
from tinyconv.ir.regions import in_every_region, map_nodes, with_region_constraints
from tinyconv.ir.types import Layout, TensorType
from tinyconv.ir.verify import verify
from tinyconv.passes.choice import Convolution
from tinyconv.passes.graph import rewriter
from tinyconv.passes.graph.constants import move_constants_inside
from tinyconv.passes.running import Pass

IR = TypeVar("IR", bound=Network | Module)
UserPass = Callable[[Network], Network]

# The fields of a node that the planner fills in. An early pass that sets one is refused.
PLANNED_FIELDS = ("tiling", "kernel", "is_fused_tile")
# The attributes of a convolution that the planner overwrites, with their defaults.
PLANNED_ATTRIBUTES = {"tile": (), "shared_window": False, "staged_weights": False, "part": 0}
# Stages that a program can have besides the usual passes. No user's pass takes one of these names.
OTHER_STAGES = ("graph", "attach_schedules", "loops", "llvm", "asm", "cuda")


class UserPasses(NamedTuple):
    """A user's passes, sorted by where they run."""

    early: list[Pass]
    late: dict[str, list[Pass]]  # under the name of the built-in pass that they follow


def rewrite(network: Network, rule: rewriter.Rule) -> Network:
    """Applies `rule` to each node in order, those in branches and loops too, and drops dead code.

    The rule gets a `Rewriter` and a node, and returns the node to take its place, or None to keep
    it. Constants first move into the regions that read them, where a rule looks for weights.
    """
    movable = in_every_region(network, move_constants_inside)
    return in_every_region(movable, partial(rewriter.rewrite, rule=rule))


def read_user_passes(
    passes: Any, built_in: Sequence[str], algorithms: Mapping[str, str], samples: SampleSizes
) -> UserPasses:
    """Names and wraps the functions in `passes`: a list of early ones, or a dict by stage.

    `built_in` holds the names of the built-in passes, in order.
    """
    functions = _functions_by_stage(passes, built_in)
    unique_name = Namer({*built_in, *OTHER_STAGES})
    early: list[Pass] = [
        (unique_name(name_of(function)), _checked_early(function, algorithms, samples))
        for function in functions.pop("graph", ())
    ]
    late: dict[str, list[Pass]] = {}
    for stage, group in functions.items():
        for function in group:
            named = unique_name(name_of(function)), checked_late(function)
            late.setdefault(stage, []).append(named)
    return UserPasses(early, late)


def name_of(function: UserPass) -> str:
    """Returns the name that a user's function gives to its stage."""
    if isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", "pass")


def _functions_by_stage(passes: Any, built_in: Sequence[str]) -> dict[str, list[UserPass]]:
    """Returns the functions to run after each stage. "loops" stands for the last stage."""
    if not isinstance(passes, Mapping):
        passes = {"graph": passes}
    functions: dict[str, list[UserPass]] = {}
    for key, value in passes.items():
        stage = arguments.choice("a stage of passes", key, ("graph", *built_in, "loops"))
        if stage == "loops":
            stage = built_in[-1]
        group = list(value) if isinstance(value, Iterable) else [value]
        if not all(map(callable, group)):
            raise GraphError(f"passes is {value!r}; give functions from a Network to a Network")
        functions.setdefault(stage, []).extend(group)
    return functions


def _checked_early(
    function: UserPass, algorithms: Mapping[str, str], samples: SampleSizes
) -> UserPass:
    """Wraps an early pass, which must also keep `algorithms` and leave planning to the planner."""

    def run(network: Network) -> Network:
        result = _verified(function(network), network)
        for scope, node in _new_nodes(network, result):
            _check_unplanned(node)
            _check_new_node(scope, node, samples)
        result = with_region_constraints(result)
        return restore_algorithms(result, algorithms, name_of(function))

    return run


def checked_late(function: Callable[[Any], Any]) -> Callable[[Any], Network | Module]:
    """Wraps a late pass, which takes a graph or loops."""

    def run(ir: Network | Module) -> Network | Module:
        result = _verified(function(ir), ir)
        if isinstance(result, Network):
            # No shape function describes a late stage, so only static shapes can be checked.
            sizes: list[dict[str, int]] = [] if result.is_dynamic else [{}]
            for scope, node in _new_nodes(cast(Network, ir), result):
                _check_new_node(scope, node, lambda: sizes)
        return result

    return run


def _verified(result: object, before: IR) -> IR:
    """Returns what a pass returned, if that is valid IR of the same kind and signature."""
    if isinstance(result, Graph):
        result = result.network
    if not isinstance(result, type(before)):
        raise CompilerError(f"it returned {type(result).__name__}, not a {type(before).__name__}")
    verify(result)
    if _signature(result) != _signature(before):
        raise CompilerError("it changed the graph's inputs or outputs; it must keep them")
    return result


def _signature(ir: Network | Module) -> tuple[object, ...]:
    """Returns what a caller sees of the IR: its inputs' and outputs' names and types."""
    if isinstance(ir, Module):
        return tuple(slot.buffer for slot in ir.arguments)
    inputs = [(node.name, node.type) for node in ir.inputs]
    outputs = []
    for output in ir.outputs:
        value_type = ir[output.value].type
        outputs.append((output.name, output.layout, value_type.shape, value_type.dtype))
    return inputs, outputs


def _operand_types(network: Network, node: Node) -> list[TensorType]:
    return [network[name].type for name in node.inputs]


def _new_nodes(before: Network, after: Network) -> Iterator[tuple[Network, Node]]:
    """Yields each node that is new or has operands of new types, with the network that has it."""
    old: dict[str, list[tuple[Node, list[TensorType]]]] = {}
    for scope in before.all_networks():
        for node in scope.nodes:
            old.setdefault(node.name, []).append((node, _operand_types(scope, node)))
    for scope in after.all_networks():
        for node in scope.nodes:
            if (node, _operand_types(scope, node)) not in old.get(node.name, ()):
                yield scope, node


def _check_new_node(network: Network, node: Node, samples: SampleSizes) -> None:
    """Raises CompilerError, for which the driver blames the pass, if a node reads out of bounds."""
    try:
        check_reads(network, node, samples)
    except GraphError as error:
        raise CompilerError(str(error)) from None


def _check_unplanned(node: Node) -> None:
    """Refuses, or warns of, a choice on a node that the planner would silently overwrite."""
    for name in PLANNED_FIELDS:
        if getattr(node, name):
            raise UnsupportedError(
                f"a pass sets the {name} of {node.name!r}, which only the planner can choose; "
                "steer it with a convolution's `algorithm` and the option `layout`"
            )
    overwritten = []
    if isinstance(node.op, Convolution):
        for name, default in PLANNED_ATTRIBUTES.items():
            if getattr(node.op, name, default) != default:
                overwritten.append(name)
    is_plain = node.type.layout == Layout.plain(len(node.type.shape))
    if not is_plain and not isinstance(node.op, ops.Input):
        overwritten.append("layout")
    for name in overwritten:
        message = f"tinyconv: a pass sets the {name} of {node.name!r}, but the planner chooses it"
        warnings.warn(message, stacklevel=1)


def without_plans(network: Network) -> Network:
    """Clears the planner's choices from a graph, which has some if it was parsed from a dump."""

    def cleared(node: Node) -> Node:
        if isinstance(node.op, Absent):
            raise GraphError(f"the text only names {node.name!r}; give tc.parse its constants")
        if isinstance(node.op, ops.Input):
            plain_type = node.op.type
        else:
            plain_type = TensorType.plain(node.type.shape, node.type.dtype)
        return replace(node, type=plain_type, kernel=None, tiling=None, is_fused_tile=False)

    return with_region_constraints(map_nodes(network, cleared))
