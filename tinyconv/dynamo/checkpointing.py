"""Makes each checkpoint in one of Dynamo's graphs a call of torch's own `checkpoint` again.

Dynamo hands over a higher-order op with a subgraph. It is meant for torch's compiler: called as it
is, it would draw other random numbers when it recomputes.

    y = tag_activation_checkpoint(body, x, w)    ->    y = checkpoint(lambda x: compiled(x, w), x)

A program gives all that it saves to autograd, so `checkpoint` drops it, and runs the forward
program again. Where no gradient is needed, the body just becomes a part of the graph around it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from tinyconv import torch_internals
from tinyconv.dynamo.arguments import is_weight
from tinyconv.dynamo.fallback import calls_with_gradients

Function = Callable[..., Any]
SELECTIVE = "checkpoint has a context_fn, which must see torch's own ops"


def restore_checkpoints(
    module: GraphModule, compile_body: Callable[[GraphModule], Function]
) -> None:
    """Rewrites the graph in place. `compile_body` gives what to call in the place of a subgraph.

    Each call that remains has a "refusal" in its `meta`: why its body is not compiled, or None.
    """
    while calls := [x for x in module.graph.nodes if torch_internals.is_checkpoint(x.target)]:
        training = set(calls_with_gradients(module))
        for call in calls:
            (attribute, *operands) = call.args
            assert isinstance(attribute, Node)
            body = attrgetter(str(attribute.target))(module)
            if call in training:
                _call_checkpoint(call, body, operands, compile_body)
            else:
                _inline(call, body, operands, str(attribute.target))
            if not attribute.users:
                module.graph.erase_node(attribute)
        module.recompile()


def _inline(call: Node, body: GraphModule, operands: Sequence[Any], path: str) -> None:
    """Replaces the call by the nodes of its body, which is the module's attribute `path`."""
    graph = call.graph
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(body.graph, copies)
    for attribute in body.graph.find_nodes(op="get_attr"):
        copies[attribute].target = f"{path}.{attribute.target}"
    for item in list(call.users):  # Dynamo takes the results apart with `getitem`.
        item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(call)


def _call_checkpoint(
    call: Node,
    body: GraphModule,
    operands: Sequence[Any],
    compile_body: Callable[[GraphModule], Function],
) -> None:
    placeholders = body.graph.find_nodes(op="placeholder")
    for placeholder, operand in zip(placeholders, operands, strict=True):
        if isinstance(operand, Node):  # Only the outer graph knows which inputs are weights.
            placeholder.meta = operand.meta | placeholder.meta

    # As with any backend it is never reentrant, since Dynamo has traced it with gradients on.
    preserves_rng_state = call.kwargs.get("preserve_rng_state", True)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": preserves_rng_state}
    if context_fn := torch_internals.checkpoint_context(body):
        restore_checkpoints(body, lambda inner: inner.forward)
        function, options["context_fn"], call.meta["refusal"] = body.forward, context_fn, SELECTIVE
    else:
        # Batch norm's statistics are updated after a program, and so after its last saved value.
        function, options["early_stop"], call.meta["refusal"] = compile_body(body), False, None
    watched = [position for position, node in enumerate(placeholders) if not is_weight(node)]
    call.target, call.args, call.kwargs = (
        _checkpointed(function, watched, options),
        (*operands,),
        {},
    )


def _checkpointed(
    function: Function, watched: Sequence[int], options: Mapping[str, Any]
) -> Function:
    """Returns the function under `checkpoint`, which gets just the arguments at these positions.

    It would refuse to recompute from a buffer that has changed, as batch norm's do.
    """

    def checkpointed(*arguments: Any) -> Any:
        others = {n: x for n, x in enumerate(arguments) if n not in watched}

        def body(*saved: Any) -> Any:
            by_position = others | dict(zip(watched, saved, strict=True))
            return function(*(by_position[n] for n in range(len(by_position))))

        return checkpoint(body, *(arguments[n] for n in watched), **options)

    return checkpointed
