"""The pass `fuse_rows` for a CPU: forms the fused reductions that its schedule can run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from tinyconv.ir.graph import Network, Node
from tinyconv.ir.target import Cpu
from tinyconv.passes.cpu.rows import reduce_in_parts, row_tiling
from tinyconv.passes.graph.lookahead import after_layout
from tinyconv.passes.graph.rows import fuse_reductions
from tinyconv.passes.loop.rows import find_rows
from tinyconv.passes.lowering import lower_kernel


def _lowers_to_rows(network: Network, members: Sequence[Node]) -> bool:
    return find_rows(lower_kernel(network, members, "trial")) is not None


def fuse_cpu_rows(network: Network, cpu: Cpu, layout: str) -> Network:
    """Forms fused reductions, and then splits in two each long reduction that is left alone."""
    look_ahead = partial(after_layout, target=cpu, option=layout)
    tiling_of = partial(row_tiling, cpu=cpu)
    network = fuse_reductions(network, look_ahead, tiling_of, _lowers_to_rows, math.inf)
    return reduce_in_parts(network, look_ahead)
