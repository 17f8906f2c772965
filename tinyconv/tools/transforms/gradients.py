"""`tc.grad`: returns the graph of another graph's gradients, by reverse-mode differentiation.

`passes/gradients` differentiates the nodes. This module checks the arguments, carries over what a
`Graph` holds beside its nodes, and makes `torch.autograd` the new graph's reference for `compare`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.effects import Carried
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.builder.origin import Origin
from tinyconv.ir.binding import names_in
from tinyconv.ir.dtypes import FLOATS, DType
from tinyconv.ir.graph import Network
from tinyconv.ir.ops.requirements import constraints_of, equal
from tinyconv.ir.sizes import size_hint
from tinyconv.passes.gradients import differentiate, prepared
from tinyconv.passes.graph.rewriter import eliminate_dead_code


def grad(graph: Graph, wrt: Sequence[str] | str | None = None) -> Graph:
    """Returns a graph that gives the gradients of the inputs in `wrt`, or of all the float ones.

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
    # The new value of an input that the module writes is no result, and gets no cotangent.
    returned = tuple(output for output in graph.network.outputs if output.name not in graph.writes)
    forward = replace(graph.network, outputs=returned)
    names = _input_names(forward, wrt)
    canonical = prepared(forward)
    joint = differentiate(canonical, canonical.outputs, names)

    backward = graph.with_network(eliminate_dead_code(joint))
    _require_late_shapes(backward, forward)
    backward.structure = None
    backward.writes = {}
    # It may read a module's buffer, but does not compute the buffer's next value.
    buffers = [buffer.before for buffer in graph.live_state]
    backward.state = [Carried(name, "") for name in buffers if name in backward.names]
    # A node that no gradient needs still constrains the dynamic sizes.
    for node in forward.nodes:
        if node.name not in backward.names:
            constraints = constraints_of(node.op, *(x.type for x in forward.operands(node)))
            why = f"{node.op.label} {node.name!r} does not take them"
            backward.assumptions += [(slack, why) for slack in constraints]
    # But what it required of a late size goes with the node that defined that.
    gone = forward.late_sizes.keys() - backward.network.late_sizes.keys()
    backward.assumptions = [x for x in backward.assumptions if gone.isdisjoint(names_in(x[0]))]
    backward.origin = _autograd_reference(forward, graph.origin, names)
    return backward


def _require_late_shapes(backward: Graph, forward: Network) -> None:
    """Requires the cotangent of an output whose size depends on the data to have that size."""
    cotangents = backward.network.inputs[len(forward.inputs) :]
    for output, cotangent in zip(forward.outputs, cotangents, strict=True):
        problem = f"{cotangent.name!r} must have the shape that the data gives {output.name!r}"
        for given, late in zip(cotangent.type.shape, forward[output.value].type.shape, strict=True):
            if given != late:
                backward.require(equal(given, late), problem)
                backward.typical[str(given)] = max(size_hint(late), 1)


def _input_names(network: Network, wrt: Any) -> list[str]:
    """Returns the names of the inputs that `wrt` means: names or values, one or several."""
    dtypes = {node.name: node.type.dtype for node in network.inputs}
    if wrt is None:
        wrt = [name for name, dtype in dtypes.items() if dtype in FLOATS]
    elif not isinstance(wrt, list | tuple):
        wrt = [wrt]
    names: list[Any] = [getattr(item, "name", item) for item in wrt]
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


def _autograd_reference(forward: Network, origin: Origin | None, names: Sequence[str]) -> Origin:
    """Returns torch.autograd on the imported model, if that runs in float64, or on the graph."""
    input_names = [node.name for node in forward.inputs]
    places = [input_names.index(name) for name in names]
    exact_origin = origin if origin and origin.is_exact else None
    run = partial(_with_autograd, forward, exact_origin, places)
    return Origin("torch.autograd", run, is_exact=True)


def _with_autograd(
    network: Network, origin: Origin | None, places: list[int], tensors: Sequence[Any], dtype: DType
) -> list[Any]:
    """Returns the gradients of the inputs at `places`. `tensors` are inputs, then cotangents."""
    import torch

    from tinyconv.tools.reference.graphs import run_with_torch, with_autograd

    def widened(x: Any) -> Any:
        wide = torch.promote_types(x.dtype, getattr(torch, dtype))
        return x.to(wide) if x.is_floating_point() else x

    run = origin.run if origin else partial(run_with_torch, network)

    def forward(*inputs: Any) -> Sequence[Any]:
        return run(inputs, dtype)[: len(network.outputs)]

    wide_tensors, count = list(map(widened, tensors)), len(network.inputs)
    return with_autograd(forward, wide_tensors[:count], places, wide_tensors[count:])
