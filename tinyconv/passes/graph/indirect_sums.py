"""The pass `lay_out_indirect_sums`: lets a sum that reads at computed positions take whole vectors.

    %x: f32[1, 256, 50, 50] = input()            %x: f32[1, 256, 50, 50] = input()
                                           ->    %y.rows: f32[1, 256, 50, 50] NHWC = copy(%x)
    %y = [k, c] += x[0, c, at[k, t], ...]        %y = [k, c] += x[0, c, at[k, t], ...]

Such an *indirect sum* reads the same position for a whole *row* of elements, here the channels.
Vectors run along the row, so it should lie side by side both in the source and in the totals.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import gathers
from tinyconv.ir.formula import extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Index
from tinyconv.ir.sizes import can_prove
from tinyconv.ir.types import Layout, TensorType
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.queries import is_indirect_sum, row_axis
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

# Reading one element on its own costs as much as copying about so many to another layout.
COPIES_FOR_A_READ = 3


def _is_innermost(value: TensorType, dim: int) -> bool:
    order = value.layout.order
    return all(value.shape[inner] == 1 for inner in order[order.index(dim) + 1 :])


def _lay_out(rewriter: Rewriter, node: Node) -> Node | None:
    if not is_indirect_sum(node):
        return None
    formula = rewriter.open(node)
    row = row_axis(formula)
    if row is None:
        return None

    read = gathers(formula.value)[0]
    place = node.op.operand_names(len(node.inputs)).index(read.buffer.name)
    source = rewriter.operands(node)[place]
    indexed = (isinstance(i, Index) and row in i.variables for i in read.indices)
    dim = list(indexed).index(True)
    reads = math.prod(extents(formula.axes + formula.over))
    # A dynamic count of reads has no limit, where a needless copy costs only one pass.
    reads_few = can_prove(reads * COPIES_FOR_A_READ < source.type.size)
    if not (_is_innermost(source.type, dim) or reads_few):
        copy = rewriter.add(ops.Elementwise("copy"), source, part="rows")
        layout = Layout.with_innermost(len(source.type.shape), dim)
        rewriter.put(replace(with_layout(copy, layout), kernel=copy.name))
        node = replace(node, inputs=(*node.inputs[:place], copy.name, *node.inputs[place + 1 :]))

    dim = formula.axes.index(row)
    layout = Layout.with_innermost(len(formula.axes), dim)
    if node.kernel != node.name:
        return with_layout(node, layout)
    if _is_innermost(node.type, dim):
        return node
    # The result has another layout, so it becomes an epilogue that copies the totals.
    totals = rewriter.add(node.op, *rewriter.operands(node), part="totals")
    rewriter.put(replace(with_layout(totals, layout), kernel=node.kernel))
    return replace(node, op=ops.Elementwise("copy"), inputs=(totals.name,))


def lay_out_indirect_sums(network: Network) -> Network:
    """Puts the row innermost in the totals of each indirect sum, and in its source if that pays."""
    return rewrite(network, _lay_out) if any(map(is_indirect_sum, network.nodes)) else network
