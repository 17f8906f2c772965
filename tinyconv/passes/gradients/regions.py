"""Differentiates branches and loops.

    %s = scan(%h0, %xs, %w)                 %s = scan(%h0, %xs, %w), which also stacks %h and %p
        %p = linear(%h, %w)         ->      %b = scan(%dh, %dys, %ps, %xs, %w, reverse=True)
        %y = tanh(%p + %x)                      %dp = tanh_gradient(%dh + %dy, %p + %x)
                                                %dh = linear_gradient(%dp, %w)
                                            %dw = linear_gradient(%dps, %hs)

A branch's gradient is a branch on the same condition, each side of which computes again what it
needs. A loop's is a scan in the other direction. For that the loop stacks its states and whatever
is costly to compute. A capture's gradient is a sum over the steps, which is one more state. For a
product's weight it is instead one product of stacks, after the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.binding import bind, names_in
from tinyconv.ir.graph import Control, Network, Node, Region, Result
from tinyconv.ir.regions import Cond, Iteration, Scan
from tinyconv.ir.types import Shape, TensorType
from tinyconv.passes.gradients.flow import passed_to_ports, ports_behind, varying
from tinyconv.passes.gradients.saving import as_input, downstream, is_cheap
from tinyconv.passes.gradients.sweep import Sweep

Propagate = Callable[[Sweep, Iterable[tuple[str, Node]], Collection[str]], dict[str, Node]]
"""Takes a sweep, some cotangents by name, and the varying values. Returns all cotangents."""


def through_regions(
    sweep: Sweep,
    node: Node,
    seeds: Mapping[int, Node],
    active: Collection[str],
    propagate: Propagate,
) -> list[tuple[str, Node]]:
    """Returns what the cotangents of some results, by number, add to those of active operands."""
    behind, passed = ports_behind(node.op), passed_to_ports(node)
    reached = set[int]().union(*(behind[number] for number in seeds))
    wanted = sorted(port for port in reached if passed[port] in active)
    if isinstance(node.op, Cond):
        parts = _of_cond(sweep, node, node.op, seeds, wanted, propagate)
    else:
        assert isinstance(node.op, Iteration)
        # A state whose first value is a constant may come to vary in later steps.
        carried = [n for n in sorted(reached) if n < node.op.states and behind[n] & {*wanted}]
        parts = _LoopGradient(sweep, node, node.op, seeds, carried, wanted, propagate).finish()
    return [(passed[port], parts[port]) for port in wanted]


def _new_port(sweep: Sweep, shape: Shape, like: TensorType) -> Node:
    return sweep.add(ops.Input(TensorType.plain(shape, like.dtype)))


def _gradient(sweep: Sweep, cotangents: Mapping[str, Node], port: Node) -> Node:
    """Returns the cotangent of a region's input, in the very shape of that."""
    return sweep.fitted(cotangents.get(port.name) or sweep.zeros(port.type), port.type.shape)


def _needed(nodes: Iterable[Node], outputs: Sequence[Node]) -> set[str]:
    return Network(tuple(nodes), ()).needed_for(y.name for y in outputs)


def _region(
    forward: Region, captures: int, sweep: Sweep, ports: list[Node], outputs: Sequence[Node]
) -> Region:
    """Makes a region of what the outputs need, with those of `forward`'s constraints that apply.

    The values and sizes that it copies from `forward` get new names, but for the `captures`.
    """
    network, needed = forward.network, _needed(sweep.nodes.values(), outputs)
    computed = [x for x in sweep.nodes.values() if x.name in needed and x not in ports]
    gone = {size for size, name in network.late_sizes.items() if name not in needed}
    kept = (pair for pair in forward.constraints if gone.isdisjoint(names_in(pair[0])))
    region = Region.of([*ports, *computed], [y.name for y in outputs], tuple(kept))

    captured = {port.name for port in network.inputs[len(network.inputs) - captures :]}
    copied = dict.fromkeys(x.name for x in network.all_nodes() if x.name not in captured)
    names = {name: sweep.new_name(f"{name}.again") for name in copied}
    sizes = {
        symbol.name: replace(symbol, name=sweep.new_name(symbol.name)).size
        for symbol in network.all_late_sizes()
    }
    return bind(replace(region, network=_renamed(region.network, names)), sizes)


def _renamed(network: Network, names: Mapping[str, str]) -> Network:
    nodes = []
    for node in network.nodes:
        regions = [replace(r, network=_renamed(r.network, names)) for r in node.regions]
        op = node.op.with_regions(regions) if isinstance(node.op, Control) else node.op
        name, *inputs = (names.get(name, name) for name in (node.name, *node.inputs))
        nodes.append(replace(node, name=name, op=op, inputs=tuple(inputs)))
    outputs = (replace(y, value=names.get(y.value, y.value)) for y in network.outputs)
    return replace(network, nodes=tuple(nodes), outputs=tuple(outputs))


