"""Turns each kernel of the graph into the plain loop nests of the textbook.

    %c = [o, w] += x[c, w + k] * weight[o, c, k]
    %y = relu(%c)
        ->    sum = scratch(f32[8, 6], fill=0)
              for o, w, c, k: sum[o, w] += x[c, w + k] * weight[o, c, k]
              for o, w: y[o, w] = max(sum[o, w], 0)

Reductions and staged nodes get a buffer and a nest each; all other nodes are inlined. Layouts are
applied here. Kernels that differ only in the values they are called with are lowered once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tinyconv.errors import CompilerError, ScheduleError
from tinyconv.ir import ops
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import (
    Buffer,
    Const,
    Expr,
    Gather,
    Load,
    gathers,
    loads,
    map_loads,
    substitute,
)
from tinyconv.ir.formula import Axes, tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Guard, Index, IndexLike, conjoin, index, within
from tinyconv.ir.lazy_arrays import as_stored
from tinyconv.ir.loops import (
    STATIC,
    Allocate,
    Body,
    Call,
    Kernel,
    Module,
    Plan,
    QueueSizes,
    ShapeConstraints,
    Slot,
    Store,
    stores,
)
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import largest
from tinyconv.passes.graph.fusion import (
    is_inlined,
    is_reduction,
    is_safeguard,
    pointwise_operands,
    roles,
    weight_stages,
)
from tinyconv.passes.loop.completion import written_plans
from tinyconv.passes.loop.nests import textbook_nest
from tinyconv.passes.recurrences import lower_recurrence

LONGEST_NAME = 32  # a line of assembly may have it twice


@dataclass(frozen=True)
class _Part:
    """A nest's worth of a value: where `guard` holds, its element `at` is `value`."""

    axes: Axes
    at: tuple[Index, ...]
    guard: Guard
    value: Expr


