"""The table of CPU families. Nothing outside this package asks which family a processor is of.

Passes read the properties of an `ir.target.Cpu`, which its family fills in. The LLVM back end and
the runtime ask `family_of` for whatever is spelled differently from one family to the next.

To add a family, subclass `CpuFamily` in a new module here, and list it in `FAMILIES`.
"""

from __future__ import annotations

from tinyconv.codegen.llvm.families.arm import Arm
from tinyconv.codegen.llvm.families.family import CpuFamily
from tinyconv.codegen.llvm.families.x86 import X86
from tinyconv.errors import TargetError
from tinyconv.ir.target import Cpu

FAMILIES: tuple[CpuFamily, ...] = (X86(), Arm())

# The family of each name that the option `arch` takes.
ARCHITECTURES = {name: family for family in FAMILIES for name in family.architectures}

# LLVM's spelling of each `DotProduct`, by its name.
DOT_INTRINSICS = {name: dot for family in FAMILIES for name, dot in family.dot_intrinsics.items()}


def family_of(triple: str) -> CpuFamily:
    """Returns the family that an LLVM triple such as "x86_64-unknown-linux-gnu" belongs to."""
    for family in FAMILIES:
        if triple.startswith((family.name, *family.aliases)):
            return family
    raise TargetError(f"tinyconv has no CPU family for {triple}")


def describe_cpu(triple: str, model: str, features: str) -> Cpu:
    """Returns what the planner needs to know about the processor that LLVM names in this way."""
    return family_of(triple).describe(triple, model, features)
