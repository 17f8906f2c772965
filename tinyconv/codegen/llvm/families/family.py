"""What a family of CPUs must say about itself. `arm.py` is a short example."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from typing import ClassVar, NamedTuple

from tinyconv.ir.target import Cpu


class Architecture(NamedTuple):
    """What a value of the option `arch` means to LLVM."""

    model: str  # as for `llc -mcpu`
    features: str  # as for `llc -mattr`: "+avx2,+fma"


class DotIntrinsic(NamedTuple):
    """How LLVM spells a dot-product instruction."""

    names: Mapping[int, str]  # the intrinsic after "llvm.", by the bits of a vector
    element: str  # the LLVM type of an element of its operands; "i32" for a whole group of them


class SpinHint(NamedTuple):
    """The intrinsic by which a thread tells its core that it is only waiting."""

    name: str  # after "llvm."
    parameter: str = ""  # the LLVM type of its argument, if it has one
    argument: str = ""


def enabled_features(features: str) -> list[str]:
    """Returns the names that an LLVM feature list turns on: ["avx2"] for "+avx2,-avx512f"."""
    return [feature[1:] for feature in features.split(",") if feature.startswith("+")]


class CpuFamily(ABC):
    """The processors that share a 64-bit, little-endian instruction set.

    A subclass must give `name`, `title`, `architectures`, `describe`, `for_export` and
    `emit_support_test`. The rest has defaults.
    """

    name: ClassVar[str]  # the first part of its LLVM triples
    aliases: ClassVar[tuple[str, ...]] = ()  # what triples and `platform.machine()` also call it
    title: ClassVar[str]  # for messages
    architectures: ClassVar[Mapping[str, Architecture]]  # by `arch`, in lower case with hyphens
    dot_intrinsics: ClassVar[Mapping[str, DotIntrinsic]] = {}  # by the name of the `DotProduct`
    spin_hint: ClassVar[SpinHint] = SpinHint("donothing")
    # The LLVM attributes of exported functions that must run on every processor of the family.
    baseline_attributes: ClassVar[str] = "nounwind"

    @abstractmethod
    def describe(self, triple: str, model: str, features: str) -> Cpu:
        """Returns a processor's vector width, registers, rates and dot-product instructions.

        The features should decide what it can do, and not the model: hypervisors switch them off.
        """

    def host_features(self, reported: dict[str, bool]) -> dict[str, bool]:
        """Returns the features of this machine, given those that LLVM reports, if any."""
        return reported

    @abstractmethod
    def for_export(self, cpu: Cpu, dots: Set[str]) -> Cpu:
        """Returns `cpu` with only the features that `emit_support_test` can check.

        `dots` names the dot-product instructions that the program uses. It must not ask for others.
        """

    @abstractmethod
    def emit_support_test(self, cpu: Cpu, symbol: str) -> str:
        """Returns the LLVM IR of `int symbol(void)`, which tells whether exported code can run.

        `cpu` comes from `for_export`.
        """


def emit_always_supported(symbol: str) -> str:
    """Returns the support test of code that every processor of its family can run."""
    return f"define i32 @{symbol}() nounwind {{\n  ret i32 1\n}}\n"
