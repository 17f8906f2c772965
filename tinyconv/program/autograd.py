"""Makes a call of a program a node of torch's autograd, so that no input is silently detached.

`gradients.py` supplies the backward pass. This module loads without torch: it finds torch in
`sys.modules`, once a caller has passed a tensor.
`torch.compile` does not come here: `dynamo/autograd.py` also saves intermediate values.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.signature import Port
from tinyconv.ir.arrays import is_tensor, to_tensor
from tinyconv.ir.dtypes import FLOATS

# Some of a program's inputs, or of its outputs, by position.
Positions = tuple[int, ...]
# It takes the saved tensors and each result's cotangent or None, and gives each source's gradient.
BackwardFunction = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


def has_tangent(x: Any) -> bool:
    """Tells whether a tensor carries a tangent of forward-mode differentiation."""
    internals = _torch_internals()
    if not internals.is_forward_ad_active():
        return False
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(x).tangent is not None


@cache
def _torch_internals() -> Any:
    """Imports that module once. An import statement would be too slow for every call."""
    from tinyconv import torch_internals

    return torch_internals


def is_traced() -> bool:
    """Tells whether `torch.compile` is tracing the caller, which must then use `untraced`."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: Callable[..., Any]) -> Any:
    """Returns the function such that Dynamo ends its graph there, and follows none of its calls."""
    return sys.modules["torch"].compiler.disable(function)


def tracked_inputs(inputs: Sequence[Any], ports: Sequence[Port]) -> Positions:
    """Finds the inputs that need gradients. One with a forward-mode tangent is refused."""
    positions = []
    for position, x in enumerate(inputs):
        if is_tensor(x) and ports[position].dtype in FLOATS:
            if has_tangent(x):
                raise UnsupportedError(
                    f"input {ports[position].name!r} has a forward-mode tangent, but a program "
                    "is only differentiated in reverse mode; detach it"
                )
            if x.requires_grad and sys.modules["torch"].is_grad_enabled():
                positions.append(position)
    return tuple(positions)


class _FinishedCall(NamedTuple):
    """Describes a call that has run already, for autograd to take as the forward pass."""

    results: Sequence[Any]
    active: Collection[int]  # the results that get a history
    saved: Sequence[Any]
    backward: BackwardFunction


@cache
def _autograd_function() -> Any:
    """Defines the subclass of `autograd.Function`, which cannot exist until torch is loaded."""
    import torch

    class Tinyconv(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: _FinishedCall, *sources: Any) -> tuple[Any, ...]:
            ctx.gradients_for = call.backward
            ctx.save_for_backward(*call.saved)
            inactive = [y for n, y in enumerate(call.results) if n not in call.active]
            ctx.mark_non_differentiable(*inactive)
            ctx.set_materialize_grads(False)
            return tuple(call.results)

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
            if is_traced():
                return untraced(Tinyconv.backward)(ctx, *cotangents)  # type: ignore[no-any-return]
            if all(dy is None for dy in cotangents):
                return (None,) * len(ctx.needs_input_grad)
            return None, *ctx.gradients_for(ctx.saved_tensors, cotangents)

    return Tinyconv


def attach(
    results: Sequence[Any],
    active: Collection[int],
    sources: Sequence[Any],
    saved: Sequence[Any],
    backward: BackwardFunction,
) -> list[Any]:
    """Returns the results as tensors, of which the `active` ones lead back to `sources`."""
    call = _FinishedCall(list(map(to_tensor, results)), active, saved, backward)
    return list(_autograd_function().apply(call, *sources))


def without_backward(results: list[Any], sources: Sequence[Any], what: str) -> list[Any]:
    """Ties results to the tensors that need gradients, by a backward pass that raises.

    `what` names the thing that was called, for the message.
    """
    if not (sources and sys.modules["torch"].is_grad_enabled()):
        return results

    def refuse(*_: object) -> NoReturn:
        raise UnsupportedError(
            f"{what} has no backward pass; call the program of the whole graph, or detach the input"
        )

    tensors = list(map(to_tensor, results))
    floats = [position for position, y in enumerate(tensors) if y.is_floating_point()]
    return attach(tensors, floats, sources, (), refuse)
