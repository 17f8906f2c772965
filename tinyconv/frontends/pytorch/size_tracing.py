"""Changes torch while it traces a module, so that sizes stay dynamic and no assumption is lost.

It notes each condition that the model relies on, which the importer makes a shape constraint:

    if x.shape[2] % 2 == 0: ...    ->    Eq(Mod(s0, 2), 0), in "model.py, line 12"

torch's own list of guards will not do. It has tests that only choose strides, and lacks any test
whose answer follows from one of those.

It also replaces the few shape rules by which torch would fix a size for no good reason.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import sympy
import torch

from tinyconv import torch_internals
from tinyconv.frontends.pytorch.frames import is_in_model, users_line
from tinyconv.frontends.pytorch.symbols import simplified
from tinyconv.torch_internals import PatchPoint, expr_of, hint_of


class SizeCondition(NamedTuple):
    """Holds a condition on sizes, outside which a trace may be wrong."""

    test: Any  # in sympy
    where: str  # the place that relied on it, for a message


@contextmanager
def tracing_sizes(has_dynamic_sizes: bool) -> Iterator[list[SizeCondition]]:
    """Makes those changes that a trace needs, and gives the list that the conditions go to."""
    log = _ConditionLog()
    with ExitStack() as changes:
        replacements: dict[PatchPoint, Any] = {PatchPoint.NEW_UNBACKED_SIZE: _size_from_data}
        if has_dynamic_sizes:
            changes.enter_context(torch_internals.keeping_small_sizes_symbolic())
            changes.enter_context(torch_internals.allowing_long_products())
            replacements |= log.replacements() | _shape_rule_replacements()
        changes.enter_context(torch_internals.patched(replacements))
        yield log.conditions


def _size_from_data(context: Any, *, min: int = 0, max: int | None = None) -> Any:
    """Gives a custom op's result a size that may be 0 or 1, which torch would assert it is not."""
    return context.new_dynamic_size(min=min, max=max)


class _ConditionLog:
    """Notes each size that this thread turns into a number, and each that the model tests."""

    def __init__(self) -> None:
        self.conditions: list[SizeCondition] = []
        self._thread = threading.get_ident()

    def replacements(self) -> dict[PatchPoint, Any]:
        """Returns versions of torch's conversions and checks that write to this log."""
        return {
            PatchPoint.SYMBOOL_TO_BOOL: self._noting(PatchPoint.SYMBOOL_TO_BOOL, _has_truth),
            PatchPoint.SYMINT_TO_BOOL: self._noting(PatchPoint.SYMINT_TO_BOOL, _has_nonzero_truth),
            # A size that has become a number is in the graph, even if it was torch that asked.
            PatchPoint.GUARD_INT: self._noting(PatchPoint.GUARD_INT, sympy.Eq, from_anywhere=True),
            PatchPoint.GUARD_FLOAT: self._noting(
                PatchPoint.GUARD_FLOAT, sympy.Eq, from_anywhere=True
            ),
            PatchPoint.CHECK: self._noting_check(PatchPoint.CHECK.current()),
        }

    def _note(self, test: Any, caller: FrameType) -> None:
        # A test on a size from the data has an answer only if the graph's assertions give one.
        if not torch_internals.depends_on_data(test):
            self.conditions.append(SizeCondition(test, users_line(caller)))

    def _noting(
        self, point: PatchPoint, condition: Callable[[Any, Any], Any], from_anywhere: bool = False
    ) -> Any:
        """Wraps a conversion to a Python value, so that it notes `condition(expression, value)`."""
        original = point.current()

        def convert(number: Any, *rest: Any) -> Any:
            expr = expr_of(number)  # Afterwards torch may have put the value in its place.
            value = original(number, *rest)
            caller = sys._getframe(1)
            if threading.get_ident() == self._thread and (from_anywhere or is_in_model(caller)):
                self._note(condition(expr, value), caller)
            return value

        return convert

    def _noting_check(self, original: Any) -> Any:
        """Wraps the function behind torch's assertions on sizes, so that it notes the model's."""

        def check(error_type: Any, test: Any, *rest: Any, **options: Any) -> None:
            caller = sys._getframe(1)
            while caller.f_globals is vars(torch) and caller.f_back:  # It is one of the wrappers.
                caller = caller.f_back
            is_models = threading.get_ident() == self._thread and is_in_model(caller)
            if is_models and isinstance(test, torch.SymBool):
                self._note(expr_of(test), caller)
            original(error_type, test, *rest, **options)

        return check


