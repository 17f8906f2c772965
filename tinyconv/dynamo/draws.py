"""Separates a trace's random numbers from the ops that use them, so that they end no program.

torch makes every draw, in its own order, so a call gets the numbers that it would without tinyconv.
A *draw* that reads no computed value can be made ahead of the program that needs it, and so can the
ops that read only draws and constants. Such nodes get the placement "early":

    y = conv(x)                          m = empty(...).bernoulli_(0.9).div_(0.9)    in torch
    z = conv(dropout(y, 0.1))      ->    z = conv(conv(x) * m)                       one program

Stochastic depth is written that way already. Each kind of dropout is recorded as its parts, and
`rand_like` with a blank in the place of its operand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from tinyconv import torch_internals
from tinyconv.dynamo.traces import is_dense
from tinyconv.frontends.pytorch.effects import is_random

aten = torch.ops.aten
DROPOUTS = "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"
ATTENTIONS = "scaled_dot_product_attention", "_scaled_dot_product_attention_math"


def draws_like_operand(op: Any) -> bool:
    """Tells whether a random op reads only the shape, strides and dtype of its first operand."""
    name = op.overloadpacket.__name__
    return name in ("rand_like", "randn_like", "randint_like") or op is aten.bernoulli.p


def is_dropout(op: Any) -> bool:
    return op.overloadpacket.__name__.removesuffix("_") in DROPOUTS


def as_parts(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any] | None:
    """Returns a function that runs an op as a draw and then pure ops, or None if it has none."""
    if not is_random(op, args, kwargs):
        return None
    # On a GPU, attention has one kernel that also draws.
    if is_dropout(op) or (op.overloadpacket.__name__ in ATTENTIONS and args[0].is_cpu):
        return partial(torch_internals.call_composite, op, args, kwargs)
    # The order in which a GPU draws depends on the operand's strides and alignment.
    if op is aten.native_dropout.default and is_dense(args[0]) and not args[0].storage_offset():
        return partial(_native_dropout, *args[:2])
    return None


def _native_dropout(x: torch.Tensor, p: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Computes the op to which `dropout` comes down on a GPU, with a draw that does not read x."""
    _, mask = aten.native_dropout(torch.empty_like(x), p, True)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def place_early(drawn: Iterable[Node]) -> None:
    """Gives the placement "early" to these nodes, and to all that they are computed from."""
    pending = list(drawn)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and "placement" not in node.meta:
            node.meta["placement"] = "early"
            pending += node.all_input_nodes
