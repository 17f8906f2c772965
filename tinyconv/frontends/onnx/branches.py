"""Converts ONNX's If, as a `Cond` of which only one side runs.

A value's rank cannot depend on the call. So if a condition on sizes picks between ranks, as torch's
export of `squeeze` does, only one branch is imported. guesses.py chooses it, and each call
checks that it is the right one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.channels import DynamicChannelsError
from tinyconv.frontends.builder.control import add_cond, as_flag
from tinyconv.frontends.builder.elements import MOST_ELEMENTS
from tinyconv.frontends.builder.graph import Checkpoint, Graph, Value
from tinyconv.frontends.builder.sizes import hint_of
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.containers import SEQUENCES, Form, zeros
from tinyconv.frontends.onnx.size_arithmetic import as_data, has_sizes, model_dtype, selected
from tinyconv.ir.binding import names_in

BRANCHES = {True: "then_branch", False: "else_branch"}


class _UnlikeError(UnsupportedError):
    """Says that no `Cond` can give the results of both branches."""


class _NewFormError(Exception):
    """Says that the first branch must be traced again, to give a sequence in another form."""


class _InvalidBranchError(GraphError):
    """Says that one branch does not take the shapes that it is given."""

    def __init__(self, is_true: bool, cause: GraphError) -> None:
        super().__init__(str(cause))
        self.is_true = is_true


@converts("If")
def _if(call: OnnxCall) -> list[Any]:
    condition = call[0]
    if (is_true := fixed_condition(call)) is not None:
        return _branch(call, is_true)
    try:
        return _both_branches(call)
    except _UnlikeError:
        if isinstance(condition, Value):
            raise
    test = condition.item()
    is_true = call.guesses.branch(call.node.output[0], bool(hint_of(call.graph, test)))
    problem = f"it gives another rank at these sizes, and only its {BRANCHES[is_true]} is imported"
    if not names_in(test).isdisjoint(call.graph._late_sizes):
        return _cond(call, {}, is_true, problem)  # Its flag keeps those sizes measured.
    call.graph.require(
        test >= 1 if is_true else test <= 0,
        f"If {call.layer!r}: {problem}; give from_onnx the sizes with shapes=",
    )
    return _branch(call, is_true)


def fixed_condition(call: OnnxCall) -> bool | None:
    """Returns an If's condition if that is a constant."""
    is_fixed = isinstance(call[0], np.ndarray) and not has_sizes(call[0])
    return bool(call[0].all()) if is_fixed else None


def _branch(call: OnnxCall, is_true: bool) -> list[Any]:
    return call.subgraph(call.need(BRANCHES[is_true]), [])


def _both_branches(call: OnnxCall) -> list[Any]:
    """Adds the `Cond`. A branch that is invalid at these shapes fails only when it is taken."""
    start, forms = Checkpoint(call.graph), dict[int, Form]()
    while True:
        try:
            return _cond(call, forms)
        except _NewFormError:
            start.restore()
        except _InvalidBranchError as invalid:
            start.restore()
            return _cond(call, {}, first=not invalid.is_true, problem=str(invalid))
        except _UnlikeError:
            start.restore()
            raise


def _cond(
    call: OnnxCall, forms: dict[int, Form], first: bool = True, problem: str | None = None
) -> list[Any]:
    """Adds a `Cond` of the branch `first`, and of the other branch or else a check that fails.

    It keeps in `forms` that of each result which is a sequence of dynamic length.
    """
    graph = call.graph
    outer_sizes = graph._given_sizes | graph._late_sizes
    sides: list[list[Any]] = []
    values: list[Value] = []  # those of the first side

    def trace(is_true: bool) -> list[Value]:
        try:
            sides.append(_branch(call, is_true))
        except GraphError as error:
            if problem or isinstance(error, DynamicChannelsError):
                raise
            raise _InvalidBranchError(is_true, error) from error
        if _improve_forms(forms, sides, outer_sizes) and len(sides) == 2:
            raise _NewFormError
        results = enumerate(sides[-1])
        return [x for n, result in results for x in _values_in(graph, result, forms.get(n))]

    def one(_: list[Value]) -> list[Value]:
        values.extend(trace(first))
        return values

    def other(_: list[Value]) -> list[Value]:
        if problem is None:
            return trace(not first)
        graph.assumptions.append((-1, f"If {call.layer!r}: {problem}"))
        return [_zeros_like(value, outer_sizes) for value in values]

    flag = as_flag(graph, as_data(graph, call[0]))
    picked = iter(add_cond(flag if first else ~flag, one, other, call.layer))
    results = [_with_values(result, forms.get(n), picked) for n, result in enumerate(sides[0])]
    if has_sizes(call[0]) and problem is None:
        # Sizes that a test of sizes picks stay symbolic.
        for number, (then, otherwise) in enumerate(zip(*sides, strict=True)):
            if _are_sizes(then, otherwise, outer_sizes):
                results[number] = selected(call[0].reshape(()), then, otherwise)
    return results


def _improve_forms(forms: dict[int, Form], sides: list[list[Any]], outer_sizes: set[str]) -> bool:
    """Checks that the sides so far are alike, and tells whether a sequence needs a new form."""
    before = dict(forms)
    for number, results in enumerate(zip(*sides, strict=True)):
        kinds = list(dict.fromkeys(map(_kind, results)))
        if len(kinds) > 1:
            raise _UnlikeError(
                f"its branches give {' and '.join(kinds)}; "
                "fix the input that it tests with values={name: value}"
            )
        if not isinstance(results[0], SEQUENCES):
            continue
        if all(isinstance(x, list) for x in results) and len(set(map(len, results))) == 1:
            continue
        for form in filter(None, (Form.of(x, outer_sizes) for x in results)):
            if form.improves_on(forms.get(number)):
                forms[number] = form
    return forms != before


def _kind(result: Any) -> str:
    """Describes what both branches must agree on."""
    if result is None:
        return "an empty optional"
    if isinstance(result, SEQUENCES):
        return "a sequence"
    return f"{model_dtype(result)} of rank {result.ndim}"


def _values_in(graph: Graph, result: Any, form: Form | None) -> list[Value]:
    if form:
        return form.values(graph, result)
    items = [] if result is None else result if isinstance(result, list) else [result]
    return [as_data(graph, item) for item in items]


def _with_values(result: Any, form: Form | None, values: Iterator[Value]) -> Any:
    """Undoes `_values_in`, with other values."""
    if form:
        return form.sequence(values)
    if isinstance(result, list):
        return [next(values) for _ in result]
    return None if result is None else next(values)


def _zeros_like(x: Value, outer_sizes: set[str]) -> Value:
    shape = [size if names_in(size) <= outer_sizes else 0 for size in x.shape]
    return zeros(x.graph, shape, x.dtype)


def _are_sizes(first: Any, second: Any, outer_sizes: set[str]) -> bool:
    """Tells whether both are a few integers, which are known outside their branches."""
    return all(
        isinstance(x, np.ndarray)
        and x.shape == first.shape
        and 0 < x.size <= MOST_ELEMENTS
        and model_dtype(x).kind in "ib"
        and names_in(tuple(x.flat)) <= outer_sizes
        for x in (first, second)
    )