def _has_truth(test: Any, truth: bool) -> Any:
    return test if truth else sympy.Not(test)


def _has_nonzero_truth(size: Any, truth: bool) -> Any:
    return sympy.Ne(size, 0) if truth else sympy.Eq(size, 0)


def _shape_rule_replacements() -> dict[PatchPoint, Any]:
    """Returns versions of torch's rules for shapes that hold at every size."""
    allowed_types = PatchPoint.ALLOWED_OP_TYPES.current()
    replacements = {
        PatchPoint.POOLED_SIZE: _pooled_size,
        PatchPoint.MAX_POOL1D: _max_pool1d,
        PatchPoint.SQUEEZE_FUNCTION: _squeezing_like_example(torch.squeeze),
        PatchPoint.SQUEEZE_METHOD: _squeezing_like_example(torch.Tensor.squeeze),
        # To rebuild a size, torch may put a plain function in the graph, which it would refuse.
        PatchPoint.ALLOWED_OP_TYPES: lambda verifier: (*allowed_types(verifier), FunctionType),
    }
    roundings = PatchPoint.SIZE_CEIL, PatchPoint.SIZE_FLOOR
    for point in (*roundings, PatchPoint.SIZE_MIN, PatchPoint.SIZE_MAX):
        replacements[point] = _simplifying(point.current())
    return replacements


def _simplifying(method: Any) -> Any:
    """Wraps an operation on symbolic sizes, so that its result is simplified at once.

    Padding as TensorFlow does would otherwise triple a size's text at each stride, and stall sympy.
    """

    def call(*nodes: Any) -> Any:
        return torch_internals.rewrite_integer_node(method(*nodes), simplified)

    return call


def _squeezing_like_example(original: Any) -> Any:
    """Wraps `squeeze` to drop a dynamic axis that is 1 in the example, which torch would keep."""

    def squeeze(input: Any, *args: Any, **kwargs: Any) -> Any:
        x = input  # A caller may pass it under torch's name.
        dim_arguments = [*args, *kwargs.values()]
        dims: Any = range(x.ndim)
        if dim_arguments:
            dims = {dim % max(x.ndim, 1) for dim in torch_internals.tree_leaves(dim_arguments)}
        ones = [dim for dim, size in enumerate(x.shape) if dim in dims and hint_of(size) == 1]
        dynamic_ones = [dim for dim in ones if isinstance(x.shape[dim], torch.SymInt)]
        if not dynamic_ones:
            return original(x, *args, **kwargs)

        # Each comparison is noted as a condition, so that every call must lose the same axes.
        for dim in dynamic_ones:
            bool(x.shape[dim] == 1)
        for dim in dims:
            if dim not in ones:
                bool(x.shape[dim] != 1)
        for dim in reversed(ones):
            x = x.select(dim, 0)
        return x

    return squeeze


def _pooled_size(
    size: Any, kernel: int, before: int, after: int, stride: int, dilation: int, ceil_mode: bool
) -> Any:
    """Returns the size of a pool's result, without the branch that torch's own rule has."""
    last_start = size + before + after - dilation * (kernel - 1) - 1
    if not ceil_mode:
        return last_start // stride + 1
    # A further window counts, unless it would start in the padding at the end.
    return torch.sym_min(last_start + stride - 1, size + before - 1) // stride + 1


def _max_pool1d(
    x: Any,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """Pools as a 2-D image of one row, since torch's own `max_pool1d` fixes the length."""

    def in_2d(for_rows: int, value: Any) -> tuple[int, int]:
        return for_rows, value if isinstance(value, int) else value[0]

    window = in_2d(1, kernel_size), in_2d(1, stride or kernel_size)
    y = torch.max_pool2d(x.unsqueeze(-2), *window, in_2d(0, padding), in_2d(1, dilation), ceil_mode)
    return y.squeeze(-2)
