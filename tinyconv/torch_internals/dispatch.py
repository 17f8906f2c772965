"""Describes operators by their schemas, and routes their calls through the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils import _python_dispatch

# For the parts that have no type annotations.
_torch: Any = torch

DispatchMode = _python_dispatch.TorchDispatchMode


def is_op_overload(target: Any) -> bool:
    """Tells whether it is one overload of an op, such as `aten.add.Tensor`."""
    return isinstance(target, torch._ops.OpOverload)


def is_op(target: Any) -> bool:
    """Tells whether it is an op of the dispatcher, such as `aten.add`, or an overload of one."""
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_higher_order_op(target: Any) -> bool:
    """Tells whether it is an op that takes graphs as operands, such as `cond`."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_scalar_assertion(target: Any) -> bool:
    """Tells whether it is the op by which an exported graph asserts a condition on sizes."""
    return target is torch.ops.aten._assert_scalar.default


def argument_defaults(op: Any) -> dict[str, Any]:
    """Returns the names of an overload's arguments in order, each with its default or None."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def integer_arguments(op: Any) -> list[str]:
    """Returns the names of an overload's arguments that take an integer, or a list of them."""
    return [argument.name for argument in op._schema.arguments if "int" in str(argument.type)]


def mutated_arguments(op: Any, flags: dict[str, Any]) -> set[str]:
    """Returns the names of the arguments that an overload may write to.

    `flags` has the values of arguments such as `training`, on which the answer can depend.
    """
    schema = torch._C._SchemaInfo(op._schema)
    schema.add_argument_values(flags)
    return {argument.name for argument in op._schema.arguments if schema.is_mutable(argument.name)}


def returns_alias(target: Any) -> bool:
    """Tells whether it is an overload whose first result shares memory with an operand."""
    schema = getattr(target, "_schema", None)
    return bool(schema and schema.returns and schema.returns[0].alias_info)


def is_composite(op: Any) -> bool:
    """Tells whether torch defines an overload, and so its gradient too, by calls of other ops."""
    return bool(op._can_decompose())


@cache
def _core_decompositions() -> dict[Any, Callable[..., Any]]:
    return torch._decomp._core_aten_decompositions_post_autograd()


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """Returns a function that computes an overload from simpler ops, if torch has one."""
    if is_composite(op):
        return op.decompose  # type: ignore[no-any-return]
    return _core_decompositions().get(op)


def functional_batch_norm(*args: Any) -> Any:
    """Runs batch norm without writing to the running statistics, and returns their new values.

    The results are the output, the batch's mean and inverse deviation, and the two statistics.
    """
    return torch.ops.aten._native_batch_norm_legit_functional(*args)


def elementwise_result_dtype(operands: Sequence[Any], is_true_division: bool) -> torch.dtype:
    """Returns the dtype to which torch promotes these tensors and numbers."""
    from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as Kind
    from torch._prims_common import elementwise_dtypes

    kind = Kind.INT_TO_FLOAT if is_true_division else Kind.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


@contextmanager
def dispatching_to(mode: DispatchMode) -> Iterator[None]:
    """Sends this thread's ops to the mode. `with mode` would set flags that every thread sees."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


def below_autograd() -> AbstractContextManager[None]:
    """Returns a context in which ops skip autograd, and so reach a mode whole."""
    return _torch._C._AutoDispatchBelowAutograd()  # type: ignore[no-any-return]


def callers_dispatch_state() -> AbstractContextManager[None]:
    """Returns a context, for use inside a mode, in which ops take the way that the mode's op took.

    Otherwise they skip all that comes before a mode, such as autocast.
    """
    return _torch._C._RestorePythonTLSSnapshot()  # type: ignore[no-any-return]


def call_composite(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs a composite op as eager torch does, such that a mode sees its parts and not the op."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


is_any_autocast_enabled: Callable[[], bool] = _torch._C._is_any_autocast_enabled


def has_autocast_rule(op: Any, device_type: str) -> bool:
    """Tells whether autocast casts an overload's operands on the "cpu", or on "cuda"."""
    key = getattr(torch._C.DispatchKey, f"Autocast{device_type.upper()}")
    return bool(_torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def redispatch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an op from inside a mode, with the result that it would have without the mode.

    A mode is called after views are tracked and conjugates resolved, so torch turns those steps off
    inside it. The parts of a composite op still need them.
    """
    if not is_composite(op) or op.has_kernel_for_dispatch_key(torch._C.DispatchKey.ADInplaceOrView):
        return op(*args, **kwargs)
    with callers_dispatch_state(), _torch._C._DisableTorchDispatch():
        return op(*args, **kwargs)
