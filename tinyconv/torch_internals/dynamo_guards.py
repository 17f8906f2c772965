"""Reads and changes Dynamo's guards, which a backend may do while it is being called.

A guard checks one value before each call. Its source is the path to that value, such as
`self._modules["conv"].stride`.
"""

from __future__ import annotations

from typing import Any

import torch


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


def guard_absent_hooks(backward_too: bool) -> None:
    """Adds guards that the traced modules that have no hooks still have none.

    Dynamo lists such guards for every module that it calls, but by default does not check them.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard

    names = ["_forward_hooks", "_forward_pre_hooks"]
    if backward_too:
        names += ["_backward_hooks", "_backward_pre_hooks"]
    for guard in current_guards():
        source = guard.originating_source
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT and source.member in names:
            install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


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
