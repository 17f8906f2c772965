"""Compares a compiled program with torch in float64."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tinyconv.compiler.core import Compiled
from tinyconv.compiler.shape_function import format_sizes
from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.frontends.arguments import real_array
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.arrays import to_tensor
from tinyconv.ir.dtypes import FLOATS, FORMATS, HALVES, DType
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.tools.analysis.differences import Element, relative_error, worst_element
from tinyconv.tools.checking.blame import PRECISION, REFERENCE, Blame, blame_import, blame_pass
from tinyconv.tools.display.results import Line, Shown, Table

if TYPE_CHECKING:
    from tinyconv.tools.checking.rounding_bounds import RoundingBounds

ONE_OP_BOUND, NETWORK_BOUND, FLOAT64_BOUND = 2e-5, 1e-4, 1e-12
TIMES_TORCH_ERROR = 10
CLOSE_CALLS = 1e-3  # of integers that are decided by floats, the share that rounding may change

Reference = Callable[[Sequence[Any], DType], Sequence[Any]]


@dataclass(frozen=True)
class OutputComparison:
    name: str
    error: float
    bound: float
    remark: str = ""
    worst: Element | None = None
    precision: str | None = None  # if the bound is that of rounding to it

    @property
    def ok(self) -> bool:
        return self.error <= self.bound


@dataclass(frozen=True)
class Comparison(Shown):
    """True if every output is within its bound."""

    reference: str
    outputs: tuple[OutputComparison, ...]
    blame: Blame | None = None
    notes: tuple[str, ...] = ()  # on the program's precision
    losses: tuple[Line | Table, ...] = ()  # of a quantised graph's layers

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    @property
    def error(self) -> float:
        return max(output.error for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def parts(self) -> Iterator[Line | Table]:
        verdict, color = ("matches", "green") if self.ok else ("DIFFERS from", "red")
        yield Line(f"{verdict} {self.reference}", color)
        for output in self.outputs:
            verdict = "within" if output.ok else "over"
            figures = f"error {output.error:.1e}, {verdict} the bound of {output.bound:.1e}"
            figures += f" for {output.precision}" if output.precision else ""
            if output.worst and not output.ok:
                figures += f"; the worst element {output.worst}"
            name = output.name if output.name.isprintable() else ascii(output.name)
            yield Line(f"  {name}: {output.remark or figures}")
        yield from map(Line, self.notes)
        yield from self.losses
        if self.blame:
            yield from self.blame.lines()


def _call_reference(
    reference: Any, written: Iterable[int], inputs: Sequence[Any], dtype: DType
) -> Sequence[Any]:
    """Gives its results, and then what it leaves in the inputs at the places `written`."""
    import torch
    from torch.utils import _pytree as pytree

    wide = getattr(torch, dtype)
    with torch.no_grad():
        try:
            model = (
                copy.deepcopy(reference).to("cpu", wide)
                if isinstance(reference, torch.nn.Module)
                else reference
            )
            given = [x.to(wide if x.is_floating_point() else x, copy=True) for x in inputs]
            results = model(*given)
        except RuntimeError:
            # It is tied to its own dtype, by weights that it closes over or by a cast.
            results = reference(*(given := [x.clone() for x in inputs]))
    return [*pytree.tree_leaves(results), *(given[place] for place in written)]


def _bound(network: Network, dtype: DType) -> float:
    floats = {node.type.dtype for node in network.nodes} & FLOATS
    halves = [2.0 ** (2 - FORMATS[own].digits) for own in FORMATS if own in floats & HALVES]
    if dtype not in FLOATS:
        return max([CLOSE_CALLS, *halves]) if floats else 0.0
    if halves:
        return max(halves)
    if floats == {"float64"}:
        return FLOAT64_BOUND
    layers = {n.layer for n in network.nodes if not isinstance(n.op, ops.Input | ops.Constant)}
    return ONE_OP_BOUND if len(layers) <= 1 else NETWORK_BOUND


class _Judge:
    """Holds a program's results against those of one reference."""

    def __init__(
        self, program: Compiled, run: Reference, inputs: Sequence[Any], rounding: RoundingBounds
    ) -> None:
        self.ports, self.rounding, network = program.outputs, rounding, program.graph.network
        own = (_bound(network, port.dtype) for port in self.ports)
        self.bounds = list(map(max, own, rounding.of_flips))
        self.wanted = [real_array(result) for result in run(inputs, "float64")]
        self.in_float32 = cache(lambda: run(inputs, "float32"))

    def output(
        self, number: int, got: Array, want: Array, suffix: str = "", rounds: bool = True
    ) -> OutputComparison:
        error = relative_error(got, want)
        narrow = self.rounding.outputs[number] if rounds else 0.0
        bound = max(self.bounds[number], narrow)
        if bound != FLOAT64_BOUND and error > bound:
            torch_error = relative_error(real_array(self.in_float32()[number]), self.wanted[number])
            if math.isfinite(torch_error):
                bound = max(bound, TIMES_TORCH_ERROR * torch_error)
        remark = "" if got.shape == want.shape else f"shape {got.shape}, not {want.shape}"
        name = self.ports[number].name + suffix
        precision = self.rounding.precision if narrow and bound == narrow else None
        return OutputComparison(name, error, bound, remark, worst_element(got, want), precision)

    def outputs(self, results: Sequence[Array], rounds: bool = True) -> list[OutputComparison]:
        return [self.output(n, got, self.wanted[n], "", rounds) for n, got in enumerate(results)]

    def accepts(self, results: Sequence[Array], rounds: bool = True) -> bool:
        return all(output.ok for output in self.outputs(results, rounds))


