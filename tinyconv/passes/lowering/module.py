"""Turns a whole graph into a module: its kernels, the calls of those, and a slot for each value.

    %a = relu(%x) kernel              def a_relu_0(x, y): <loops>
    %b = relu(%a) kernel      ->      def main():
                                          %x = argument[0]; %a = arena; %b = argument[1]
                                          %a = a_relu_0(%x)
                                          %b = a_relu_0(%a)

Kernels that differ only in the values that they are called with are lowered, and compiled, once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from tinyconv.errors import ScheduleError
from tinyconv.ir import ops
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.lazy_arrays import as_stored
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import STATIC, Call, Module, QueueSizes, ShapeConstraints, Slot
from tinyconv.ir.schedules import Steps
from tinyconv.ir.sizes import largest
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.loop.completion import written_plans
from tinyconv.passes.lowering.kernels import kernel_operands, lower_kernel

LONGEST_NAME = 32  # of a kernel; a line of assembly may have it twice


def lower_to_loops(
    network: Network,
    constraints: ShapeConstraints = STATIC,
    tile: Callable[[Kernel], Kernel] | None = None,
) -> Module:
    """Lowers every kernel. With the target's pass `tile`, it can tell more of them to be equal."""
    kernels = _DistinctKernels(network, tile)
    calls = []
    for result, members in network.kernels.items():
        if not network[result].type.size:
            continue
        results = tuple(node.name for node in network.written_by(members))
        arguments = kernel_operands(members) + results
        layers = tuple(dict.fromkeys(layer for node in members for layer in node.layers))
        calls.append(Call(kernels.name_for(members, arguments), arguments, layers, len(results)))
    queue_slots, queues = _lower_queues(network)
    slots = _slots(network, {name for call in calls for name in call.arguments}, queue_slots)
    distinct = tuple(kernels.by_name.values())
    return Module(distinct, tuple(calls), slots, shape_constraints=constraints, queues=queues)


class _DistinctKernels:
    """Lowers each kernel once, however many calls it has.

    Two kernels are *twins* if they differ only in their tilings.
    """

    def __init__(self, network: Network, tile: Callable[[Kernel], Kernel] | None) -> None:
        self.network = network
        self.tile = tile and cache(tile)
        self.by_name: dict[str, Kernel] = {}
        self._names: dict[object, dict[object, str]] = {}  # by structure, and then by tilings

    def name_for(self, members: Sequence[Node], arguments: Sequence[str]) -> str:
        """Returns the name of the kernel that computes `members`, and lowers it if it is new."""
        twins = self._names.setdefault(_structure(self.network, members, arguments), {})
        tilings = tuple(node.tiling for node in members)
        if tilings not in twins:
            kernel = _named_kernel(self.network, members, len(self.by_name))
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
    sizes = tuple(symbols_in(kernel)) if network.is_dynamic else ()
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


def _slots(network: Network, used: set[str], queue_slots: Mapping[str, Slot]) -> dict[str, Slot]:
    """Says in which space each input, each output and each `used` value is kept."""
    ports = [*(node.name for node in network.inputs), *(o.value for o in network.outputs)]
    arguments = [name for name in ports if name not in queue_slots]
    positions = {name: position for position, name in enumerate(arguments)}
    slots = {}
    for node in network.nodes:
        buffer = node.type.physical("value")
        if node.name in queue_slots:
            slots[node.name] = queue_slots[node.name]
        elif node.name in positions:
            slots[node.name] = Slot(buffer, "argument", positions[node.name])
        elif node.name in used and isinstance(node.op, ops.Constant):
            slots[node.name] = Slot(buffer, "weights", data=as_stored(node.op.data, node.type))
        elif node.name in used:
            slots[node.name] = Slot(buffer, "arena")
    return slots


def _lower_queues(network: Network) -> tuple[dict[str, Slot], tuple[QueueSizes, ...]]:
    """Returns the slots that lie in a stream's queues, and the size of each queue.

    A queue has a slot for what this call adds, at position 0, and one for each window that the call
    reads. A window that starts in what earlier calls added has a negative position.
    """
    windows: dict[str, list[tuple[str, ops.Queue]]] = {}  # by the name of their queue
    for node in network.inputs:
        if isinstance(node.op, ops.Queue):
            windows.setdefault(node.op.source, []).append((node.name, node.op))
    slots: dict[str, Slot] = {}
    queues = []
    for number, (output, (first_window, *_)) in enumerate(network.queues.items()):
        added = network[output.value].type.physical("value")
        row_bytes = added.strides[0] * added.item_size
        in_queue = {output.value: Slot(added, "queue", 0, queue=number)}
        for name, window in windows[output.name]:
            start = (window.first - window.done) * row_bytes
            buffer = network[name].type.physical("value")
            in_queue[name] = Slot(buffer, "queue", start, queue=number)
        held = largest(-slot.position for slot in in_queue.values())
        ahead = largest(slot.position + slot.buffer.bytes for slot in in_queue.values())
        queues.append(QueueSizes(first_window.done * row_bytes, held, added.bytes, ahead))
        slots |= in_queue
    return slots, tuple(queues)
