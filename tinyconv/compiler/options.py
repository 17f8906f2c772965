"""The options of `tc.compile`, and how they resolve to a target on the machine at hand."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tinyconv.errors import LimitError, TargetError
from tinyconv.ir.target import MOST_THREADS, Cpu, Gpu, Target
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.quotas import usable_cores

if TYPE_CHECKING:
    from tinyconv.frontends.arguments import Precision
    from tinyconv.ir.schedules import Steps
    from tinyconv.passes.choice import Setting


@dataclass(frozen=True)
class Options:
    """The options as the user gave them. None means whatever suits the machine that compiles.

    A saved or pickled program stores these fields by name, and resolves them anew where it loads.
    An old one lacks the fields that came after it, so each needs a default.
    """

    target: str = "cpu"
    arch: str | None = None
    threads: int | None = None
    layout: str = "auto"
    winograd: bool = True
    checked: bool = False  # whether generated code checks the bounds of every access
    emulate: bool = False  # whether CUDA C runs on the host
    precision: Precision = "float32"
    typical: Mapping[str, int] | None = None  # a size hint for each dynamic size
    schedules: tuple[tuple[str, Steps], ...] = ()  # by layer, from `schedules=` and `choices=`
    seed: int | None = None  # for the keys of calls that draw random numbers; it changes no code

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> Options:
        """Reads stored options. Pickles of formats 6 and 7 keep schedules as "decisions"."""
        options = dict(stored)
        schedules: dict[str, Steps] = dict(options.pop("schedules", ()))
        for kind, name, value in options.pop("decisions", ()):
            if kind == "steps":  # These come last, and overrule any choice for their layer.
                schedules[name] = value
            else:
                choice = ("auto", value) if kind == "algorithm" else ("auto", None, value)
                schedules[name] = (*schedules.get(name, ()), ("select", name), choice)
        return Options(**options, schedules=tuple(schedules.items()))

    def resolve(self) -> Setting:
        """Checks the options, and returns what the passes need of them on this machine."""
        from tinyconv.frontends import arguments
        from tinyconv.passes.choice import Setting

        if self.threads is None:
            threads = usable_cores()
        else:
            threads = arguments.integer("threads", self.threads, 1)
        target = _with_precision(self._target(threads), self.precision)
        layout = arguments.choice("layout", self.layout, ("auto", "NCHW", "NHWC"))
        return Setting(target, layout, self.winograd and isinstance(target, Cpu))

    def _target(self, threads: int) -> Target:
        if threads > MOST_THREADS:
            raise LimitError(f"threads is {threads}; the most is {MOST_THREADS}")
        match str(self.target).strip().lower():
            case "cuda":
                from tinyconv.runtime.cuda.backend import resolve_gpu  # loads torch

                return resolve_gpu(self.arch)
            case "cpu" if self.emulate:
                raise TargetError("emulate=True runs CUDA C on the host; it needs target='cuda'")
            case "cpu":
                return resolve_cpu(self.arch, threads)
        raise TargetError(f"target is {self.target!r}; choose from 'cpu', 'cuda'")


def _with_precision(target: Target, precision: Precision) -> Target:
    """Lets products round their operands to `precision`, if the target has instructions for it."""
    if isinstance(target, Gpu) and precision != "float32" and target.has_tensor_cores:
        return replace(target, precision=precision)
    if isinstance(target, Cpu) and precision == "bfloat16":
        has_dot_product = target.dot_for("bfloat16", "bfloat16")
        return replace(target, precision="bfloat16" if has_dot_product else None)
    return target
