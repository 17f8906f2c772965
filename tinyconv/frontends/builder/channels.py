"""Refuses a dynamic size on an axis whose length a weight decides."""

from __future__ import annotations

from collections.abc import Mapping

from tinyconv.errors import GraphError
from tinyconv.ir.sizes import Size


class DynamicChannelsError(GraphError):
    """Reports a dynamic size on an axis that must match a weight, such as the channels.

    `fixed` maps the size's name to the value that the weight needs. An importer catches the error,
    and builds the graph again with that value.
    """

    def __init__(self, message: str, fixed: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.fixed = fixed or {}


def check_fixed(what: str, size: int, required: int) -> None:
    """Raises if `size` is dynamic, for an axis whose length a weight fixes at `required`."""
    if isinstance(size, Size):
        fixed = {size.symbol.name: required} if size.symbol else {}
        raise DynamicChannelsError(
            f"{what} is the dynamic size {size}, but the weight fixes it; give {required}", fixed
        )
