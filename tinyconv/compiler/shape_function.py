"""A graph's shape function: reads its dynamic sizes from a call's shapes, and checks them.

Each op puts shape constraints on its operands' dynamic sizes, such as "h is at least 3". Here a
constraint is its *slack*: an expression in the sizes that must not be negative, such as `h - 3`.
`ShapeFunction` gathers them, picks size hints that satisfy them, and explains a call that does not.
A constraint on a late size, which a node defines, is left to be checked in the course of the call.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tinyconv.errors import GraphError, InputError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.builder.sizes import default_hints
from tinyconv.frontends.signature import Port
from tinyconv.ir.binding import bind, names_in, sizes_in
from tinyconv.ir.graph import Control, Network, Node
from tinyconv.ir.module import ShapeConstraints
from tinyconv.ir.ops.requirements import constraints_of
from tinyconv.ir.sizes import LONGEST_AXIS, Constraint, Symbol, evaluator, is_dynamic
from tinyconv.ir.types import Shape

SizeValues = dict[str, int]  # a value for each dynamic size, by name

NEARBY = 1024  # A search for sizes that work tries this many in a row, one by one.


class ShapeFunction:
    """The dynamic sizes of a graph, with their hints and their constraints.

    `typical` holds the user's size hints. `network` is the graph after the user's passes, if there
    are any; its constraints then apply as well.
    """

    def __init__(self, graph: Graph, typical: Any = None, network: Network | None = None) -> None:
        self.ports = graph.inputs
        self.networks = [graph.network] if network is None else [graph.network, network]
        defaults = default_hints(graph)
        late = {s.name: s.typical for each in self.networks for s in each.all_late_sizes()}
        hints = _checked_hints(typical or {}, defaults | late)
        self.requested_hints = {name: hints.get(name, hint) for name, hint in defaults.items()}
        self.late_hints = {name: hints.get(name, hint) for name, hint in late.items()}
        self.late_constraints: dict[int, str] = {}  # with their messages
        # Each constraint's slack, with the node that needs it or else a sentence that says why.
        self.reasons: dict[int, str | tuple[Network, Node]] = {}
        # The size hints: the requested ones, or the nearest that satisfy the constraints.
        self.typical = self.requested_hints
        if any(network.is_dynamic for network in self.networks):
            self._gather_constraints(graph)
            self.typical = self._working_hints(graph)
            self._settle_late_hints()

    def _gather_constraints(self, graph: Graph) -> None:
        # These are checked first, since their messages say more than a node's.
        for slack, why in graph.assumptions:
            if self._is_late(slack):
                self.late_constraints.setdefault(slack, why)
        for network in self.networks:
            _check_scopes(network, set(self.requested_hints))
            for node in network.nodes:
                slacks = constraints_of(node.op, *(x.type for x in network.operands(node)))
                for slack, problem in slacks.items():
                    if self._is_late(slack):
                        message = f"{node.op.label} {node.name!r}: {problem}"
                        self.late_constraints.setdefault(slack, message)
                    else:
                        self.reasons.setdefault(slack, (network, node))
        for slack, why in graph.assumptions:
            if not self._is_late(slack):
                self.reasons.setdefault(slack, why)

    def _is_late(self, size: int) -> bool:
        return not names_in(size).isdisjoint(self.late_hints)

    def _settle_late_hints(self) -> None:
        """Moves the hint of each late size in turn to where the constraints hold, if it can."""
        nodes = list(self.networks[-1].all_nodes())
        of_regions = (slack for n in nodes for r in n.regions for slack, _ in r.constraints)
        constraints = [*self.late_constraints, *of_regions]
        settled = dict(self.typical)
        for name, hint in self.late_hints.items():
            known = evaluator(settled)
            own = [known(c) for c in constraints if {name} == names_in(c) - settled.keys()]
            nearest = _neighbours(own, {name: hint}).get(name, [hint])
            settled[name] = self.late_hints[name] = nearest[0]

    def _working_hints(self, graph: Graph) -> SizeValues:
        """Returns sizes near the requested hints that satisfy the constraints."""
        requested = self.requested_hints
        # A plan needs something to compute, so prefer sizes at which no value is empty.
        sizes = (size for node in self.networks[-1].nodes for size in node.type.shape)
        none_empty = dict.fromkeys(size - 1 for size in sizes if is_dynamic(size))
        none_empty = {slack: None for slack in none_empty if not self._is_late(slack)}
        of_example = {name: n for name, n in graph.typical.items() if name in requested}
        hints = (
            self.nearest(requested, *none_empty)
            or self.nearest(requested)
            or self.nearest(requested | of_example)
        )
        if requested and not hints:
            raise GraphError(f"{self._explain(requested)}; give `typical=` size hints that work")
        return hints

    @property
    def symbols(self) -> SizeValues:
        """Each size as the passes see it: a symbol that carries its hint."""
        hints = self.typical | self.late_hints
        return {name: Symbol(name, hint).size for name, hint in hints.items()}

    @property
    def shape_constraints(self) -> ShapeConstraints:
        """The sizes and the constraints that generated code checks on each call."""
        symbols = tuple(Symbol(name, hint) for name, hint in self.typical.items())
        given, late = bind(
            (tuple(self.reasons), tuple(self.late_constraints.items())), self.symbols
        )
        return ShapeConstraints(symbols, given, late=late)

    def nearest(self, sizes: SizeValues, *constraints: int) -> SizeValues:
        """Returns nearby sizes that satisfy the graph's constraints and these, or an empty dict."""
        neighbours = _neighbours([*self.reasons, *constraints], sizes)
        return {name: values[0] for name, values in neighbours.items()}

    def samples(self) -> list[SizeValues]:
        """Returns sizes worth testing: the hints, the smallest, and two sets that fill no tile."""
        smallest = dict.fromkeys(self.typical, 1)
        odd, larger = {}, {}
        for place, (name, hint) in enumerate(self.typical.items()):
            # The fractions are arbitrary. Adding `place` keeps equal hints from staying equal.
            odd[name] = 3 if hint == 1 else (hint * 3 // 7 + place) | 1
            larger[name] = 1 if hint == 1 else hint + hint // 8 + 1
        samples = [self.typical]
        for sizes in map(self.nearest, (smallest, odd, larger)):
            if sizes and sizes not in samples:
                samples.append(sizes)
        return samples

    def read(self, shapes: Sequence[Shape]) -> SizeValues:
        """Returns the sizes in a call's shapes. Raises InputError unless those fit the inputs."""
        return read_sizes(self.ports, shapes)

    def check(self, sizes: SizeValues) -> None:
        """Raises InputError, with sizes that would work, unless these satisfy every constraint."""
        constraints = list(self.reasons)
        if _all_hold(constraints, sizes):
            return
        if neighbours := _neighbours(constraints, sizes):
            options = {name: " or ".join(map(str, sorted(ns))) for name, ns in neighbours.items()}
            advice = f"the nearest sizes that work are {format_sizes(options)}"
        else:
            advice = f"sizes that work include {format_sizes(self.typical)}"
        raise InputError(f"{self._explain(sizes)}; {advice}")

    def _explain(self, sizes: SizeValues) -> str:
        """Says which node refuses these sizes, and why."""
        slack = next(slack for slack in self.reasons if not _all_hold([slack], sizes))
        reason = self.reasons[slack]
        if isinstance(reason, str):
            return f"the graph cannot take {format_sizes(sizes)}: {reason}"
        network, node = reason
        # The op's own check on the static shapes has the best message.
        try:
            operand_types = [bind(x.type, sizes) for x in network.operands(node)]
            bind(node.op, sizes).checked_type(*operand_types)
        except GraphError as error:
            problem = str(error).partition(";")[0]
        else:
            problem = f"it needs {Constraint(slack)}, since these dynamic sizes do not broadcast"
        return f"{node.op.label} {node.name!r} cannot take {format_sizes(sizes)}: {problem}"


def read_sizes(ports: Sequence[Port], shapes: Sequence[Shape]) -> SizeValues:
    """Returns the sizes in the shapes of some inputs. Raises InputError unless those fit."""
    sizes = sizes_in((port.sizes for port in ports), shapes)
    for port, shape in zip(ports, shapes, strict=True):
        if bind(port.sizes, sizes) != tuple(shape):
            raise InputError(_describe_mismatch(port, shape, sizes))
    return sizes


def format_sizes(sizes: Mapping[str, Any]) -> str:
    """Returns text such as "h=224, w=224"."""
    return ", ".join(f"{Symbol(name)}={size}" for name, size in sizes.items())


def _check_scopes(network: Network, known: set[str]) -> None:
    """Raises GraphError if a node uses a size that neither an input nor an earlier node gives."""
    known = set(known)
    for node in network.nodes:
        if isinstance(node.op, Control):
            known |= names_in(node.op.sizes)
        for region in node.regions:
            _check_scopes(region.network, known)
        inner = {s.name for region in node.regions for s in region.network.all_late_sizes()}
        for name in sorted(node.size_names - known - inner):
            raise GraphError(
                f"no input has an axis of the size {Symbol(name)}, so no call gives it"
            )


def _checked_hints(typical: Any, known: SizeValues) -> SizeValues:
    if not isinstance(typical, Mapping):
        raise GraphError(f"typical is {typical!r}; give a dict from a dynamic size's name to one")
    for name in typical:
        if name not in known:
            names = ", ".join(map(repr, known)) or "none"
            raise GraphError(f"typical names {name!r}, but the dynamic sizes are {names}")
    return {name: arguments.integer(f"the typical {name!r}", n, 1) for name, n in typical.items()}


def _describe_mismatch(port: Port, shape: Shape, sizes: SizeValues) -> str:
    static_axes_fit = len(shape) == len(port.sizes) and all(
        is_dynamic(size) or size == extent for size, extent in zip(port.sizes, shape, strict=True)
    )
    if static_axes_fit:  # Then another axis, perhaps of another input, gave a size its value.
        mentioned = names_in(port.sizes)
        advice = f", where {format_sizes({k: n for k, n in sizes.items() if k in mentioned})}"
    else:
        advice = "; pass that shape, or compile for the new one"
    return (
        f"input {port.name!r} has shape {tuple(shape)}, but the program was built for "
        f"{port.sizes}{advice}"
    )


# The search for sizes that work.


def _all_hold(constraints: Sequence[int], sizes: SizeValues) -> bool:
    return all(slack >= 0 for slack in map(evaluator(sizes), constraints))


def _neighbours(constraints: Sequence[int], start: SizeValues) -> dict[str, list[int]]:
    """Returns, for each size, the nearest values below and above that work, the nearer first.

    The search is greedy: it fixes each size in turn at its nearest value, under the constraints
    that involve no later size. It returns an empty dict if some size has no value.
    """
    sizes = dict(start)
    neighbours: dict[str, list[int]] = {}
    for name, origin in start.items():
        settled = {*neighbours, name}
        relevant = [c for c in constraints if name in names_in(c) and names_in(c) <= settled]
        values = set()
        for direction in (-1, 1):
            candidates = _candidates(relevant, sizes, name, direction)
            value = next((n for n in candidates if _all_hold(relevant, sizes | {name: n})), None)
            # Zero often works, but it helps only someone who asked for it.
            if value is not None and (value > 0 or origin == 0):
                values.add(value)
        if not values:
            return {}
        neighbours[name] = sorted(values, key=lambda n: (abs(n - origin), n))
        sizes[name] = neighbours[name][0]
    return neighbours


def _candidates(
    constraints: Sequence[int], sizes: SizeValues, name: str, direction: int
) -> Iterator[int]:
    """Yields values to try for one size, going up if `direction` is 1 and down if it is -1."""

    def run_from(first: int) -> range:
        return range(first, max(first + direction * NEARBY, -1), direction)

    yield from run_from(sizes[name])
    for slack in constraints:
        if _all_hold([slack], sizes):
            continue
        # Where this constraint starts to hold may be far off, so bisect for it.
        fails, holds = sizes[name], LONGEST_AXIS if direction > 0 else 0
        while abs(holds - fails) > 1:
            middle = (fails + holds) // 2
            if _all_hold([slack], sizes | {name: middle}):
                holds = middle
            else:
                fails = middle
        yield from run_from(holds)
