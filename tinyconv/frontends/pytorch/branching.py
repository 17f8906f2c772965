"""Traces both sides of a Python `if` on a size that depends on the data.

    kept = boxes[scores > 0.5]
    if len(kept) == 0:          ->    cond(<a trace that stops at the test, and returns it>,
        return empty                       <a whole trace in which it is true>,
    return nms(kept)                       <a whole trace in which it is false>)

torch has no answer for such a test, and so cannot go on. Here a trace is given the answers to its
first few tests, and ends at the next one. Each trace starts from the inputs, and assumes no more
than the tests before it have shown. `programs` computes only once what they have in common.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, Generic, TypeVar

import torch

from tinyconv.errors import InputError
from tinyconv.frontends.pytorch.failures import needs_data
from tinyconv.frontends.pytorch.frames import is_in_importer, is_in_model, users_line
from tinyconv.frontends.pytorch.substitutes import overriding
from tinyconv.torch_internals import (
    PatchPoint,
    assume,
    is_about_sizes,
    leaving_traced_modules,
    patched,
)

MOST_FORKS = 15  # Each takes two more traces, and repeats in the program all that follows it.

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Fork(Generic[T]):
    """Holds what follows each answer to a test. A string says how the model fails on that side."""

    where: str  # the line of the test
    then: T | str
    otherwise: T | str

    @property
    def traced(self) -> list[T]:
        return [side for side in (self.then, self.otherwise) if not isinstance(side, str)]

    def map(self, function: Callable[[T], U]) -> Fork[U]:
        then, otherwise = (
            side if isinstance(side, str) else function(side)
            for side in (self.then, self.otherwise)
        )
        return Fork(self.where, then, otherwise)

    def problem(self, answer: bool) -> str:
        """Returns the message for a call that takes a side on which the model fails."""
        failure = self.then if answer else self.otherwise
        return f"the test in {self.where} is {answer}, and then the module fails: {failure}"

    def taken(self, answer: Any) -> T:
        side = self.then if answer else self.otherwise
        if isinstance(side, str):
            raise InputError(self.problem(bool(answer)))
        return side


class _Stop(BaseException):
    """Ends a call at a test. It is no `Exception`, so that the model does not catch it."""


class DecisionPath:
    """Gives one trace the answers to its first tests. `stopped_at` is the line of the next one."""

    def __init__(self, decisions: Sequence[bool]) -> None:
        self.stopped_at: str | None = None
        self._decisions = iter(decisions)
        self._thread = threading.get_ident()
        self._is_in_forward = False

    @contextmanager
    def following(self, module: torch.nn.Module) -> Iterator[None]:
        """Returns a context in which the module's `forward` returns the first unanswered test."""
        forward = module.forward

        @wraps(forward)
        def until_stopped(*args: Any, **kwargs: Any) -> Any:
            if self._is_in_forward or threading.get_ident() != self._thread:
                return forward(*args, **kwargs)
            self._is_in_forward = True
            try:
                with leaving_traced_modules():
                    return forward(*args, **kwargs)
            except _Stop as stop:
                return stop.args[0]
            finally:
                self._is_in_forward = False

        points = PatchPoint.SYMBOOL_TO_BOOL, PatchPoint.SYMINT_TO_BOOL
        with (
            overriding(vars(module), "forward", until_stopped),
            patched({point: self._deciding(point.current()) for point in points}),
        ):
            yield

    def _deciding(self, original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def to_bool(number: Any) -> bool:
            caller = sys._getframe(1)
            while is_in_importer(caller) and caller.f_back:
                caller = caller.f_back
            try:
                return original(number)
            except RuntimeError as error:
                is_ours = self._is_in_forward and threading.get_ident() == self._thread
                is_models = is_ours and is_in_model(caller)
                if not (is_models and needs_data(error) and is_about_sizes(number)):
                    raise
            test = number if isinstance(number, torch.SymBool) else number != 0
            decision = next(self._decisions, None)
            if decision is None:
                self.stopped_at = users_line(caller)
                raise _Stop(test)
            assume(test, decision)
            return decision

        return to_bool
