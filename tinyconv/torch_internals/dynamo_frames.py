"""Lets a backend decide which frames Dynamo traces.

Each `torch.compile` makes a *callback*, which gets every frame that has no valid entry in Dynamo's
cache. An entry is code to run in the frame's place, with guards, for one backend. Dynamo's own way
to skip a function is a mark on its code, which holds for all arguments and for all backends.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any

import torch

# It takes a frame's arguments and free variables by name, and tells whether the frame may be left.
FrameGuard = Callable[[Mapping[str, Any]], bool]
# It takes a frame's code, globals and locals. It returns a guard, or None to have the frame traced.
FrameScreen = Callable[[CodeType, dict[str, Any], Mapping[str, Any]], FrameGuard | None]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def screen_frames(screen: FrameScreen, tracing: Callable[[], AbstractContextManager[Any]]) -> None:
    """Makes the `torch.compile` that is calling a backend now ask `screen` about its later frames.

    A frame that gets a guard runs as it is for as long as that holds, and its callees are screened
    in turn. Any other is traced inside `tracing()`, as the function that is being compiled now
    always is. Nothing but this one callback changes, and not even that with `fullgraph=True`, or if
    it has a screen already.
    """
    from torch._dynamo import convert_frame, decorators, types

    plain: Any = convert_frame.CatchErrorsWrapper
    running = _innermost_frame_of(plain.__call__.__code__)
    if running is None:
        return
    callback, exempt = running.f_locals["self"], running.f_locals["frame"].f_code
    may_break = isinstance(callback._torchdynamo_orig_backend, convert_frame.ConvertFrame)
    if type(callback) is not plain or not may_break:
        return

    def call(self: Any, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        # Dynamo looks for this caller too, but would find the present function in the way.
        if sys._getframe(1).f_code is decorators._nonrecursive_disable_wrapper_code:
            return types.ConvertFrameReturn(apply_to_code=False)
        if not _would_be_traced(frame):
            return plain.__call__(self, frame, cache_entry, frame_state)
        if frame.f_code is not exempt and _has_room(frame.f_code):
            with torch._C.DisableTorchFunction():
                guard = screen(frame.f_code, frame.f_globals, frame.f_locals)
            if guard:
                return _entry_that_changes_nothing(frame.f_code, frame_state, guard)
        with tracing():
            return plain.__call__(self, frame, cache_entry, frame_state)

    def reduce(self: Any) -> Any:
        """A copy of a compiled module starts without a screen, as the module itself did."""
        return plain, (self._torchdynamo_orig_backend, self.hooks)

    methods = {"__call__": call, "__reduce__": reduce}
    callback.__class__ = type("ScreenedCallback", (plain,), methods)


def _innermost_frame_of(code: CodeType) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame


def _would_be_traced(frame: Any) -> bool:
    """Tells whether the frame is a plain function's, and not one that Dynamo skips at no cost."""
    from torch._dynamo import convert_frame, trace_rules

    flags = frame.f_code.co_flags
    if flags & _RESUMABLE or not flags & inspect.CO_OPTIMIZED or trace_rules.check(frame.f_code):
        return False
    return bool(convert_frame.has_tensor_in_frame(frame))


def _has_room(code: CodeType) -> bool:
    """Tells whether one more entry would leave half of Dynamo's limit to the traced ones."""
    from torch._dynamo import config, eval_frame

    return bool(2 * len(eval_frame._debug_get_cache_entry_list(code)) < config.recompile_limit)


def _entry_that_changes_nothing(code: CodeType, frame_state: Any, guard: FrameGuard) -> Any:
    """Returns the answer by which a callback has the code run as it is, while the guard holds."""
    from torch._dynamo import convert_frame, guards, types, utils

    def check(variables: Mapping[str, Any]) -> bool:
        with torch._C.DisableTorchFunction():
            return guard(variables)

    manager = guards.GuardManagerWrapper()
    manager.root.add_lambda_guard(check, ["tinyconv found nothing to compile in the frame"], None)
    manager.global_scope, manager.closure_vars = {"G": {}}, {}  # for the reasons of a recompilation
    manager.diff_guard_sources.add(manager.root.get_source())  # for `skip_guard_eval_unsafe`
    manager.finalize()
    copy = code.replace()  # The code owns its entries out of the collector's sight.
    with convert_frame.compile_lock:
        utils.orig_code_map[copy] = code
        convert_frame.input_codes.add(code)  # `torch.compiler.reset()` clears these codes' entries.
        compile_id = convert_frame.get_compile_id(frame_state)
    entry: Any = copy, manager, compile_id, f"Untraced: {code.co_name}"
    return types.wrap_guarded_code(types.GuardedCode(*entry))
