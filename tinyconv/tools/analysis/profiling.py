"""`Program.profile`: each kernel's work, its plan and its time within whole calls."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.ir import ops
from tinyconv.ir.binding import bind
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import DotProduct, Narrow, promoted, real
from tinyconv.ir.evaluate import Array, Grid
from tinyconv.ir.expr import loads
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network
from tinyconv.ir.index import conjoin, within
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.ir.text.printing import format_name
from tinyconv.ir.tiling import BlockTiling, Tiling
from tinyconv.passes.choice import Choice, explain_choice
from tinyconv.passes.graph.fusion import is_reduction
from tinyconv.passes.steering import decided
from tinyconv.runtime.peak import Roofs, measure_roofs
from tinyconv.tools.analysis.precision import why_ignored
from tinyconv.tools.display.results import Line, Shown, Table, scaled, wrapped

LEAST_CALLS = 6


@dataclass(frozen=True)
class KernelProfile:
    """One call of a kernel. `seconds` and the two fields after it are 0 until it is timed."""

    name: str
    layers: tuple[str, ...]
    multiply_adds: int  # those of its algorithm, which under Winograd are fewer than the layer's
    bytes: int  # of its arguments, each counted once
    choices: tuple[Choice, ...]
    schedules: tuple[str, ...]
    seconds: float = 0.0
    share: float = 0.0  # of all the kernels' time
    peak_fraction: float = 0.0  # of the peak of the instructions that it uses
    precision: Narrow | None = None  # of its operands, if it uses tensor cores
    dot: DotProduct | None = None  # the CPU's instruction for its products, if it uses one
    algorithm: str = ""

    @property
    def gflops(self) -> float:
        return 2 * self.multiply_adds / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile(Shown):
    kernels: tuple[KernelProfile, ...]
    call_seconds: float  # of an ordinary call, timed in turn with the kernels
    roofs: Roofs
    pass_seconds: Mapping[str, float]  # and, last, the back end's
    machine: str
    tensor_flops: float | None = None  # the tensor cores' peak, if a kernel uses them
    precision_note: str | None = None  # what became of a narrow precision

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def multiply_adds(self) -> int:
        return sum(kernel.multiply_adds for kernel in self.kernels)

    def timings(self) -> Iterator[Line | Table]:
        def figures(kernel: KernelProfile) -> list[str]:
            rates = [f"{kernel.gflops:.1f}", f"{kernel.peak_fraction:.0%}"]
            shown = rates if kernel.multiply_adds else ["", ""]
            time = scaled(kernel.seconds, "s")
            cores = [kernel.precision or ""] if self.tensor_flops else []
            return [time, f"{kernel.share:.1%}", *shown, *cores, scaled(kernel.bytes, "B")]

        yield Line(
            f"A call takes {scaled(self.call_seconds, 's')} on {self.machine}. The measured peaks "
            f"are {scaled(self.roofs.flops, 'FLOP/s')} and, from memory, "
            f"{scaled(self.roofs.memory_bytes, 'B/s')}."
        )
        if self.precision_note:
            rate = self.tensor_flops and scaled(self.tensor_flops, "FLOP/s")
            against = f" Those are held to the cores' measured peak, {rate}." if rate else ""
            yield Line(self.precision_note + against)
        moved, seconds = sum(kernel.bytes for kernel in self.kernels), self.kernel_seconds
        whole = KernelProfile("total", (), self.multiply_adds, moved, (), (), seconds)
        busy = sum(kernel.share * kernel.peak_fraction for kernel in self.kernels)
        whole = replace(whole, share=float(seconds > 0), peak_fraction=busy)
        *rows, total = (
            [k.name, wrapped(k.layers), k.algorithm, *figures(k)] for k in (*self.kernels, whole)
        )
        rates = "GFLOP/s", "peak", *["tensor cores"] * bool(self.tensor_flops)
        columns = "kernel", "layers", "algorithm", "time", "share", *rates, "bytes"
        yield Table(columns, rows, 3, total)
        if any(kernel.peak_fraction > 1 for kernel in self.kernels):
            yield Line("A kernel is over 100% if it skips padding, or the peak was timed in noise.")

    def parts(self) -> Iterator[Line | Table]:
        yield from self.timings()
        yield plan_table(self.kernels)
        yield pass_table(self.pass_seconds)


def plan_table(kernels: Sequence[KernelProfile]) -> Table:
    """A row for each distinct kernel that has a plan."""
    rows: dict[str, list[str]] = {}
    for kernel in kernels:
        lines = []
        for choice in kernel.choices:
            lines.append(f"{format_name(choice.layer)}: {choice.algorithm}")
            lines += [f"- {rival} {reason}" for rival, reason in choice.rivals.items()]
        if lines := lines + list(kernel.schedules):
            rows.setdefault(kernel.name, [kernel.name, "\n".join(lines)])
    return Table(("kernel", "algorithm, why the others lost, and schedule"), [*rows.values()], 2)


def pass_table(seconds: Mapping[str, float]) -> Table:
    whole = sum(seconds.values())
    rows = [[format_name(n), scaled(s, "s"), f"{s / whole:.1%}"] for n, s in seconds.items()]
    return Table(("pass", "time", "share"), rows, 1, ["total", scaled(whole, "s"), ""])


def _multiply_adds(formula: Formula) -> int:
    """Taps on padding count, but not those of a transposed layer that fall between input cells."""
    if 0 in formula.shape or not Contraction(formula).factors:
        return 0
    guard, term = formula.term
    bounds = [conjoin(within(x.indices, x.buffer.shape)) or () for x in loads(term)]
    tests = tuple(test for test in guard if not any(test in group for group in bounds))
    grid = Grid(formula.axes + formula.over, {})
    return round(math.prod(extents(grid.axes)) * float(grid.holds(tests).mean()))


def _choices(program: Compiled) -> dict[str, list[Choice]]:
    """By layer. The convolutions inside a transposed one count only where they had a choice."""
    found: dict[str, list[Choice]] = {}
    kinds = {"plan_transposed": (ops.ConvTranspose,), "plan_conv": (ops.Conv, ops.WeightGradient)}
    for stage, kind in kinds.items():
        network = program.ir(program.stage_before(stage))
        assert isinstance(network, Network)
        transposed = set(found)
        for node in network.nodes:
            if isinstance(op := node.op, kind):
                if node.layer not in transposed:
                    found.setdefault(node.layer, []).append(
                        explain_choice(network, node, program.setting)
                    )
                elif op.algorithm == "auto":
                    choice = explain_choice(network, node, program.setting)
                    found[node.layer].append(replace(choice, layer=node.name))
    tuned = decided(program.options.decisions, "algorithm")
    for name in (name for name in tuned if name in found):
        (planned, *_) = found[name]
        found[name] = [Choice(name, tuned[name], {planned.algorithm: "was timed slower"})]
    return found


def describe_kernels(
    program: Compiled, sizes: Mapping[str, int] | None = None
) -> list[KernelProfile]:
    """All that is known without running the program, at some open sizes or the typical ones."""
    sizes, choices = program.shape_function.typical | dict(sizes or {}), _choices(program)
    network, module = bind(program.last_graph, sizes), program.module.at([*sizes.values()])
    algorithms = {kernel.name: kernel.algorithm for kernel in module.kernels}
    kernels = []
    for call in module.calls:
        sums = list(filter(is_reduction, network.kernels[call.arguments[-1]]))
        tilings = [node.tiling for node in sums if node.tiling]
        kernel = KernelProfile(
            call.kernel,
            call.layers,
            sum(_multiply_adds(network.formula(node)) for node in sums),
            sum(module.slots[name].buffer.bytes for name in call.arguments),
            tuple(
                c for layer in dict.fromkeys(n.layer for n in sums) for c in choices.get(layer, ())
            ),
            tuple(map(str, tilings)),
            algorithm=algorithms[call.kernel],
            precision=next((t.precision for t in tilings if isinstance(t, BlockTiling)), None),
            dot=next((t.tile.dot for t in tilings if isinstance(t, Tiling) and t.tile.dot), None),
        )
        kernels.append(kernel)
    return kernels


def precision_note(program: Compiled, kernels: Sequence[KernelProfile]) -> str | None:
    if (asked := program.options.precision) == "float32":
        return None
    narrow = sum(bool(k.precision or (k.dot and k.dot.x == asked)) for k in kernels)
    how = "run on tensor cores" if isinstance(program.target, Gpu) else "do so"
    products = sum(bool(kernel.multiply_adds) for kernel in kernels)
    return why_ignored(program) or (
        f"Products round their operands to {asked}. Of the kernels that have any, "
        f"{narrow} of {products} {how}."
    )


def _tensor_flops(target: Target) -> float:
    from tinyconv.runtime.cuda.timing import tensor_core_rate  # loads torch

    assert isinstance(target, Gpu)
    return tensor_core_rate(target)


def _timed(kernel: KernelProfile, seconds: float, whole: float, peak: float) -> KernelProfile:
    if not seconds:
        return kernel
    peak *= kernel.dot.group / kernel.dot.slots if kernel.dot else 1
    fraction = 2 * kernel.multiply_adds / seconds / peak
    return replace(kernel, seconds=seconds, share=seconds / whole, peak_fraction=fraction)


def _faster_half(calls: Array) -> list[float]:
    """The mean of the faster rows. It drops interruptions as medians would, but still adds up."""
    faster = calls[np.argsort(calls.sum(axis=1))[: len(calls) // 2]]
    return list(map(float, faster.mean(axis=0)))


def profile(program: Compiled, inputs: Sequence[Array], seconds: float) -> Profile:
    program.backend.time_kernels(inputs)  # the first call pays for its pages
    samples: list[list[float]] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples) < LEAST_CALLS:
        each, whole = program.backend.time_kernels(inputs)
        samples.append([*each, whole])
    table = np.array(samples)
    times, (call,) = _faster_half(table[:, :-1]), _faster_half(table[:, -1:])

    target, dtypes = program.target, (slot.buffer.dtype for slot in program.module.slots.values())
    roofs = measure_roofs(target, real(promoted(dtypes)))
    total, described = sum(times), describe_kernels(program, program.sizes_of(inputs))
    tensor = _tensor_flops(target) if any(kernel.precision for kernel in described) else None
    if isinstance(target, Cpu):
        machine = f"{target.threads} thread{'s' * (target.threads > 1)} of {target.model}"
    else:
        machine = f"sm_{target.capability}"
    kernels = tuple(
        _timed(kernel, own, total, tensor if tensor and kernel.precision else roofs.flops)
        for kernel, own in zip(described, times, strict=True)
    )
    note = precision_note(program, kernels)
    return Profile(kernels, call, roofs, program.compile_seconds, machine, tensor, note)
