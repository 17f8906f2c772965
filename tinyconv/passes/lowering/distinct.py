"""Lowers and names a program's kernels, once for those that differ only in their arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from tinyconv.errors import ScheduleError
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.loops import Kernel, own_symbols
from tinyconv.ir.schedules import Steps
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.loop.completion import written_plans
from tinyconv.passes.lowering.kernels import lower_kernel

LONGEST_NAME = 32  # of a kernel; a line of assembly may have it twice


class DistinctKernels:
    """Lowers each kernel once, however many calls it has.

    Two kernels are *twins* if they differ only in their tilings.
    """

    def __init__(self, tile: Callable[[Kernel], Kernel] | None) -> None:
        self.tile = tile and cache(tile)
        self.by_name: dict[str, Kernel] = {}
        self._names: dict[object, dict[object, str]] = {}  # by structure, and then by tilings

    def name_for(self, network: Network, members: Sequence[Node], arguments: Sequence[str]) -> str:
        """Returns the name of the kernel that computes `members`, and lowers it if it is new."""
        twins = self._names.setdefault(_structure(network, members, arguments), {})
        tilings = tuple(node.tiling for node in members)
        if tilings not in twins:
            kernel = _named_kernel(network, members, len(self.by_name))
            for name in twins.values():
                twin = self.by_name[name]
                if self.tile and _gives_same_loops(kernel, twin, self.tile):
                    # A planner's plans stay, since `Program.schedule` runs its templates again.
                    kernel = twin if written_plans(kernel) else replace(kernel, name=name)
                    break
            self.by_name[kernel.name] = kernel
            twins[tilings] = kernel.name
        return twins[tilings]


def _structure(network: Network, members: Sequence[Node], arguments: Sequence[str]) -> object:
    """Returns a key that is equal for kernels that differ only in values and tilings."""
    numbers = {name: n for n, name in enumerate([*arguments, *(node.name for node in members)])}
    operands = tuple((network[name].type, numbers[name]) for name in arguments)
    nodes = tuple((n.op, n.type, n.is_fused_tile, *map(numbers.get, n.inputs)) for n in members)
    return operands, nodes


def _written_steps(kernel: Kernel) -> set[Steps]:
    return {written.steps for written in written_plans(kernel).values()}


def _gives_same_loops(one: Kernel, other: Kernel, tile: Callable[[Kernel], Kernel]) -> bool:
    """Says whether twins come to the same loops, although their schedules are spelt differently.

    One may spell out what the planner does to the other, or both may name their own layers' nodes.
    """
    if _written_steps(one) == _written_steps(other):
        return False
    try:
        first, second = tile(one), tile(other)
    except ScheduleError:
        return False  # The pass `tile` will report it.
    return first.body == second.body and first.prefetches == second.prefetches


def _named_kernel(network: Network, members: Sequence[Node], number: int) -> Kernel:
    """Lowers a kernel under the name of its first sum, or else of its result."""
    sums = [node for node in members if is_reduction(node)]
    main = sums[0] if sums else members[-1]
    kernel = lower_kernel(network, members, f"{_kernel_name(main)}_{number}")
    algorithm = ", ".join(dict.fromkeys(node.algorithm for node in sums if node.algorithm))
    used, own = symbols_in(kernel) if network.is_dynamic else [], own_symbols(kernel.body)
    sizes = tuple(symbol for symbol in used if symbol not in own)
    return replace(kernel, algorithm=algorithm, sizes=sizes)


def _kernel_name(main: Node) -> str:
    """Makes an identifier of a node's layer and algorithm, such as `layer1_conv2_winograd`.

    A user's name for the layer reaches generated code only if it looks like a path.
    """
    is_path = re.fullmatch(r"[\w./-]+", main.layer)
    words = re.findall("[A-Za-z0-9]+", main.layer) if is_path else []
    kind = re.split(r"\W", main.algorithm or main.op.label, flags=re.ASCII)[0]
    if kind not in words and not "_".join(words).endswith(kind):
        words += kind.split("_")
    while True:
        name = "_".join(word for word in words if word)
        if not name[:1].isalpha():
            name = f"layer_{name}"
        if len(name) <= LONGEST_NAME or len(words) == 1:
            return name[:LONGEST_NAME]
        del words[0]  # The end of a path says most.
