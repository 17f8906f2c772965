"""A plan: the steps that a call of a graph takes, each a compiled program or one of torch's ops.

A plan holds no weights and no sizes, and pickles. `planning` makes one from a trace.

    plan.load(tensors)             ->    its programs, with these weights packed into them
    plan.at(symbols, programs)     ->    a `SizedPlan`, to call with the tensors and programs

Steps pass values by name, in one dict. A loaded program is there too, under its step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from tinyconv.dynamo.autocast import Autocast, call_under_autocast
from tinyconv.dynamo.autograd import Differentiable
from tinyconv.dynamo.formulas import Allocator, CallSymbols, SizeFormula, TensorForm
from tinyconv.dynamo.running import LoadedRunner, Runner
from tinyconv.dynamo.traces import GradMode, in_mode
from tinyconv.torch_internals import TreeSpec

# This much of a program's `work` saves as much time over torch as packing takes.
WORK_PER_PACKED_BYTE = 6
WORK_PER_WEIGHT = 200_000

CallValues = dict[Any, Any]
RunStep = Callable[[CallValues], None]
"""Reads a step's operands from the call's values, and adds its results to them."""

LOOKUP = "it is a lookup, for which torch has its own checks and a gradient in one pass"


class ValueName(str):
    """Stands for one of the call's values, among the arguments of an op."""


def _has_names(tree: Any) -> bool:
    leaves: list[Any] = []
    map_aggregate(tree, leaves.append)
    return ValueName in map(type, leaves)


@dataclass(frozen=True, eq=False)
class TorchStep:
    """Runs one op in torch."""

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    form: TensorForm | None  # of a new tensor, on whose recorded strides later views rely
    mode: GradMode | None  # None is the caller's
    autocast: Autocast

    def at(self, symbols: CallSymbols, programs: LoadedPrograms) -> RunStep:
        allocate = self.form and self.form.allocator(symbols)
        is_flat = all(type(x) is ValueName or not _has_names(x) for x in self.args)
        fill = self._fill_flat if is_flat and not _has_names(self.kwargs) else self._fill
        return in_mode(partial(self._run, fill, allocate), self.mode)

    def _fill(self, values: CallValues) -> Any:
        """Returns the arguments and the keywords, with values in the place of names."""
        arguments = self.args, self.kwargs
        return map_aggregate(arguments, lambda x: values[x] if type(x) is ValueName else x)

    def _fill_flat(self, values: CallValues) -> Any:
        """Does the same more quickly, where every name is an argument by itself."""
        return [values[x] if type(x) is ValueName else x for x in self.args], self.kwargs

    def _run(
        self,
        fill: Callable[[CallValues], Any],
        allocate: partial[torch.Tensor] | None,
        values: CallValues,
    ) -> None:
        args, kwargs = fill(values)
        result = call_under_autocast(self.autocast, self.function, args, kwargs)
        if allocate and result.stride() != allocate.args[1]:
            result = allocate().copy_(result)
        values[self.name] = result


@dataclass(frozen=True, eq=False)
class ProgramStep:
    """Runs a compiled segment, and gives new tensors with the strides that torch gave."""

    code: Runner | Differentiable
    weights: Sequence[str]
    inputs: Sequence[str]
    floats: Sequence[str]  # those of the inputs that are Python's numbers
    outputs: Sequence[str]
    forms: Sequence[tuple[TensorForm, GradMode | None]]  # A tensor remembers its mode.
    carrier: TensorForm | None  # of the dynamic sizes

    def at(self, symbols: CallSymbols, programs: LoadedPrograms) -> RunStep:
        carriers = [self.carrier.allocator(symbols)()] if self.carrier else []
        plain = [form.allocator(symbols) for form, _ in self.forms]
        programs[self].admit(carriers[0].shape if carriers else (), [x.args for x in plain])
        allocators = [in_mode(x, mode) for x, (_, mode) in zip(plain, self.forms, strict=True)]
        return partial(self._run, carriers, allocators)

    def _as_tensors(self, values: CallValues) -> CallValues:
        """Returns the values with a tensor in the place of each float."""
        wrap = partial(torch.tensor, dtype=torch.float64, device=self.code.device)
        return values | {name: wrap(values[name]) for name in self.floats}

    def _run(
        self, carriers: list[torch.Tensor], allocators: Sequence[Allocator], values: CallValues
    ) -> None:
        operands = self._as_tensors(values) if self.floats else values
        results = values[self]([*carriers, *map(operands.__getitem__, self.inputs)], allocators)
        values.update(zip(self.outputs, results, strict=True))


