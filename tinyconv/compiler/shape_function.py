"""The open sizes that a graph takes: what must hold of them, and what to say when it does not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from tinyconv.errors import GraphError, InputError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.binding import bind, symbols_in
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.loops import ShapeConstraints
from tinyconv.ir.ops.base import constraints_of
from tinyconv.ir.sizes import LONGEST_AXIS, Constraint, Size, Symbol, evaluator, is_dynamic
from tinyconv.ir.types import Shape

Sizes = dict[str, int]
USUAL = {3: 1024, 4: 224, 5: 32}  # by an input's rank, for an axis other than the first
USUAL_OTHERWISE = 128
NEARBY = 1024  # sizes on either side that are tried one by one


def format_sizes(sizes: Mapping[str, Any]) -> str:
    return ", ".join(f"{Symbol(name)}={size}" for name, size in sizes.items())


def _names(size: int) -> set[str]:
    return {symbol.name for symbol in size.symbols} if isinstance(size, Size) else set()


def _holds(constraints: Sequence[int], sizes: Sizes) -> bool:
    return all(value >= 0 for value in map(evaluator(sizes), constraints))


def _steps(constraints: Sequence[int], sizes: Sizes, name: str, sign: int) -> Iterator[int]:
    """Values for one size to try, further and further in one direction."""
    yield from range(sizes[name], max(sizes[name] + sign * NEARBY, -1), sign)
    for slack in constraints:  # a bound that is further off is found by halving
        low, high = sorted((sizes[name], LONGEST_AXIS * (sign > 0)))
        if not _holds([slack], sizes):
            while low + 1 < high:
                is_beyond = _holds([slack], sizes | {name: (middle := (low + high) // 2)})
                low, high = (low, middle) if is_beyond == (sign > 0) else (middle, high)
            yield from range(
                start := high if sign > 0 else low, max(start + sign * NEARBY, -1), sign
            )


def _neighbours(constraints: Sequence[int], sizes: Sizes) -> dict[str, list[int]]:
    """For each size in turn, the values on either side that work, the nearest first."""
    found, sizes = dict[str, list[int]](), dict(sizes)
    for name, given in sizes.items():
        own = [m for m in constraints if name in _names(m) and _names(m) <= {*found, name}]
        sides = (
            next(
                (n for n in _steps(own, sizes, name, sign) if _holds(own, sizes | {name: n})), None
            )
            for sign in (-1, 1)
        )
        values = {n for n in sides if n is not None and (n or not given)}
        found[name] = sorted(values, key=lambda n: (abs(n - given), n))
        if not values:
            return {}
        sizes[name] = found[name][0]
    return found


class ShapeFunction:
    def __init__(self, graph: Graph, typical: Any = None, network: Network | None = None) -> None:
        """`network` is the graph's, after any passes of the user's."""
        self.ports, self.networks = graph.inputs, [graph.network, *filter(None, [network])]
        usual: Sizes = {}
        for node in self.networks[0].inputs:
            for axis, size in enumerate(shape := node.type.shape):
                if isinstance(size, Size) and size.symbol:
                    own = USUAL.get(len(shape), USUAL_OTHERWISE) if axis else 1
                    usual.setdefault(size.symbol.name, graph.typical.get(size.symbol.name, own))
        self.requested_hints = usual | self._checked(typical or {}, usual)
        self.typical = self.requested_hints
        self.reasons: dict[int, str | tuple[Network, Node]] = {}
        if self.networks[0].is_dynamic:
            self._gather(graph)

    @staticmethod
    def _checked(typical: Any, known: Sizes) -> Sizes:
        if not isinstance(typical, Mapping):
            raise GraphError(f"typical is {typical!r}; give a dict from an open size's name to one")
        for name in typical.keys() - known.keys():
            names = ", ".join(map(repr, known)) or "none"
            raise GraphError(f"typical names {name!r}, but the open sizes are {names}")
        return {k: arguments.integer(f"the typical {k!r}", n, 1) for k, n in typical.items()}

    def _gather(self, graph: Graph) -> None:
        for symbol in symbols_in(tuple(self.networks)):
            if symbol.name not in self.requested_hints:
                raise GraphError(f"no input has an axis of the size {symbol}, so no call gives it")
        for network in self.networks:
            for node in network.nodes:
                for slack in constraints_of(node.op, *(x.type for x in network.operands(node))):
                    self.reasons.setdefault(slack, (network, node))
        self.reasons |= {m: why for m, why in graph.assumptions if m not in self.reasons}
        # A plan needs something to compute.
        shapes = (node.type.shape for node in self.networks[-1].nodes)
        filled = dict.fromkeys(size - 1 for size in chain(*shapes) if is_dynamic(size))
        found = self.nearest(self.requested_hints, *filled) or self.nearest(self.requested_hints)
        found = found or self.nearest(
            self.requested_hints
            | {k: n for k, n in graph.typical.items() if k in self.requested_hints}
        )
        if not found:
            raise GraphError(f"{self._blame(self.requested_hints)}; give typical sizes that work")
        self.typical = found

    @property
    def symbols(self) -> Sizes:
        """Each size as the passes see it, with its typical value."""
        return {name: Symbol(name, size).size for name, size in self.typical.items()}

    @property
    def shape_constraints(self) -> ShapeConstraints:
        given = tuple(Symbol(name, size) for name, size in self.typical.items())
        return ShapeConstraints(given, bind(tuple(self.reasons), self.symbols))

    def nearest(self, sizes: Sizes, *constraints: int) -> Sizes:
        """Sizes that work, or nothing."""
        found = _neighbours([*self.reasons, *constraints], sizes)
        return {name: values[0] for name, values in found.items()}

    def samples(self) -> list[Sizes]:
        """The typical sizes, the smallest, and two sets that fill no tile."""
        sizes = self.typical.items()
        odd = {
            name: 3 if n == 1 else n * 3 // 7 + place | 1 for place, (name, n) in enumerate(sizes)
        }
        larger = {name: n if n == 1 else n + n // 8 + 1 for name, n in sizes}
        tried = map(self.nearest, (dict.fromkeys(self.typical, 1), odd, larger))
        distinct = {tuple(found.items()): found for found in (self.typical, *filter(None, tried))}
        return list(distinct.values())

    def read(self, shapes: Sequence[Shape]) -> Sizes:
        """The sizes that arrays give. Raises InputError unless they have the inputs' forms."""
        sizes: Sizes = {}
        for port, shape in zip(self.ports, shapes, strict=True):
            for size, given in zip(port.sizes, shape, strict=False):
                if isinstance(size, Size) and size.symbol:
                    sizes.setdefault(size.symbol.name, given)
        for port, shape in zip(self.ports, shapes, strict=True):
            if bind(port.sizes, sizes) != tuple(shape):
                own = {
                    name: n
                    for name, n in sizes.items()
                    if any(name in _names(s) for s in port.sizes)
                }
                is_alike = len(shape) == len(port.sizes) and all(
                    is_dynamic(size) or size == n for size, n in zip(port.sizes, shape, strict=True)
                )
                advice = (
                    f", where {format_sizes(own)}"
                    if is_alike
                    else "; pass that shape, or compile for the new one"
                )
                raise InputError(
                    f"input {port.name!r} has shape {tuple(shape)}, but the program was built for "
                    f"{port.sizes}{advice}"
                )
        return sizes

    def check(self, sizes: Sizes) -> None:
        """Raises InputError unless every node takes them."""
        if _holds(list(self.reasons), sizes):
            return
        found = _neighbours(list(self.reasons), sizes)
        choices = {name: " or ".join(map(str, sorted(values))) for name, values in found.items()}
        advice = f"the nearest sizes that work are {format_sizes(choices)}"
        advice = advice if found else f"sizes that work include {format_sizes(self.typical)}"
        raise InputError(f"{self._blame(sizes)}; {advice}")

    def _blame(self, sizes: Sizes) -> str:
        slack = next(slack for slack in self.reasons if not _holds([slack], sizes))
        if isinstance(reason := self.reasons[slack], str):
            return f"the graph cannot take {format_sizes(sizes)}: {reason}"
        network, node = reason
        problem = f"it needs {Constraint(slack)}, since an open size never broadcasts"
        try:
            bind(node.op, sizes).checked_type(
                *(bind(x.type, sizes) for x in network.operands(node))
            )
        except GraphError as error:
            problem = str(error).partition(";")[0]
        return f"{node.op.label} {node.name!r} cannot take {format_sizes(sizes)}: {problem}"
