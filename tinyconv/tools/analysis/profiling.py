"""`Program.profile`: times each kernel within whole calls, against the machine's measured peaks."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.ir.evaluate import Array
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.ir.text.values import format_name
from tinyconv.runtime.peak import Roofs, measure_roofs
from tinyconv.tools.analysis.kernels import (
    KernelProfile,
    describe_kernels,
    plan_table,
    precision_note,
)
from tinyconv.tools.display.formatting import scaled, wrap_names
from tinyconv.tools.display.results import Paragraph, Shown, Table
from tinyconv.tools.runs import workload

LEAST_CALLS = 6


@dataclass(frozen=True, repr=False)
class Profile(Shown):
    """Where a call's time goes, why each kernel is as it is, and what compiling cost."""

    kernels: tuple[KernelProfile, ...]
    call_seconds: float  # of an ordinary call, timed in turn with the kernels
    roofs: Roofs  # the machine's peak rates of arithmetic and of memory
    pass_seconds: Mapping[str, float]  # of each pass and, last, of the back end
    machine: str
    tensor_flops: float | None = None  # the tensor cores' peak, if a kernel uses them
    precision_note: str | None = None  # what became of a narrow precision

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def multiply_adds(self) -> int:
        return sum(kernel.multiply_adds for kernel in self.kernels)

    def parts(self) -> Iterator[Paragraph | Table]:
        yield from self.timings()
        yield plan_table(self.kernels)
        yield _pass_table(self.pass_seconds)

    def timings(self) -> Iterator[Paragraph | Table]:
        """Yields the parts that are about the time of a call."""
        yield Paragraph(
            f"A call takes {scaled(self.call_seconds, 's')} on {self.machine}. The measured peaks "
            f"are {scaled(self.roofs.flops, 'FLOP/s')} and, from memory, "
            f"{scaled(self.roofs.memory_bytes, 'B/s')}."
        )
        if note := self.precision_note:
            if self.tensor_flops:
                peak = scaled(self.tensor_flops, "FLOP/s")
                note += f" Those are held to the cores' measured peak, {peak}."
            yield Paragraph(note)
        columns = ["kernel", "layers", "algorithm", "time", "share", "GFLOP/s", "peak"]
        if self._shows_runs:
            columns.insert(3, "runs")
        if self.tensor_flops:
            columns.append("tensor cores")
        columns.append("bytes")
        rows = list(map(self._row, self.kernels))
        yield Table(columns, rows, text_columns=3, total=self._row(self._total()))
        if any(kernel.peak_fraction > 1 for kernel in self.kernels):
            yield Paragraph(
                "A kernel is over 100% if it skips padding, or the peak was timed in noise."
            )

    @property
    def _shows_runs(self) -> bool:
        return any(kernel.runs != 1 for kernel in self.kernels)

    def _row(self, kernel: KernelProfile) -> list[str]:
        row = [kernel.name, wrap_names(kernel.layers), kernel.algorithm]
        if self._shows_runs:
            row.append(f"{kernel.runs:,}")
        row += [scaled(kernel.seconds, "s"), f"{kernel.share:.1%}"]
        if kernel.multiply_adds:
            row += [f"{kernel.gflops:.1f}", f"{kernel.peak_fraction:.0%}"]
        else:
            row += ["", ""]
        if self.tensor_flops:
            row.append(kernel.precision or "")
        return [*row, scaled(kernel.bytes, "B")]

    def _total(self) -> KernelProfile:
        """Sums the kernels as if they were one, for the table's last row."""
        return KernelProfile(
            name="total",
            layers=(),
            multiply_adds=self.multiply_adds,
            bytes=sum(kernel.bytes for kernel in self.kernels),
            choices=(),
            schedules=(),
            runs=sum(kernel.runs for kernel in self.kernels),
            seconds=self.kernel_seconds,
            share=1.0 if self.kernel_seconds else 0.0,
            peak_fraction=sum(kernel.share * kernel.peak_fraction for kernel in self.kernels),
        )


def _pass_table(pass_seconds: Mapping[str, float]) -> Table:
    total = sum(pass_seconds.values())
    rows = [
        [format_name(name), scaled(seconds, "s"), f"{seconds / total:.1%}"]
        for name, seconds in pass_seconds.items()
    ]
    return Table(("pass", "time", "share"), rows, total=["total", scaled(total, "s"), ""])


def profile(program: Compiled, inputs: Sequence[Array], seconds: float) -> Profile:
    """Profiles calls on some dense inputs for about `seconds`."""
    kernel_seconds, call_seconds = _measure(program, inputs, seconds)
    target = program.target
    has_doubles = any(slot.buffer.dtype == "float64" for slot in program.module.slots.values())
    roofs = measure_roofs(target, "float64" if has_doubles else "float32")
    untimed = describe_kernels(program, workload(program, inputs))
    tensor_flops = _tensor_flops(target) if any(kernel.precision for kernel in untimed) else None

    kernels, total = [], sum(kernel_seconds)
    for kernel, spent in zip(untimed, kernel_seconds, strict=True):
        peak = tensor_flops if tensor_flops and kernel.precision else roofs.flops
        kernels.append(_with_time(kernel, spent, total, peak))
    return Profile(
        kernels=tuple(kernels),
        call_seconds=call_seconds,
        roofs=roofs,
        pass_seconds=program.compile_seconds,
        machine=_describe_machine(target),
        tensor_flops=tensor_flops,
        precision_note=precision_note(program, kernels),
    )


def _measure(
    program: Compiled, inputs: Sequence[Array], seconds: float
) -> tuple[list[float], float]:
    """Returns the seconds of each kernel, and those of a whole call."""
    arguments = program.with_key(inputs)
    program.backend.time_kernels(arguments)  # The first call pays for page faults.
    by_kernel: list[list[float]] = []
    by_call: list[list[float]] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(by_call) < LEAST_CALLS:
        each, whole = program.backend.time_kernels(arguments)
        by_kernel.append(list(each))
        by_call.append([whole])
    return _mean_of_faster_half(by_kernel), _mean_of_faster_half(by_call)[0]


def _mean_of_faster_half(rows: Sequence[Sequence[float]]) -> list[float]:
    """Averages each column of times over the rows with the smaller sums.

    That drops interruptions as medians would, but the columns still add up to a call.
    """
    table = np.array(rows)
    faster = table[np.argsort(table.sum(axis=1))[: len(table) // 2]]
    return list(map(float, faster.mean(axis=0)))


def _with_time(kernel: KernelProfile, seconds: float, total: float, peak: float) -> KernelProfile:
    """Fills in a kernel's time, its share of the `total` time, and its share of `peak` FLOP/s."""
    if not seconds:
        return kernel
    if kernel.dot:  # One instruction does `group` products, in the time of `slots` multiply-adds.
        peak *= kernel.dot.group / kernel.dot.slots
    fraction = 2 * kernel.multiply_adds / seconds / peak
    return replace(kernel, seconds=seconds, share=seconds / total, peak_fraction=fraction)


def _tensor_flops(target: Target) -> float:
    from tinyconv.runtime.cuda.timing import tensor_core_rate  # loads torch

    assert isinstance(target, Gpu)
    return tensor_core_rate(target)


def _describe_machine(target: Target) -> str:
    if not isinstance(target, Cpu):
        return f"sm_{target.capability}"
    noun = "thread" if target.threads == 1 else "threads"
    return f"{target.threads} {noun} of {target.model}"
