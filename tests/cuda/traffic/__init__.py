"""Counts bank conflicts and the use of sectors, by running a few blocks of each kernel here.

The kernels are built for the host with -fsanitize=thread, which reports every access to a hook.
`probes.h` stands in for CUDA, and `counters.h` has the hooks.
"""

from __future__ import annotations

import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tinyconv.codegen.cuda import Source
from tinyconv.errors import CompilerError
from tinyconv.ir.module import Module
from tinyconv.ir.target import SECTOR_BYTES
from tinyconv.runtime.cuda.host_build import MemoryImage, build, entry_point, headers

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Counts:
    wavefronts: int  # of shared memory, for reads and writes
    conflicts: int  # those of them that an ideal layout would save
    bytes: int  # read from global memory, counting each once in a block
    sectors: int
    instruction_bytes: int  # the same, counting each once in an instruction of a warp
    instruction_sectors: int

    @property
    def sector_use(self) -> float:
        return self.bytes / (SECTOR_BYTES * self.sectors) if self.sectors else 1.0

    @property
    def instruction_sector_use(self) -> float:
        fetched = SECTOR_BYTES * self.instruction_sectors
        return self.instruction_bytes / fetched if fetched else 1.0


@dataclass(frozen=True)
class Traffic:
    """Totals over the blocks that ran."""

    blocks: int
    mmas: int  # each by a whole warp
    main_loop: Counts  # up to a block's last mma or, if it has none, its last barrier
    rest: Counts


@cache
def _counters() -> bytes:
    """Gives the object code of the counters, which takes longer to build than most kernels."""
    with tempfile.TemporaryDirectory(prefix="tinyconv-") as folder:
        path = Path(folder, "counters.o")
        build((HERE / "counters.h").read_text(encoding="utf-8"), path, "-c", "-O2")
        return path.read_bytes()


def _launch_table(module, launches) -> str:
    """Returns C++ that defines `launches`, an array of `emulator::Launch` with a null one last."""
    image, lines, entries = MemoryImage(module), [], []
    for number, launch in enumerate(launches):
        slots = [module.slots[name] for name in launch.arguments]
        spans = ", ".join(f"{{{image.offset(slot)}, {slot.buffer.bytes}}}" for slot in slots)
        lines.append(f"static const emulator::Span spans{number}[] = {{{spans}}};")
        kernel = entry_point(launch, module.checks_indices)
        grid = f"{launch.blocks}, {launch.threads}, {launch.shared_bytes}"
        entries.append(f"{{{kernel}, {grid}, {len(slots)}, spans{number}}},")
    return "\n".join([*lines, "static const emulator::Launch launches[] = {", *entries, "{}};\n"])


def count_traffic(module: Module, source: Source, blocks: int = 2) -> dict[str, Traffic]:
    """Returns each function's counts over evenly spaced blocks. `source` must be unchecked."""
    launches = {launch.function: launch for launch in source.launches}
    table = _launch_table(module, launches.values())
    image_bytes = MemoryImage(module).bytes
    main = f"int main() {{ return emulator::count(launches, {image_bytes}, {blocks}); }}"
    probes = (HERE / "probes.h").read_text(encoding="utf-8")
    text = headers("builtins.h") + probes + source.text + table + main
    with tempfile.TemporaryDirectory(prefix="tinyconv-") as folder:
        kernels, counters, program = (Path(folder, n) for n in ("kernels.o", "counters.o", "count"))
        # An optimiser would split vectors, and give lanes different copies of one instruction.
        build(text, kernels, "-c", "-O0", "-fsanitize=thread")
        counters.write_bytes(_counters())
        build("", program, str(kernels), str(counters))
        ran = subprocess.run([program], stdout=subprocess.PIPE, text=True, check=False)
    rows = [list(map(int, line.split())) for line in ran.stdout.splitlines()]
    if ran.returncode:
        raise CompilerError(
            f"{list(launches)[len(rows)]} ended the count with status {ran.returncode}"
        )
    return {
        name: Traffic(row[0], row[1], Counts(*row[2:8]), Counts(*row[8:]))
        for name, row in zip(launches, rows, strict=True)
    }
