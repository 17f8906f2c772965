"""Maps between a torch module's nested arguments and results, and a graph's flat lists.

A module may take and return tuples, lists and dicts of tensors, which torch calls pytrees. With a
`Structure`, the compiled program is called in the same way as the module.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinyconv.errors import InputError
from tinyconv.ir.frozen import cached_property


def _spec(skeleton: Any) -> Any:
    """Returns torch's `TreeSpec` for a skeleton."""
    from tinyconv.torch_internals import tree_structure  # importing torch takes seconds

    return tree_structure(skeleton)


@dataclass(frozen=True)
class Structure:
    """Records how a module's arguments and results are nested.

    `arguments` and `results` are skeletons: the same containers, with numbers for leaves. Unlike a
    `TreeSpec`, those unpickle without torch. `arguments` is a pair (args, kwargs).
    """

    arguments: Any
    results: Any
    fixed: Mapping[int, Any]  # the arguments that are not tensors, by their leaf's number

    @cached_property
    def _specs(self) -> tuple[Any, Any]:
        return _spec(self.arguments), _spec(self.results)

    def flatten(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Returns the tensors among a call's arguments, in the order of the graph's inputs.

        Arguments that are flat already, or are nested in another way, come back as they are.
        """
        if all(hasattr(argument, "shape") for argument in arguments):
            return arguments
        count = len(self.arguments[0])  # Any further arguments are the module's parameters.
        argument_spec, _ = self._specs
        try:
            leaves = argument_spec.flatten_up_to((tuple(arguments[:count]), {}))
        except ValueError:
            return arguments
        for number, value in self.fixed.items():
            if leaves[number] != value:
                raise InputError(
                    f"got {leaves[number]!r} for an argument that was {value!r} on import; "
                    "import the module again"
                )
        tensors = [leaf for number, leaf in enumerate(leaves) if number not in self.fixed]
        return [*tensors, *arguments[count:]]

    def restructure(self, results: Sequence[Any]) -> Any:
        """Puts the graph's outputs into the containers that the module returns."""
        if isinstance(self.results, int):  # The module returns a bare tensor.
            return results[0]
        _, result_spec = self._specs
        return result_spec.unflatten(results)
