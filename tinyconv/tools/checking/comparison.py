"""`tc.compare`: checks a compiled program against torch in float64, and says where it goes wrong.

An output's bound starts from the table in docs/api.md. It widens by what `rounding_bounds.py`
allows for a narrow precision or quantisation, and by torch's own error in float32. If an output is
still over its bound, `close_calls.py` looks for a discrete choice that rounding has tipped, and
then `blame.py` for a fault.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tinyconv.compiler.core import Compiled
from tinyconv.compiler.shape_function import format_sizes
from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.arrays import real_array, to_array, to_tensor
from tinyconv.ir.dtypes import FLOATS, FORMATS, HALVES, DType
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.tools.analysis.differences import Element, relative_error, worst_element
from tinyconv.tools.checking.blame import PRECISION, REFERENCE, Blame, blame_import, blame_pass
from tinyconv.tools.checking.stages import trace_at
from tinyconv.tools.display.formatting import format_names
from tinyconv.tools.display.results import Paragraph, Shown, Table
from tinyconv.tools.runs import Run

if TYPE_CHECKING:
    from tinyconv.tools.checking.rounding_bounds import RoundingBounds

ONE_OP_BOUND = 2e-5  # in float32
NETWORK_BOUND = 1e-4  # in float32
FLOAT64_BOUND = 1e-12
HALF_ROUNDINGS = 4  # The bound for a half-precision graph is this many times its unit roundoff.
TIMES_TORCH_ERROR = 10
CLOSE_CALLS = 1e-3  # of integers that are decided by floats, the share that rounding may change

# Computes the outputs that a program should give for some tensors, in the given dtype.
Reference = Callable[[Sequence[Any], DType], Sequence[Any]]


@dataclass(frozen=True)
class OutputComparison:
    """One output's error and its bound."""

    name: str
    error: float
    bound: float
    remark: str = ""  # shown in the place of the error, if the shapes differ
    worst: Element | None = None
    precision: str | None = None  # set if the bound is that of rounding to this precision

    @property
    def ok(self) -> bool:
        return self.error <= self.bound

    def describe(self) -> str:
        if self.remark:
            return self.remark
        verdict = "within" if self.ok else "over"
        text = f"error {self.error:.1e}, {verdict} the bound of {self.bound:.1e}"
        if self.precision:
            text += f" for {self.precision}"
        if self.worst and not self.ok:
            text += f"; the worst element {self.worst}"
        return text