class _KernelLowering:
    def __init__(self, network: Network, members: Sequence[Node]) -> None:
        self.network = network
        self.members = {node.name for node in members}
        self.banded = [node for node in members if node.banded]
        self.new_name = Namer(taken := set[str]())
        self.taken = taken
        role_of = {name: role for node in members for role, name in roles(node).items()}
        self.outputs = [(node, self.buffer(node, "y")) for node in network.written_by(members)]
        self.buffers = {n: self.buffer(network[n], role_of[n]) for n in kernel_operands(members)}
        self.parameters = (*self.buffers.values(), *(buffer for _, buffer in self.outputs))
        self.stages: dict[str, Node] = {}
        for node in members:
            if isinstance(node.op, ops.Compute) and not is_inlined(node):
                hint = "sum" if is_reduction(node) else node.op.kind
                buffer = self.buffers[node.name] = replace(self.buffer(node, hint), scope="scratch")
                self.stages[buffer.name] = node

    def buffer(self, node: Node, hint: str) -> Buffer:
        self.taken.add(name := self.new_name(hint))
        return node.type.physical(name)

    def element(self, node: Node, at: Sequence[IndexLike], known: Mapping[str, Expr]) -> Expr:
        """The element of `node` at logical indices, given that of the nodes in `known`."""
        if node.name in known:
            return known[node.name]
        if node.name in self.buffers:
            return self.buffers[node.name][node.type.layout.indices(at)]
        formula = self.network.formula(node)
        value = substitute(formula.value, dict(zip(formula.axes, at, strict=True)))
        return self.inline(node, value, known)

    def inline(self, node: Node, value: Expr, known: Mapping[str, Expr]) -> Expr:
        operands = roles(node)

        def operand(load: Load) -> Expr:
            return self.element(self.network[operands[load.buffer.name]], load.indices, known)

        if isinstance(value, Gather):  # whose source is always an argument
            source = self.network[operands[value.buffer.name]]
            indices = tuple(value.indices[axis] for axis in source.type.layout.order)
            value = replace(value, buffer=self.buffers[source.name], indices=indices)
        return map_loads(value, operand)

    def start_of_chain(self, node: Node) -> Node | None:
        """The node, if any, whose loops the pointwise nodes up to `node` adopt."""
        if node.name not in self.members:
            return None
        if not is_inlined(node):
            return node
        operands = pointwise_operands(self.network, node)
        return next(filter(None, (self.start_of_chain(self.network[n]) for n in operands)), None)

    def parts(self, node: Node) -> Iterator[_Part]:
        start = self.start_of_chain(node)
        if start is None or not isinstance(start.op, ops.InsertSlices):
            axes = self.network.formula(start).axes if start else tensor_axes(node.type.shape)
            yield _Part(axes, tuple(map(index, axes)), (), self.element(node, axes, {}))
            return
        if start.op.gaps:
            axes, zero = tensor_axes(node.type.shape), Const(0.0, start.type.dtype)
            yield _Part(
                axes, tuple(map(index, axes)), (), self.element(node, axes, {start.name: zero})
            )
        for piece, operand in zip(start.op.pieces, self.network.operands(start), strict=True):
            for part in self.parts(operand):
                values = dict(zip(piece.axes, part.at, strict=True))
                at = tuple(position.substitute(values) for position in piece.at)
                inside = within(at, start.op.to) if start.op.crops else ()
                if (guard := conjoin(part.guard + inside)) is not None:
                    yield _Part(
                        part.axes, at, guard, self.element(node, at, {start.name: part.value})
                    )

    def stages_behind(self, value: Expr) -> dict[str, Body]:
        """The nests of the stages that `value` needs, each after those that it needs."""
        found: dict[str, Body] = {}
        for buffer in dict.fromkeys(load.buffer for load in loads(value)):
            if node := self.stages.get(buffer.name):
                formula = self.network.formula(node)
                term = self.inline(node, formula.value, {})
                store = Store(buffer[node.type.layout.indices(formula.axes)], term, formula.combine)
                allocate = Allocate(buffer, IDENTITY[formula.combine] if formula.combine else None)
                found |= self.stages_behind(term)
                found[buffer.name] = (
                    allocate,
                    *textbook_nest(buffer.name, formula.axes, formula.over, store),
                )
        return found

    def write(self, node: Node, buffer: Buffer) -> Iterator[tuple[Body, Plan]]:
        """For each part of a layer's result, its stages' nests and its own."""
        for number, part in enumerate(self.parts(node)):
            owner, stages = f"{buffer.name}{number or ''}", self.stages_behind(part.value)
            store = Store(buffer[node.type.layout.indices(part.at)], part.value, guard=part.guard)
            body = sum(stages.values(), ()) + textbook_nest(owner, part.axes, (), store)
            nodes = {stage: self.stages[stage] for stage in stages}
            reduction = next((stage for stage, node in nodes.items() if node.tiling), None)
            tiling = nodes[reduction].tiling if reduction else None
            unrolled = (
                a for n in nodes.values() if isinstance(n.op, ops.Compute) for a in n.op.unrolled
            )
            small = tuple(dict.fromkeys(unrolled))
            own = (
                {n.name for n in weight_stages(self.network, nodes[reduction])} if reduction else ()
            )
            weights = tuple(stage for stage, n in nodes.items() if n.name in own)
            safeguards = tuple(stage for stage, n in nodes.items() if is_safeguard(n))
            plan = Plan(owner, tuple(stages), reduction, tiling, small, node.banded)
            dot = getattr(nodes[reduction].op, "dot", None) if reduction else None
            yield body, replace(plan, weights=weights, safeguards=safeguards, dot=dot)

    def lower(self, name: str) -> Kernel:
        written: list[tuple[Body, Plan]] = []
        outputs = {node.name: buffer for node, buffer in self.outputs}
        for node in self.banded:
            band = outputs.get(node.name) or replace(self.buffer(node, "band"), scope="scratch")
            ((body, plan),) = self.write(node, band)
            written.append((body if node.name in outputs else (Allocate(band), *body), plan))
            # To the layers that follow, it is an operand like any other.
            self.buffers[node.name] = band
            self.members.remove(node.name)
        *others, last = (output for output in self.outputs if not output[0].banded)
        if not (parts := list(self.write(*last))):
            raise CompilerError(f"no piece of {last[0].name!r} lies inside it")
        bodies, plans = zip(*written, *parts, strict=True)
        # `find_rows` holds that the last result needs every stage, so the others add only a nest.
        nests = tuple(body[-1] for output in others for body, _ in self.write(*output))
        body = sum(bodies, ()) + nests
        checks = any(part.checked for store in stores(body) for part in gathers(store.value))
        return Kernel(name, self.parameters, body, plans, checks_indices=checks)


def _queues(network: Network) -> tuple[dict[str, Slot], tuple[QueueSizes, ...]]:
    slots, queues = {}, []
    for number, (output, windows) in enumerate(network.queues.items()):
        fresh = network[output.value].type.physical("value")
        slots[output.value], row = (
            Slot(fresh, "queue", 0, queue=number),
            fresh.strides[0] * fresh.item_size,
        )
        for node in (node for node in network.inputs if node.op in windows):
            assert isinstance(node.op, ops.Queue)
            start = (node.op.first - node.op.done) * row
            slots[node.name] = Slot(node.type.physical("value"), "queue", start, queue=number)
        own = [slot for slot in slots.values() if slot.queue == number]
        held = largest(-slot.position for slot in own)
        ahead = largest(slot.position + slot.buffer.bytes for slot in own)
        queues.append(QueueSizes(windows[0].done * row, held, fresh.bytes, ahead))
    return slots, tuple(queues)


def _slots(network: Network, used: set[str], queued: dict[str, Slot]) -> dict[str, Slot]:
    arguments = [*(node.name for node in network.inputs), *(o.value for o in network.outputs)]
    positions = {name: n for n, name in enumerate(x for x in arguments if x not in queued)}
    slots = {}
    for node in network.nodes:
        buffer = node.type.physical("value")
        if node.name in queued:
            slots[node.name] = queued[node.name]
        elif node.name in positions:
            slots[node.name] = Slot(buffer, "argument", positions[node.name])
        elif node.name in used and isinstance(node.op, ops.Constant):
            slots[node.name] = Slot(buffer, "weights", data=as_stored(node.op.data, node.type))
        elif node.name in used:
            slots[node.name] = Slot(buffer, "arena")
    return slots


