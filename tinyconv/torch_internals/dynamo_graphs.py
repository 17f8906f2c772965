"""Reads the graphs that Dynamo hands to a backend."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

# What `no_grad`, `inference_mode` and `autocast` blocks become in such a graph.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast


def is_bookkeeping(target: Any) -> bool:
    """Tells whether a call only logs, checks sizes, or starts or ends a `vmap`."""
    vmap_calls = ("lazy_load_decompositions", "_vmap_increment_nesting", "_vmap_decrement_nesting")
    if target in (torch._C._log_api_usage_once, torch._check):
        return True
    return getattr(target, "__name__", target) in vmap_calls


def enters_transform(target: Any) -> bool:
    """Tells whether a call starts `vmap`, `grad` or their kin, in which tensors are wrapped."""
    return getattr(target, "__name__", "").endswith(("_increment_nesting", "_enter_dual_level"))


def is_checkpoint(target: Any) -> bool:
    """Tells whether it is the op for `checkpoint`, which takes a subgraph and its arguments."""
    names = "tag_activation_checkpoint", "wrap_activation_checkpoint"
    return isinstance(target, torch._ops.HigherOrderOperator) and target.__name__ in names


def checkpoint_context(body: torch.fx.GraphModule) -> Callable[[], Any] | None:
    """Returns the `context_fn` of the checkpoint that has this subgraph, if the user gave one."""
    return body.meta.get("_checkpoint_context_fn")


def example_value(node: torch.fx.Node) -> Any:
    """Returns Dynamo's stand-in for a node's value. Its guards hold all that the stand-in shows."""
    return node.meta.get("example_value")


def copy_example_value(source: torch.fx.Node, target: torch.fx.Node) -> None:
    """Gives a new node the stand-in of the node that it replaces."""
    target.meta["example_value"] = source.meta["example_value"]


def is_buffer_input(placeholder: torch.fx.Node) -> bool:
    """Tells whether an input is a module's buffer. Dynamo names an input after the path to it."""
    return "_buffers_" in placeholder.name


def is_static_input(placeholder: torch.fx.Node) -> bool:
    """Tells whether Dynamo expects an input to be the same tensor in every call."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_wrapped_number(placeholder: torch.fx.Node) -> bool:
    """Tells whether an input is a float that may vary, in a tensor that is only ever unwrapped.

    Dynamo also makes tensors of NumPy's arrays and scalars and of `random`'s draws, but ops read
    those as they do any other.
    """
    if not getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False):
        return False
    example = example_value(placeholder)
    is_float = example.ndim == 0 and example.dtype == torch.float64
    return is_float and all(user.target == "item" for user in placeholder.users)


def watch_global_settings() -> Callable[[], bool]:
    """Returns a function that tells whether settings such as grad mode are still the same."""
    return torch._C._dynamo.guards.GlobalStateGuard().check


def traced_function() -> CodeType | None:
    """Returns the code of the function that Dynamo is compiling, or None outside Dynamo."""
    from torch._guards import TracingContext

    context = TracingContext.try_get()
    return context.traced_code[0] if context and context.traced_code else None


def may_generalize_sizes() -> bool:
    """Tells whether Dynamo makes a size dynamic once it changes, unlike with `dynamic=False`."""
    from torch._dynamo import config

    return bool(config.automatic_dynamic_shapes or not config.assume_static_by_default)


def seconds_in_dynamo() -> float:
    """Returns the time that Dynamo has spent compiling in this process, for any backend."""
    from torch._dynamo import utils

    return float(utils.calculate_time_spent().get("entire_frame_compile", 0))