def compare(
    program: Compiled, *arrays: Any, reference: Any = None, blame: bool = True
) -> Comparison:
    """Run `program` and a reference on the same inputs, which are seeded random ones by default.

    `reference` is a torch module, a function of tensors or a graph. Without one, it is the module
    that the graph was imported from, or else the graph as built, in `torch.nn.functional`.
    A graph from ONNX is compared both with that and with ONNX Runtime, if it is installed.
    Where the program rounds operands, the bound is twice the error of torch doing the same.
    With `blame`, a mismatch is traced to its pass and node, which means running a few stages.
    With open sizes and no arrays, it tries the typical sizes and a few awkward ones.
    """
    if not isinstance(program, Compiled):
        raise GraphError(f"got {type(program).__name__}; give the program of a graph")
    if arrays or not program.graph.network.is_dynamic:
        return _compare(program, program.sample_inputs(arrays), reference, blame)
    outputs: list[OutputComparison] = []
    for sizes in program.shape_function.samples():
        found = _compare(program, program.sample_inputs((), sizes), reference, blame)
        outputs += [replace(o, name=f"{o.name}, at {format_sizes(sizes)}") for o in found.outputs]
        if not found.ok:
            break
    return replace(found, outputs=tuple(outputs))


def _compare(program: Compiled, dense: Sequence[Array], reference: Any, blame: bool) -> Comparison:
    from tinyconv.tools.checking.rounding_bounds import RoundingBounds
    from tinyconv.tools.reference.graphs import run_with_torch

    origin = None if reference is not None else program.origin
    as_built: Reference = partial(run_with_torch, program.graph.network)
    run, name = as_built, "torch.nn.functional in float64"
    if isinstance(reference, Graph | Compiled):
        other = reference if isinstance(reference, Graph) else reference.graph
        run, name = partial(run_with_torch, other.network), "the reference graph in float64"
    elif reference is not None:
        run = partial(_call_reference, reference, program.written.values())
        name = f"the reference {getattr(reference, '__name__', type(reference).__name__)}"
    elif origin and origin.is_exact:
        run, name = origin.run, f"{origin.description} in float64"

    results, inputs = program.run_in_order(dense), [to_tensor(x.copy()) for x in dense]
    rounding = RoundingBounds(program, inputs)
    judge = _Judge(program, run, inputs, rounding)
    if len(judge.wanted) != len(results):
        raise InputError(
            f"{name} gives {len(judge.wanted)} results, but the program gives {len(results)}"
        )
    outputs = judge.outputs(results)
    if origin and not origin.is_exact:
        try:
            others = enumerate(origin.run(inputs, "float32"))
        except UnsupportedError as error:
            name += f" ({origin.description} refused the model: {error})"
        else:
            suffix = f", against {origin.description}"
            outputs += [judge.output(n, results[n], want, suffix) for n, want in others]
            name += f" and {origin.description}"

    comparison = Comparison(name, tuple(outputs), None, tuple(rounding.notes()), rounding.losses)
    if comparison.ok or not blame:
        return comparison
    judge = judge if run is as_built else _Judge(program, as_built, inputs, rounding)
    if judge.accepts(results):
        culprit = blame_import(program, inputs, min(judge.bounds)) if origin else Blame(REFERENCE)
    elif overflow := rounding.overflow:
        culprit = Blame(PRECISION, overflow.node.name, overflow.node.layers)
    else:
        culprit = blame_pass(program, inputs, judge.accepts, min(judge.bounds), rounding.leeway)
    return replace(comparison, blame=culprit)
