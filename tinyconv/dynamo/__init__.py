"""The backend behind `torch.compile(model, backend="tinyconv")`.

Dynamo hands over a graph whose parameters are inputs, and calls the result for every instance of
the class and every shape. So little happens here, and the work waits for a call:

    payoff        leaves a graph to torch at once, if compiling it would not repay the wait
    splitting     cuts it into pieces, around what a trace cannot hold; see also `checkpointing`
    calling       looks up the plan for a call's `arguments`, and runs it
    fallback      checks whether the graph or the call must stay in torch as a whole
    choosing      finds a plan for a new call: another graph's, one from `caching`, or a new one
    tracing       runs a call in torch, and records its ops (see `traces`); `dry_run` then undoes it
    symbolic      records it again with symbolic sizes; `descriptions` tell whether the two agree
    partitioning  divides a trace into segments to compile, and ops that stay in torch
    segments      translates a segment: to a `running.Runner`, or to an `autograd.Differentiable`
    planning      orders those steps as a plan (see `plans`), whose sizes are `formulas`
    versions      packs a plan's programs for each set of weights, which `weights` tells apart
    explaining    keeps the record that `tc.explain()` shows

`rounding` keeps a symbolic size right where it follows from floats.
`buckets` meets the parts of a graph under `DistributedDataParallel`.
`screening` keeps Dynamo from tracing functions that lead to no layer.
`freezing`, `instances` and `snapshots` change the guards that Dynamo checks before each call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from tinyconv.compiler.options import Options
from tinyconv.dynamo import buckets, payoff
from tinyconv.dynamo.calling import CompiledGraph
from tinyconv.dynamo.choosing import PlanOptions, forget_plans
from tinyconv.dynamo.explaining import forget_records, new_record
from tinyconv.dynamo.fallback import needs_gradients
from tinyconv.dynamo.freezing import freeze
from tinyconv.dynamo.instances import count_recompiles_by_instance
from tinyconv.dynamo.screening import leave_idle_frames
from tinyconv.dynamo.snapshots import guard_by_snapshots
from tinyconv.dynamo.splitting import leave_to_torch, split
from tinyconv.frontends.arguments import precision
from tinyconv.torch_internals import guard_absent_hooks, is_tracing_a_frame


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
    compiling = Options(
        winograd=bool(options.get("winograd", True)),
        precision=precision(options.get("precision", "float32")),
    )
    count_recompiles_by_instance()
    is_frozen = bool(options.get("freezing"))
    if buckets.is_bucket(example_inputs):
        buckets.allow_dynamic_sizes()
        is_frozen = False  # Its weights must stay inputs.
    if not is_frozen and is_tracing_a_frame():
        guard_absent_hooks(backward_too=torch.is_grad_enabled())
        guard_by_snapshots()
    least_bytes = 0
    if not options.get("everything"):
        least_bytes = payoff.WORTHWHILE_BYTES
        leave_idle_frames()
        if refusal := payoff.why_not_worthwhile(module):
            new_record(needs_gradients(module)).refusals.setdefault(refusal)
            return leave_to_torch(module)
    if is_frozen:
        example_inputs = freeze(module, example_inputs)

    def compile_graph(graph: GraphModule, arguments: Sequence[Any]) -> Callable[..., Any]:
        if graph is not module and least_bytes and payoff.why_not_worthwhile(graph):
            return graph.forward
        return CompiledGraph(graph, arguments, is_frozen, PlanOptions(compiling, least_bytes))

    return split(module, example_inputs, compile_graph)


def _reset() -> None:
    forget_plans()
    forget_records()


backend.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset()` calls it.
