"""`grad`: the graph of another graph's gradients, with `torch.autograd` as its reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.effects import Carried
from tinyconv.frontends.builder.graph import Graph, Origin
from tinyconv.ir.dtypes import FLOATS, DType
from tinyconv.ir.graph import Network
from tinyconv.ir.ops.base import constraints_of
from tinyconv.passes.gradients import differentiate
from tinyconv.passes.graph.padding import canonicalize_padding
from tinyconv.passes.graph.rewriter import eliminate_dead_code


def _chosen(network: Network, wrt: Any) -> list[str]:
    dtypes = {node.name: node.type.dtype for node in network.inputs}
    if wrt is None:
        wrt = [name for name, dtype in dtypes.items() if dtype in FLOATS]
    names: list[Any] = [
        getattr(x, "name", x) for x in (wrt if isinstance(wrt, list | tuple) else [wrt])
    ]
    for name in names:
        if not isinstance(name, str) or name not in dtypes:
            raise GraphError(
                f"wrt names {name!r}, but the inputs are {', '.join(map(repr, dtypes)) or 'none'}; "
                'a weight must be an input, as with from_torch(..., parameters="inputs")'
            )
        if dtypes[name] not in FLOATS:
            raise GraphError(f"wrt names {name!r}, which is {dtypes[name]}; it must be a float")
    if not names:
        raise GraphError("there is nothing to differentiate by; wrt needs a floating-point input")
    return names


def _with_autograd(
    network: Network, origin: Origin | None, places: list[int], tensors: Sequence[Any], dtype: DType
) -> list[Any]:
    import torch

    from tinyconv.tools.reference.graphs import run_with_torch, with_autograd

    def widened(x: Any) -> Any:
        wide = torch.promote_types(x.dtype, getattr(torch, dtype))
        return x.to(wide) if x.is_floating_point() else x

    run = origin.run if origin else partial(run_with_torch, network)
    given, count = list(map(widened, tensors)), len(network.inputs)

    def returned(*inputs: Any) -> Sequence[Any]:
        return run(inputs, dtype)[: len(network.outputs)]

    return with_autograd(returned, given[:count], places, given[count:])


def grad(graph: Graph, wrt: Sequence[str] | str | None = None) -> Graph:
    """A graph that gives the gradients of the inputs named in `wrt`, or of all the floats.

    It takes the graph's inputs, and then a cotangent for each of its outputs.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"got {type(graph).__name__}; give a Graph, such as program.graph")
    if not graph.outputs:
        raise GraphError("the graph has no outputs; declare one with Graph.output")
    if graph.against_gradients:
        raise UnsupportedError(
            f"the module cannot be differentiated: {graph.against_gradients}; "
            'torch.compile(module, backend="tinyconv") can train it'
        )
    returned = tuple(output for output in graph.network.outputs if output.name not in graph.writes)
    network = replace(graph.network, outputs=returned)
    names, canonical = _chosen(network, wrt), canonicalize_padding(network)
    joint = differentiate(canonical, canonical.outputs, names)
    backward = graph.with_network(eliminate_dead_code(joint))
    backward.structure, backward.writes = None, {}
    backward.state = [Carried(b.before, "") for b in graph.live_state if b.before in backward.names]
    for node in network.nodes:  # a node that no gradient needs still limits the sizes
        if node.name not in backward.names:
            constraints = constraints_of(node.op, *(x.type for x in network.operands(node)))
            why = f"{node.op.label} {node.name!r} does not take them"
            backward.assumptions += [(slack, why) for slack in constraints]
    origin = graph.origin if graph.origin and graph.origin.is_exact else None
    places = [[node.name for node in network.inputs].index(name) for name in names]
    backward.origin = Origin(
        "torch.autograd", partial(_with_autograd, network, origin, places), True
    )
    return backward
