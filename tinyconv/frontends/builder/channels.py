"""Refuses a dynamic size on an axis whose length a weight decides."""

from __future__ import annotations

from collections.abc import Mapping

from tinyconv.errors import GraphError
from tinyconv.ir.sizes import Size


class DynamicChannelsError(GraphError):
    """Says that a weight meets a dynamic size. An importer starts again with the sizes `fixed`."""

    def __init__(self, message: str, fixed: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.fixed = fixed or {}


def check_fixed(what: str, size: int, wanted: int) -> None:
    """Raises if `size` is dynamic, for an axis whose length a weight fixes at `wanted`."""
    if isinstance(size, Size):
        fixed = {size.symbol.name: wanted} if size.symbol else {}
        raise DynamicChannelsError(
            f"{what} is the open size {size}, but the weight fixes it; give {wanted}", fixed
        )
