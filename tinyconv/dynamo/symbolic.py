"""Records a graph on fake tensors with symbolic sizes, so that one trace holds for many calls.

    x: (16, 3, 64, 64), dynamic in Dynamo's graph    ->    x: (s1, 3, s2, s3)
    x: (16, 3, 64, 64), static                       ->    x: (s1, 3, 64, 64)

The batch gets a symbol even while Dynamo has it as a number. Such a trace serves only that batch,
but it is mostly the very one that Dynamo's next graph will give, when a short batch has made the
size dynamic. The two graphs then share a plan.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from tinyconv import torch_internals
from tinyconv.dynamo.arguments import CallGeometry, GraphArguments, dynamic_name, sizes_and_strides
from tinyconv.dynamo.formulas import CallSymbols, Code, SizeFormula, text_of
from tinyconv.dynamo.rounding import RoundingInterpreter
from tinyconv.dynamo.traces import Trace
from tinyconv.errors import UnsupportedError
from tinyconv.torch_internals import expr_of, hint_of

Record = Callable[[Callable[[], Any], Sequence[torch.Tensor]], Trace]
"""Returns the trace of a function that reads these tensors, or raises UnsupportedError."""

Place = tuple[int, int]  # in a `CallGeometry`
BATCH = "batch"  # in the place of Dynamo's name for a size that it has as static


class Domain(NamedTuple):
    """Says for which calls of its graph a trace holds."""

    places: dict[str, Place]  # where a call gives each symbol
    geometry: SizeFormula
    conditions: SizeFormula

    @classmethod
    def of_one(cls, geometry: CallGeometry) -> Domain:
        return cls({}, SizeFormula.of(geometry), SizeFormula.of(()))

    def read(self, geometry: CallGeometry) -> CallSymbols:
        """Returns what the symbols would be in a call, whether or not it is in the domain."""
        values = (geometry[entry][item] for entry, item in self.places.values())
        numbers = (float(x) if isinstance(x, str) else x for x in values)
        return tuple(zip(self.places, numbers, strict=True))

    def symbols_for(self, geometry: CallGeometry) -> CallSymbols | None:
        """Returns the symbols in a call, or None if it is outside the domain."""
        try:
            symbols = self.read(geometry)
            fits = self.geometry.at(symbols) == geometry and all(self.conditions.at(symbols))
        except (IndexError, ArithmeticError, ValueError):
            return None
        return symbols if fits else None


def _as_in_geometry(number: Any) -> Any:
    return Code(f"repr({text_of(number)})") if isinstance(number, torch.SymFloat) else number


class _WrappedNumber(NamedTuple):
    """Stands for the tensor in which Dynamo passes a float, and gives that without an op."""

    number: Any

    def item(self) -> Any:
        return self.number


class _BatchGuesser(torch_internals.DispatchMode):
    """Reads a shape that starts with the batch's present size as starting with the batch.

    Dynamo has made `x.view(x.size(0), -1)` into `x.view(16, -1)`. The guess is right for this
    batch, which is the only one that the graph will get, so a wrong one costs only the sharing.
    """

    def __init__(self, batch: Any, is_only_symbol: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.batch, self.is_only_symbol = batch, is_only_symbol

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if self.is_only_symbol and not dynamic_name(self.batch):  # This spares the other ops.
            raise UnsupportedError("the graph fixes its batch")
        reshapes = op.is_view and "expand" not in op.__name__
        if not reshapes or dynamic_name(args[0].numel()):
            names = torch_internals.argument_defaults(op)
            args = [self._guess(name, x, reshapes) for name, x in zip(names, args, strict=False)]
        return op(*args, **(kwargs or {}))

    def _guess(self, name: str, argument: Any, reshapes: bool) -> Any:
        if name not in ("size", "shape") or not isinstance(argument, list) or not argument:
            return argument
        first, *rest = argument
        if type(first) is not int or first <= 0:
            return argument
        # A reshape may have merged the batch with other axes, as for windows or heads.
        times, remainder = divmod(first, hint_of(self.batch))
        is_batch = not remainder and (times == 1 or reshapes)
        return [self.batch * times, *rest] if is_batch else argument


class SymbolicCall:
    """Chooses the symbols for one call of a graph, and records the graph with them.

    `varying_floats` has the positions of the wrapped numbers to give a symbol; any other is a
    constant. If `guesses_batch`, the batch is dynamic even where Dynamo has it as static.
    """

    def __init__(
        self,
        roles: GraphArguments,
        arguments: Sequence[Any],
        varying_floats: Collection[int],
        guesses_batch: bool,
    ) -> None:
        self.roles, self.arguments = roles, arguments
        self.varying_floats = varying_floats
        # This has a name for each size, stride or number that may vary, in the form of a geometry.
        self.names = [self._names_in(position) for position, _ in roles.keyed]
        if guesses_batch:
            self._name_batch()
        self.has_symbols = any(map(any, self.names))
        self.is_only_a_guess = all(name in (None, BATCH) for row in self.names for name in row)

    def _names_in(self, position: int) -> list[str | None]:
        example = self.roles.examples[position]
        if position in self.varying_floats:
            return [f"float{position}"]
        if isinstance(example, torch.Tensor):
            return list(map(dynamic_name, sizes_and_strides(example))) or [None]
        return [dynamic_name(example)]

    def _name_batch(self) -> None:
        """Names the first axis of the first tensor of data, and of any other that is as long."""
        batch = None
        for names, (position, _) in zip(self.names, self.roles.keyed, strict=True):
            x = self.arguments[position]
            if not isinstance(x, torch.Tensor) or x.ndim == 0 or (batch is None and x.ndim == 1):
                continue
            batch = batch or len(x)
            if len(x) == batch > 1 and not names[0]:
                names[0] = BATCH

    def record(self, module: GraphModule, record: Record) -> tuple[Trace, Domain]:
        """Returns the symbolic trace and its domain. It raises if torch cannot give one."""
        self._world = world = torch_internals.SymbolicWorld()
        self._numbers: dict[str, Any] = {}  # by Dynamo's name
        self._places: dict[str, Place] = {}  # by the symbol's own name
        interpreter = RoundingInterpreter(module)
        with torch_internals.compile_lock(), world.faking():
            geometry = self._symbolic_geometry()
            fakes = self._fake_tensors(geometry)
            trace = record(lambda: self._run(interpreter, geometry, fakes), fakes)

        hints = {expr_of(x): hint_of(x) for x in self._numbers.values() if expr_of(x).is_Symbol}
        if not hints:
            raise UnsupportedError("the graph fixes all of its sizes")
        entries = [list(map(_as_in_geometry, entry)) for entry in geometry]
        conditions = SizeFormula.of([*map(Code, world.conditions()), *interpreter.conditions])
        sizes = {symbol: hint for symbol, hint in hints.items() if isinstance(hint, int)}
        domain = Domain(self._places, SizeFormula.of(entries), conditions)
        return replace(trace, sizes=sizes), domain

    def _number(self, name: str | None, value: Any, place: Place) -> Any:
        """Returns the symbol with this name. torch takes a size of 0 or 1 as a constant."""
        if name is None or (isinstance(value, int) and value < 2):
            return value
        if name not in self._numbers:
            hint = float(value) if isinstance(value, str) else value
            self._numbers[name] = self._world.new_number(hint)
            self._places[str(expr_of(self._numbers[name]))] = place
        return self._numbers[name]

    def _symbolic_geometry(self) -> list[list[Any]]:
        with torch_internals.outside_all_modes():
            geometry = self.roles.geometry(self.arguments)
        entries = []
        for n, (names, values) in enumerate(zip(self.names, geometry, strict=True)):
            rank = len(values) // 2 if len(values) > 1 else len(values)
            sizes = [self._number(names[i], values[i], (n, i)) for i in range(rank)]
            entries.append(sizes + self._strides(sizes, names[rank:], values[rank:], n))
        return entries

    def _strides(
        self, sizes: Sequence[Any], names: Sequence[str | None], strides: Sequence[int], entry: int
    ) -> list[Any]:
        """Returns each stride as the extent of the axes inside it, or else as a number apart."""
        extents: dict[int, Any] = {1: 1}
        symbolic: list[Any] = list(strides)
        for axis in sorted(range(len(strides)), key=lambda axis: (strides[axis], -axis)):
            stride, size = strides[axis], sizes[axis]
            if stride in extents:
                symbolic[axis] = extents[stride]
            else:
                symbolic[axis] = self._number(names[axis], stride, (entry, len(sizes) + axis))
            extents.setdefault(stride * hint_of(size), symbolic[axis] * size)
        return symbolic

    def _fake_tensors(self, geometry: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
        """Returns a fake tensor for each real one, by number."""
        keyed = zip(self.roles.keyed, geometry, strict=True)
        entries = {id(self.arguments[i]): entry for (i, wraps), entry in keyed if not wraps}
        fakes: dict[int, torch.Tensor] = {}
        tensors = self.roles.tensors(self.arguments)
        for x in tensors:
            entry = entries.get(id(x), sizes_and_strides(x))
            fake = torch.empty_strided(
                entry[: x.ndim], entry[x.ndim :], dtype=x.dtype, device=x.device
            )
            fakes.setdefault(id(x), fake.requires_grad_(x.requires_grad))
        return [fakes[id(x)] for x in tensors]

    def _run(
        self,
        interpreter: RoundingInterpreter,
        geometry: Sequence[Sequence[Any]],
        fakes: Sequence[torch.Tensor],
    ) -> Any:
        """Runs the graph on the fake tensors and the symbolic numbers."""
        roles = self.roles
        by_name: dict[str | None, Any] = {}
        for names, entry in zip(self.names, geometry, strict=True):
            by_name.update((name, x) for name, x in zip(names, entry, strict=False) if name)
        pairs = zip(roles.examples, self.arguments, strict=True)
        arguments = [by_name.get(dynamic_name(example), x) for example, x in pairs]
        for position, fake in zip(roles.tensor_positions, fakes, strict=False):
            arguments[position] = fake
        for (position, wraps), entry in zip(roles.keyed, geometry, strict=True):
            if wraps:
                is_constant = isinstance(entry[0], str)
                arguments[position] = _WrappedNumber(float(entry[0]) if is_constant else entry[0])

        held = dict(zip(roles.held, fakes[len(roles.tensor_positions) :], strict=True))
        attributes = interpreter.graph.find_nodes(op="get_attr")
        known = {node: held[str(node.target)] for node in attributes if node.target in held}
        if BATCH not in self._numbers:
            return interpreter.run(*arguments, initial_env=known)
        with torch_internals.dispatching_to(
            _BatchGuesser(self._numbers[BATCH], self.is_only_a_guess)
        ):
            return interpreter.run(*arguments, initial_env=known)


def take_idle_strides(symbolic: Trace, real: Trace) -> None:
    """Gives each new result the strides that torch's kernels gave along its axes of size 1.

    Its rules for fake tensors may give others, as for one channel in the channels-last format.
    """
    for ours, theirs in zip(symbolic.results, real.results, strict=False):
        if not (isinstance(ours, Node) and isinstance(theirs, Node)) or ours.meta.get("base"):
            continue
        fake, example = ours.meta["val"], theirs.meta["val"]
        if ours.op != "call_function" or fake.ndim != example.ndim:
            continue
        extents = [1, *(size * step for size, step in zip(fake.shape, fake.stride(), strict=True))]
        by_hint = {hint_of(extent): extent for extent in reversed(extents)}
        strides = list(fake.stride())
        for axis, (size, wanted) in enumerate(zip(fake.shape, example.stride(), strict=True)):
            if not dynamic_name(size) and size == 1 and hint_of(strides[axis]) != wanted:
                strides[axis] = by_hint.get(wanted, strides[axis])
        ours.meta["val"] = fake.as_strided(fake.shape, strides)
