"""Ops and converters of the user's own."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, promote
from tinyconv.ir import ops
from tinyconv.ir.bounds import check_node

__all__ = ["apply"]

UserConverter = Callable[..., Any]
_converters: ContextVar[tuple[dict[str, UserConverter], set[str]]] = ContextVar("converters")


def apply(op: ops.Op, *values: Operand, name: str | None = None) -> Value:
    """Add `op` to the graph of its operands. Arrays among them become constants."""
    if not isinstance(op, ops.Op):
        raise GraphError(f"apply: got {op!r}; give an instance of a subclass of tc.Op")
    roles = op.operand_names(len(values))
    if len(set(roles)) != len(values):
        raise GraphError(f"{op.label}: got {len(values)} operands for the roles {list(roles)}")
    with building(op.label, name, **dict(zip(roles, values, strict=True))) as (step, operands):
        op, operands = copy.copy(op), operands if op.takes_integers else promote(step, operands)
        types = [operand.node.type for operand in operands]
        try:
            hash(op)
            check_node(op, types, op.checked_type(*types))
        except (TypeError, LookupError, NotImplementedError) as error:
            raise GraphError(
                f"{error!r}; an op needs hashable attributes and a formula for its operands"
            ) from error
        return step.add(op, *operands)


def _key(name: Any) -> str:
    """Such as "gelu" for "aten::gelu", for `torch.ops.aten.gelu` and for its overloads."""
    text = str(getattr(name, "overloadpacket", name)).replace("::", ".").lower()
    return text.removeprefix("aten.").removesuffix(".default")


def own_converter(name: str, is_used: bool = False) -> UserConverter | None:
    table, used = _converters.get(({}, set()))
    if is_used and _key(name) in table:
        used.add(_key(name))
    return table.get(_key(name))


@contextmanager
def converting(converters: Mapping[Any, UserConverter] | None) -> Iterator[None]:
    given = {} if converters is None else converters
    if not isinstance(given, Mapping) or not all(map(callable, given.values())):
        raise GraphError(f"converters is {given!r}; give a dict from an op's name to a function")
    token = _converters.set(({_key(name): f for name, f in given.items()}, used := set[str]()))
    try:
        yield
    finally:
        _converters.reset(token)
    if idle := [str(name) for name in given if _key(name) not in used]:
        warnings.warn(f"tinyconv: the model has no op for the converters {idle}", stacklevel=4)