LoadedPrograms = Mapping[ProgramStep, LoadedRunner | Differentiable]


class PlannedStep(NamedTuple):
    step: TorchStep | ProgramStep
    copied: Sequence[str]  # the operands that it may save, and that a later step overwrites
    last_uses: Sequence[str]  # the values that a call frees after it


def _run_on_copies(step: RunStep, operands: Sequence[str], values: CallValues) -> None:
    """Runs a step on copies of some operands, which it may then save for a backward pass."""
    originals = {name: values[name] for name in operands}
    with torch.enable_grad():
        values.update((name, x.clone()) for name, x in originals.items())
    step(values)
    values.update(originals)


class PlanSummary(NamedTuple):
    """Says what a plan compiles, for the user."""

    programs: int
    compiled_ops: int
    refusals: list[str]  # for each kind of op that cannot be compiled, why not
    small_ops: int  # those that could be, but would not repay it

    def warnings(self) -> list[str]:
        """Returns the refusals but for those of lookups, with which there is nothing to mend."""
        return [refusal for refusal in self.refusals if not refusal.endswith(LOOKUP)]


@dataclass(frozen=True, eq=False)
class CallPlan:
    """Computes what a traced call did, for other values of its inputs and other dynamic sizes."""

    inputs: Mapping[int, str]  # the name of each tensor that a step reads, by number
    weights: Mapping[int, str]  # the same for those that are packed into programs
    written: Sequence[int]  # the tensors that a call overwrites
    prologue: Sequence[TorchStep]  # They compute further weights from those.
    numbers: Mapping[str, SizeFormula]
    steps: Sequence[PlannedStep]
    results: Sequence[Any]  # names, and constants
    structure: TreeSpec | None  # None for a flat tuple, which spares the slow `unflatten`
    is_repeatable: bool  # whether it is harmless to run a call twice
    summary: PlanSummary

    def load(self, tensors: Sequence[torch.Tensor]) -> LoadedPrograms:
        """Packs a call's weights into the programs. The first time, that compiles them."""
        values: CallValues = {
            name: tensors[number].detach() for number, name in self.weights.items()
        }
        for op in self.prologue:
            op.at((), {})(values)
        steps = (step for step, _, _ in self.steps if isinstance(step, ProgramStep))
        return {step: step.code.load([values[name] for name in step.weights]) for step in steps}

    def at(self, symbols: CallSymbols, programs: LoadedPrograms) -> SizedPlan:
        """Works out what follows from a call's sizes. Raises InputError if a program refuses."""
        steps = []
        for step, copied, last_uses in self.steps:
            run = step.at(symbols, programs)
            steps.append((partial(_run_on_copies, run, copied) if copied else run, last_uses))
        numbers = {name: formula.at(symbols) for name, formula in self.numbers.items()}
        return SizedPlan(self, numbers, steps, self._repays_packing(symbols, programs))

    def _repays_packing(self, symbols: CallSymbols, programs: LoadedPrograms) -> bool:
        """Tells whether a call is expected to beat torch even if it first packs the weights."""
        work = packed_bytes = 0.0
        for step, program in programs.items():
            if isinstance(program, LoadedRunner):
                carrier_shape = step.carrier.geometry.at(symbols)[0] if step.carrier else ()
                work += program.work(carrier_shape)
                packed_bytes += program.packed_bytes
        return work >= WORK_PER_PACKED_BYTE * packed_bytes + WORK_PER_WEIGHT * len(self.weights)


class SizedPlan(NamedTuple):
    """Runs a plan at one set of sizes, with any weights."""

    plan: CallPlan
    numbers: CallValues
    steps: list[tuple[RunStep, Sequence[str]]]
    repays_packing: bool

    def __call__(self, tensors: Sequence[torch.Tensor], programs: LoadedPrograms) -> Any:
        plan = self.plan
        values: CallValues = dict(
            zip(plan.inputs.values(), map(tensors.__getitem__, plan.inputs), strict=True)
        )
        values.update(self.numbers)
        values.update(programs)
        for run, last_uses in self.steps:
            run(values)
            for name in last_uses:
                del values[name]
        results = [values[x] if type(x) is ValueName else x for x in plan.results]
        return plan.structure.unflatten(results) if plan.structure else tuple(results)
