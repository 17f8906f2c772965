"""The containers in which an imported torch module takes its arguments and returns its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinyconv.errors import InputError
from tinyconv.ir.frozen import cached_property


def _spec(skeleton: Any) -> Any:
    from tinyconv.torch_internals import tree_structure  # importing torch takes seconds

    return tree_structure(skeleton)


@dataclass(frozen=True)
class Structure:
    """Each skeleton is such a container with numbers for leaves, so it pickles without torch."""

    arguments: Any
    results: Any
    fixed: Mapping[int, Any]  # by leaf, the arguments that are not tensors

    @cached_property
    def _specs(self) -> tuple[Any, Any]:
        return _spec(self.arguments), _spec(self.results)

    def flatten(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """The tensors of a call in the module's own form."""
        if all(hasattr(argument, "shape") for argument in arguments):
            return arguments
        count = len(self.arguments[0])  # any others are the module's parameters
        try:
            given = self._specs[0].flatten_up_to((tuple(arguments[:count]), {}))
        except ValueError:
            return arguments
        for leaf, value in self.fixed.items():
            if given[leaf] != value:
                raise InputError(
                    f"got {given[leaf]!r} for an argument that was {value!r} on import; "
                    "import the module again"
                )
        return [*(x for leaf, x in enumerate(given) if leaf not in self.fixed), *arguments[count:]]

    def restructure(self, results: Sequence[Any]) -> Any:
        return results[0] if isinstance(self.results, int) else self._specs[1].unflatten(results)