def kernel_operands(members: Sequence[Node]) -> tuple[str, ...]:
    own = {node.name for node in members}
    read = (name for node in members for name in node.inputs if name not in own)
    return tuple(dict.fromkeys(read))


def lower_kernel(network: Network, members: Sequence[Node], name: str) -> Kernel:
    if members[0].op.is_sequential:
        return lower_recurrence(network, members[0], name)
    return _KernelLowering(network, members).lower(name)


def _kernel_name(main: Node) -> str:
    """Its layer's and its algorithm's. Only a plain name of the user's may reach generated code."""
    words = re.findall("[A-Za-z0-9]+", main.layer) if re.fullmatch(r"[\w./-]+", main.layer) else []
    kind = re.split(r"\W", main.algorithm or main.op.label, flags=re.ASCII)[0]
    name = "_".join(words)
    parts = (name if kind in words or name.endswith(kind) else f"{name}_{kind}").split("_")
    while True:  # the end of a path says most
        name = "_".join(filter(None, parts))
        name = name if name[:1].isalpha() else f"layer_{name}"
        if len(name) <= LONGEST_NAME or len(parts) == 1:
            return name[:LONGEST_NAME]
        del parts[0]


def _structure(network: Network, members: Sequence[Node], arguments: Sequence[str]) -> object:
    """Returns a key that is equal for kernels that differ only in values and tilings."""
    numbers = {name: n for n, name in enumerate([*arguments, *(node.name for node in members)])}
    operands = tuple((network[name].type, numbers[name]) for name in arguments)
    return operands, tuple((n.op, n.type, n.banded, *map(numbers.get, n.inputs)) for n in members)


def _named_kernel(network: Network, members: Sequence[Node], number: int) -> Kernel:
    sums = list(filter(is_reduction, members))
    kernel = lower_kernel(
        network, members, f"{_kernel_name(sums[0] if sums else members[-1])}_{number}"
    )
    algorithm = ", ".join(dict.fromkeys(node.algorithm for node in sums if node.algorithm))
    sizes = tuple(symbols_in(kernel)) if network.is_dynamic else ()
    return replace(kernel, algorithm=algorithm, sizes=sizes)


def _gives_same_loops(one: Kernel, other: Kernel, tile: Callable[[Kernel], Kernel]) -> bool:
    """Says whether a written schedule only spells out what the planner does to a kernel's twin."""
    if bool(written_plans(one)) == bool(written_plans(other)):
        return False
    with suppress(ScheduleError):  # The pass `tile` will report it.
        first, second = tile(one), tile(other)
        return (first.body, first.prefetches) == (second.body, second.prefetches)
    return False


class _DistinctKernels:
    """Lowers each kernel once, however many calls it has."""

    def __init__(self, network: Network, tile: Callable[[Kernel], Kernel] | None) -> None:
        self.network, self.tile = network, tile
        self.by_name: dict[str, Kernel] = {}
        self._names: dict[object, dict[object, str]] = {}  # by structure, and then by tilings

    def name_for(self, members: Sequence[Node], arguments: Sequence[str]) -> str:
        twins = self._names.setdefault(_structure(self.network, members, arguments), {})
        tilings = tuple(node.tiling for node in members)
        if tilings not in twins:
            kernel = _named_kernel(self.network, members, len(self.by_name))
            for twin in map(self.by_name.__getitem__, twins.values()):
                if self.tile and _gives_same_loops(kernel, twin, self.tile):
                    # The planner's plans stay, since `Program.schedule` runs its templates again.
                    kernel = twin if written_plans(kernel) else replace(kernel, name=twin.name)
                    break
            self.by_name[kernel.name], twins[tilings] = kernel, kernel.name
        return twins[tilings]


def lower_to_loops(
    network: Network,
    constraints: ShapeConstraints = STATIC,
    tile: Callable[[Kernel], Kernel] | None = None,
) -> Module:
    """Lowers every kernel. With the target's pass `tile`, it can tell more of them to be equal."""
    kernels, calls = _DistinctKernels(network, tile), []
    for result, members in network.kernels.items():
        if not network[result].type.size:
            continue
        results = tuple(node.name for node in network.written_by(members))
        arguments = kernel_operands(members) + results
        layers = tuple(dict.fromkeys(layer for node in members for layer in node.layers))
        calls.append(Call(kernels.name_for(members, arguments), arguments, layers, len(results)))
    queued, queues = _queues(network)
    slots = _slots(network, {name for call in calls for name in call.arguments}, queued)
    distinct = tuple(kernels.by_name.values())
    return Module(distinct, tuple(calls), slots, shape_constraints=constraints, queues=queues)
