"""Refuses a dynamic size on an axis whose length a weight decides."""

from __future__ import annotations

from tinyconv.errors import GraphError
from tinyconv.ir.sizes import Size


class DynamicChannelsError(GraphError):
    """Reports a dynamic size on an axis that must match a weight, such as the channels.

    `fixed` maps the size's name to the value that the weight needs. An importer catches the error,
    and builds the graph again with that value.
    """

    def __init__(self, message: str, size: int = 0, required: int = 0) -> None:
        super().__init__(message)
        self.size = size
        self.required = required
        self.fixed = {size.symbol.name: required} if isinstance(size, Size) and size.symbol else {}


def check_fixed(what: str, size: int, required: int) -> None:
    """Raises if `size` is dynamic, for an axis whose length a weight fixes at `required`."""
    if isinstance(size, Size):
        raise DynamicChannelsError(
            f"{what} is the dynamic size {size}, but the weight fixes it; give {required}",
            size,
            required,
        )
