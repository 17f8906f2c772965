"""Reads and rewrites symbolic sizes.

A `SymInt`, `SymFloat` or `SymBool` wraps a `SymNode`, which holds an expression in sympy and the
value that the expression has for the example inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

# For the parts that have no type annotations.
_torch: Any = torch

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


def data_symbols(values: Sequence[Any]) -> set[Any]:
    """Returns the symbols for values in tensors that these numbers and tensors' shapes have."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    kinds = (torch.Tensor, *SYMBOLIC_TYPES)
    return set(free_unbacked_symbols([x for x in values if isinstance(x, kinds)]))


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
