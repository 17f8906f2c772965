"""Turns a whole graph into a module: its kernels, the calls of those, and a slot for each value.

    %a = relu(%x) kernel              def a_relu_0(x, y): <loops>
    %b = relu(%a) kernel      ->      def main():
                                          %x = argument[0]; %a = arena; %b = argument[1]
                                          %a = a_relu_0(%x)
                                          %b = a_relu_0(%a)

The nodes of control flow become further steps, as steps.py describes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import (
    STATIC,
    Module,
    QueueSizes,
    ShapeConstraints,
    Slot,
    slots_of,
    walk_steps,
)
from tinyconv.ir.sizes import largest
from tinyconv.passes.lowering.distinct import DistinctKernels
from tinyconv.passes.lowering.steps import StepLowering


def lower_to_loops(
    network: Network,
    constraints: ShapeConstraints = STATIC,
    tile: Callable[[Kernel], Kernel] | None = None,
) -> Module:
    """Lowers every kernel. With the target's pass `tile`, it can tell more of them to be equal."""
    kernels = DistinctKernels(tile)
    lowering = StepLowering(network, kernels, constraints.sizes)
    steps = lowering.lower(constraints.late)
    queue_slots, queues = _lower_queues(network)
    used = {name for step in walk_steps(steps) for name in slots_of(step)}
    slots = _with_ports(network, lowering, used, queue_slots)
    distinct = tuple(kernels.by_name.values())
    given = replace(constraints, late=())
    return Module(distinct, steps, slots, shape_constraints=given, queues=queues)


def _with_ports(
    network: Network, lowering: StepLowering, used: set[str], queue_slots: Mapping[str, Slot]
) -> dict[str, Slot]:
    """Keeps the slots that are `used`, and moves the inputs and the outputs to their spaces."""
    inputs = [*(node.name for node in network.inputs), *lowering.key_slots]
    ports = [*inputs, *(output.value for output in network.outputs)]
    arguments = [name for name in ports if name not in queue_slots]
    positions = {name: position for position, name in enumerate(arguments)}
    kept = {}
    for name, slot in lowering.slots.items():
        if name in queue_slots:
            kept[name] = queue_slots[name]
        elif name in positions:
            kept[name] = replace(slot, space="argument", position=positions[name])
        elif name in used:
            kept[name] = slot
    return kept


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
