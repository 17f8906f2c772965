"""Reads the conditions on sizes under which an exported program holds.

This is for a program that the user has exported, and whose tracing `size_tracing` thus did not see.
torch keeps its guards as Python text, the only form that a .pt2 file has, so that is parsed:

    (L['x'].size()[2] % 4) == 0    ->    Eq(PythonMod(s0, 4), 0)
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from tinyconv import torch_internals
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.pytorch.exported import user_inputs
from tinyconv.frontends.pytorch.size_tracing import SizeCondition
from tinyconv.torch_internals import expr_of, sympy_function


def _divide(dividend: Any, divisor: Any) -> Any:
    are_integers = dividend.is_integer and divisor.is_integer
    return sympy_function("IntTrueDiv" if are_integers else "FloatTrueDiv")(dividend, divisor)


OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Div: _divide,
    ast.FloorDiv: sympy_function("FloorDiv"),
    ast.Mod: sympy_function("PythonMod"),
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Not: sympy.Not,
}
FUNCTIONS: dict[str, Any] = {
    "abs": sympy.Abs,
    "max": sympy_function("Max"),
    "min": sympy_function("Min"),
    "torch.sym_max": sympy_function("Max"),
    "torch.sym_min": sympy_function("Min"),
    "torch.sym_float": sympy_function("ToFloat"),
    "math.floor": sympy_function("FloorToInt"),
    "math.ceil": sympy_function("CeilToInt"),
    "math.trunc": sympy_function("TruncToInt"),
}
# A program does not depend on the strides of its inputs, so guards on them do not apply.
ON_STRIDES = re.compile(r"\.stride\(\)|\.storage_offset\(\)|IsNonOverlappingAndDense")
# torch starts every range here, and yet lets a call have the sizes 0 and 1.
DEFAULT_LOWER_BOUND = 2


def stated_conditions(exported: ExportedProgram) -> list[SizeCondition]:
    """Lists the ranges of a program's dynamic dimensions, its assertions, and its guards."""
    conditions = [
        SizeCondition(test, "the exported program")
        for test in (*_range_tests(exported), *_asserted_tests(exported))
        if not torch_internals.depends_on_data(test)
    ]
    guards = [text for text in torch_internals.guard_texts(exported) if not ON_STRIDES.search(text)]
    sizes = _sizes_by_spelling(exported) if guards else {}
    for text in guards:
        test = _to_sympy(ast.parse(text.strip(), mode="eval").body, sizes)
        readable = re.sub(r"L\['(\w+)'\]", r"\1", text)  # L['x'] becomes x.
        conditions.append(SizeCondition(test, f"the exported program, {readable}"))
    return conditions


def _range_tests(exported: ExportedProgram) -> Iterator[Any]:
    for size, bounds in exported.range_constraints.items():
        if bounds.lower > DEFAULT_LOWER_BOUND:
            yield size >= bounds.lower
        if bounds.upper.is_Integer:
            yield size <= bounds.upper


def _asserted_tests(exported: ExportedProgram) -> Iterator[Any]:
    for node in exported.graph.nodes:
        if torch_internals.is_scalar_assertion(node.target) and node.all_input_nodes:
            test = node.args[0].meta["val"]
            if isinstance(test, torch.SymBool):
                yield expr_of(test)


def _inputs_by_spelling(exported: ExportedProgram) -> dict[str, int]:
    """Returns the position of each flat input, under every spelling that a guard may have."""
    spec = exported.call_spec.in_spec
    positions = {f"L['flat_args'][{position}]": position for position in range(spec.num_leaves)}

    # These are the module's own arguments, with each input's position in the place of the input.
    args, kwargs = spec.unflatten(range(spec.num_leaves))
    signature = exported.module_call_graph[0].signature
    names = signature.forward_arg_names if signature else None
    arguments = dict(zip(names or [], args, strict=False)) | kwargs
    for name, argument in arguments.items():
        # The items of `*inputs` are named inputs_0 and so on, but are spelt L['inputs'][0].
        as_starred = re.sub(r"(.+)_(\d+)$", r"L['\1'][\2]", name)
        for subscripts, position in torch_internals.leaves_by_path(argument).items():
            positions[f"{as_starred}{subscripts}"] = position
            positions[f"L[{name!r}]{subscripts}"] = position
    return positions


def _sizes_by_spelling(exported: ExportedProgram) -> dict[str, Any]:
    """Returns each size of an input in sympy, under spellings such as "L['x'].size()[2]"."""
    examples = [node.meta["val"] for node in user_inputs(exported)]
    sizes = {}
    for spelling, position in _inputs_by_spelling(exported).items():
        for axis, size in enumerate(getattr(examples[position], "shape", ())):
            is_symbolic = isinstance(size, torch.SymInt)
            sizes[f"{spelling}.size()[{axis}]"] = expr_of(size) if is_symbolic else sympy.S(size)
    return sizes


def _to_sympy(tree: ast.expr, sizes: Mapping[str, Any]) -> Any:
    """Translates a parsed guard, or raises UnsupportedError if it tests more than sizes."""

    def apply(function: Any, *operands: ast.expr) -> Any:
        return function(*(_to_sympy(operand, sizes) for operand in operands))

    match tree:
        case ast.Constant(int() | float() as number):
            return sympy.S(number)
        case ast.Subscript() if ast.unparse(tree) in sizes:
            return sizes[ast.unparse(tree)]
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return apply(OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
            return apply(OPERATORS[type(op)], left, right)
        case ast.BoolOp(op, operands):
            return apply(OPERATORS[type(op)], *operands)
        case ast.Call(function, operands, []) if ast.unparse(function) in FUNCTIONS:
            return apply(FUNCTIONS[ast.unparse(function)], *operands)
    raise UnsupportedError(
        f"the exported program has a guard on {ast.unparse(tree)}, which a call cannot check; "
        "export it with fixed sizes"
    )
