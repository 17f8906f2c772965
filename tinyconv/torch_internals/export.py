"""Changes how `torch.export` traces for a while, and reads what an exported program assumes."""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum
from typing import Any

import torch


class PatchPoint(Enum):
    """Lists the attributes of torch that `from_torch` replaces for a while, by owner and name.

    The context managers after `patched` change a setting or a table for a while too.
    """

    # Where a symbolic size turns into a Python value, or is checked.
    SYMBOOL_TO_BOOL = "torch:SymBool", "__bool__"
    SYMINT_TO_BOOL = "torch:SymInt", "__bool__"
    GUARD_INT = "torch.fx.experimental.sym_node:SymNode", "guard_int"
    GUARD_FLOAT = "torch.fx.experimental.sym_node:SymNode", "guard_float"
    CHECK = "torch", "_check_with"
    # Arithmetic on sizes whose expressions can grow without bound.
    SIZE_CEIL = "torch.fx.experimental.sym_node:SymNode", "ceil"
    SIZE_FLOOR = "torch.fx.experimental.sym_node:SymNode", "floor"
    SIZE_MIN = "torch.fx.experimental.sym_node:SymNode", "sym_min"
    SIZE_MAX = "torch.fx.experimental.sym_node:SymNode", "sym_max"
    # Shape rules that hold only for sizes like the example's.
    POOLED_SIZE = "torch._meta_registrations", "pooling_output_shape_pad_lr"
    MAX_POOL1D = "torch", "max_pool1d"
    SQUEEZE_FUNCTION = "torch", "squeeze"
    SQUEEZE_METHOD = "torch._subclasses.fake_tensor:FakeTensor", "squeeze"
    # Where an export may replace a function that the module calls, or its arguments.
    OVERRIDE_FUNCTION = "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler", "_override"
    # The kinds of callable that an exported graph may hold.
    ALLOWED_OP_TYPES = "torch._export.verifier:Verifier", "allowed_op_types"
    # The size that torchvision's `nms` gives its result, by default at least 2.
    NEW_UNBACKED_SIZE = "torch._library.fake_impl:FakeImplCtx", "create_unbacked_symint"
    # Which frames a node's stack trace shows.
    FILTER_FRAMES = "torch.fx.proxy:TracerBase", "_filter_traceback_frames"
    # What `nn.LSTM`, `nn.GRU` and `nn.RNN` call.
    LSTM = "torch:_VF", "lstm"
    GRU = "torch:_VF", "gru"
    RNN_TANH = "torch:_VF", "rnn_tanh"
    RNN_RELU = "torch:_VF", "rnn_relu"
    # Where a module talks to autograd.
    NEW_FUNCTION_NODE = "torch.autograd.function:BackwardCFunction", "__init__"
    IS_GRAD_ENABLED = "torch", "is_grad_enabled"
    SET_GRAD_ENABLED = "torch:set_grad_enabled", "__init__"
    ENTER_INFERENCE_MODE = "torch:inference_mode", "__enter__"
    REGISTER_HOOK = "torch._subclasses.fake_tensor:FakeTensor", "register_hook"
    REQUIRES_GRAD = "torch._subclasses.fake_tensor:FakeTensor", "requires_grad"
    GRAD_FN = "torch._subclasses.fake_tensor:FakeTensor", "grad_fn"
    DATA = "torch._subclasses.fake_tensor:FakeTensor", "data"

    def __init__(self, owner: str, attribute: str) -> None:
        self.owner, self.attribute = owner, attribute

    def current(self) -> Any:
        """Returns what the attribute holds now, for a replacement to call."""
        return getattr(pkgutil.resolve_name(self.owner), self.attribute)


@contextmanager
def patched(replacements: Mapping[PatchPoint, Any]) -> Iterator[None]:
    """Replaces attributes of torch, for every thread. The caller holds `compile_lock()`."""
    from unittest.mock import patch

    with ExitStack() as patches:
        for point, replacement in replacements.items():
            owner = pkgutil.resolve_name(point.owner)
            patches.enter_context(patch.object(owner, point.attribute, replacement))
        yield


@contextmanager
def keeping_small_sizes_symbolic() -> Iterator[None]:
    """Stops torch from making a constant of a dynamic size that is 0 or 1 in the example."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


@contextmanager
def allowing_long_products() -> Iterator[None]:
    """Lets torch turn a product of three or more sizes back into nodes of a graph."""
    from unittest.mock import patch

    import sympy
    from torch.fx.experimental.proxy_tensor import _sympy_handlers

    with patch.dict(_sympy_handlers(), {sympy.Mul: _product}):
        yield


def _product(*factors: Any) -> Any:
    return math.prod(factors)


@contextmanager
def ignoring_buffer_assignments() -> Iterator[None]:
    """Switches off the hook by which a running export handles `self.buffer = new`."""
    from unittest.mock import patch

    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    with patch.dict(hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__module__", "").startswith("torch._functorch"):
                del hooks[key]
        yield


def printing_partial_graphs_with(function: Callable[..., None]) -> AbstractContextManager[Any]:
    """Replaces the `print` by which a failed export shows what it has traced so far."""
    from unittest.mock import patch

    return patch("torch.export._trace.print", function, create=True)


@contextmanager
def leaving_traced_modules() -> Iterator[None]:
    """Takes off the tracer's stack the modules that an exception has left without returning."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    stack = mode.tracer.module_stack if mode else {}
    depth = len(stack)
    try:
        yield
    finally:
        while len(stack) > depth:
            stack.popitem()


def compile_lock() -> AbstractContextManager[Any]:
    """Returns the reentrant lock that Dynamo holds while it has changed torch's globals."""
    from torch._dynamo import convert_frame

    return convert_frame.compile_lock


def fill_dynamo_tables() -> None:
    """Makes Dynamo list torch's functions now, so that it cannot list a replacement later.

    It lists them once, on first use, which a `cond` in an exported module would cause.
    """
    from torch._dynamo import trace_rules
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    trace_rules.get_torch_obj_rule_map()
    TorchInGraphFunctionVariable._get_handlers()


def guard_texts(exported: Any) -> list[str]:
    """Returns an exported program's guards as Python text, such as "L['x'].size()[2] >= 4"."""
    return list(exported._guards_code)


def size_ranges(exported: Any) -> dict[Any, Any]:
    """Returns the very dict in which torch keeps the range of each of a program's dynamic sizes."""
    from torch.export.exported_program import _get_shape_env

    shape_env = _get_shape_env(exported.graph_module)  # type: ignore[no-untyped-call]
    return shape_env.var_to_range if shape_env else {}
