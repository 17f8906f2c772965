"""Every use that tinyconv makes of torch's private parts, each behind a small function.

A private part is a module or attribute whose name starts with an underscore, anything in
`torch.fx.experimental`, a note that Dynamo leaves on a graph, or an attribute that `from_torch`
replaces while it exports (`PatchPoint`). Any release of torch may change these, so no other module
touches one. To support a new release, make tests/test_torch_internals.py pass on it, and then raise
`NEWEST_TORCH` and the bound in pyproject.toml.

Importing this module imports torch, so code that must load without torch imports it inside a
function. Dynamo and sympy take a second more to load, and only the functions that need them do so.
"""

from __future__ import annotations

import math
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

# The releases, as (major, minor), at the two ends of the tested range.
OLDEST_TORCH = (2, 11)
NEWEST_TORCH = (2, 14)

# For the parts that have no type annotations.
_torch: Any = torch


# Pytrees: nested tuples, lists and dicts, seen as a flat list of leaves and a structure.

TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map


def is_container(kind: type) -> bool:
    """Tells whether a class is registered as a node of pytrees."""
    return kind in _pytree.SUPPORTED_NODES


def open_container(container: Any) -> tuple[Any, list[Any]]:
    """Returns the context and the children of a registered container."""
    children, context = _pytree.SUPPORTED_NODES[type(container)].flatten_fn(container)
    return context, children


def close_container(kind: type, context: Any, children: list[Any]) -> Any:
    """Undoes `open_container`."""
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Returns the leaves of a pytree that are tensors."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Returns the pytree with `function` applied to each tensor in it."""
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """Returns each leaf of a pytree under the subscripts that reach it, such as "[0]['x']"."""
    return {_pytree.keystr(path): leaf for path, leaf in _pytree.tree_leaves_with_path(tree)}


# Tensors


def version_of(tensor: torch.Tensor) -> int:
    """Returns autograd's count of writes to the tensor. An inference tensor has none, and gives 0.

    The count misses writes through `.data` and through NumPy.
    """
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the tensor of which autograd knows this one to be a view, or None."""
    return tensor._base


def storage_id(tensor: torch.Tensor) -> int:
    """Returns a number that live tensors share only if they share a storage, even an empty one."""
    return int(tensor.untyped_storage()._cdata)


def has_storage(tensor: torch.Tensor) -> bool:
    """Tells whether the tensor has memory of its own, which one that `vmap` has wrapped lacks."""
    return torch._C._has_storage(tensor)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source into its target, in a single call of torch."""
    torch._foreach_copy_(targets, sources)


# Modules

# The attributes of an `nn.Module` that are dicts of its submodules, parameters and buffers.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")