def _results(sweep: Sweep, token: Node, first: int = 0) -> list[Node]:
    """Adds a node for each result of a node with regions, from the number `first` on."""
    assert isinstance(token.op, Control)
    picks = (Result(number, y.shape, y.dtype) for number, y in enumerate(token.op.results))
    return [sweep.add(pick, token) for pick in picks if pick.number >= first]


def _of_cond(
    sweep: Sweep,
    node: Node,
    op: Cond,
    seeds: Mapping[int, Node],
    wanted: Sequence[int],
    propagate: Propagate,
) -> dict[int, Node]:
    def side(region: Region) -> Region:
        network, inner = region.network, sweep.inside(region.network)
        ports = [_new_port(inner, dy.type.shape, dy.type) for dy in seeds.values()]
        wrt = [network.inputs[number] for number in wanted]
        values = (network.outputs[number].value for number in seeds)
        active = varying(network, [x.name for x in wrt])
        cotangents = propagate(inner, zip(values, ports, strict=True), active)
        gradients = [_gradient(inner, cotangents, x) for x in wrt]
        return _region(region, op.captures, inner, [*network.inputs, *ports], gradients)

    then, otherwise = side(op.then), side(op.otherwise)
    backward = Cond(then, otherwise, tuple(y.shape for y in then.output_types))
    token = sweep.add(backward, *sweep.operands(node), *seeds.values())
    return dict(zip(wanted, _results(sweep, token), strict=True))


def _stacked_factor(node: Node) -> int | None:
    """Says which factor of a product may gain an axis of steps, if `node` is another's gradient.

    That gradient is then the sum over all the steps.
    """
    match node.op:
        case ops.Pullback(ops.Linear(), _, 1 | 2):
            return 0
        case ops.Pullback(ops.Matmul(), shapes, operand):
            return 1 - operand if len(shapes[operand]) <= len(shapes[1 - operand]) else None
    return None


