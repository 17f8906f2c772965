"""`tc.formula` holds the scalar functions for the `formula` method of a user's `tc.Op`.

They take and return scalar expressions, which also have + - * /. Besides the names below, the
module has every function of `MATH_FUNCTIONS`, such as `exp`, `log1p`, `sqrt` and `tanh`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tinyconv.ir.expr import Expr, Load, apply
from tinyconv.ir.expr import select as select
from tinyconv.ir.index import within
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS

abs: Callable[..., Expr] = partial(apply, "abs")
pow: Callable[..., Expr] = partial(apply, "pow")
maximum: Callable[..., Expr] = partial(apply, "max")
minimum: Callable[..., Expr] = partial(apply, "min")
less: Callable[..., Expr] = partial(apply, "lt")
where: Callable[..., Expr] = partial(apply, "where")


def padded(element: Load, outside: float = 0.0) -> Expr:
    """Reads an element of an operand, or gives `outside` where its indices leave the operand."""
    return select(within(element.indices, element.buffer.shape), element, outside)


def __getattr__(name: str) -> Callable[..., Expr]:
    if name not in MATH_FUNCTIONS:
        raise AttributeError(f"module 'tc.formula' has no attribute {name!r}")
    return partial(apply, name)


def __dir__() -> list[str]:
    return [*globals(), *MATH_FUNCTIONS]
