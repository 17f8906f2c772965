"""Groups nodes into kernels, so that the values between them never reach memory.

    %c = direct(%x, %w)                %c = direct(%x, %w)    # in %y
    %s = add(%c, %skip)        ->      %s = add(%c, %skip)    # in %y
    %y = relu(%s)                      %y = relu(%s)

A kernel is a reduction, the stages of its algorithm, and its *epilogue*: the pointwise ops after
it. The pass only sets each node's `kernel`. `inlining.py` later merges the kernels that have no
reduction into their readers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.graph import Network, Node, make_node
from tinyconv.ir.names import Namer
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.queries import (
    is_inlined,
    is_linear_map,
    is_pointwise_in,
    is_staged,
    pointwise_operands,
    times_read,
)
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

# Inlining repeats a value for each use, so an epilogue's expression has to be kept from exploding.
MOST_EPILOGUE_NODES = 32


def fuse_epilogues(network: Network) -> Network:
    """Assigns every computed node to a kernel, which is named after its last node."""
    network = _make_operands_plain(_give_outputs_a_writer(network))
    kernels = _assign_kernels(network, network.results)

    # Where two quantised sums meet, one must be stored. It is smaller once it is requantised, so
    # its kernel is made to end there.
    narrow_ends = set()
    for node in network.nodes:
        is_stored_wide = kernels.get(node.name) == node.name and node.type.dtype == "int32"
        if is_stored_wide and (narrower := _first_narrower(network, node)):
            narrow_ends.add(narrower.name)
    if narrow_ends:
        kernels = _assign_kernels(network, network.results | narrow_ends)
    nodes = (replace(node, kernel=kernels.get(node.name)) for node in network.nodes)
    return replace(network, nodes=tuple(nodes))


def _give_outputs_a_writer(network: Network) -> Network:
    """Adds a copy for each output that is no kernel's result, or is the same as another output.

    Each output is a fresh array, so some kernel must write it. Steps copy those of a region.
    """
    if network.is_region:
        return network
    nodes = list(network.nodes)
    outputs = []
    written = set()
    new_name = Namer(network.by_name)
    for output in network.outputs:
        node = network[output.value]
        if node.name in written or node.op.is_source or node.op.is_control:
            name = new_name(f"{node.name}.copy")
            node = make_node(name, ops.Elementwise("copy"), [node], node.layer)
            nodes.append(node)
        written.add(node.name)
        outputs.append(replace(output, value=node.name))
    return replace(network, nodes=tuple(nodes), outputs=tuple(outputs))


def _make_operands_plain(network: Network) -> Network:
    """Adds a copy for each operand of a region to which the caller gives another layout."""
    if not network.has_regions:
        return network
    imposed = [(node.name, node.type.layout) for node in network.inputs]
    imposed += [(output.value, output.layout) for output in network.outputs]
    misfits = {name for name, layout in imposed if layout != Layout.plain(len(layout.order))}

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if not node.regions or misfits.isdisjoint(node.inputs):
            return None
        operands = (
            rewriter.add(ops.Elementwise("copy"), x) if x.name in misfits else x
            for x in rewriter.operands(node)
        )
        return replace(node, inputs=tuple(operand.name for operand in operands))

    return rewrite(network, rule)


def _assign_kernels(network: Network, ends: Container[str]) -> dict[str, str]:
    """Maps each computed node to its kernel. Each node in `ends` is the last of a kernel."""
    epilogues = _Epilogues(network, ends)
    for node in reversed(network.nodes):
        if node.kernel and node.kernel in network.fused_reductions:
            epilogues.kernel[node.name] = node.kernel  # A fused reduction stays as it is.
        elif not (node.op.is_source or node.op.is_control):
            epilogues.place(node)
    return epilogues.kernel


class _Epilogues:
    """Decides for each node, from the last back, whether it joins the kernel of its readers.

    A *chain* is a set of pointwise nodes that ends in a kernel's result or in one operand of an
    `InsertSlices`. It can start from one node that is not pointwise, whose loops it then adopts.
    """

    def __init__(self, network: Network, ends: Container[str]) -> None:
        self.network = network
        self.ends = ends
        self.kernel: dict[str, str] = {}  # each node's kernel
        self.chain: dict[str, str] = {}  # each inlined node's chain, named after its last node
        self.copies: dict[str, int] = {}  # how often each such node occurs in its chain, inlined
        self.sizes: Counter[str] = Counter()  # the sum of those counts for each chain
        self.has_loops: set[str] = set()  # the chains that start from a node with loops

    def place(self, node: Node) -> None:
        """Puts a node in its readers' kernel or in a new one. The readers must be placed."""
        readers = self.network.readers(node)
        if node.name not in self.ends and self.joins(node, readers):
            self.kernel[node.name] = self.kernel[readers[0].name]
        else:
            self.kernel[node.name] = node.name
            self.start_chain(node)

    def start_chain(self, node: Node) -> None:
        if is_inlined(node):
            self.chain[node.name] = node.name
            self.copies[node.name] = 1

    def joins(self, node: Node, readers: list[Node]) -> bool:
        """Tells whether a node joins its readers' kernel, and if so adds it to their chain."""
        if node.op.is_routine:
            return False
        if is_staged(node) or is_linear_map(readers[0]):  # It is a step of an algorithm.
            return True
        if len(readers) == 1 and isinstance(readers[0].op, ops.InsertSlices):
            self.start_chain(node)
            return True

        chain, *other_chains = {self.chain.get(reader.name) for reader in readers}
        if chain is None or other_chains:
            return False
        if not all(is_pointwise_in(self.network, reader, node.name) for reader in readers):
            return False
        if not is_inlined(node):
            # A chain runs inside the loops of one such node, so a second gets its own kernel.
            is_first = chain not in self.has_loops
            self.has_loops.add(chain)
            return is_first

        copies = sum(self.copies[r.name] * times_read(self.network, r, node.name) for r in readers)
        is_too_large = self.sizes[chain] + copies > MOST_EPILOGUE_NODES
        if is_too_large or not pointwise_operands(self.network, node):
            return False
        self.chain[node.name] = chain
        self.copies[node.name] = copies
        self.sizes[chain] += copies
        return True


def _first_narrower(network: Network, sums: Node) -> Node | None:
    """Follows the pointwise ops after `sums` to the first whose dtype takes fewer bytes."""
    node = sums
    while network.has_one_reader(node):
        (reader,) = network.readers(node)
        if not (is_inlined(reader) and is_pointwise_in(network, reader, node.name)):
            return None
        if ITEM_SIZE[reader.type.dtype] < ITEM_SIZE[sums.type.dtype]:
            return reader
        node = reader
    return None