class _LoopGradient:
    """Builds the scan that runs a loop backwards. The constructor differentiates one step.

    `carried` numbers the states whose cotangents pass from step to step.
    """

    def __init__(
        self,
        sweep: Sweep,
        node: Node,
        op: Iteration,
        seeds: Mapping[int, Node],
        carried: Sequence[int],
        wanted: Sequence[int],
        propagate: Propagate,
    ) -> None:
        self.sweep, self.node, self.op = sweep, node, op
        self.body = body = op.body.network
        self.inner = inner = sweep.inside(body)
        self.first_capture = len(body.inputs) - op.captures
        self.changing = names_in(tuple(op.state_types)) & names_in(op.sizes)
        self.step_sizes = self.changing | body.late_sizes.keys()  # These differ between steps.

        # These describe the new scan. Each state has its port, first value and next value.
        self.states: list[tuple[Node, Node, Node]] = []
        self.sequences: dict[Node, Node] = {}  # by their ports
        self.rows: list[Node] = []

        ports = {n: _new_port(inner, op.results[n].shape, op.results[n]) for n in carried}
        self._check_shapes_stay(ports.values())
        for number in sorted(seeds.keys() - carried):
            ports[number] = _new_port(inner, op.results[number].shape[1:], op.results[number])
            self.sequences[ports[number]] = seeds[number]
        values = (body.outputs[op.flags + number].value for number in ports)
        active = varying(body, [body.inputs[number].name for number in (*carried, *wanted)])
        cotangents = propagate(inner, zip(values, ports.values(), strict=True), active)

        # Each of these gives an operand's cotangent, once the scan has been added.
        self.parts: dict[int, Callable[[], Node]] = {}
        for number in sorted({*carried, *wanted}):
            gradient = _gradient(inner, cotangents, body.inputs[number])
            if number < op.states:
                first = seeds.get(number) or sweep.zeros(gradient.type)
                self.parts[number] = self._carry(ports[number], first, gradient)
            elif number < self.first_capture:
                self.parts[number] = self._stack(gradient)
            else:
                self.parts[number] = self._sum_over_steps(gradient)

    def _check_shapes_stay(self, nodes: Iterable[Node]) -> None:
        if any(node.size_names & self.changing for node in nodes):
            raise UnsupportedError("the shape of a state changes from step to step")

    def _carry(self, port: Node, first: Node, following: Node) -> Callable[[], Node]:
        number = len(self.states)
        self.states.append((port, first, following))
        return lambda: self.results[number]

    def _stack(self, row: Node) -> Callable[[], Node]:
        number = len(self.rows)
        self.rows.append(row)
        return lambda: self.results[len(self.states) + number]

    def _waits_for_stacks(self, term: Node) -> bool:
        """Tells whether a product's gradient is part of a term, so that its sum is no state."""
        if term.name in self.body.by_name or term.size_names & self.step_sizes:
            return False
        operands = self.inner.operands(term)
        if any(names_in(x.type) & self.step_sizes for x in operands):
            return False
        is_sum = term.op == ops.Elementwise("add") and all(x.type == term.type for x in operands)
        if is_sum or isinstance(term.op, ops.Permute | ops.Reshape):
            return any(map(self._waits_for_stacks, operands))
        return _stacked_factor(term) is not None

    def _sum_over_steps(self, term: Node) -> Callable[[], Node]:
        sweep, inner, op = self.sweep, self.inner, term.op
        if not self._waits_for_stacks(term):
            total = _new_port(inner, term.type.shape, term.type)
            return self._carry(total, sweep.zeros(term.type), inner.plus(total, term))
        if (factor := _stacked_factor(term)) is None:  # The op is linear.
            operands = list(map(self._sum_over_steps, inner.operands(term)))
        else:
            assert isinstance(op, ops.Pullback)
            shapes = list(op.shapes)
            shapes[factor] = self.op.steps, *shapes[factor]
            op = replace(op, shapes=tuple(shapes))
            operands = list(map(self._stack, inner.operands(term)))
        return lambda: sweep.add(op, *(operand() for operand in operands))

    def _worth_stacking(self, outputs: Sequence[Node]) -> list[Node]:
        """Chooses the values of a step from which the backward step computes the others cheaply."""
        body, nodes = self.body, self.inner.nodes
        needed = _needed(nodes.values(), outputs)
        joint = Network(tuple(x for x in nodes.values() if x.name in needed), ())
        varies = downstream(body, [port.name for port in body.inputs[: self.first_capture]])

        def can_stack(node: Node) -> bool:
            return node.name in varies and not names_in(node.type) & self.step_sizes

        chosen = {x.name: x for x in body.inputs[: self.op.states] if can_stack(x)}
        for node in joint.nodes:
            if not can_stack(node) or node.op.is_source or node.is_token or is_cheap(joint, node):
                continue
            # The end of an epilogue is stored anyway, and is all that the gradient may read.
            while len(readers := joint.readers(node)) == 1 and node not in outputs:
                (reader,) = readers
                is_epilogue = isinstance(reader.op, ops.Elementwise) and reader.type == node.type
                if not (is_epilogue and can_stack(reader)):
                    break
                node = reader
            chosen[node.name] = node
        return list(chosen.values())

    def _stack_in_forward_loop(self, values: Sequence[Node]) -> list[Node]:
        """Makes the forward loop stack these values too, and returns the stacks."""
        stacking = self.op.also_stacking([x.name for x in values])
        self.sweep.nodes[self.node.name] = token = replace(self.node, op=stacking)
        return _results(self.sweep, token, len(self.op.results))

    def finish(self) -> dict[int, Node]:
        """Adds the scan, and returns the cotangents of the loop's operands by their ports."""
        op, sweep, nodes = self.op, self.sweep, self.inner.nodes
        outputs = [*(following for *_, following in self.states), *self.rows]
        stacked = [as_input(x, x.type.layout) for x in self._worth_stacking(outputs)]
        nodes.update((port.name, port) for port in stacked)
        needed = _needed(nodes.values(), outputs)
        self._check_shapes_stay(nodes[name] for name in needed)
        stacked = [port for port in stacked if port.name in needed]
        self.sequences |= zip(stacked, self._stack_in_forward_loop(stacked), strict=True)

        captures: dict[Node, Node] = {}
        passed = zip(self.body.inputs, passed_to_ports(self.node), strict=True)
        for number, (port, name) in enumerate(passed):
            if number >= op.states and port.name in needed:
                group = self.sequences if number < self.first_capture else captures
                group[port] = sweep.nodes[name]
        operands = {port: first for port, first, _ in self.states} | self.sequences | captures
        constraints = (x for x in op.body.constraints if not names_in(x[0]) & self.changing)
        forward = replace(op.body, constraints=tuple(constraints))
        backward = Scan(
            _region(forward, op.captures, self.inner, list(operands), outputs),
            op.steps,
            len(self.states),
            len(self.sequences),
            tuple(row.type.shape for row in self.rows),
            reverse=not (isinstance(op, Scan) and op.reverse),
        )
        self.results = _results(sweep, sweep.add(backward, *operands.values()))
        return {port: part() for port, part in self.parts.items()}
