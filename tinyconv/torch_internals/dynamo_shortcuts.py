"""Puts a backend's own functions in the place of some of Dynamo's guards, and of its fetching.

`dynamo_guards` says what guards and sources are. All this works only while a backend is called.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

_torch: Any = torch  # for the parts that have no type annotations

# It takes a dict, and returns a number that no other dict has, and that any write to it changes.
dict_version: Callable[[dict[Any, Any]], int] = _torch._C._dynamo.guards.dict_version

_SHALLOW_GUARDS = {
    "CONSTANT_MATCH",
    "DICT_KEYS_MATCH",
    "EQUALS_MATCH",
    "NOT_PRESENT_IN_GENERIC_DICT",
    "SEQUENCE_LENGTH",
    "TENSOR_MATCH",
    "TYPE_MATCH",
    "_never_skip",
}


def is_tracing_a_frame() -> bool:
    """Tells whether the caller runs inside Dynamo's compilation of a frame."""
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None) is not None


def _output_graph() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def is_shallow_guard(guard: Any) -> bool:
    """Tells whether a guard reads only a class, a constant, some keys or a tensor's metadata."""
    return guard.create_fn_name() in _SHALLOW_GUARDS


def last_step(source: Any) -> tuple[Literal["module", "attribute", "item"], Any, Any] | None:
    """Returns the kind of a path's last step, the path before it, and the step's name or key.

    The step "module" goes nowhere, and only says that the value is one. Other kinds give None.
    """
    from torch._dynamo import source as sources

    if isinstance(source, sources.UnspecializedNNModuleSource):
        return "module", source.base, None
    if type(source) in (sources.AttrSource, sources.UnspecializedParamBufferSource):
        return "attribute", source.base, source.member
    if type(source) is sources.DictGetItemSource and type(source.index) is str:
        return "item", source.base, source.index
    return None


def value_at(source: Any) -> Any:
    """Returns the real value that a path leads to, in the call that Dynamo is compiling."""
    from torch._dynamo.guards import _get_closure_vars

    graph = _output_graph()
    scopes = {"L": graph.local_scope, "G": graph.global_scope}
    return eval(source.name, scopes, dict(_get_closure_vars()))


class _FailedGuardsError(Exception):
    """Fails a guard. Dynamo reads its text only to say why it compiles again."""

    def __str__(self) -> str:
        tree, value = self.args
        return "; ".join(tree.check_verbose(value).verbose_code_parts)


def _never_skip(builder: Any, guard: Any) -> None:
    """Gives a value an unusual accessor. Dynamo then checks it even if its dict is unchanged."""
    from torch._dynamo.guards import GuardManagerType

    manager = builder.get_guard_manager(guard)
    manager.lambda_manager(id, f"id({guard.name})", 0, GuardManagerType.GUARD_MANAGER)


def always_check_weights(guards: Sequence[Any]) -> None:
    """Keeps Dynamo from skipping those of its guards that check a tensor in a dict.

    torch 2.11 does so by default, and misses a weight's new shape, layout or `requires_grad`.
    """
    from torch._dynamo.guards import install_guard

    for guard in guards:
        if guard.create_fn_name() == "TENSOR_MATCH" and last_step(guard.originating_source):
            install_guard(guard.originating_source.make_guard(_never_skip))


def delegate_guards(
    root: Any, guards: Sequence[Any], check: Callable[[Any, Callable[[Any], bool]], bool]
) -> None:
    """Adds a guard that calls `check(value, full_check)` with the value at the source `root`.

    `full_check(value)` runs `guards`, whose paths all lead through `root`.
    """
    from torch._dynamo.guards import install_guard

    def build(builder: Any, own_guard: Any) -> None:
        tree = _torch._C._dynamo.guards.RootGuardManager()
        inner = copy.copy(builder)
        inner._cached_guard_managers = {root.name: tree}
        inner.no_tensor_aliasing_names, inner.no_tensor_aliasing_guard_managers = [], []
        for guard in sorted(guards):
            guard.create(inner)
            if inner.no_tensor_aliasing_guard_managers:
                # Dynamo compares this tensor with those outside `root`, so must reach it itself.
                inner.no_tensor_aliasing_guard_managers.clear()
                guard.create(builder)

        def passes(value: Any) -> bool:
            if not check(value, tree.check):
                raise _FailedGuardsError(tree, value)
            return True

        manager = builder.get_guard_manager(own_guard)
        manager.add_lambda_guard(passes, [f"the layers of {root.name} are the same"], None)
        _never_skip(builder, own_guard)
        builder.guard_manager.diff_guard_sources.add(root.name)  # for `skip_guard_eval_unsafe`

    install_guard(root.make_guard(build))


@cache
def _call_source() -> Any:
    """Returns a class of source, whose value a global function makes from that of its base."""
    from torch._guards import ChainedSource

    @dataclass(frozen=True)
    class CallSource(ChainedSource):
        function: str

        @property
        def _name_template(self) -> str:
            return f"G[{self.function!r}]({{0}})"

        def reconstruct(self, codegen: Any) -> None:
            codegen.extend_output(codegen.load_function_name(self.function, True))
            codegen(self.base)
            codegen.call_function(1, False)

    return CallSource


def delegate_inputs(
    root: Any, fetch: Callable[[Any], Sequence[Any]], places: Mapping[Any, int]
) -> None:
    """Has Dynamo take some inputs from the list that `fetch` makes of the value at `root`.

    `places` has their sources, each with its index in that list.
    """
    from torch._dynamo.source import GetItemSource

    graph = _output_graph()
    function = graph.install_global("__tinyconv_fetch", _torch.compiler.disable(fetch))
    fetched = _call_source()(root, function)
    for argument in graph.graphargs:
        if argument.source in places:
            argument.source = GetItemSource(fetched, places[argument.source])


def dispatch_through_python() -> None:
    """Lets every op take fake tensors with symbolic sizes, until Dynamo has traced this frame."""
    from torch._dispatch.python import enable_python_dispatcher

    (stack := ExitStack()).enter_context(enable_python_dispatcher())
    _output_graph().add_cleanup_hook(stack.close)
