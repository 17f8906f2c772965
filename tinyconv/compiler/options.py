"""The options of `compile`, and the setting that they come to on this machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tinyconv.errors import LimitError, TargetError
from tinyconv.frontends import arguments
from tinyconv.ir.target import MOST_THREADS, Cpu, Gpu, Target
from tinyconv.passes.choice import Setting
from tinyconv.passes.steering import Decision
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.quotas import usable_cores


@dataclass(frozen=True)
class Options:
    """As the user gave them, so that None still means whatever suits the machine at hand."""

    # A stored program lacks the options that came after it, so each needs a default.
    target: str = "cpu"
    arch: str | None = None
    threads: int | None = None
    layout: str = "auto"
    winograd: bool = True
    checked: bool = False
    emulate: bool = False
    precision: arguments.Precision = "float32"
    typical: Mapping[str, int] | None = None
    decisions: tuple[Decision, ...] = ()  # from its `choices` and its `schedules`

    def resolve(self) -> Setting:
        target = _resolve_target(self.target, self.arch, self.threads, self.emulate)
        if self.precision != "float32" and isinstance(target, Gpu) and target.has_tensor_cores:
            target = replace(target, precision=self.precision)
        if self.precision == "bfloat16" and isinstance(target, Cpu):
            has_it = target.dot_for("bfloat16", "bfloat16")
            target = replace(target, precision="bfloat16" if has_it else None)
        layout = arguments.choice("layout", self.layout, ("auto", "NCHW", "NHWC"))
        return Setting(target, layout, self.winograd and isinstance(target, Cpu))


def _resolve_target(target: object, arch: object, threads: object, emulate: bool) -> Target:
    count = usable_cores() if threads is None else arguments.integer("threads", threads, 1)
    if count > MOST_THREADS:
        raise LimitError(f"threads is {count}; the most is {MOST_THREADS}")
    match str(target).strip().lower():
        case "cuda":
            from tinyconv.runtime.cuda.backend import resolve_gpu  # loads torch

            return resolve_gpu(arch)
        case "cpu" if emulate:
            raise TargetError("emulate=True runs CUDA C on the host; it needs target='cuda'")
        case "cpu":
            return resolve_cpu(arch, count)
    raise TargetError(f"target is {target!r}; choose from 'cpu', 'cuda'")
