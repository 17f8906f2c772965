"""The pass `fuse_rows` for a GPU: forms the fused reductions that its schedule can run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tinyconv.ir.graph import Network, Node
from tinyconv.ir.target import Gpu
from tinyconv.passes.gpu.rows import SHORTEST_LONE_ROW, row_tiling
from tinyconv.passes.graph.lookahead import after_layout
from tinyconv.passes.graph.rows import fuse_reductions, join_nested
from tinyconv.passes.loop.rows import find_rows
from tinyconv.passes.lowering import lower_kernel


def _lowers_to_rows(network: Network, members: Sequence[Node]) -> bool:
    return find_rows(lower_kernel(network, members, "trial")) is not None


def fuse_gpu_rows(network: Network, gpu: Gpu, layout: str) -> Network:
    """Joins each reduction of a reduction into one, and then forms fused reductions."""
    look_ahead = partial(after_layout, target=gpu, option=layout)
    tiling_of = partial(row_tiling, gpu=gpu)
    network = join_nested(network)
    return fuse_reductions(network, look_ahead, tiling_of, _lowers_to_rows, SHORTEST_LONE_ROW)