@dataclass(frozen=True)
class Comparison(Shown):
    """The result of `compare`. It is true if every output is within its bound."""

    reference: str  # a description of it
    outputs: tuple[OutputComparison, ...]
    blame: Blame | None = None
    notes: tuple[str, ...] = ()  # on the program's precision, and on what was taken on trust
    losses: tuple[Paragraph | Table, ...] = ()  # of a quantised graph's layers

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    @property
    def error(self) -> float:
        return max(output.error for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def parts(self) -> Iterator[Paragraph | Table]:
        if self.ok:
            yield Paragraph(f"matches {self.reference}", "green")
        else:
            yield Paragraph(f"DIFFERS from {self.reference}", "red")
        for output in self.outputs:
            name = output.name if output.name.isprintable() else ascii(output.name)
            yield Paragraph(f"  {name}: {output.describe()}")
        yield from map(Paragraph, self.notes)
        yield from self.losses
        if self.blame:
            yield from self.blame.parts()


def compare(
    program: Compiled, *arrays: Any, reference: Any = None, blame: bool = True
) -> Comparison:
    """Runs `program` and a reference on the same inputs, which are seeded random ones by default.

    `reference` is a torch module, a function of tensors or a graph. Without one, it is the module
    that the graph was imported from, or else the graph as built, in `torch.nn.functional`.
    A graph from ONNX is compared both with that and with ONNX Runtime, if it is installed.
    Where the program rounds operands, the bound is twice the error of torch doing the same.
    Where rounding tips a discrete choice, such as a score at a threshold, the reference follows.
    With `blame`, a mismatch is traced to its pass and node, which means running a few stages.
    With dynamic sizes and no arrays, it tries the size hints and a few awkward sizes.
    """
    if not isinstance(program, Compiled):
        raise GraphError(f"got {type(program).__name__}; give the program of a graph")
    if arrays or not program.graph.network.has_dynamic_inputs:
        return _compare_once(program, program.sample_inputs(arrays), reference, blame)
    outputs = []
    for sizes in program.shape_function.samples():
        latest = _compare_once(program, program.sample_inputs((), sizes), reference, blame)
        for output in latest.outputs:
            outputs.append(replace(output, name=f"{output.name}, at {format_sizes(sizes)}"))
        if not latest.ok:
            break
    return replace(latest, outputs=tuple(outputs))


def _trusted_formulas(network: Network) -> tuple[str, ...]:
    """Says which ops are the user's own, since torch can only evaluate their formulas."""
    labels = dict.fromkeys(node.op.label for node in network.all_nodes() if not node.op.is_built_in)
    advice = "to check the formula itself, give reference="
    return tuple(f"{label} is compared with its own formula; {advice}" for label in labels)


def _compare_once(
    program: Compiled, arrays: Sequence[Array], reference: Any, blame: bool
) -> Comparison:
    """Compares a program with the reference on one set of dense inputs."""
    from tinyconv.tools.checking.rounding_bounds import RoundingBounds  # loads torch
    from tinyconv.tools.reference.graphs import run_with_torch

    origin = program.origin if reference is None else None
    as_built: Reference = partial(run_with_torch, program.graph.network)
    run, name = as_built, "torch.nn.functional in float64"
    if isinstance(reference, Graph | Compiled):
        other = reference if isinstance(reference, Graph) else reference.graph
        run, name = partial(run_with_torch, other.network), "the reference graph in float64"
    elif reference is not None:
        run = partial(_call_reference, reference, program.written_inputs.values())
        name = f"the reference {getattr(reference, '__name__', type(reference).__name__)}"
    elif origin and origin.is_exact:
        run, name = origin.run, f"{origin.description} in float64"

    results = program.run_in_order(arrays)
    tensors = [to_tensor(x.copy()) for x in arrays]
    rounding = RoundingBounds(program, tensors)
    judge = _Judge(program, run, tensors, rounding)
    if len(judge.expected) != len(results):
        raise InputError(
            f"{name} gives {len(judge.expected)} results, but the program gives {len(results)}"
        )
    opinions = {"": judge.expected}
    if origin and not origin.is_exact:  # It cannot run in float64, so it is a second opinion.
        try:
            opinions[f", against {origin.description}"] = list(origin.run(tensors, "float32"))
        except UnsupportedError as error:
            name += f" ({origin.description} refused the model: {error})"
        else:
            name += f" and {origin.description}"
    outputs = judge.compare_with_each(results, opinions)

    notes = tuple(rounding.notes())
    if not all(output.ok for output in outputs):
        excused, remarks = _allow_for_close_calls(program, tensors, results, judge, opinions)
        outputs, notes = excused or outputs, notes + remarks
    if run is as_built:
        notes += _trusted_formulas(program.graph.network)
    comparison = Comparison(name, tuple(outputs), None, notes, rounding.losses)
    if comparison.ok or not blame:
        return comparison
    # A pass is at fault only if the program differs from its own graph.
    if run is not as_built:
        judge = _Judge(program, as_built, tensors, rounding)
    bound = min(judge.bounds)
    if judge.accepts(results):
        culprit = blame_import(program, tensors, bound) if origin else Blame(REFERENCE)
    elif overflow := rounding.overflow:
        culprit = Blame(PRECISION, overflow.node.name, overflow.node.layers)
    else:
        culprit = blame_pass(program, tensors, judge.accepts, bound, rounding.leeway)
    return replace(comparison, blame=culprit)


def _allow_for_close_calls(
    program: Compiled,
    tensors: Sequence[Any],
    results: Sequence[Array],
    judge: _Judge,
    opinions: Mapping[str, Sequence[Array]],
) -> tuple[list[OutputComparison], tuple[str, ...]]:
    """Returns comparisons that pass, if only tipped choices keep the results apart, and notes.

    The program and each reference must then agree with the graph, as that follows its choices.
    """
    from tinyconv.tools.checking.close_calls import Followed, errors_in_float32, follow_close_calls
    from tinyconv.tools.reference.choices import has_choices
    from tinyconv.tools.reference.graphs import run_with_torch

    network, origin = program.graph.network, program.origin
    if not has_choices(network):
        return [], ()
    basic = _basic_bound(network, "float32")
    of_torch = {} if basic == FLOAT64_BOUND else errors_in_float32(network, tensors)

    def bound_of(name: str) -> float:
        return max(basic, judge.rounding.of_value(name), TIMES_TORCH_ERROR * of_torch.get(name, 0))

    def follow(stored: Mapping[Run, Array]) -> Followed:
        return follow_close_calls(network, tensors, stored, bound_of)

    try:
        own = follow(trace_at(program, "loops", list(map(to_array, tensors)), math.inf))
        outputs, tipped = judge.compare_with_each(results, {"": own.outputs}), own.tipped
        for suffix, expected in opinions.items():
            compared = judge.compare_with_each(results, {suffix: expected})
            if not all(output.ok for output in compared):
                if suffix and origin.trace:
                    theirs = follow({(x, 0): y for x, y in origin.trace(tensors).items()})
                    graphs, tipped = theirs.outputs, tipped + theirs.tipped
                else:  # It runs in float64, as the graph does.
                    graphs = list(map(real_array, run_with_torch(network, tensors, "float64")))
                compared = judge.compare_with_each(graphs, {suffix: expected})
            outputs += (output for output in compared if suffix or not output.ok)
    # A faulty program's values may fit no op.
    except (InputError, UnsupportedError, IndexError, RuntimeError):
        return [], ()
    if tipped and all(output.ok for output in outputs):
        layers = format_names(dict.fromkeys(tipped))
        return outputs, (f"Rounding tips a close call in {layers}; the reference follows it.",)
    layers = format_names(dict.fromkeys(tipped + own.close))
    note = f"There is a close call in {layers}, which rounding may tip; try other inputs."
    return [], (note,) if layers else ()


class _Judge:
    """Runs one reference, and compares the results of a program, or of a stage, with it."""

    def __init__(
        self, program: Compiled, run: Reference, tensors: Sequence[Any], rounding: RoundingBounds
    ) -> None:
        self.ports = program.outputs
        self.rounding = rounding
        self.bounds = [
            max(_basic_bound(program.graph.network, port.dtype), for_quantization)
            for port, for_quantization in zip(self.ports, rounding.for_quantization, strict=True)
        ]
        self.expected = [real_array(result) for result in run(tensors, "float64")]
        self.in_float32 = cache(lambda: run(tensors, "float32"))

    def compare_one(
        self, place: int, got: Array, want: Array, may_round: bool = True
    ) -> OutputComparison:
        """Compares the output at `place`. `may_round` allows for the program's narrow precision."""
        error = relative_error(got, want)
        for_precision = self.rounding.for_precision[place] if may_round else 0.0
        bound = max(self.bounds[place], for_precision)
        if bound != FLOAT64_BOUND and error > bound:
            # The model may be ill-conditioned, in which case torch does badly in float32 too.
            torch_error = relative_error(real_array(self.in_float32()[place]), self.expected[place])
            if math.isfinite(torch_error):
                bound = max(bound, TIMES_TORCH_ERROR * torch_error)
        return OutputComparison(
            name=self.ports[place].name,
            error=error,
            bound=bound,
            remark="" if got.shape == want.shape else f"shape {got.shape}, not {want.shape}",
            worst=worst_element(got, want),
            precision=self.rounding.precision if 0 < for_precision == bound else None,
        )

    def compare_all(
        self, results: Sequence[Array], may_round: bool = True
    ) -> list[OutputComparison]:
        return [
            self.compare_one(place, got, self.expected[place], may_round)
            for place, got in enumerate(results)
        ]

    def compare_with_each(
        self, results: Sequence[Array], opinions: Mapping[str, Sequence[Array]]
    ) -> list[OutputComparison]:
        """Compares with several references. The key of each is added to its outputs' names."""
        outputs = []
        for suffix, expected in opinions.items():
            for place, want in enumerate(expected):
                output = self.compare_one(place, results[place], want)
                outputs.append(replace(output, name=output.name + suffix))
        return outputs

    def accepts(self, results: Sequence[Array], may_round: bool = True) -> bool:
        return all(output.ok for output in self.compare_all(results, may_round))


def _basic_bound(network: Network, dtype: DType) -> float:
    """Returns the promised bound for an output of that dtype, given the graph's float types."""
    floats = {node.type.dtype for node in network.all_nodes()} & FLOATS
    for_halves = [
        HALF_ROUNDINGS * 2.0 ** -FORMATS[half].digits for half in FORMATS if half in floats & HALVES
    ]
    if dtype not in FLOATS:
        return max([CLOSE_CALLS, *for_halves]) if floats else 0.0
    if for_halves:
        return max(for_halves)
    if floats == {"float64"}:
        return FLOAT64_BOUND
    layers = {node.layer for node in network.all_nodes() if not node.op.is_source}
    return ONE_OP_BOUND if len(layers) <= 1 else NETWORK_BOUND


def _call_reference(
    reference: Any, written: Iterable[int], tensors: Sequence[Any], dtype: DType
) -> Sequence[Any]:
    """Calls a user's module or function in `dtype`, if it can run in that.

    Returns its results, and then what it leaves in the inputs at the places `written`.
    """
    import torch

    from tinyconv.torch_internals import tree_leaves

    wide = getattr(torch, dtype)
    with torch.no_grad():
        try:
            model = reference
            if isinstance(reference, torch.nn.Module):
                model = copy.deepcopy(reference).to("cpu", wide)
            inputs = [
                x.to(wide, copy=True) if x.is_floating_point() else x.clone() for x in tensors
            ]
            results = model(*inputs)
        except RuntimeError:
            # It is tied to its own dtype, by weights that it closes over or by a cast.
            inputs = [x.clone() for x in tensors]
            results = reference(*inputs)
    return [*tree_leaves(results), *(inputs[place] for place in written)]