def buffer_registry(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the very dict that holds the module's own buffers. Changing it runs no hook."""
    return module._buffers


def has_backward_hook(module: torch.nn.Module) -> bool:
    """Tells whether a hook runs before or after this module's backward pass."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_backward_hook() -> bool:
    """Tells whether a hook runs before or after every module's backward pass."""
    registry = torch.nn.modules.module
    return bool(registry._global_backward_hooks or registry._global_backward_pre_hooks)


def has_gradient_hook(tensor: torch.Tensor) -> bool:
    """Tells whether `register_hook` has put a hook on the tensor."""
    return bool(tensor._backward_hooks)


# Autograd


def is_forward_ad_active() -> bool:
    """Tells whether the caller is inside `forward_ad.dual_level()`."""
    return forward_ad._current_level >= 0


def backward_retains_graph() -> bool:
    """Tells whether the backward pass that is running now has `retain_graph=True`."""
    return bool(_torch._C._autograd._get_current_graph_task_keep_graph())


def is_gradient_requested(ctx: Any, position: int) -> bool:
    """Tells whether the running backward pass will use a node's gradient for one tensor input.

    Unlike `ctx.needs_input_grad`, it knows which tensors were passed to `torch.autograd.grad`.
    """
    next_node, _ = ctx.next_functions[position]
    if next_node is None:
        return False
    try:
        return bool(_torch._C._will_engine_execute_node(next_node))
    except RuntimeError:  # It refuses to answer just for a leaf whose gradient is to be returned.
        return True


def release_saved_tensors(ctx: Any) -> None:
    """Frees what an `autograd.Function` has saved, before its `backward` returns."""
    ctx.maybe_clear_saved_tensors()


def has_saved_tensors_hooks() -> bool:
    """Tells whether the caller is inside `saved_tensors_hooks`, as under checkpointing."""
    return _torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def function_of_node(node: Any) -> type:
    """Returns the subclass of `autograd.Function` that a node of autograd's graph belongs to."""
    function: type = node._forward_cls
    return function


def is_in_grad_mode_switch(frame: FrameType) -> bool:
    """Tells whether the frame is inside `no_grad` or its kin, used as a block or as a decorator."""
    module_name = frame.f_globals.get("__name__")
    return module_name in ("torch.autograd.grad_mode", "torch.utils._contextlib")


# Operators and the dispatcher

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


def redispatch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an op from inside a mode, with the result that it would have without the mode.

    A mode is called after views are tracked and conjugates resolved, so torch turns those steps off
    inside it. The parts of a composite op still need them.
    """
    if not is_composite(op) or op.has_kernel_for_dispatch_key(torch._C.DispatchKey.ADInplaceOrView):
        return op(*args, **kwargs)
    with _torch._C._RestorePythonTLSSnapshot(), _torch._C._DisableTorchDispatch():
        return op(*args, **kwargs)


# Symbolic sizes. A `SymInt`, `SymFloat` or `SymBool` wraps a `SymNode`, which holds an expression
# in sympy and the value that the expression has for the example inputs.

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def hint_of(number: Any) -> Any:
    """Returns a number's value for the example inputs, or None if that depends on their data."""
    return number.node.hint if isinstance(number, SYMBOLIC_TYPES) else number


def expr_of(number: Any) -> Any:
    """Returns the sympy expression of a symbolic number, or of its `SymNode`."""
    return getattr(number, "node", number).expr


def original_expr_of(number: Any) -> Any:
    """Returns the expression as it was before torch replaced symbols that it found to be equal."""
    return number.node._expr


def depends_on_data(value: Any) -> bool:
    """Tells whether a number, a shape or an expression has a symbol for a value in a tensor."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(value))


def is_known_non_negative(number: Any) -> bool:
    """Tells whether an integer cannot be negative, if the assertions of its trace hold."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return python_type_of(number) is int and statically_known_true(number >= 0)


def is_about_sizes(number: Any) -> bool:
    """Tells whether each of a number's symbols is an integer that cannot be negative."""
    ranges = number.node.shape_env.var_to_range
    symbols = expr_of(number).free_symbols
    return all(symbol.is_integer and ranges[symbol].lower >= 0 for symbol in symbols)


def assume(test: Any, truth: bool) -> None:
    """Tells a trace the answer to a test on the data, which it then asserts in its graph."""
    _torch._check(test if truth else torch.sym_not(test))


def python_type_of(number: Any) -> type:
    """Returns bool, int or float: what a number is, or what a symbolic one stands for."""
    return number.node.pytype if isinstance(number, SYMBOLIC_TYPES) else type(number)


def sympy_function(name: str) -> Any:
    """Returns one of the functions that torch adds to sympy, such as "FloorDiv"."""
    from torch.utils._sympy import functions

    return getattr(functions, name)


def rewrite_integer_node(node: Any, rewrite: Callable[[Any], Any]) -> Any:
    """Returns a `SymNode` whose expression has been rewritten to an equal one, if it is an integer.

    A node that is made under torch's proxy mode stays as it is: that mode calls the operation
    again, and keeps the node from the inner call.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.fx.experimental.sym_node import SymNode

    if node.pytype is not int or get_proxy_mode():
        return node
    return SymNode(rewrite(node.expr), node.shape_env, int, node.hint, fx_node=node.fx_node)


# torch.export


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


# The graphs that Dynamo hands to a backend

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
    """Tells whether an input is a Python float, which Dynamo passes as a tensor if it may vary."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def watch_global_settings() -> Callable[[], bool]:
    """Returns a function that tells whether settings such as grad mode are still the same."""
    return torch._C._dynamo.guards.GlobalStateGuard().check


# Dynamo's guards, which a backend may change while it is being called. A guard checks one value
# before each call. Its source is the path to that value, such as `self._modules["conv"].stride`.


def current_guards() -> list[Any]:
    """Returns the guards of the graph that Dynamo is compiling."""
    from torch._guards import TracingContext

    return list(TracingContext.get().guards_context.dynamo_guards)


def remove_guard(guard: Any) -> None:
    """Takes one of `current_guards()` away."""
    from torch._guards import TracingContext

    TracingContext.get().guards_context.dynamo_guards.inner.discard(guard)


def guard_identity(source: Any) -> None:
    """Adds a guard that the value is the very object that it is now."""
    from torch._dynamo.guards import GuardBuilder, install_guard

    install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def guard_attribute(source: Any, name: str) -> None:
    """Adds a guard that an attribute of the value equals the constant that it is now."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    install_guard(AttrSource(source, name).make_guard(GuardBuilder.CONSTANT_MATCH))


def source_of_guard(guard: Any) -> Any:
    """Returns the path to the value that a guard checks."""
    return guard.originating_source


def source_of_input(placeholder: torch.fx.Node) -> Any:
    """Returns the path by which Dynamo fetches one of a graph's inputs."""
    return placeholder.meta["grapharg"].source


def _modules_on_path(source: Any) -> list[Any]:
    """Returns the sources of the modules on the way to a value, innermost first."""
    from torch._dynamo.source import NNModuleSource
    from torch._guards import ChainedSource

    modules = []
    while isinstance(source, ChainedSource):
        if isinstance(source, NNModuleSource):
            modules.append(source)
        source = source.base
    return modules


def outermost_module(source: Any) -> Any:
    """Returns the source of the first module on the way to a value, or None if there is none."""
    modules = _modules_on_path(source)
    return modules[-1].base if modules else None


def is_local_variable(source: Any) -> bool:
    """Tells whether the value is a variable of the compiled function, such as `self`."""
    from torch._dynamo.source import LocalSource

    return isinstance(source, LocalSource)


def is_in_torch_nn_layer(source: Any) -> bool:
    """Tells whether the last module on the way to a value is of one of torch's own classes."""
    from torch._dynamo.source import UnspecializedBuiltinNNModuleSource

    modules = _modules_on_path(source)
    return bool(modules) and isinstance(modules[0], UnspecializedBuiltinNNModuleSource)


def is_in_parameters_or_submodules(source: Any) -> bool:
    """Tells whether the path leaves its last module through the parameters or the submodules."""
    modules = _modules_on_path(source)
    if not modules:
        return False
    while modules[0] not in (source, source.base):
        source = source.base
    return getattr(source, "member", None) in ("_modules", "_parameters")


def is_guard_on_module_class(guard: Any) -> bool:
    """Tells whether a guard checks a module's class or methods, and not what attributes it has."""
    from torch._dynamo.source import NNModuleSource

    if not isinstance(guard.originating_source, NNModuleSource):
        return False
    attributes = getattr(guard.create_fn, "keywords", {}).values()
    return all(name in ("forward", "__iter__") for name in attributes)


def recompile_count() -> int:
    """Returns how often Dynamo has compiled the present function before, or 0 outside Dynamo."""
    from torch._guards import CompileContext, TracingContext

    compile_id = CompileContext.current_compile_id()
    if TracingContext.try_get() is None or compile_id is None:
        return 0
    return compile_id.frame_compile_id or 0


def recompile_limit() -> int:
    """Returns the number of compilations of one function after which Dynamo runs it eagerly."""
    from torch._dynamo import config

    return config.recompile_limit


# CUDA


def nvrtc_compile(source: str, function: str, capability: int, options: list[str]) -> bytes:
    """Compiles CUDA C to a CUBIN with all of its kernels, of which `function` is one.

    It needs no GPU and no toolkit. It raises RuntimeError with NVRTC's log, or OSError if there is
    no NVRTC to load.
    """
    from torch.cuda import _utils
    from torch.utils import cpp_extension

    # torch insists on a toolkit's folder, only to look there for headers, and none is included.
    with _toolkit_lock:
        toolkit = cpp_extension.CUDA_HOME
        try:
            cpp_extension.CUDA_HOME = toolkit or torch.__path__[0]
            return _utils._nvrtc_compile(source, function, str(capability), nvcc_options=options)[0]
        finally:
            cpp_extension.CUDA_HOME = toolkit


# Without it, one thread could restore the folder that another had put in place.
_toolkit_lock = threading.Lock()


def load_cubin(cubin: bytes, functions: Sequence[str]) -> dict[str, Any]:
    """Loads kernels onto the current device, and returns them by name."""
    from torch.cuda import _utils

    kernels = _utils._cuda_load_module(cubin, list(functions))
    assert isinstance(kernels, dict)
    return kernels


def kernel_handle(kernel: Any) -> Any:
    """Returns the driver's `CUfunction` for one of the kernels from `load_cubin`."""
    return kernel.func


def cuda_driver() -> Any:
    """Returns the CUDA driver's library, as ctypes has loaded it."""
    return _torch.cuda._utils._get_gpu_runtime_library()


def check_cuda(status: int) -> None:
    """Raises RuntimeError with the driver's message, unless one of its calls has returned 0."""
    _torch.cuda._utils._check_cuda(status)


def cuda_sleep(cycles: int) -> None:
    """Queues a kernel that keeps the current stream busy for that many clock cycles."""
    _torch.cuda._sleep(cycles)
