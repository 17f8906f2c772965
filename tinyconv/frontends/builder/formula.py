"""`tc.formula`: the functions, beside + - * /, that the formula of an op of your own can use."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tinyconv.ir.expr import Expr, Load, apply
from tinyconv.ir.expr import select as select
from tinyconv.ir.index import within

Function = Callable[..., Expr]

exp: Function = partial(apply, "exp")
log: Function = partial(apply, "log")
sqrt: Function = partial(apply, "sqrt")
tanh: Function = partial(apply, "tanh")
erf: Function = partial(apply, "erf")
sin: Function = partial(apply, "sin")
cos: Function = partial(apply, "cos")
abs: Function = partial(apply, "abs")
pow: Function = partial(apply, "pow")
maximum: Function = partial(apply, "max")
minimum: Function = partial(apply, "min")
less: Function = partial(apply, "lt")
where: Function = partial(apply, "where")


def padded(element: Load, outside: float = 0.0) -> Expr:
    """An element of an operand, or `outside` where its indices leave the operand."""
    return select(within(element.indices, element.buffer.shape), element, outside)
