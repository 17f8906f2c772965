"""Runs ops on fake tensors, which have no data and whose sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

# For the parts that have no type annotations.
_torch: Any = torch

# The names, apart from those of symbols and of Python's built-ins, that `python_text` may use.
NAMES_IN_TEXT = {"math": math, "torch": torch}


class SymbolicWorld:
    """Makes symbolic numbers, and notes each condition on them that torch comes to rely on."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._shapes: Any = ShapeEnv(allow_scalar_outputs=False, duck_shape=False)
        self._symbols: list[Any] = []

    def new_number(self, hint: int | float) -> Any:
        """Returns a new symbolic float, or a size of at least 2. The order fixes their names."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"number{len(self._symbols)}")
        if isinstance(hint, float):
            symbol = self._shapes.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
            number = self._shapes.create_symfloatnode(symbol, hint=hint, source=source)
        else:
            symbol = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            number = self._shapes.create_symintnode(symbol, hint=hint, source=source)
        self._symbols.append(symbol)
        return number

    def conditions(self) -> list[str]:
        """Returns, as Python text, all that torch has assumed of the numbers so far."""
        least = [f"{symbol} >= 2" for symbol in self._symbols if symbol.is_integer]
        return [*least, *(python_text(guard.expr) for guard in self._shapes.guards)]

    @contextmanager
    def faking(self) -> Iterator[None]:
        """Makes every new tensor a fake one. The caller holds `compile_lock()`."""
        from torch._dispatch.python import enable_python_dispatcher
        from torch._subclasses.fake_tensor import FakeTensorMode

        with FakeTensorMode(shape_env=self._shapes), enable_python_dispatcher():
            yield


def python_text(expr: Any) -> str:
    """Returns Python's spelling of one of torch's expressions in sympy."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expr))


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, _torch._subclasses.FakeTensor)


def is_faking() -> bool:
    """Tells whether this thread's ops give fake tensors."""
    return _torch._C._get_dispatch_mode(_torch._C._TorchDispatchModeKey.FAKE) is not None


def outside_all_modes() -> AbstractContextManager[None]:
    """Returns a context in which ops run for real, and no mode sees them."""
    return _torch._C._DisableTorchDispatch()  # type: ignore[no-any-return]
