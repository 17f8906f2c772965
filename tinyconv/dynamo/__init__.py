"""The backend behind `torch.compile(model, backend="tinyconv")`.

Dynamo hands over a graph whose parameters are inputs, and calls the result for every instance of
the class and every shape. So little happens here, and the work waits for a call:

    payoff        leaves a graph to torch at once, if compiling it would not repay the wait
    calling       looks up the plan for the call's shapes, or has one made
    fallback      checks whether the graph or the call must stay in torch as a whole
    tracing       runs the first call at a shape in torch, and records its ops (see `traces`)
    dry_run       does the same for a call that needs gradients, and then undoes the call
    partitioning  divides a trace into segments to compile, and ops that stay in torch
    segments      compiles a segment: to a `running.Runner`, or to an `autograd.Differentiable`
    planning      orders those steps as a plan, which later calls replay
    symbolic      makes one plan for all shapes instead, where Dynamo has left sizes dynamic
    versions      keeps a plan for each set of weights, which `weights` tells apart

`screening` keeps Dynamo from tracing functions that lead to no layer.
`freezing` and `instances` change the guards that Dynamo itself checks before each call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from tinyconv.dynamo.calling import CompiledGraph
from tinyconv.dynamo.freezing import freeze
from tinyconv.dynamo.instances import count_recompiles_by_instance
from tinyconv.dynamo.payoff import why_not_worthwhile
from tinyconv.dynamo.screening import leave_idle_frames
from tinyconv.frontends.arguments import precision


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **hints: Any,
) -> Callable[..., Any]:
    """Returns the function that Dynamo will call in the place of `module`.

    It reads the options "winograd", "precision", "freezing" and "everything". Any other, and
    `hints` such as `mode`, are meant for torch's own backend, and are ignored.
    """
    options = options or {}
    compile_options: dict[str, Any] = {"winograd": options.get("winograd", True)}
    if "precision" in options:
        compile_options["precision"] = precision(options["precision"])
    count_recompiles_by_instance()
    if not options.get("everything"):
        leave_idle_frames()
        if why_not_worthwhile(module):
            return module.forward
    is_frozen = bool(options.get("freezing"))
    if is_frozen:
        example_inputs = freeze(module, example_inputs)
    return CompiledGraph(module, example_inputs, is_frozen, compile_options)
