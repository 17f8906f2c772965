"""The GPU's `fuse_rows` pass: forms the fused reductions whose rows each suit one block.

`graph/fused_reductions.py` does the fusing, and shows an example. This file tells it which
reductions a GPU should take row by row, and `fused_reductions.py` later schedules them.
"""

from __future__ import annotations

from functools import partial

from tinyconv.ir.formula import extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.target import MOST_BLOCK_THREADS, SECTOR_BYTES, Gpu
from tinyconv.ir.tiling import RowTiling
from tinyconv.passes.gpu.plan import LONGEST_SUM
from tinyconv.passes.graph.fused_reductions import fuse_reductions, join_nested, row_shape
from tinyconv.passes.graph.lookahead import after_layout
from tinyconv.passes.lowering.kernels import lowers_to_fused_reduction

SHORTEST_LONE_ROW = 16  # With nothing to fuse, one thread reduces a shorter row just as fast.
BLOCK_BYTES_PER_CYCLE = 40  # what one block can read
SPLIT_CYCLES = 4000  # the cost of the further launches that a split reduction needs


def fuse_gpu_rows(network: Network, gpu: Gpu, layout: str) -> Network:
    """Joins each reduction of a reduction into one, and then forms fused reductions."""
    look_ahead = partial(after_layout, target=gpu, option=layout)
    tiling_of = partial(_row_tiling, gpu=gpu)
    return fuse_reductions(
        join_nested(network), look_ahead, tiling_of, lowers_to_fused_reduction, SHORTEST_LONE_ROW
    )


def _row_tiling(network: Network, node: Node, gpu: Gpu) -> RowTiling | None:
    """Returns the tiling of a reduction that should go row by row, or else None.

    Rows of a dynamic length cannot. A few huge rows should not, since only splitting them spreads
    the work over the device.
    """
    if is_dynamic(*extents(network.formula(node).over)):
        return None
    x, terms, stride = row_shape(network, node)
    # Rows that lie side by side share their sectors of memory, and so their block.
    block_terms = min(stride, SECTOR_BYTES // x.item_size) * terms
    is_accurate = block_terms <= LONGEST_SUM * MOST_BLOCK_THREADS
    cycles_in_one_block = block_terms * x.item_size / BLOCK_BYTES_PER_CYCLE
    cycles_if_split = x.bytes / gpu.memory_bytes + SPLIT_CYCLES
    if is_accurate and cycles_in_one_block <= cycles_if_split:
        return RowTiling(size_hint(node.type.size), terms)
    return None
